"""Clients of the page's API, and a server that runs in the test's own process."""

import io
import threading
import zipfile
from pathlib import Path

import httpx
import uvicorn
from fastapi.testclient import TestClient

from brgpu.app.page.api import create_app
from brgpu.app.serve import _listen

TOKEN = "sixteen characters"
MARKUP = '=<img src=x onerror=alert(1)>,"%#.jpg'


def client_for(index, notes=None, **options):
    """Start the page in this process, and return a client that has the token."""
    app = create_app(index, notes or index.path / "page", token=TOKEN, **options)
    client = TestClient(app, "http://localhost/api/")
    client.headers["Authorization"] = f"Bearer {TOKEN}"
    return client


def client_of(address):
    """A client of the API, from the address that the server printed."""
    url = httpx.URL(address)
    headers = {"Authorization": f"Bearer {url.params['token']}"}
    return httpx.Client(base_url=url.join("api/"), headers=headers, timeout=60, trust_env=False)


def ok(response):
    assert response.is_success, response.text
    return response.json()


def begin(client, example, text=None, project=None):
    """Start a class from a picture, and return its path."""
    concept = ok(client.post("concepts", json={"text": text, "project": project}))
    path = f"concepts/{concept['id']}"
    ok(client.post(f"{path}/uploads", content=Path(example).read_bytes()))
    return path


def listed(client, view, concept=1):
    """All the hits of a view."""
    return ok(client.get(f"concepts/{concept}/hits?view={view}&limit=999"))["hits"]


def unzipped(content):
    """A zip's files, by their paths below its one folder."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


class Site:
    """The page on a port of this machine. It can be stopped, and started again on the same one."""

    def __init__(self, index, **options):
        self.index = index
        self._options = options
        self._port = 0
        self._apps = []
        self.start()
        self.address = f"http://127.0.0.1:{self._port}/?token={TOKEN}"
        self.api = client_of(self.address)

    @property
    def session(self):
        return self._apps[-1].state.server.session

    def start(self):
        app = create_app(self.index, self.index.path / "page", token=TOKEN, **self._options)
        self._apps.append(app)
        listener = _listen("127.0.0.1", self._port)
        self._port = listener.getsockname()[1]
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        self._thread = threading.Thread(target=self._server.run, args=[[listener]])
        self._thread.start()

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    def close(self):
        self.api.close()
        self.stop()
        for app in self._apps:
            for project in self.session.notes.projects():
                app.state.server.jobs.cancel(project.id)
