"""Other users of the machine get neither the page's token nor anything that it guards."""

import re
import stat
import tempfile
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
import uvicorn

from brgpu.app import serve as serve_module
from brgpu.app.cli import main
from brgpu.app.page import downloads
from brgpu.app.page.privacy import personal_token
from tests.page.helpers import TOKEN, begin


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_every_route_needs_the_token(connect, collection, scenes):
    client = connect()
    concept = begin(client, scenes.images[0])
    routes = client.get("openapi.json").json()["paths"] | {"/api/openapi.json": ["get"]}
    assert len(routes) > 15
    values = {"key": next(collection.items()).key, "side": "picture", "kind": "csv"}
    values["meaning"] = "sense"
    del client.headers["Authorization"]
    for route, methods in routes.items():
        url = "http://localhost" + route.format(id=1, number=1, **values)
        for method in methods:
            for attempt in (
                {},
                {"params": {"token": ""}},
                {"params": {"token": TOKEN[:-1]}},
                {"headers": {"Authorization": "Bearer wrong"}},
                {"headers": {"Cookie": f"brgpu-80={quote(TOKEN)}"}},
            ):
                assert client.request(method, url, **attempt).status_code == 401
    assert client.get("http://localhost/?token=x").status_code == 401
    assert client.delete(concept, params={"token": TOKEN}).status_code == 401
    for url in ("http://localhost/", concept):
        answer = client.get(url, params={"token": TOKEN})
        assert answer.status_code == 200
        assert "set-cookie" not in answer.headers
    assert client.get(concept, headers={"Authorization": f"Bearer {quote(TOKEN)}"}).is_success


def test_the_personal_token_is_kept_unless_others_could_read_it(token_file):
    token = personal_token()
    assert len(token) >= 32
    assert personal_token() == token == token_file.read_text()
    assert mode(token_file) == 0o600
    token_file.chmod(0o644)
    assert personal_token() != token
    assert mode(token_file) == 0o600
    token_file.write_text("")
    assert len(personal_token()) >= 32


def test_without_a_writable_home_a_token_lasts_one_run(token_file, caplog):
    token_file.parents[1].write_text("a file, where a folder should be")
    assert personal_token() != personal_token()
    assert "one run" in caplog.text


@pytest.mark.parametrize("chosen", ["", TOKEN])
def test_the_printed_token_works_and_its_log_is_private(
    chosen, collection, token_file, tmp_path, monkeypatch
):
    from fastapi.testclient import TestClient

    apps = []

    def run(server, sockets):
        apps.append(server.config.app)
        sockets[0].close()

    monkeypatch.setattr(uvicorn.Server, "run", run)
    monkeypatch.setattr(serve_module, "_warm_up", lambda index: None)
    monkeypatch.setenv("BRGPU_TOKEN", chosen)
    log = tmp_path / "serve.log"
    with log.open("w") as output, monkeypatch.context() as patch:
        log.chmod(0o644)
        patch.setattr("sys.stdout", output)
        with pytest.raises(SystemExit, match="0"):
            main(["serve", str(collection.path), "--port", "0"])
    assert mode(log) == 0o600
    token = httpx.URL(re.search(r"http://\S+", log.read_text())[0]).params["token"]
    assert token == (chosen or token_file.read_text())
    client = TestClient(apps[0], "http://localhost/api/")
    assert client.get("index").status_code == 401
    client.headers["Authorization"] = f"Bearer {token}"
    assert client.get("index").status_code == 200
    behind_a_proxy = client.get("index", headers={"Host": "photos.test"})
    assert behind_a_proxy.status_code == (200 if chosen else 403)


@pytest.mark.parametrize(
    ("options", "chosen"), [(["--host", "0.0.0.0"], ""), (["--token", "short"], ""), ([], "short")]
)
def test_unsafe_ways_to_start_are_refused(options, chosen, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BRGPU_TOKEN", chosen)
    with pytest.raises(SystemExit, match="2"):
        main(["serve", str(tmp_path), *options])
    assert "token" in capsys.readouterr().err


def test_notes_previews_and_exports_are_private(connect, collection, scenes, monkeypatch):
    client = connect()
    concept = begin(client, scenes.images[0])
    notes = collection.path / "page"
    assert mode(notes) == 0o700

    client.get(f"items/{next(collection.items()).key}/thumbnail")
    assert mode(collection.snapshot().store.previews.folder) == 0o700

    modes = []
    cleanup = tempfile.TemporaryDirectory.cleanup
    monkeypatch.setattr(
        downloads.tempfile.TemporaryDirectory,
        "cleanup",
        lambda work: (modes.append(mode(work.name)), cleanup(work)),
    )
    client.get(f"{concept}/export/files")
    assert set(modes) == {0o700}

    (notes / "unrelated.txt").touch()
    for path in (notes, *notes.iterdir()):  # as earlier releases left them
        path.chmod(0o755)
    connect()
    readable = [path.name for path in notes.iterdir() if mode(path) & 0o077]
    assert readable == ["unrelated.txt"]
