"""Best-first search over sets of boxes (Branch&Rank, Algorithm 1), for many searches at once.

A lane is one search: one class in one image. All lanes' queues are rows of the same tensors, on
the ranker's device, and each step scores the children from all of them in one call.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from brgpu.detection.overlap import min_overlap
from brgpu.detection.partition import Partition

#: The ranking function f: (N,) lanes, (N, 8) sets and (N,) whether each is a leaf -> (N,) scores.
Score = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Limits:
    """When a search stops, and what it suppresses."""

    calls: int = 400  #: sets that a lane may score; then only the leaves in its queue are reported
    stop: float = -math.inf  #: tau: sets that score no higher are left alone
    overlap: float = 0.5  #: a set is suppressed if all of it overlaps a detection by more
    penalty: float = math.inf  #: if finite, a suppressed set only loses this much (footnote 1)
    width: int = 1  #: sets that a lane splits in a step; 1 is Algorithm 1


@dataclass
class Leaves:
    """The N detections of all lanes, each lane's in the order found."""

    lanes: Tensor  #: (N,)
    sets: Tensor  #: (N, 8)
    scores: Tensor  #: (N,)
    found_after: Tensor  #: (N,) sets that its lane had scored by then
    calls: Tensor  #: (lanes,) sets scored in all


class _Queues:
    """Slot 0 of a lane holds its root, and slot i the i-th set that it scored."""

    def __init__(self, partition: Partition, spaces: Tensor, limits: Limits) -> None:
        self.partition, self.spaces, self.limits = partition, spaces, limits
        shape = len(spaces), limits.calls + 1
        self.sets = spaces.new_empty(*shape, 8)
        self.priority = spaces.new_full(shape, -math.inf)
        self.leaf = spaces.new_zeros(shape, dtype=torch.bool)
        self.penalised = torch.zeros_like(self.leaf)
        self.calls = spaces.new_zeros(len(spaces), dtype=torch.long)
        self.detected = torch.zeros_like(self.calls)
        self.boxes = spaces.new_zeros(len(spaces), 1, 4)  # the detections; empty boxes pad it
        self.found = [(self.calls[:0], self.sets[:0, 0], self.priority[:0, 0], self.calls[:0])]
        self.sets[:, 0], self.priority[:, 0] = partition.root(spaces), math.inf

    def suppress(self, lanes: Tensor, slots: Tensor) -> Tensor:
        """Penalise the sets that overlap a detection, each once. Returns which those were."""
        hulls = self.partition.hull(self.sets[lanes, slots])
        hit = (min_overlap(hulls[:, None], self.boxes[lanes]) > self.limits.overlap).any(1)
        hit &= ~self.penalised[lanes, slots]
        self.priority[lanes, slots] -= torch.where(hit, self.limits.penalty, 0)
        self.penalised[lanes, slots] |= hit
        return hit

    def detect(self, lanes: Tensor, slots: Tensor) -> None:
        """Report one leaf in each of these lanes."""
        if not len(lanes):
            return
        sets, place = self.sets[lanes, slots], self.detected[lanes]
        self.found.append((lanes, sets, self.priority[lanes, slots], self.calls[lanes]))
        if place.max() == self.boxes.shape[1]:
            self.boxes = torch.nn.functional.pad(self.boxes, (0, 0, 0, 2))
        self.boxes[lanes, place] = self.partition.middle_box(sets)
        self.detected[lanes] += 1
        self.priority[lanes, slots] = -math.inf

    def pop(self, lanes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Take each lane's best sets. Returns lanes and slots to split, and lanes to ask again."""
        queues = self.priority[lanes]
        width = min(self.limits.width, queues.shape[1])
        best, slots = queues.max(1, keepdim=True) if width == 1 else queues.topk(width)
        row, rank = (best > self.limits.stop).nonzero().unbind(1)
        owners, slots = lanes[row], slots[row, rank]
        free, leaf = ~self.suppress(owners, slots), self.leaf[owners, slots]
        # Only a lane's very best leaf is reported, so that it can suppress the others.
        report = free & leaf & (rank == 0)
        self.detect(owners[report], slots[report])
        split = free & ~leaf
        split &= self.calls[owners] + (rank + 1) * self.partition.branches <= self.limits.calls
        again = best[:, 0] > self.limits.stop
        again[row[split]] = False
        return owners[split], slots[split], lanes[again]

    def expand(self, lanes: Tensor, slots: Tensor, score: Score) -> None:
        """Replace these sets by their scored children. A lane's entries must be adjacent."""
        children, real = self.partition.split(self.sets[lanes, slots], self.spaces[lanes])
        self.priority[lanes, slots] = -math.inf
        owners, children = lanes[:, None].expand_as(real)[real], children[real]
        leaf = self.partition.is_leaf(children, self.spaces[owners])
        groups, counts = owners.unique_consecutive(return_counts=True)
        before = (self.calls[groups] - counts.cumsum(0) + counts).repeat_interleave(counts)
        slots = before + torch.arange(1, len(owners) + 1, device=lanes.device)
        self.sets[owners, slots], self.leaf[owners, slots] = children, leaf
        self.priority[owners, slots] = score(owners, children, leaf)
        self.calls[groups] += counts
        spent = groups[self.calls[groups] + self.partition.branches > self.limits.calls]
        self.priority[spent] = self.priority[spent].where(self.leaf[spent], -math.inf)


@torch.no_grad()
def search(partition: Partition, spaces: Tensor, score: Score, limits: Limits) -> Leaves:
    """Run Algorithm 1 in each of the (lanes, 5) `spaces`. Of equal scores, the older goes first."""
    if limits.calls < partition.branches:
        raise ValueError(f"A search needs at least {partition.branches} calls.")
    queues = _Queues(partition, spaces, limits)
    live = torch.arange(len(spaces), device=spaces.device)
    while len(live):
        # Lanes that met a leaf or a suppressed set try again, to keep the ranker's batch full.
        popped = [queues.pop(live)]
        while len(popped[-1][2]) > len(live) // 4:
            popped.append(queues.pop(popped[-1][2]))
        lanes, slots, _ = map(torch.cat, zip(*popped, strict=True))
        if len(lanes):
            queues.expand(lanes, slots, score)
        live = torch.cat([lanes.unique_consecutive(), popped[-1][2]])
    lanes, sets, scores, found_after = map(torch.cat, zip(*queues.found, strict=True))
    return Leaves(lanes, sets, scores, found_after, queues.calls)


@torch.no_grad()
def slide(partition: Partition, spaces: Tensor, score: Score, limits: Limits) -> Leaves:
    """The baseline, a sliding window: score every leaf of the same partition, then suppress."""
    from torchvision.ops import batched_nms

    lanes, sets = torch.arange(len(spaces), device=spaces.device), partition.root(spaces)
    levels = []
    while len(lanes):
        children, real = partition.split(sets, spaces[lanes])
        lanes, sets = lanes[:, None].expand_as(real)[real], children[real]
        leaf = partition.is_leaf(sets, spaces[lanes])
        levels.append((lanes[leaf], sets[leaf]))
        lanes, sets = lanes[~leaf], sets[~leaf]
    lanes, sets = map(torch.cat, zip(*levels, strict=True))
    scores = score(lanes, sets, torch.ones_like(lanes, dtype=torch.bool))
    calls = torch.bincount(lanes, minlength=len(spaces))
    keep = (scores > limits.stop).nonzero()[:, 0]
    keep = keep[
        batched_nms(partition.middle_box(sets[keep]), scores[keep], lanes[keep], limits.overlap)
    ]
    return Leaves(lanes[keep], sets[keep], scores[keep], calls[lanes[keep]], calls)
