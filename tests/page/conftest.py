import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

import brgpu
from tests.helpers import ROOT, write_video
from tests.page.helpers import MARKUP, Site, client_for


@pytest.fixture(scope="session")
def original(scenes, encoder, tmp_path_factory):
    """A folder with some scenes, a video and awkward files, and an index of them."""
    root = tmp_path_factory.mktemp("original")
    folder = shutil.copytree(os.path.dirname(scenes.images[0]), root / "photos")
    empty = Image.open(scenes.images[4])
    empty.rotate(180).save(folder / MARKUP)
    empty.rotate(90).save(folder / os.fsdecode(b"caf\xe9\n.jpg"))
    Image.fromarray(np.array(empty.convert("L"), np.uint16) * 16).save(folder / "deep.tif")
    write_video(folder / "clip.mp4", [np.array(empty)] * 10 + [255 - np.array(empty)] * 10)
    brgpu.Index.build(folder, root / "index", encoder=encoder, device="cpu")
    return root


@pytest.fixture
def collection(original, encoder, tmp_path):
    """The test's own copy of those, in `photos` and `index`."""
    photos = shutil.copytree(original / "photos", tmp_path / "photos")
    path = shutil.copytree(original / "index", tmp_path / "index")
    (original / "photos").rename(original / "away")  # so that the index takes it for a move
    try:
        return brgpu.Index.build(photos, path, encoder=encoder, device="cpu")
    finally:
        (original / "away").rename(original / "photos")


@pytest.fixture
def connect(collection):
    """Start the page anew in this process, and return a client that has the token."""
    return lambda **options: client_for(brgpu.Index.open(collection.path), **options)


@pytest.fixture
def token_file(tmp_path, monkeypatch):
    """Where servers keep the personal token in a test."""
    monkeypatch.delenv("BRGPU_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/brgpu/page-token"


@pytest.fixture
def serve(token_file):
    """Run `brgpu serve`, and give the address that it prints."""

    @contextmanager
    def running(index, *options):
        command = [sys.executable, "-m", "brgpu", "serve", index.path, "--port", "0", *options]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
            try:
                yield re.search(r"http://\S+", server.stdout.readline())[0]
            finally:
                server.terminate()

    return running


@pytest.fixture
def host():
    """Start a `Site` for an index."""
    sites = []

    def start(index, **options):
        sites.append(Site(index, **options))
        return sites[-1]

    yield start
    for site in sites:
        site.close()


@pytest.fixture
def site(host, collection):
    return host(collection)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium, as the command chromium")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def new_tab(browser, host):
    """Open a tab. A script's error, a dialog or a request to another host fails the test."""
    context = browser.new_context(viewport={"width": 1300, "height": 850}, reduced_motion="reduce")
    faults = []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))

    def new():
        page = context.new_page()
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        return page

    yield new
    context.close()
    assert not faults


@pytest.fixture
def page(new_tab):
    return new_tab()
