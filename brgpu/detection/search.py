"""Best-first search over sets of boxes (Branch&Rank, Algorithm 1), for many searches at once.

A *lane* is one search in one image, for one class or for several. A *call* is the scoring of one
set. The lanes' priority queues are rows of the same tensors, on the ranker's device, and each step
scores the new sets of all lanes in one batch. `partition.py` defines sets and spaces.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.boxes import nms
from brgpu.detection.overlap import min_overlap
from brgpu.detection.partition import Partition

#: The ranking function f. It takes (N,) lanes, (N, 8) sets and (N,) whether each is a leaf. It
#: returns (N,) scores, or (N, C) if a lane seeks C classes.
Score = Callable[[Tensor, Tensor, Tensor], Tensor]

OVERDRAFT = 16  # how many times its calls a lane may spend on confident sets
_SLIDE_BATCH = 2**15


@dataclass(frozen=True)
class Limits:
    """When a search stops, and what it suppresses.

    Attributes:
        calls: How many sets a lane may score. After that it only reports the leaves in its queue.
        stop: The paper's tau. A set that scores no higher is neither split nor reported.
        overlap: A set is suppressed if the IoU of every member with one detection is above this.
        penalty: What a suppressed set's score loses (footnote 1). By default the set is dropped.
        width: How many sets a lane splits in one step. Algorithm 1 splits one.
        sure: A set that scores at least this is still split once the lane has used its `calls`,
            up to `OVERDRAFT` times as many, so that a crowded image is searched to the end.
    """

    calls: int = 400
    stop: float = -math.inf
    overlap: float = 0.5
    penalty: float = math.inf
    width: int = 1
    sure: float = math.inf

    def budget(self, scores: Tensor) -> Tensor:
        """Return how many calls a lane may reach by splitting a set with each of these scores."""
        return torch.where(scores >= self.sure, OVERDRAFT * self.calls, self.calls)


@dataclass
class Leaves:
    """The N detections of all lanes, each lane's in the order found.

    Attributes:
        lanes: (N,) lane of each detection.
        sets: (N, 8) leaves.
        scores: (N,).
        found_after: (N,) calls that its lane had made when it was found.
        columns: (N,) which of its lane's C classes it is.
        calls: (lanes,) calls made in all.
        unfinished: (lanes,) best score of a set left unsplit for lack of calls, or minus infinity.
    """

    lanes: Tensor
    sets: Tensor
    scores: Tensor
    found_after: Tensor
    columns: Tensor
    calls: Tensor
    unfinished: Tensor


@dataclass
class SearchProblem:
    """The lanes that a ranker wants searched in a batch of images.

    Attributes:
        images: (lanes,) image number of each lane, ascending.
        spaces: (lanes, 5) search spaces.
        score: The ranking function.
        decode: Takes N leaves, and returns their (N,) classes and (N, 4) xyxy boxes, in the pixels
            of `spaces`.
    """

    images: Tensor
    spaces: Tensor
    score: Score
    decode: Callable[[Leaves], tuple[Tensor, Tensor]]


class _Found(NamedTuple):
    """The detections of one step, with the fields of `Leaves`."""

    lanes: Tensor
    sets: Tensor
    scores: Tensor
    found_after: Tensor
    columns: Tensor


class _Popped(NamedTuple):
    """The lanes and slots of the sets to split, and the lanes that have none yet but go on."""

    lanes: Tensor
    slots: Tensor
    retry: Tensor


def _widened(values: Tensor, length: int, fill: float) -> Tensor:
    """Return `values` with room for `length` along axis 1. It grows by doubling."""
    have = values.shape[1]
    if length <= have:
        return values
    more = values.new_full((len(values), max(length - have, have), *values.shape[2:]), fill)
    return torch.cat([values, more], 1)


def _allocate(counts: Tensor, lanes: Tensor) -> Tensor:
    """Return the next free slot for each of `lanes`, in which equal values are adjacent.

    `counts` holds how many slots each lane has used, and is updated.
    """
    growing, added = lanes.unique_consecutive(return_counts=True)
    before = (counts[growing] - added.cumsum(0) + added).repeat_interleave(added)
    counts[growing] += added
    return before + torch.arange(len(lanes), device=lanes.device)


class _Queues:
    """The priority queues of all lanes. Slot i of a lane holds the i-th set that it scored.

    A set's priority is its best score in any class. It leaves the queue by getting minus infinity.
    In the `lanes` that the methods take, equal values must be adjacent.
    """

    def __init__(self, partition: Partition, spaces: Tensor, score: Score, limits: Limits) -> None:
        self.partition = partition
        self.spaces = spaces
        self.score = score
        self.limits = limits
        # By lane.
        self.calls = spaces.new_zeros(len(spaces), dtype=torch.long)
        self.detected = torch.zeros_like(self.calls)
        self.unfinished = spaces.new_full((len(spaces),), -math.inf)
        # By lane and slot.
        self.sets = spaces.new_zeros(len(spaces), 64, 8)
        self.priority = spaces.new_full((len(spaces), 64), -math.inf)
        self.leaf = torch.zeros_like(self.priority, dtype=torch.bool)
        # By lane, slot and class, once the ranker has shown how many classes there are.
        self.scores = self.priority[..., None]
        self.penalised = self.leaf[..., None]
        # By lane and detection, padded with empty boxes.
        self.boxes = spaces.new_zeros(len(spaces), 1, 4)
        self.columns = self.calls.new_zeros(len(spaces), 1)
        none = self.calls[:0]
        self.found = [_Found(none, self.sets[:0, 0], self.priority[:0, 0], none, none)]
        lanes = torch.arange(len(spaces), device=spaces.device)
        self.expand(lanes, partition.root(spaces), roots=True)

    def _set_scores(self, lanes: Tensor, slots: Tensor, scores: Tensor) -> None:
        self.scores[lanes, slots] = scores
        self.priority[lanes, slots] = scores.amax(1)

    def _suppress(self, lanes: Tensor, slots: Tensor) -> None:
        """Penalise these sets, at most once, in the class of each detection that they overlap."""
        hulls = self.partition.hull(self.sets[lanes, slots])
        scores = self.scores[lanes, slots]
        over = min_overlap(hulls[:, None], self.boxes[lanes]) > self.limits.overlap
        hit = torch.zeros_like(scores).scatter_add_(1, self.columns[lanes], over.to(scores)) > 0
        hit &= ~self.penalised[lanes, slots]
        self._set_scores(lanes, slots, scores - torch.where(hit, self.limits.penalty, 0))
        self.penalised[lanes, slots] |= hit

    def _detect(self, lanes: Tensor, slots: Tensor) -> None:
        """Report each of these leaves in its best class. It stays queued for the other classes."""
        if not len(lanes):
            return
        sets = self.sets[lanes, slots]
        scores = self.scores[lanes, slots]
        best, columns = scores.max(1)
        self.found.append(_Found(lanes, sets, best, self.calls[lanes], columns))
        places = _allocate(self.detected, lanes)
        room = int(places.max()) + 1
        self.boxes = _widened(self.boxes, room, 0)
        self.columns = _widened(self.columns, room, 0)
        self.boxes[lanes, places] = self.partition.middle_box(sets)
        self.columns[lanes, places] = columns
        self._set_scores(lanes, slots, scores.scatter(1, columns[:, None], -math.inf))

    def _unrivalled(self, lanes: Tensor, slots: Tensor, leaves: Tensor) -> Tensor:
        """Narrow the (L, width) mask `leaves` to those that no better one of them may suppress."""
        sets = self.sets[lanes[:, None], slots]
        hulls = self.partition.hull(sets)
        boxes = self.partition.middle_box(sets)
        over = min_overlap(hulls[:, None], boxes[:, :, None]) > self.limits.overlap
        return leaves & ~(over & leaves[..., None]).triu(1).any(1)

    def pop(self, lanes: Tensor) -> _Popped:
        """Look at each lane's best sets: suppress some, report leaves, and pick sets to split."""
        queues = self.priority[lanes]
        width = min(self.limits.width, queues.shape[1])
        best, slots = queues.max(1, keepdim=True) if width == 1 else queues.topk(width)
        owners = lanes[:, None].expand_as(slots)
        alive = best > self.limits.stop
        self._suppress(owners[alive], slots[alive])
        unsuppressed = alive & (self.priority[owners, slots] == best)
        leaf = self.leaf[owners, slots]
        report = unsuppressed & leaf
        split = unsuppressed & ~leaf
        if width > 1:
            # A leaf waits while a better set is left to split, so that it suppresses in its turn.
            report &= split.cumsum(1) == 0
            busy = report.any(1)
            report[busy] = self._unrivalled(lanes[busy], slots[busy], report[busy])
        self._detect(owners[report], slots[report])

        budget = self.limits.budget(best)
        calls = self.calls[owners]
        # An earlier penalty may have taken a set below `sure`, and so out of the overdraft.
        unaffordable = split & (calls + self.partition.branches > budget)
        self.priority[owners, slots] -= torch.where(unaffordable, math.inf, 0)
        split &= calls + split.cumsum(1) * self.partition.branches <= budget
        return _Popped(owners[split], slots[split], retry=lanes[alive[:, 0] & ~split.any(1)])

    def expand(self, lanes: Tensor, sets: Tensor, *, roots: bool = False) -> None:
        """Split these sets, and score and queue their children."""
        children, nonempty = self.partition.split(sets, self.spaces[lanes])
        owners = lanes[:, None].expand_as(nonempty)[nonempty]
        children = children[nonempty]
        leaf = self.partition.is_leaf(children, self.spaces[owners])
        scores = self.score(owners, children, leaf)
        scores = scores[:, None] if scores.ndim == 1 else scores
        if roots:
            self.scores = self.scores.repeat(1, 1, scores.shape[1])
            self.penalised = self.penalised.repeat(1, 1, scores.shape[1])
        slots = _allocate(self.calls, owners)
        most_calls = int(self.calls.max())
        self._make_room(most_calls)
        self.sets[owners, slots] = children
        self.leaf[owners, slots] = leaf
        self._set_scores(owners, slots, scores.to(self.scores))
        if most_calls + self.partition.branches > self.limits.calls:
            self._drop_unaffordable(lanes)

    def _make_room(self, slots: int) -> None:
        self.sets = _widened(self.sets, slots, 0)
        self.leaf = _widened(self.leaf, slots, False)
        self.penalised = _widened(self.penalised, slots, False)
        self.scores = _widened(self.scores, slots, -math.inf)
        self.priority = _widened(self.priority, slots, -math.inf)

    def _drop_unaffordable(self, lanes: Tensor) -> None:
        """Drop the sets that these lanes have no calls left to split, and note the best of them."""
        spent = lanes[self.calls[lanes] + self.partition.branches > self.limits.calls]
        queues = self.priority[spent]
        calls_after = self.calls[spent, None] + self.partition.branches
        kept = self.leaf[spent] | (calls_after <= self.limits.budget(queues))
        best_dropped = queues.masked_fill(kept, -math.inf).amax(1)
        self.unfinished[spent] = torch.maximum(self.unfinished[spent], best_dropped)
        self.priority[spent] = queues.where(kept, -math.inf)


@torch.no_grad()
def search(partition: Partition, spaces: Tensor, score: Score, limits: Limits) -> Leaves:
    """Run Algorithm 1 in each of the (lanes, 5) `spaces`. Of equal scores, the older goes first."""
    if limits.calls < partition.branches:
        raise ValueError(f"A search needs at least {partition.branches} calls.")
    queues = _Queues(partition, spaces, score, limits)
    live = torch.arange(len(spaces), device=spaces.device)
    while len(live):
        # Lanes that met a leaf or a suppressed set try again, to keep the ranker's batch full.
        popped = [queues.pop(live)]
        while len(popped[-1].retry) > len(live) // 4:
            popped.append(queues.pop(popped[-1].retry))
        lanes = torch.cat([step.lanes for step in popped])
        slots = torch.cat([step.slots for step in popped])
        if len(lanes):
            queues.priority[lanes, slots] = -math.inf
            queues.expand(lanes, queues.sets[lanes, slots])
        live = torch.cat([lanes.unique_consecutive(), popped[-1].retry])
    found = _Found(*map(torch.cat, zip(*queues.found, strict=True)))
    return Leaves(*found, queues.calls, queues.unfinished)


def _all_leaves(partition: Partition, spaces: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N,) lanes and the (N, 8) sets of every leaf in these `spaces`."""
    lanes = torch.arange(len(spaces), device=spaces.device)
    sets = partition.root(spaces)
    leaf_lanes = []
    leaf_sets = []
    while len(lanes):
        children, nonempty = partition.split(sets, spaces[lanes])
        lanes = lanes[:, None].expand_as(nonempty)[nonempty]
        sets = children[nonempty]
        leaf = partition.is_leaf(sets, spaces[lanes])
        leaf_lanes.append(lanes[leaf])
        leaf_sets.append(sets[leaf])
        lanes = lanes[~leaf]
        sets = sets[~leaf]
    return torch.cat(leaf_lanes), torch.cat(leaf_sets)


@torch.no_grad()
def slide(partition: Partition, spaces: Tensor, score: Score, limits: Limits) -> Leaves:
    """Run the baseline, a sliding window: score every leaf of the partition, then suppress."""
    lanes, sets = _all_leaves(partition, spaces)
    leaf = torch.ones_like(lanes, dtype=torch.bool)
    batches = zip(*(values.split(_SLIDE_BATCH) for values in (lanes, sets, leaf)), strict=True)
    scores = torch.cat([score(*batch) for batch in batches]).view(len(lanes), -1)
    calls = torch.bincount(lanes, minlength=len(spaces))

    rows, columns = (scores > limits.stop).nonzero().unbind(1)
    groups = lanes[rows] * scores.shape[1] + columns
    kept = nms(partition.middle_box(sets[rows]), scores[rows, columns], limits.overlap, groups)
    rows = rows[kept]
    columns = columns[kept]
    return Leaves(
        lanes=lanes[rows],
        sets=sets[rows],
        scores=scores[rows, columns],
        found_after=calls[lanes[rows]],
        columns=columns,
        calls=calls,
        unfinished=torch.full_like(spaces[:, 0], -math.inf),
    )
