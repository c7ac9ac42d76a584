"""The constraints of eq. 9, and how they are generated (Branch&Rank section 4.4)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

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
_PER_LANE = 2  # how many of the worst violations each lane and task adds
_LIKELY = -0.5  # in an unlabelled image, a detection that scores more may be an object
_JITTER = 0.15  # of a box's size, for the leaves that refinement learns from


@dataclass
class Truth:
    """What is in each of L lanes, padded to M boxes with empty ones. A lane is an image and class.

    Attributes:
        images: (L,) image numbers in the batch.
        classes: (L,) class numbers.
        boxes: (L, M, 4) xyxy, in working pixels.
        counted: (L, M) whether the box is a real object that is not to be ignored.
        taught: (L, M) whether the sets on the way to it are to give positive constraints.
        unboxed: (L,) how many objects without a box the lane may hold; 0 in a labelled image.
    """

    images: Tensor
    classes: Tensor
    boxes: Tensor
    counted: Tensor
    taught: Tensor
    unboxed: Tensor


@dataclass
class Constraints:
    """n sets of one class and task: f >= 1 for a positive, and f <= 1 - Delta = maxOL otherwise.

    Attributes:
        x: (n, F) bfloat16 features.
        positive: (n,) whether the set holds an object's box.
        overlap: (n,) maxOL with the objects.
        dual: (n,) weight of each constraint in the last solution.
    """

    x: Tensor
    positive: Tensor
    overlap: Tensor
    dual: Tensor

    @classmethod
    def join(cls, parts: Sequence["Constraints"]) -> "Constraints":
        """Concatenate `parts`."""
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, rows: Tensor) -> "Constraints":
        return Constraints(*(value[rows] for value in vars(self).values()))

    def to(self, device: torch.device | str) -> "Constraints":
        """Return a copy on `device`."""
        return Constraints(*(value.to(device) for value in vars(self).values()))

    def margins(self, settings: SvmSettings) -> Margins:
        """Return what the SVM is asked to do.

        Eq. 9 minimises |w|^2 + C sum slack, which is twice the usual objective at C / 2.
        """
        cost = settings.c / 2 * torch.where(self.positive, 1.0, settings.negative_c)
        return Margins(self.positive, self.overlap.masked_fill(self.positive, 1), cost)


class _Violations(NamedTuple):
    """N sets that should be negatives, with their maxOL and their loss-augmented score."""

    lanes: Tensor
    sets: Tensor
    leaf: Tensor
    overlap: Tensor
    score: Tensor


def _best_of_each_group(scores: Tensor, labels: Tensor, count: int) -> Tensor:
    """Return the rows of the `count` highest (N,) `scores` in each group of equal `labels`."""
    by_score = scores.argsort(descending=True, stable=True)
    labels, by_group = labels[by_score].sort(stable=True)
    rank = torch.arange(len(labels), device=labels.device) - torch.searchsorted(labels, labels)
    return by_score[by_group][rank < count]


class Miner:
    """Finds constraints in one batch of images. It returns them by the key of class and task."""

    def __init__(self, ranking: SvmRanking, pyramid: Pyramid, truth: Truth) -> None:
        self.ranking = ranking
        self.pyramid = pyramid
        self.truth = truth
        self.partition = ranking.settings.partition
        self.spaces = ranking.spaces(pyramid.sizes[truth.images], truth.classes)
        self.points = self.partition.nearest_legal(truth.boxes, self.spaces[:, None])

    def _compare_with_truth(self, lanes: Tensor, sets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each set's maxOL (eq. 6), and whether it may be a negative.

        It may not if it holds an object, or overlaps one that is to be ignored.
        """
        # Pair each set with every box of its lane that is not padding.
        row, box = (self.truth.boxes[lanes, :, 2] > 0).nonzero().unbind(1)
        lane = lanes[row]
        paired_sets = sets[row]
        overlap = max_overlap(self.partition.hull(paired_sets), self.truth.boxes[lane, box])
        holds = self.partition.contains(paired_sets, self.points[lane, box])
        barred = holds | ((overlap > 0.5) & ~self.truth.counted[lane, box])
        zeros = sets.new_zeros(len(sets))
        best = zeros.scatter_reduce(0, row, overlap.masked_fill(holds, 1), "amax")
        negative = zeros.scatter_add(0, row, barred.float()) == 0
        return best, negative

    def _features(self, lanes: Tensor, sets: Tensor) -> Tensor:
        return self.pyramid.describe(self.truth.images[lanes], self.partition.hull(sets)).bfloat16()

    def _constraints(
        self, lanes: Tensor, sets: Tensor, keys: Tensor, positive: Tensor, overlap: Tensor
    ) -> dict[int, Constraints]:
        """Describe N sets, and group them by their (N,) `keys`."""
        keys, order = keys.sort(stable=True)
        found = {}
        for key, span in groups(keys, max(1, len(keys))):
            rows = order[span]
            x = self._features(lanes[rows], sets[rows])
            dual = torch.zeros_like(overlap[rows])
            found[key] = Constraints(x, positive[rows], overlap[rows], dual)
        return found

    def paths(self, generator: torch.Generator) -> dict[int, Constraints]:
        """Return the sets on the way to each taught box, and a third of their empty siblings."""
        lanes, box = self.truth.taught.nonzero().unbind(1)
        descent = descend(self.partition, self.points[lanes, box], self.spaces[lanes])
        lanes = lanes[descent.goals]
        sets = descent.sets
        overlap, negative = self._compare_with_truth(lanes, sets)
        drawn = torch.rand(len(sets), generator=generator).to(sets.device) < 1 / 3
        # Near the root, the paths to an image's objects share sets, which count once.
        rows = (descent.on_path | (negative & drawn)).nonzero()[:, 0]
        unique, which = torch.column_stack([lanes, sets])[rows].unique(dim=0, return_inverse=True)
        rows = rows.new_zeros(len(unique)).scatter_reduce(0, which, rows, "amax")
        keys = self.ranking.keys(self.truth.classes[lanes[rows]], sets[rows], descent.leaf[rows])
        positive = descent.on_path[rows]
        return self._constraints(lanes[rows], sets[rows], keys, positive, overlap[rows])

    def near_leaves(self, generator: torch.Generator) -> dict[int, tuple[Tensor, Tensor]]:
        """Return by class the features of leaves near the taught boxes, and the offsets to them."""
        lanes, box = self.truth.taught.nonzero().repeat(2, 1).unbind(1)
        boxes = self.truth.boxes[lanes, box]
        spaces = self.spaces[lanes]
        noise = _JITTER * torch.randn(boxes.shape, generator=generator).to(boxes.device)
        points = self.partition.nearest_legal(shift_boxes(boxes, noise), spaces)
        descent = descend(self.partition, points, spaces)
        reached = descent.leaf & descent.on_path
        goals = descent.goals[reached]
        sets = descent.sets[reached]
        x = self._features(lanes[goals], sets)
        offsets = box_offsets(self.partition.middle_box(sets), boxes[goals]).clamp(-1, 1)
        classes = self.truth.classes[lanes[goals]]
        return {c: (x[classes == c], offsets[classes == c]) for c in classes.unique().tolist()}

    def _ignore_likely_objects(self) -> None:
        """In unlabelled images, add the ranker's first detections as boxes to be ignored."""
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
        neither = truth.counted.new_zeros(boxes.shape[:2])
        self.truth = replace(
            truth,
            boxes=torch.cat([truth.boxes, boxes], 1),
            counted=torch.cat([truth.counted, neither], 1),
            taught=torch.cat([truth.taught, neither], 1),
        )
        self.points = self.partition.nearest_legal(self.truth.boxes, self.spaces[:, None])

    def violations(self) -> dict[int, Constraints]:
        """Search with the loss-augmented score f + Delta, and keep the negatives above 1."""
        self._ignore_likely_objects()
        score = self.ranking.scorer(self.pyramid, self.truth.images, self.truth.classes)
        met = []

        def augmented(lanes: Tensor, sets: Tensor, leaf: Tensor) -> Tensor:
            overlap, negative = self._compare_with_truth(lanes, sets)
            value = score(lanes, sets, leaf) + 1 - overlap
            violated = negative & (value > 1 + _VIOLATED)
            met.append(_Violations(*(v[violated] for v in (lanes, sets, leaf, overlap, value))))
            return value

        # An empty set far from any object has Delta = 1, so this goes as deep as a real search.
        limits = self.ranking.settings.limits
        limits = replace(limits, stop=min(limits.stop, 0) + 1, calls=max(4, limits.calls // 2))
        search(self.partition, self.spaces, augmented, limits)
        found = _Violations(*map(torch.cat, zip(*met, strict=True)))
        keys = self.ranking.keys(self.truth.classes[found.lanes], found.sets, found.leaf)
        rows = _best_of_each_group(found.score, keys * len(self.spaces) + found.lanes, _PER_LANE)
        positive = torch.zeros_like(rows, dtype=torch.bool)
        return self._constraints(
            found.lanes[rows], found.sets[rows], keys[rows], positive, found.overlap[rows]
        )
