"""Training batches: windows on the cached tokens, at other scales. The backbone never reruns."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.boxes import box_area, clip_boxes
from brgpu.detection.tokens import Tokens
from brgpu.detection.training.data import DetectorDataModule
from brgpu.detection.training.targets import Targets
from brgpu.features.batches import chunks

_SORTED = 4  # batches drawn at once, so that each can hold images of one shape
_VISIBLE = 0.3  # of a box's area; with less in the window it is ignored
_RARE = 0.1  # a class in a smaller share of the images has them drawn more often
_WINDOW = 40  # tokens; wider only if the objects are
_ZOOM = 1.4  # the most that an image is shrunk by; it is enlarged a little less
_ZOOMED = 0.6  # the share of windows that is zoomed
_BACKGROUND = 0.4  # the share of windows that comes from background photos, if there are any
_MARGIN = 3  # tokens between the centre of the object in focus and the window's edge


@dataclass
class Crops:
    """B windows with up to M boxes each, padded with empty ones.

    Attributes:
        tokens: (B, H, W, D), zero outside the image.
        ignored: (B, H, W) mask of the tokens in a background photo that look like a class.
        boxes: (B, M, 4) xyxy, in working pixels.
        classes: (B, M) class numbers.
        counted: (B, M) whether a box is an object that is not to be ignored.
    """

    tokens: Tensor
    ignored: Tensor
    boxes: Tensor
    classes: Tensor
    counted: Tensor


class _Sample(NamedTuple):
    """A whole image: its (H, W, D) tokens, the (H, W) mask of those to ignore, and its boxes."""

    tokens: Tensor
    ignored: Tensor
    targets: Targets


def _zoom(sample: _Sample, rng: random.Random) -> _Sample:
    """Resize an image by a random factor, which differs a little between the axes."""
    zoom = _ZOOM ** rng.uniform(-1, 0.8)
    before = sample.ignored.shape
    after = [max(2, round(side * zoom * rng.uniform(0.9, 1.1))) for side in before]
    boxes = sample.targets.boxes * (torch.tensor(after) / torch.tensor(before)).flip(0).tile(2)
    channels_last = sample.tokens.contiguous()[None].permute(0, 3, 1, 2).float()
    tokens = F.interpolate(channels_last, after, mode="bilinear")[0].permute(1, 2, 0)
    ignored = F.interpolate(sample.ignored[None, None].float(), after)[0, 0]
    return _Sample(tokens, ignored, replace(sample.targets, boxes=boxes))


def _window_start(length: int, window: int, focus: float | None, rng: random.Random) -> int:
    """Choose where a `window` starts along an axis of this `length`, all in tokens.

    It keeps the point `focus` in view. If it is longer than the image, the start is negative.
    """
    start = rng.randint(min(0, length - window), max(0, length - window))
    if focus is None or length <= window:
        return start
    earliest = round(focus) - window + _MARGIN
    latest = min(max(0, round(focus) - _MARGIN), length - window)
    return min(max(start, earliest), latest)


def _crop(sample: _Sample, tokens: Tensor, ignored: Tensor, rng: random.Random) -> Targets:
    """Fill a window's `tokens` and `ignored` from a random part of `sample`; return its boxes."""
    if rng.random() < _ZOOMED:
        sample = _zoom(sample, rng)
    targets = sample.targets
    focus_x = focus_y = None
    if len(targets):
        x0, y0, x1, y1 = targets.boxes[rng.randrange(len(targets))].tolist()
        focus_x = (x0 + x1) / 2 / Tokens.step
        focus_y = (y0 + y1) / 2 / Tokens.step
    height, width = sample.ignored.shape
    rows, columns = ignored.shape
    top = _window_start(height, rows, focus_y, rng)
    left = _window_start(width, columns, focus_x, rng)

    in_image = slice(max(0, top), top + rows), slice(max(0, left), left + columns)
    in_window = slice(max(0, -top), height - top), slice(max(0, -left), width - left)
    tokens[in_window] = sample.tokens[in_image]
    ignored[in_window] = sample.ignored[in_image]

    moved = targets.boxes - Tokens.step * torch.tensor([left, top, left, top])
    boxes = clip_boxes(moved, Tokens.step * torch.tensor([columns, rows]))
    visible = box_area(boxes)
    counted = targets.counted & (visible >= _VISIBLE * box_area(moved))
    return Targets(boxes, targets.classes, counted)[visible > 0]


class Cropper:
    """Draws batches of windows.

    Args:
        data: It holds the tokens and the boxes.
        images: The numbers of the images to draw from.
        background: Photos without boxes: each one's (D, H, W) tokens, and an (H, W) mask of the
            tokens to ignore.
        flips: Whether to draw mirror images too.
    """

    def __init__(
        self,
        data: DetectorDataModule,
        images: Sequence[int],
        background: Sequence[tuple[Tensor, Tensor]],
        flips: bool,
    ) -> None:
        self._data = data
        self._images = images
        self._background = background
        self._flips = flips
        names = [set(data.data.entries[i].names) for i in images]
        counts = Counter(name for present in names for name in present)
        # This is the repeat-factor sampling of LVIS (Gupta, Dollar and Girshick, 2019).
        shortfall = {name: _RARE * len(images) / count for name, count in counts.items()}
        rarity = [max([1, *(shortfall[name] for name in present)]) ** 0.5 for present in names]
        self._cumulative_weights = list(accumulate(rarity))
        boxes = torch.cat([data.targets(i).boxes for i in images])
        longest = (boxes[:, 2:] - boxes[:, :2]).amax(1)[:100_000].quantile(0.97) / Tokens.step
        self._window = max(_WINDOW, round(1.2 * float(longest)))

    def _draw(self, rng: random.Random) -> _Sample:
        if self._background and rng.random() < _BACKGROUND:
            tokens, ignored = rng.choice(self._background)
            return _Sample(tokens.permute(1, 2, 0), ignored, Targets.empty())
        image = rng.choices(self._images, cum_weights=self._cumulative_weights)[0]
        mirror = rng.randrange(1 + self._flips)
        tokens = self._data.maps(image)[mirror].permute(1, 2, 0)
        ignored = tokens.new_zeros(tokens.shape[:2])
        return _Sample(tokens, ignored, self._data.targets(image, mirror))

    def _window_side(self, batch: Sequence[_Sample], axis: int) -> int:
        """Return a multiple of four tokens that suits the median image."""
        side = median(sample.tokens.shape[axis] for sample in batch)
        return 4 * max(1, round(min(side, self._window) / 4))

    def _crop_batch(
        self, batch: Sequence[_Sample], dtype: torch.dtype, rng: random.Random
    ) -> Crops:
        shape = len(batch), self._window_side(batch, 0), self._window_side(batch, 1)
        tokens = torch.zeros(*shape, batch[0].tokens.shape[2], dtype=dtype)
        ignored = torch.zeros(shape, dtype=torch.bool)
        found = [_crop(sample, tokens[i], ignored[i], rng) for i, sample in enumerate(batch)]
        targets = Targets.padded(found, least=1)
        return Crops(tokens, ignored, targets.boxes, targets.classes, targets.counted)

    def batches(self, count: int, size: int, seed: str, dtype: torch.dtype) -> Iterator[Crops]:
        """Yield `count` batches of `size` windows, with tokens of this `dtype`."""
        rng = random.Random(seed)
        for group in chunks(range(count), _SORTED):
            samples = [self._draw(rng) for _ in range(size * len(group))]
            samples.sort(key=lambda sample: sample.tokens.shape[0] / sample.tokens.shape[1])
            for batch in rng.sample(list(chunks(samples, size)), len(group)):
                yield self._crop_batch(batch, dtype, rng)
