"""The baseline that Branch&Rank is measured against: the same ranker, on every window."""

import math

import torch
from torch import Tensor

from brgpu.boxes import nms
from brgpu.detection.partition import Partition
from brgpu.detection.search import Leaves, Limits, Score

_BATCH = 2**15  # windows that are scored at once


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
    """Score every leaf of the partition, then suppress. It can stand in for `search`."""
    lanes, sets = _all_leaves(partition, spaces)
    leaf = torch.ones_like(lanes, dtype=torch.bool)
    batches = zip(*(values.split(_BATCH) for values in (lanes, sets, leaf)), strict=True)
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
