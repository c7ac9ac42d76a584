"""Training batches: windows on the cached tokens, at other scales. The backbone never reruns."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.detection.tokens import Tokens
from brgpu.detection.training.data import DetectorDataModule
from brgpu.detection.training.targets import Targets
from brgpu.features.batches import chunks

_SORTED = 4  # batches drawn at once, so that each can hold images of one shape
_VISIBLE = 0.3  # of a box's area; with less in the window it is ignored
_RARE = 0.1  # a class in a smaller share of the images has them drawn more often
_WINDOW = 40  # tokens; wider only if the objects are
_ZOOM = 1.4


@dataclass
class Crops:
    """B windows with up to M boxes each, padded with empty ones."""

    tokens: Tensor  #: (B, H, W, D), zero outside the image
    unsure: Tensor  #: (B, H, W): in a background photo, tokens that look like a class
    boxes: Tensor  #: (B, M, 4) xyxy, in working pixels
    classes: Tensor  #: (B, M)
    counted: Tensor  #: (B, M): whether a box is an object that is not to be ignored


class Cropper:
    """Draws batches from these `images` of `data`, and from its `background`, with its masks."""

    def __init__(
        self,
        data: DetectorDataModule,
        images: Sequence[int],
        background: Sequence[tuple[Tensor, Tensor]],
        flips: bool,
    ) -> None:
        self._data, self._images, self._background, self._flips = data, images, background, flips
        names = [set(data.data.entries[i].names) for i in images]
        counts = Counter(name for own in names for name in own)
        rarity = [
            max([1, *(_RARE * len(images) / counts[name] for name in own)]) ** 0.5 for own in names
        ]
        self._weights = list(accumulate(rarity))
        boxes = torch.cat([data.targets(i).boxes for i in images])
        longest = (boxes[:, 2:] - boxes[:, :2]).amax(1)[:100_000].quantile(0.97) / Tokens.step
        self._window = max(_WINDOW, round(1.2 * float(longest)))

    def _draw(self, rng: random.Random) -> tuple[Tensor, Tensor, Targets]:
        """A view's (D, H, W) tokens, its mask, and its boxes."""
        if self._background and rng.random() < 0.4:
            return *rng.choice(self._background), Targets.empty()
        image = rng.choices(self._images, cum_weights=self._weights)[0]
        mirror = rng.randrange(1 + self._flips)
        tokens = self._data.maps(image)[mirror]
        return tokens, tokens.new_zeros(tokens.shape[1:]), self._data.targets(image, mirror)

    def _crop(
        self, view: tuple[Tensor, Tensor, Targets], out: Tensor, mask: Tensor, rng: random.Random
    ) -> Targets:
        """Fill the window `out` and its `mask`, and return the boxes in it."""
        tokens, unsure, targets = view
        tokens = tokens.permute(1, 2, 0).contiguous()
        boxes = targets.boxes.clone()
        if rng.random() < 0.6:
            zoom = _ZOOM ** rng.uniform(-1, 0.8)
            shape = [max(2, round(n * zoom * rng.uniform(0.9, 1.1))) for n in unsure.shape]
            boxes *= (torch.tensor(shape) / torch.tensor(unsure.shape)).flip(0).tile(2)
            wide = tokens[None].permute(0, 3, 1, 2).float()
            tokens = F.interpolate(wide, shape, mode="bilinear")[0].permute(1, 2, 0)
            unsure = F.interpolate(unsure[None, None].float(), shape)[0, 0]
        focus = boxes[rng.randrange(len(boxes))].tolist() if len(boxes) else None
        source, target, shift = [], [], []
        for axis, (have, room) in enumerate(zip(unsure.shape, mask.shape, strict=True)):
            first = rng.randint(min(0, have - room), max(0, have - room))
            if focus and have > room:  # keep one object's centre in view
                middle = round((focus[1 - axis] + focus[3 - axis]) / 2 / Tokens.step)
                first = min(max(first, middle - room + 3), max(0, middle - 3), have - room)
            source.append(slice(max(0, first), min(have, first + room)))
            target.append(slice(source[-1].start - first, source[-1].stop - first))
            shift.append(first * Tokens.step)
        out[tuple(target)], mask[tuple(target)] = tokens[tuple(source)], unsure[tuple(source)]
        moved = boxes - torch.tensor(shift[::-1] * 2)
        limit = Tokens.step * torch.tensor(mask.shape[::-1] * 2)
        boxes = moved.clamp(0 * limit, limit)
        visible, whole = ((v[:, 2:4] - v[:, :2]).prod(1) for v in (boxes, moved))
        counted = targets.counted & (visible >= _VISIBLE * whole)
        return Targets(boxes, targets.classes, counted)[visible > 0]

    def batches(self, count: int, size: int, seed: str, dtype: torch.dtype) -> Iterator[Crops]:
        """`count` batches of `size` windows."""
        rng = random.Random(seed)
        for group in chunks(range(count), _SORTED):
            views = [self._draw(rng) for _ in range(size * len(group))]
            views.sort(key=lambda view: view[1].shape[0] / view[1].shape[1])
            for batch in rng.sample(list(chunks(views, size)), len(group)):
                sides = (median(view[1].shape[axis] for view in batch) for axis in (0, 1))
                shape = [4 * max(1, round(min(side, self._window) / 4)) for side in sides]
                tokens = torch.zeros(size, *shape, len(batch[0][0]), dtype=dtype)
                unsure = torch.zeros(size, *shape, dtype=torch.bool)
                found = [self._crop(*part, rng) for part in zip(batch, tokens, unsure, strict=True)]
                targets = Targets.padded(found, least=1)
                yield Crops(tokens, unsure, targets.boxes, targets.classes, targets.counted)
