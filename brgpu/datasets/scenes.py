"""Small labelled scenes for the demo and the tests, composed from scikit-image's bundled photos."""

import random
from functools import cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from brgpu.datasets.dataset import Dataset
from brgpu.storage.atomic import PathLike

# Each class's photo, and the xyxy box to cut from it.
_THINGS = {
    "astronaut": ("astronaut", (135, 10, 315, 230)),
    "cat": ("chelsea", (70, 10, 390, 295)),
    "cup": ("coffee", (70, 5, 490, 395)),
}
_GROUNDS = ("brick", "grass", "gravel", "rocket", "moon", "hubble_deep_field")
_SIZE = (400, 300)
_THINGS_IN_TURN = (1, 1, 2, 1, 0)  # how many each scene holds


@cache
def _photo(name: str) -> Image.Image:
    from skimage import data

    return Image.fromarray(getattr(data, name)()).convert("RGB")


def _ground(rng: random.Random) -> Image.Image:
    """Return a random part of a random photo, at the size of a scene."""
    photo = _photo(rng.choice(_GROUNDS))
    width = rng.uniform(0.6, 0.85) * photo.width
    height = 0.75 * width
    x = rng.uniform(0, photo.width - width)
    y = rng.uniform(0, photo.height - height)
    return photo.resize(_SIZE, box=(x, y, x + width, y + height))


def _paste(rng: random.Random, scene: Image.Image, name: str, columns: range) -> list[int]:
    """Put a thing somewhere within these columns of the scene, and return its xyxy box."""
    source, part = _THINGS[name]
    thing = ImageEnhance.Brightness(_photo(source).crop(part)).enhance(rng.uniform(0.8, 1.2))
    thing = thing.rotate(rng.uniform(-12, 12), Image.Resampling.BICUBIC)
    side = rng.randint(110, min(len(columns), 220))
    thing.thumbnail((side, side))
    mask = Image.new("L", thing.size)
    ImageDraw.Draw(mask).ellipse((3, 3, thing.width - 3, thing.height - 3), 255)
    left = columns.start + rng.randint(0, len(columns) - thing.width)
    top = rng.randint(0, scene.height - thing.height)
    scene.paste(thing, (left, top), mask.filter(ImageFilter.GaussianBlur(2)))
    return [left, top, left + thing.width, top + thing.height]


def make_scenes(folder: PathLike, count: int, *, seed: int = 0) -> Dataset:
    """Write `count` JPEGs, each with up to two of an astronaut, a cat and a cup on some ground."""
    rng = random.Random(seed)
    paths = []
    boxes = []
    labels = []
    Path(folder).mkdir(parents=True, exist_ok=True)
    for i in range(count):
        names = rng.sample(sorted(_THINGS), _THINGS_IN_TURN[i % len(_THINGS_IN_TURN)])
        scene = _ground(rng)
        width = scene.width // max(1, len(names))
        strips = [range(j * width, (j + 1) * width) for j in range(len(names))]
        pairs = zip(names, strips, strict=True)
        boxes.append([_paste(rng, scene, name, strip) for name, strip in pairs])
        labels.append(names)
        paths.append(Path(folder, "-".join([f"{i:03}", *names]) + ".jpg"))
        scene.save(paths[-1], quality=92)
    return Dataset(paths, boxes, labels, classes=sorted(_THINGS))
