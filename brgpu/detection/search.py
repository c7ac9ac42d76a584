"""Best-first search over sets of boxes (Branch&Rank, Algorithm 1), for many searches at once.

A lane is one search in one image, for one class or for several. All lanes' queues are rows of
the same tensors, on the ranker's device, and each step scores the children from all in one call.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from brgpu.boxes import nms
from brgpu.detection.overlap import min_overlap
from brgpu.detection.partition import Partition

#: The ranking function f: (N,) lanes, (N, 8) sets and (N,) whether each is a leaf -> (N,)
#: scores, or (N, C) if a lane seeks C classes. A set's priority is its best unsuppressed score.
Score = Callable[[Tensor, Tensor, Tensor], Tensor]

OVERDRAFT = 16
_SLIDE_BATCH = 2**15


@dataclass(frozen=True)
class Limits:
    """When a search stops, and what it suppresses."""

    calls: int = 400  #: sets that a lane may score; then only the leaves in its queue are reported
    stop: float = -math.inf  #: tau: sets that score no higher are left alone
    overlap: float = 0.5  #: a set is suppressed if all of it overlaps a detection by more
    penalty: float = math.inf  #: if finite, a suppressed set only loses this much (footnote 1)
    width: int = 1  #: sets that a lane splits in a step; 1 is Algorithm 1
    sure: float = math.inf  #: sets that score this much have `OVERDRAFT` times the calls

    def budget(self, scores: Tensor) -> Tensor:
        """The calls within which sets with these scores are split."""
        return torch.where(scores >= self.sure, OVERDRAFT * self.calls, self.calls)


@dataclass
class Leaves:
    """The N detections of all lanes, each lane's in the order found."""

    lanes: Tensor  #: (N,)
    sets: Tensor  #: (N, 8)
    scores: Tensor  #: (N,)
    found_after: Tensor  #: (N,) sets that its lane had scored by then
    columns: Tensor  #: (N,) which of its lane's classes it is
    calls: Tensor  #: (lanes,) sets scored in all
    unfinished: Tensor  #: (lanes,) the best score that the budget left unsplit, or minus infinity


@dataclass
class SearchProblem:
    """The lanes that a ranker wants searched in a batch of images."""

    images: Tensor  #: (lanes,) image numbers, ascending
    spaces: Tensor  #: (lanes, 5)
    score: Score
    name: Callable[[Leaves], tuple[Tensor, Tensor]]  #: their classes, and boxes in working pixels


def _widened(values: Tensor, length: int, fill: float) -> Tensor:
    """`values` with room for `length` along axis 1; it grows by doubling."""
    if length <= (have := values.shape[1]):
        return values
    more = values.new_full((len(values), max(length - have, have), *values.shape[2:]), fill)
    return torch.cat([values, more], 1)


class _Queues:
    """Slot i of a lane holds the i-th set that it scored."""

    def __init__(self, partition: Partition, spaces: Tensor, score: Score, limits: Limits) -> None:
        self.partition, self.spaces, self.score, self.limits = partition, spaces, score, limits
        self.sets = spaces.new_zeros(len(spaces), 64, 8)
        self.priority = spaces.new_full((len(spaces), 64), -math.inf)
        self.leaf = torch.zeros_like(self.priority, dtype=torch.bool)
        # (lanes, slots, C), once the ranker has shown what C is.
        self.scores, self.penalised = self.priority[..., None], self.leaf[..., None]
        self.calls = spaces.new_zeros(len(spaces), dtype=torch.long)
        self.unfinished = spaces.new_full((len(spaces),), -math.inf)
        self.detected = torch.zeros_like(self.calls)
        self.boxes = spaces.new_zeros(len(spaces), 1, 4)  # the detections; empty boxes pad it
        self.columns = self.calls.new_zeros(len(spaces), 1)
        none = self.calls[:0]
        self.found = [(none, self.sets[:0, 0], self.priority[:0, 0], none, none)]
        self.expand(torch.arange(len(spaces), device=spaces.device), partition.root(spaces), True)

    def _set_scores(self, lanes: Tensor, slots: Tensor, scores: Tensor) -> None:
        self.scores[lanes, slots], self.priority[lanes, slots] = scores, scores.amax(1)

    def suppress(self, lanes: Tensor, slots: Tensor) -> None:
        """Penalise the sets that overlap a detection, in its class, each once."""
        hulls, scores = self.partition.hull(self.sets[lanes, slots]), self.scores[lanes, slots]
        over = min_overlap(hulls[:, None], self.boxes[lanes]) > self.limits.overlap
        hit = torch.zeros_like(scores).scatter_add_(1, self.columns[lanes], over.to(scores)) > 0
        hit &= ~self.penalised[lanes, slots]
        self._set_scores(lanes, slots, scores - torch.where(hit, self.limits.penalty, 0))
        self.penalised[lanes, slots] |= hit

    def detect(self, lanes: Tensor, slots: Tensor) -> None:
        """Report these leaves' best classes. A lane's entries must be adjacent."""
        if not len(lanes):
            return
        sets, scores = self.sets[lanes, slots], self.scores[lanes, slots]
        best, columns = scores.max(1)
        self.found.append((lanes, sets, best, self.calls[lanes], columns))
        place = _append(self.detected, lanes)
        room = int(place.max()) + 1
        self.boxes, self.columns = _widened(self.boxes, room, 0), _widened(self.columns, room, 0)
        self.boxes[lanes, place] = self.partition.middle_box(sets)
        self.columns[lanes, place] = columns
        self._set_scores(lanes, slots, scores.scatter(1, columns[:, None], -math.inf))

    def _first(self, lanes: Tensor, slots: Tensor, leaves: Tensor) -> Tensor:
        """Of each lane's (L, width) leading `leaves`, those that no better one might suppress."""
        sets = self.sets[lanes[:, None], slots]
        over = min_overlap(
            self.partition.hull(sets)[:, None], self.partition.middle_box(sets)[:, :, None]
        )
        return leaves & ~((over > self.limits.overlap) & leaves[..., None]).triu(1).any(1)

    def pop(self, lanes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Take each lane's best sets. Returns lanes and slots to split, and lanes to ask again."""
        queues = self.priority[lanes]
        width = min(self.limits.width, queues.shape[1])
        best, slots = queues.max(1, keepdim=True) if width == 1 else queues.topk(width)
        owners, alive = lanes[:, None].expand_as(slots), best > self.limits.stop
        self.suppress(owners[alive], slots[alive])
        free, leaf = alive & (self.priority[owners, slots] == best), self.leaf[owners, slots]
        # A leaf is reported only if no better set is left to split, so that it suppresses in turn.
        report, split = free & leaf, free & ~leaf
        if width > 1:
            report &= split.cumsum(1) == 0
            busy = report.any(1)
            report[busy] = self._first(lanes[busy], slots[busy], report[busy])
        self.detect(owners[report], slots[report])
        cost = split.cumsum(1) * self.partition.branches
        budget, calls = self.limits.budget(best), self.calls[owners]
        # A set that suppression has made less than sure may no longer be affordable.
        self.priority[owners, slots] -= torch.where(
            split & (calls + self.partition.branches > budget), math.inf, 0
        )
        split &= calls + cost <= budget
        return owners[split], slots[split], lanes[alive[:, 0] & ~split.any(1)]

    def expand(self, lanes: Tensor, sets: Tensor, roots: bool = False) -> None:
        """Score these sets' children, and queue them. A lane's entries must be adjacent."""
        children, real = self.partition.split(sets, self.spaces[lanes])
        owners, children = lanes[:, None].expand_as(real)[real], children[real]
        leaf = self.partition.is_leaf(children, self.spaces[owners])
        scores = self.score(owners, children, leaf)
        scores = scores[:, None] if scores.ndim == 1 else scores
        if roots:
            self.scores = self.scores.repeat(1, 1, scores.shape[1])
            self.penalised = self.penalised.repeat(1, 1, scores.shape[1])
        slots = _append(self.calls, owners)
        room = int(self.calls.max())
        for name in ("sets", "leaf", "penalised", "scores", "priority"):
            fill = -math.inf if name in ("scores", "priority") else 0
            setattr(self, name, _widened(getattr(self, name), room, fill))
        self.sets[owners, slots], self.leaf[owners, slots] = children, leaf
        self._set_scores(owners, slots, scores.to(self.scores))
        if room + self.partition.branches > self.limits.calls:
            spent = lanes[self.calls[lanes] + self.partition.branches > self.limits.calls]
            queues, after = self.priority[spent], self.calls[spent, None] + self.partition.branches
            kept = self.leaf[spent] | (after <= self.limits.budget(queues))
            lost = queues.masked_fill(kept, -math.inf).amax(1)
            self.unfinished[spent] = torch.maximum(self.unfinished[spent], lost)
            self.priority[spent] = queues.where(kept, -math.inf)


def _append(counts: Tensor, lanes: Tensor) -> Tensor:
    """The next free places in these lanes, whose entries are adjacent. Updates `counts`."""
    groups, added = lanes.unique_consecutive(return_counts=True)
    before = (counts[groups] - added.cumsum(0) + added).repeat_interleave(added)
    counts[groups] += added
    return before + torch.arange(len(lanes), device=lanes.device)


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
        while len(popped[-1][2]) > len(live) // 4:
            popped.append(queues.pop(popped[-1][2]))
        lanes, slots, _ = map(torch.cat, zip(*popped, strict=True))
        if len(lanes):
            queues.priority[lanes, slots] = -math.inf
            queues.expand(lanes, queues.sets[lanes, slots])
        live = torch.cat([lanes.unique_consecutive(), popped[-1][2]])
    lanes, sets, scores, found_after, columns = map(torch.cat, zip(*queues.found, strict=True))
    return Leaves(lanes, sets, scores, found_after, columns, queues.calls, queues.unfinished)


@torch.no_grad()
def slide(partition: Partition, spaces: Tensor, score: Score, limits: Limits) -> Leaves:
    """The baseline, a sliding window: score every leaf of the same partition, then suppress."""
    lanes, sets = torch.arange(len(spaces), device=spaces.device), partition.root(spaces)
    levels = []
    while len(lanes):
        children, real = partition.split(sets, spaces[lanes])
        lanes, sets = lanes[:, None].expand_as(real)[real], children[real]
        leaf = partition.is_leaf(sets, spaces[lanes])
        levels.append((lanes[leaf], sets[leaf]))
        lanes, sets = lanes[~leaf], sets[~leaf]
    lanes, sets = map(torch.cat, zip(*levels, strict=True))
    leaf = torch.ones_like(lanes, dtype=torch.bool)
    parts = zip(*(v.split(_SLIDE_BATCH) for v in (lanes, sets, leaf)), strict=True)
    scores = torch.cat([score(*part) for part in parts]).view(len(lanes), -1)
    calls = torch.bincount(lanes, minlength=len(spaces))
    rows, columns = (scores > limits.stop).nonzero().unbind(1)
    groups, lanes = lanes[rows] * scores.shape[1] + columns, lanes[rows]
    sets, scores = sets[rows], scores[rows, columns]
    keep = nms(partition.middle_box(sets), scores, limits.overlap, groups)
    found = (v[keep] for v in (lanes, sets, scores, calls[lanes], columns))
    return Leaves(*found, calls, torch.full_like(spaces[:, 0], -math.inf))  # type: ignore[call-arg]
