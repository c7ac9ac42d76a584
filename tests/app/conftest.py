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

MARKUP = '=<img src=x onerror=alert(1)>,"%#.jpg'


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
def serve():
    @contextmanager
    def running(index, *options):
        command = [sys.executable, "-m", "brgpu", "serve", index.path, "--port", "0", *options]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
            try:
                yield re.search(r"http://\S+", server.stdout.readline())[0]
            finally:
                server.terminate()

    return running
