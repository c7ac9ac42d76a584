"""The docs' `python` and `sh` blocks run. A `console` block needs a terminal or a network."""

import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from brgpu.app.cli import main
from brgpu.detection.training.neural import learner
from tests.helpers import ROOT, write_video

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    (page.stem, kind): blocks
    for page in PAGES
    for kind in ("python", "sh")
    if (blocks := re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.S | re.M))
}


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
@pytest.mark.parametrize(("page", "kind"), BLOCKS)
def test_the_examples_run(page, kind, data, scenes, tmp_path, monkeypatch):
    needs = learner.neural_needs
    monkeypatch.setattr(learner, "neural_needs", lambda *args: needs(*args) | {"steps": 7})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for image in scenes.images[:9]:
        shutil.copy(image, "photos")
    shutil.copy(scenes.images[9], "mine.jpg")
    write_video("clip.mp4", [np.array(Image.open("mine.jpg"))] * 3)
    scenes.subset(range(4)).export("annotated", "voc")
    scenes.subset(range(4, 8)).export("held-out", "yolo")
    if kind == "python":
        exec("\n".join(BLOCKS[page, kind]), {})
        return
    for line in "".join(BLOCKS[page, kind]).splitlines():
        with pytest.raises(SystemExit, match=r"^0$"):
            main(shlex.split(line.removeprefix("brgpu "), comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_file_names_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
    for name in re.findall(r"`([a-z_/]+\.py)`", page.read_text()):
        assert (
            name == "kernels/__init__.py"
            or any((ROOT / "brgpu").glob(f"**/{name.removeprefix('brgpu/')}"))
            or any(ROOT.glob(f"kernels/{name.removeprefix('kernels/')}"))
        )
