import shutil

import pytest

import brgpu


@pytest.fixture
def photos(scenes, tmp_path):
    """A folder of six photos, a.jpg to f.jpg."""
    (tmp_path / "photos").mkdir()
    for name, image in zip("abcdef", scenes.images, strict=False):
        shutil.copy(image, tmp_path / f"photos/{name}.jpg")
    return tmp_path / "photos"


@pytest.fixture
def build(photos, encoder, tmp_path):
    return lambda folder=photos, out=tmp_path / "index": brgpu.Index.build(
        folder, out, encoder=encoder, device="cpu"
    )


@pytest.fixture(scope="session")
def index(scenes, encoder, tmp_path_factory):
    return brgpu.Index.build(
        scenes.images, tmp_path_factory.mktemp("index"), encoder=encoder, device="cpu"
    )
