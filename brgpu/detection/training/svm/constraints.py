"""The constraints of eq. 9, and how they are generated (Branch&Rank section 4.4)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from brgpu.detection.overlap import max_overlap
from brgpu.detection.partition import descend
from brgpu.detection.refine import box_offsets, shift_boxes
from brgpu.detection.search import search
from brgpu.detection.svm.pyramid import Pyramid
from brgpu.detection.svm.ranking import SvmRanking, groups
from brgpu.detection.svm.settings import SvmSettings
from brgpu.svm.dual import Margins

_VIOLATED = 0.03  # smaller violations are not worth a constraint
_PER_LANE = 2  # new constraints for each lane and task: the worst
_LIKELY = -0.5  # in an unlabelled image, a detection that scores more may be an object
_JITTER = 0.15  # of a box's size, for the leaves that refinement learns from


@dataclass
class Truth:
    """What is in each of L lanes, in working pixels, padded to M boxes with empty ones."""

    images: Tensor  #: (L,) image numbers in the batch
    classes: Tensor  #: (L,)
    boxes: Tensor  #: (L, M, 4)
    counted: Tensor  #: (L, M) whether the box is a real object that is not to be ignored
    taught: Tensor  #: (L, M) whether its path is to give positive constraints
    unboxed: Tensor  #: (L,) how many objects without a box it may hold; 0 if its image is labelled


@dataclass
class Constraints:
    """n sets of one class and task: f >= 1 for a positive, and f <= 1 - Delta = maxOL otherwise."""

    x: Tensor  #: (n, F) bfloat16
    positive: Tensor
    overlap: Tensor
    dual: Tensor  #: each one's weight in the last solution

    @classmethod
    def join(cls, parts: Sequence["Constraints"]) -> "Constraints":
        """All of `parts`, in order."""
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, rows: Tensor) -> "Constraints":
        return Constraints(*(value[rows] for value in vars(self).values()))

    def to(self, device: torch.device | str) -> "Constraints":
        """The same on `device`."""
        return Constraints(*(value.to(device) for value in vars(self).values()))

    def margins(self, settings: SvmSettings) -> Margins:
        """Eq. 9 minimises |w|^2 + C sum slack, which is twice the usual objective at C / 2."""
        cost = settings.c / 2 * torch.where(self.positive, 1.0, settings.negative_c)
        return Margins(self.positive, self.overlap.masked_fill(self.positive, 1), cost)


class Miner:
    """Finds constraints in one batch of images."""

    def __init__(self, ranking: SvmRanking, pyramid: Pyramid, truth: Truth) -> None:
        self.ranking, self.pyramid, self.truth = ranking, pyramid, truth
        self.partition = ranking.settings.partition
        self.spaces = ranking.spaces(pyramid.sizes[truth.images], truth.classes)
        self.points = self.partition.nearest_legal(truth.boxes, self.spaces[:, None])

    def _judge(self, lanes: Tensor, sets: Tensor) -> tuple[Tensor, Tensor]:
        """maxOL (eq. 6), and whether a set may be a negative.

        It may not if it holds an object, or overlaps one that is to be ignored.
        """
        row, box = (self.truth.boxes[lanes, :, 2] > 0).nonzero().unbind(1)
        lanes, pairs = lanes[row], sets[row]
        overlap = max_overlap(self.partition.hull(pairs), self.truth.boxes[lanes, box])
        holds = self.partition.contains(pairs, self.points[lanes, box])
        barred = holds | ((overlap > 0.5) & ~self.truth.counted[lanes, box])
        zeros = sets.new_zeros(len(sets))
        best = zeros.scatter_reduce(0, row, overlap.masked_fill(holds, 1), "amax")
        return best, zeros.scatter_add(0, row, barred.float()) == 0

    def _constraints(
        self, lanes: Tensor, sets: Tensor, keys: Tensor, positive: Tensor, overlap: Tensor
    ) -> dict[int, Constraints]:
        keys, order = keys.sort(stable=True)
        found = {}
        for key, rows in groups(keys, max(1, len(keys))):
            take = order[rows]
            x = self.pyramid.describe(
                self.truth.images[lanes[take]], self.partition.hull(sets[take])
            )
            found[key] = Constraints(x.bfloat16(), positive[take], overlap[take], 0 * overlap[take])
        return found

    def paths(self, generator: torch.Generator) -> dict[int, Constraints]:
        """The sets on the way to each taught box, and a third of their empty siblings."""
        lanes, box = self.truth.taught.nonzero().unbind(1)
        owners, sets, leaf, on_path = descend(
            self.partition, self.points[lanes, box], self.spaces[lanes]
        )
        lanes = lanes[owners]
        overlap, negative = self._judge(lanes, sets)
        drawn = torch.rand(len(sets), generator=generator).to(sets.device) < 1 / 3
        # Near the root, the paths to an image's objects share sets, which count once.
        rows = (on_path | (negative & drawn)).nonzero()[:, 0]
        distinct, which = torch.column_stack([lanes, sets])[rows].unique(dim=0, return_inverse=True)
        rows = rows.new_zeros(len(distinct)).scatter_reduce(0, which, rows, "amax")
        keys = self.ranking.keys(self.truth.classes[lanes[rows]], sets[rows], leaf[rows])
        return self._constraints(lanes[rows], sets[rows], keys, on_path[rows], overlap[rows])

    def near_leaves(self, generator: torch.Generator) -> dict[int, tuple[Tensor, Tensor]]:
        """By class: the features of leaves near the taught boxes, and their offsets to them."""
        lanes, box = self.truth.taught.nonzero().repeat(2, 1).unbind(1)
        boxes, spaces = self.truth.boxes[lanes, box], self.spaces[lanes]
        noise = _JITTER * torch.randn(boxes.shape, generator=generator).to(boxes.device)
        points = self.partition.nearest_legal(shift_boxes(boxes, noise), spaces)
        owners, sets, leaf, on_path = descend(self.partition, points, spaces)
        owners, sets = owners[leaf & on_path], sets[leaf & on_path]
        x = self.pyramid.describe(
            self.truth.images[lanes[owners]], self.partition.hull(sets)
        ).bfloat16()
        offsets = box_offsets(self.partition.middle_box(sets), boxes[owners]).clamp(-1, 1)
        classes = self.truth.classes[lanes[owners]]
        return {c: (x[classes == c], offsets[classes == c]) for c in classes.unique().tolist()}

    def _ignore_likely_objects(self) -> None:
        """In unlabelled images, give the ranker's first detections boxes that are to be ignored."""

        truth = self.truth
        lanes = truth.unboxed.nonzero()[:, 0]
        if not len(lanes):
            return
        score = self.ranking.scorer(self.pyramid, truth.images[lanes], truth.classes[lanes])
        limits = replace(self.ranking.settings.limits, stop=_LIKELY)
        leaves = search(self.partition, self.spaces[lanes], score, limits)
        owners = lanes[leaves.lanes]
        found = self.partition.middle_box(leaves.sets)
        by_lane = [found[owners == lane][:most] for lane, most in enumerate(truth.unboxed.tolist())]
        boxes = pad_sequence(by_lane, batch_first=True)
        flags = truth.counted.new_zeros(boxes.shape[:2])
        self.truth = replace(
            truth,
            boxes=torch.cat([truth.boxes, boxes], 1),
            counted=torch.cat([truth.counted, flags], 1),
            taught=torch.cat([truth.taught, flags], 1),
        )
        self.points = self.partition.nearest_legal(self.truth.boxes, self.spaces[:, None])

    def violations(self) -> dict[int, Constraints]:
        """Search with the loss-augmented score f + Delta, and keep the negatives above 1."""
        self._ignore_likely_objects()
        score = self.ranking.scorer(self.pyramid, self.truth.images, self.truth.classes)
        seen = []

        def augmented(lanes: Tensor, sets: Tensor, leaf: Tensor) -> Tensor:
            overlap, negative = self._judge(lanes, sets)
            value = score(lanes, sets, leaf) + 1 - overlap
            bad = negative & (value > 1 + _VIOLATED)
            seen.append([v[bad] for v in (lanes, sets, leaf, overlap, value)])
            return value

        # An empty set far from any object has Delta = 1, so this goes as deep as a real search.
        limits = self.ranking.settings.limits
        limits = replace(limits, stop=min(limits.stop, 0) + 1, calls=max(4, limits.calls // 2))
        search(self.partition, self.spaces, augmented, limits)
        lanes, sets, leaf, overlap, value = map(torch.cat, zip(*seen, strict=True))
        keys = self.ranking.keys(self.truth.classes[lanes], sets, leaf)
        order = value.argsort(descending=True, stable=True)
        group, by_group = (keys * len(self.spaces) + lanes)[order].sort(stable=True)
        rank = torch.arange(len(group), device=group.device) - torch.searchsorted(group, group)
        rows = order[by_group][rank < _PER_LANE]
        return self._constraints(
            lanes[rows], sets[rows], keys[rows], overlap[rows] < 0, overlap[rows]
        )
