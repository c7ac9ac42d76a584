import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image

import brgpu
from tests.helpers import ROOT, write_video

TOKEN = "sixteen characters"
MARKUP = '=<img src=x onerror=alert(1)>,"%#.jpg'


def client_of(address):
    """A client of the API, from the address that the server printed."""
    url = httpx.URL(address)
    headers = {"Authorization": f"Bearer {url.params['token']}"}
    return httpx.Client(base_url=url.join("api/"), headers=headers, timeout=60, trust_env=False)


@pytest.fixture
def connect(collection):
    """Start the page in this process, and return a client that has the token."""
    from fastapi.testclient import TestClient

    from brgpu.app.page.api import create_app

    def new(**options):
        index = brgpu.Index.open(collection.path)
        app = create_app(index, collection.path / "page", token=TOKEN, **options)
        client = TestClient(app, "http://localhost/api/")
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        return client

    return new


def begin(client, example, text=None):
    """Start a concept from a picture, and return its path."""
    path = f"concepts/{client.post('concepts', json={'text': text}).json()['id']}"
    assert client.post(f"{path}/uploads", content=Path(example).read_bytes()).is_success
    return path


@pytest.fixture
def collection(scenes, encoder, tmp_path):
    """An index of the scenes, with a video and some awkward files."""
    folder = shutil.copytree(os.path.dirname(scenes.images[0]), tmp_path / "photos")
    empty = Image.open(scenes.images[4])
    empty.rotate(180).save(folder / MARKUP)
    empty.rotate(90).save(folder / os.fsdecode(b"caf\xe9\n.jpg"))
    Image.fromarray(np.array(empty.convert("L"), np.uint16) * 16).save(folder / "deep.tif")
    write_video(folder / "clip.mp4", [np.array(empty)] * 10 + [255 - np.array(empty)] * 10)
    return brgpu.Index.build(folder, tmp_path / "index", encoder=encoder, device="cpu")


@pytest.fixture
def token_file(tmp_path, monkeypatch):
    """Where servers keep the personal token in a test."""
    monkeypatch.delenv("BRGPU_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/brgpu/page-token"


@pytest.fixture
def serve(token_file):
    @contextmanager
    def running(index, *options):
        command = [sys.executable, "-m", "brgpu", "serve", index.path, "--port", "0", *options]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
            try:
                yield re.search(r"http://\S+", server.stdout.readline())[0]
            finally:
                server.terminate()

    return running
