"""Small labelled scenes for the demo and the tests, composed from scikit-image's bundled photos."""

import random
from functools import cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from brgpu.datasets.dataset import Dataset
from brgpu.storage.atomic import PathLike

_THINGS = {
    "astronaut": ("astronaut", (135, 10, 315, 230)),
    "cat": ("chelsea", (70, 10, 390, 295)),
    "cup": ("coffee", (70, 5, 490, 395)),
}
_GROUNDS = ("brick", "grass", "gravel", "rocket", "moon", "hubble_deep_field")
_SIZE = (400, 300)


@cache
def _photo(name: str) -> Image.Image:
    from skimage import data

    return Image.fromarray(getattr(data, name)()).convert("RGB")


def _scene(
    rng: random.Random, names: list[str]
) -> tuple[Image.Image, list[tuple[int, int, int, int]]]:
    ground = _photo(rng.choice(_GROUNDS))
    width = rng.uniform(0.6, 0.85) * ground.width
    x, y = rng.uniform(0, ground.width - width), rng.uniform(0, ground.height - 0.75 * width)
    scene, boxes = ground.resize(_SIZE, box=(x, y, x + width, y + 0.75 * width)), []
    strip = _SIZE[0] // max(1, len(names))
    for i, name in enumerate(names):
        source, part = _THINGS[name]
        thing = ImageEnhance.Brightness(_photo(source).crop(part)).enhance(rng.uniform(0.8, 1.2))
        thing = thing.rotate(rng.uniform(-12, 12), Image.Resampling.BICUBIC)
        thing.thumbnail(2 * (rng.randint(110, min(strip, 220)),))
        mask = Image.new("L", thing.size)
        ImageDraw.Draw(mask).ellipse((3, 3, thing.width - 3, thing.height - 3), 255)
        left, top = (
            i * strip + rng.randint(0, strip - thing.width),
            rng.randint(0, _SIZE[1] - thing.height),
        )
        scene.paste(thing, (left, top), mask.filter(ImageFilter.GaussianBlur(2)))
        boxes.append((left, top, left + thing.width, top + thing.height))
    return scene, boxes


def make_scenes(folder: PathLike, count: int, *, seed: int = 0) -> Dataset:
    """Write `count` JPEGs, each with up to two of an astronaut, a cat and a cup on some ground."""
    rng, paths, boxes, labels = random.Random(seed), [], [], []
    Path(folder).mkdir(parents=True, exist_ok=True)
    for i in range(count):
        names = rng.sample(sorted(_THINGS), (1, 1, 2, 1, 0)[i % 5])
        scene, placed = _scene(rng, names)
        paths.append(Path(folder, "-".join([f"{i:03}", *names]) + ".jpg"))
        scene.save(paths[-1], quality=92)
        boxes.append(placed)
        labels.append(names)
    return Dataset(paths, boxes, labels, classes=sorted(_THINGS))
