"""What the proposer learns from: random crops of photos, as cached tokens with their boxes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from brgpu.boxes import box_area
from brgpu.datasets.entry import Entry
from brgpu.detection.objects.proposer import LAYERS, SIDE
from brgpu.detection.objects.tiles import TILE
from brgpu.detection.tokens import SPREAD
from brgpu.detection.training.targets import Targets
from brgpu.features.batches import chunks
from brgpu.features.pretrained import Model
from brgpu.images.load import Crop, load_image
from brgpu.images.raster import BilinearSize
from brgpu.progress import progress
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache, file_digest

#: No box of these is ever taught, so that they show how it does on things that it does not know.
UNTAUGHT = frozenset({"umbrella", "tie", "skateboard", "cup", "laptop", "kite"})

_SMALLEST = 0.38  # of a photo's side: a little less than a tile
_STRETCH = 1.25
_VISIBLE = 0.3  # of a box's area; with less in the view it is ignored
_LEAST_AREA = 25  # in the proposer's pixels, which is three by three of the network's


@dataclass(frozen=True)
class View:
    """A `window` on a photo, xyxy in whole pixels, perhaps mirrored. `name` is its cache entry."""

    entry: Entry
    window: tuple[int, int, int, int]
    mirrored: bool
    name: str

    @classmethod
    def whole(cls, entry: Entry) -> "View":
        """All of a photo, as it is."""
        return cls(entry, (0, 0, *entry.size), False, file_digest(str(entry.image)))

    def pixels(self) -> Tensor:
        """(3, 224, 224) uint8."""
        crop = Crop(self.entry.image, self.window)
        pixels = load_image(crop, lambda _: BilinearSize(TILE, TILE)).pixels
        return pixels.flip(2) if self.mirrored else pixels

    def targets(self) -> Targets:
        """Its boxes, in the proposer's pixels, and all of one class."""
        low, high = torch.tensor(self.window).chunk(2)
        moved = SIDE * (self.entry.boxes - low.tile(2)) / (high - low).tile(2)
        if self.mirrored:
            x0, y0, x1, y1 = moved.unbind(1)
            moved = torch.stack([SIDE - x1, y0, SIDE - x0, y1], 1)
        boxes = moved.clamp(0, SIDE)
        visible = box_area(boxes)
        labels = zip(self.entry.names, self.entry.ignore, strict=True)
        taught = torch.tensor(
            [not (skip or name in UNTAUGHT) for name, skip in labels], dtype=torch.bool
        )
        counted = taught & (visible >= _VISIBLE * box_area(moved)) & (visible > _LEAST_AREA)
        return Targets(boxes, torch.zeros(len(boxes), dtype=torch.long), counted)[visible > 0]


def _random_window(entry: Entry, rng: random.Random) -> tuple[int, int, int, int]:
    scale = _SMALLEST ** rng.random()
    stretch = _STRETCH ** rng.uniform(-1, 1)
    full_width, full_height = entry.size
    width = max(1, round(full_width * min(1, scale * stretch)))
    height = max(1, round(full_height * min(1, scale / stretch)))
    left = rng.randint(0, full_width - width)
    top = rng.randint(0, full_height - height)
    return left, top, left + width, top + height


def draw_views(entries: Sequence[Entry], whole: int, cropped: int) -> list[View]:
    """Return so many `whole` and `cropped` views of each photo. Every other one is mirrored."""
    views = []
    for entry in entries:
        digest = file_digest(str(entry.image))
        rng = random.Random(digest)
        first = rng.randrange(2)
        windows = [(0, 0, *entry.size)] * whole
        windows += [_random_window(entry, rng) for _ in range(cropped)]
        for number, window in enumerate(windows, first):
            name = "-".join(map(str, (digest, *window, number % 2)))
            views.append(View(entry, window, bool(number % 2), name))
    return views


class TokenStore:
    """The tokens of views, which take 0.6 MB each in the cache."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._cache = Cache("views", model.identity, LAYERS)

    def _extract(self, views: Sequence[View]) -> Tensor:
        images = torch.stack([view.pixels() for view in views]).to(self._model.device)
        hidden = self._model.vision.forward(images, LAYERS).hidden
        tokens = (SPREAD * hidden).round().clamp(-127, 127).to("cpu", torch.int8)
        for view, one in zip(views, tokens, strict=True):
            self._cache.put(view.name, Bundle({}, {"tokens": one}))
        return tokens

    def fill(self, views: Sequence[View]) -> None:
        """Extract, in batches, those that are not in the cache."""
        missing = [view for view in views if not (self._cache.folder / view.name).exists()]
        for batch in progress(list(chunks(missing, 8)), "Extracting"):
            self._extract(batch)

    def __getitem__(self, view: View) -> Tensor:
        """(14, 14, 4, 768) int8, with a standard deviation of `SPREAD`."""
        entry = self._cache.get(view.name)
        return entry.tensors["tokens"] if entry else self._extract([view])[0]
