"""The ranking function f, for all classes at once, in a batch of images."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.boxes import xyxy_to_cxcywh
from brgpu.detection.neural.evidence import Evidence
from brgpu.detection.neural.network import CELLS, Network
from brgpu.detection.overlap import union_box
from brgpu.detection.partition import Partition
from brgpu.detection.refine import box_offsets, shift_boxes
from brgpu.detection.tokens import Tokens

_SILENT = -8.0  # the logit of a class that nothing in a set voted for
_TICKS = (-0.2, 0, 0.25, 0.5, 0.75, 1, 1.2)


@dataclass
class Verdict:
    """On N sets."""

    logits: Tensor  #: (N, classes): that the set holds an object's box
    prior: Tensor  #: (N, classes): the same, by the best vote in it alone
    boxes: Tensor  #: (N, 4): for a leaf, that box
    start: Tensor  #: (N, 4): the box that was looked at
    voted: Tensor  #: (N, K): which of its image's votes a set holds


class Scene:
    """Scores a set from the best vote among its boxes, and from the features that it covers.

    Args:
        pooled: (B, H, W, C), zero outside each image.
        spaces: (B, 5), as `Partition` takes them.
    """

    def __init__(
        self,
        network: Network,
        partition: Partition,
        pooled: Tensor,
        evidence: Evidence,
        spaces: Tensor,
    ) -> None:
        self.network, self.partition = network, partition
        self.evidence, self.spaces = evidence, spaces
        self._table = F.pad(pooled.float().cumsum(1).cumsum(2), (0, 0, 1, 0, 1, 0))
        self._ticks = spaces.new_tensor(_TICKS)
        self.points = self.place(evidence.boxes)

    def place(self, boxes: Tensor) -> Tensor:
        """(B, n, 4) boxes as legal points. A whole image is kept off the first split."""
        boxes = torch.cat([boxes[..., :2], boxes[..., 2:].lerp(boxes[..., :2], 0.003)], 2)
        return self.partition.nearest_legal(boxes, self.spaces[:, None])

    def _cells(self, images: Tensor, boxes: Tensor) -> Tensor:
        """(N, 36 C) means. A summed-area table, read between its entries, splits tokens exactly."""
        _, rows, columns, channels = self._table.shape
        low, high = (boxes / Tokens.step)[..., None].chunk(2, 1)
        lines = low + (high - low) * self._ticks  # (N, 2, 7)
        widths = lines.diff().clamp(min=0.05)
        last = lines.new_tensor([[columns - 1], [rows - 1]])
        lines = lines.clamp(0 * last, last)
        before = lines.floor().clamp(max=last - 1)
        x, y = torch.stack([before, before + 1], 3).long().unbind(1)  # (N, 7, 2)
        wx, wy = torch.stack([before + 1 - lines, lines - before], 3).unbind(1)
        at = (images[:, None, None] * rows + y)[:, :, None, :, None] * columns + x[:, None, :, None]
        sums = F.embedding_bag(
            at.view(-1, 4),
            self._table.view(-1, channels),
            mode="sum",
            per_sample_weights=(wy[:, :, None, :, None] * wx[:, None, :, None]).view(-1, 4),
        ).view(len(boxes), CELLS + 1, CELLS + 1, channels)
        areas = widths[:, 1, :, None] * widths[:, 0, None]
        return (sums.diff(dim=1).diff(dim=2) / areas[..., None]).flatten(1)

    def judge(self, images: Tensor, sets: Tensor, leaf: Tensor) -> Verdict:
        """One call for each of N sets, in these (N,) images."""
        votes, size = self.evidence, self.spaces[images, :2]
        logits = votes.logits[images]
        voted = self.partition.contains(sets[:, None], self.points[images]) & (logits > _SILENT)
        logits = logits.where(voted, _SILENT)
        prior = logits.new_full((len(sets), self.network.classes), _SILENT)
        prior.scatter_reduce_(1, votes.classes[images], logits, "amax")
        best, witness = logits.max(1)
        seen, hulls = (best > _SILENT)[:, None], self.partition.hull(sets)
        likeliest = votes.boxes[images, witness].where(seen, self.partition.middle_box(sets))
        start = likeliest.where(
            leaf[:, None], union_box(hulls).clamp(0 * size.tile(2), size.tile(2))
        )
        centre, sides = xyxy_to_cxcywh(start).clamp(min=1).chunk(2, 1)
        geometry = [
            (sides / (8 * Tokens.step)).log(),
            2 * centre / size - 1,
            (hulls[:, 4:6] - hulls[:, :2]) / sides,
            1 - hulls[:, 2:4] / hulls[:, 6:],
            box_offsets(torch.cat([centre - sides / 2, centre + sides / 2], 1), likeliest) / 2,
            torch.stack([leaf, seen[:, 0], best / 3, voted.sum(1).log1p()], 1),
        ]
        change, offsets = self.network.sets(
            self._cells(images, start), votes.hidden[images, witness] * seen, torch.cat(geometry, 1)
        )
        return Verdict(prior + change, prior, shift_boxes(start, offsets), start, voted)
