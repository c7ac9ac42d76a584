"""phi(set): the spatial pyramid of the words in a set's union box (Branch&Rank 4.1, 6.1)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.boxes import clip_boxes, xyxy_to_cxcywh
from brgpu.detection.overlap import union_box
from brgpu.detection.svm.settings import SvmSettings
from brgpu.detection.svm.words import STEP
from brgpu.kernels import box_histograms as op

_MODES = {"l2": op.COUNTS, "tf": op.SATURATED, "density": op.DENSITY, "root": op.ROOT}
_HALF_SATURATED = 16.0  # the paper's a = 7 is for 15,000 words an image; there are 35,000 here
_BINS = 8  # for each number that describes a set's geometry


class Grids(NamedTuple):
    """Where the features of N sets are to be read.

    Attributes:
        layout: (N, 2) place of each set's image in the integral histograms.
        lines: (N, 2, 7) x and y of the grid lines on its union box, in cells of the word map.
        geometry: (N, E) soft histograms of its shape and place, which need no reading.
    """

    layout: Tensor
    lines: Tensor
    geometry: Tensor


class Pyramid:
    """Describes sets in a batch of images, from their (layers, rows, columns) word `maps`.

    The paper's regions are 1 x 1, 2 x 2 and 4 x 4. The setting `context` adds a strip on each side
    of the box, and `geometry` adds soft histograms of the set's shape and place.

    Attributes:
        sizes: (images, 2) width and height, in the working pixels that sets are measured in.
    """

    def __init__(self, maps: list[Tensor], settings: SvmSettings) -> None:
        self.settings = settings
        device = maps[0].device
        self._tables, self._layout = op.integral_histograms(maps, settings.words)
        cells = [(words.shape[2], words.shape[1]) for words in maps]
        self.sizes = STEP * torch.tensor(cells, device=device).float()
        # A region is its left, top, right and bottom grid line. Lines 1 to 5 divide the box, and
        # lines 0 and 6 bound its context. A share is a region's weight: in the box, its area.
        regions = [
            (x, y, x + n, y + n) for n in (4, 2, 1) for y in range(1, 5, n) for x in range(1, 5, n)
        ]
        shares = [((x1 - x0) / 4) ** 2 for x0, _, x1, _ in regions]
        if settings.context:
            regions += [(0, 1, 1, 5), (5, 1, 6, 5), (1, 0, 5, 1), (1, 5, 5, 6)]
            shares += [1 / 8] * 4
        self._mode = _MODES[settings.normalisation]
        weights = torch.tensor(shares) / (sum(shares) * len(maps[0]))  # densities sum to 1
        if self._mode == op.COUNTS:
            weights.fill_(1)
        elif self._mode == op.SATURATED:
            weights.fill_(_HALF_SATURATED)
        self._regions = torch.tensor(regions, dtype=torch.int32, device=device)
        self._weights = weights.to(device)
        ticks = [-settings.context, 0, 0.25, 0.5, 0.75, 1, 1 + settings.context]
        self._ticks = torch.tensor(ticks, device=device)

    def _geometry(self, hulls: Tensor, boxes: Tensor, image: Tensor) -> Tensor:
        """Return soft histograms of nine numbers, scaled to [0, 1], that describe each set."""
        if not self.settings.geometry:
            return boxes[:, :0]
        centre, size = xyxy_to_cxcywh(boxes).chunk(2, 1)
        aspect = (size[:, :1] / size[:, 1:]).log() / 3 + 0.5
        values = [
            centre / image,
            1 + (size / image).log() / 3,
            aspect,
            hulls[:, 2:4] / size,
            hulls[:, 6:] / size,
        ]
        scaled = torch.cat(values, 1).clamp(0, 1) * (_BINS - 1)
        nearness = 1 - (scaled[..., None] - torch.arange(_BINS, device=boxes.device)).abs()
        masses = nearness.clamp_(min=0).flatten(1) * (self.settings.geometry**2 / scaled.shape[1])
        return masses.sqrt_() if self._mode == op.ROOT else masses

    def locate(self, images: Tensor, hulls: Tensor) -> Grids:
        """Do the cheap part of `describe`. `read` does the rest, for any rows of the result."""
        image = self.sizes[images]
        boxes = clip_boxes(union_box(hulls), image)
        lines = boxes[:, :2, None] + (boxes[:, 2:] - boxes[:, :2])[..., None] * self._ticks
        lines = torch.minimum(lines.clamp_(min=0), image[..., None]).div_(STEP).round_().int()
        return Grids(self._layout[images], lines, self._geometry(hulls, boxes, image))

    def read(self, layout: Tensor, lines: Tensor, geometry: Tensor) -> Tensor:
        """Return (N, F) non-negative float32 features, for the fields of `Grids`."""
        x = op.box_histograms(
            self._tables, layout, lines, self._regions, self._weights, self._mode, geometry
        )
        return F.normalize(x, dim=1, out=x) if self._mode == op.COUNTS else x

    def describe(self, images: Tensor, hulls: Tensor) -> Tensor:
        """Return the (N, F) features of (N, 8) sets in centre and size, in these (N,) images."""
        return self.read(*self.locate(images, hulls))
