"""What the dense pass and the ranker are trained towards."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.boxes import box_iou, paired_box_iou, xyxy_to_cxcywh
from brgpu.detection.neural.network import DenseOutput, token_centres
from brgpu.detection.neural.scorer import SetScorer
from brgpu.detection.partition import descend
from brgpu.detection.search import Limits, search
from brgpu.detection.tokens import Tokens
from brgpu.detection.training.neural.crops import Crops

_VOTERS = 9  # tokens that learn to vote for each object
_PATHS = 10  # followed in each crop: to its best votes, and as many to objects that got none
_KEPT = 0.12  # the share of the sets on those paths that is trained on
_MINING = Limits(calls=96, stop=0.004, width=3)  # of the search for hard negatives


class _Assignment(NamedTuple):
    """n tokens that are to vote for an object. Each field is (n,), but `boxes` is (n, 4)."""

    images: Tensor
    tokens: Tensor
    classes: Tensor
    boxes: Tensor
    weights: Tensor


class _Sets(NamedTuple):
    """N sets to train on: (N,) image numbers, (N, 8) sets, and (N,) whether each is a leaf."""

    images: Tensor
    sets: Tensor
    leaf: Tensor


def _box_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return (n,) 1 - IoU, plus the edges' relative errors, which also teach a box that misses."""
    sides = (targets[:, 2:] - targets[:, :2]).tile(2).clamp(min=Tokens.step)
    return 1 - paired_box_iou(boxes, targets) + ((boxes - targets).abs() / sides).log1p().mean(1)


def ignored_tokens(crops: Crops, classes: int) -> Tensor:
    """Return a (B, H W, classes) mask of the votes that are neither right nor wrong.

    They are those inside a box that is to be ignored, and those that `crops` masks.
    """
    centres = token_centres(crops.tokens.shape[1:3], crops.boxes.device)
    inside = (crops.boxes[:, :, None, :2] <= centres) & (centres < crops.boxes[:, :, None, 2:])
    ignored = inside.all(3) & ~crops.counted[..., None]
    by_class = ignored.mT.float() @ F.one_hot(crops.classes, classes).float()
    return (by_class > 0) | crops.ignored.flatten(1)[..., None]


@torch.no_grad()
def _assign_tokens(dense: DenseOutput, crops: Crops) -> _Assignment:
    """Give each object the tokens that are near its centre and already do best on it."""
    images, objects = crops.counted.nonzero().unbind(1)
    boxes = crops.boxes[images, objects]
    classes = crops.classes[images, objects]
    centres = token_centres(crops.tokens.shape[1:3], boxes.device)
    box_centres, sides = xyxy_to_cxcywh(boxes[:, None]).chunk(2, 2)
    reach = (sides / 2).clamp(min=0.6 * Tokens.step)
    away = (centres - box_centres) / reach  # (objects, H W, 2); 1 is the edge of the box
    overlaps = paired_box_iou(dense.boxes[images], boxes[:, None])
    fitness = dense.logits[images, :, classes].sigmoid().sqrt() * (overlaps + 0.05) ** 4
    fitness *= (-away.square().sum(2)).exp() * (away.abs().amax(2) < 1)
    fitness /= fitness.amax(1, keepdim=True).clamp(min=1e-30)
    fitness, tokens = fitness.topk(min(_VOTERS, fitness.shape[1]))
    overlaps = overlaps.gather(1, tokens)

    # A token that two objects want goes to the one that needs it more.
    flat_tokens = images[:, None] * dense.logits.shape[1] + tokens
    claims = fitness + 0.01 * overlaps
    best_claims = claims.new_zeros(dense.logits.shape[:2].numel())
    best_claims.scatter_reduce_(0, flat_tokens.flatten(), claims.flatten(), "amax")
    owner, rank = ((claims == best_claims[flat_tokens]) & (fitness > 0)).nonzero().unbind(1)
    weights = fitness[owner, rank] * overlaps.amax(1).clamp(min=0.2)[owner]
    return _Assignment(images[owner], tokens[owner, rank], classes[owner], boxes[owner], weights)


def dense_loss(dense: DenseOutput, crops: Crops, ignored: Tensor) -> Tensor:
    """Return the loss of the votes' logits and boxes. `ignored` is from `ignored_tokens`."""
    assigned = _assign_tokens(dense, crops)
    targets = torch.zeros_like(dense.logits)
    targets[assigned.images, assigned.tokens, assigned.classes] = assigned.weights
    counted = ~ignored | (targets > 0)
    class_loss = F.binary_cross_entropy_with_logits(
        dense.logits, targets, counted.float(), reduction="sum"
    )
    boxes = dense.boxes[assigned.images, assigned.tokens]
    box_loss = _box_loss(boxes, assigned.boxes) @ assigned.weights
    return (class_loss + 4 * box_loss) / assigned.weights.sum().clamp(min=len(dense.logits))


def _quality(overlaps: Tensor) -> Tensor:
    """Turn IoU into a target score. A box counts from 0.5, and a tighter one should come first."""
    return ((overlaps - 0.35) / 0.45).clamp(0, 1)


def _sets_on_paths(
    scorer: SetScorer, object_points: Tensor, missed: Tensor, generator: torch.Generator
) -> _Sets:
    """Sample the sets on the way to some of the votes, and to objects that got no vote.

    Args:
        scorer: It holds the K votes of each of B images.
        object_points: (B, M, 4) true boxes, as points of the partition.
        missed: (B, M) whether no vote found the object.
        generator: The source of randomness, on the CPU.
    """
    logits = scorer.evidence.logits
    vote_count = logits.shape[1]
    among_best = torch.arange(vote_count, device=logits.device) < _PATHS
    chance = torch.rand(logits.shape, generator=generator).to(logits.device)
    followed = logits.isfinite() & (among_best | (chance * vote_count < _PATHS))
    followed[:, 0] = True  # so that every weight has a gradient, as DDP needs
    is_goal = torch.cat([followed, missed & (missed.cumsum(1) <= _PATHS)], 1)
    images, columns = is_goal.nonzero().unbind(1)
    points = torch.cat([scorer.vote_points, object_points], 1)[images, columns]
    descent = descend(scorer.partition, points, scorer.spaces[images])

    leaf_of_a_vote = descent.leaf & descent.on_path & (columns < vote_count)[descent.goals]
    drawn = torch.rand(len(descent.sets), generator=generator).to(logits.device) < _KEPT
    kept = leaf_of_a_vote | drawn
    return _Sets(images[descent.goals[kept]], descent.sets[kept], descent.leaf[kept])


def _hard_negatives(scorer: SetScorer) -> _Sets:
    """Search, and return the highest-scoring sets met that hold no vote."""
    met = []
    met_scores = []

    def favouring_false_alarms(lanes: Tensor, sets: Tensor, leaf: Tensor) -> Tensor:
        scored = scorer.score(lanes, sets, leaf)
        scores = scored.logits.amax(1).sigmoid()
        alarm = ~scored.voted.any(1) & (scores > _MINING.stop)
        met.append(_Sets(lanes[alarm], sets[alarm], leaf[alarm]))
        met_scores.append(scores[alarm])
        return (scores + alarm).masked_fill(leaf, 0)

    search(scorer.partition, scorer.spaces, favouring_false_alarms, _MINING)
    scores = torch.cat(met_scores)
    worst = scores.topk(min(len(scores), 3 * _PATHS * len(scorer.spaces))).indices
    return _Sets(*(torch.cat(parts)[worst] for parts in zip(*met, strict=True)))


def ranking_loss(scorer: SetScorer, crops: Crops, generator: torch.Generator) -> Tensor:
    """Return the loss of the set network, which follows section 4.4, but online.

    It is taken on the paths to the votes and objects, and where the search goes astray. A set's
    target is the bound that it should give: the quality of the best box that it holds.
    """
    votes = scorer.evidence
    same_class = votes.classes[:, :, None] == crops.classes[:, None]
    overlaps = box_iou(votes.boxes, crops.boxes) * same_class  # (B, votes, objects)
    overlaps *= votes.logits.isfinite()[..., None]
    vote_quality = _quality(overlaps.amax(2))
    missed = crops.counted & (overlaps.amax(1) < 0.5)
    object_points = scorer.legal_points(crops.boxes)

    on_paths = _sets_on_paths(scorer, object_points, missed, generator)
    images, sets, leaf = map(torch.cat, zip(on_paths, _hard_negatives(scorer), strict=True))
    scored = scorer.score(images, sets, leaf)
    true_boxes = crops.boxes[images]
    true_classes = crops.classes[images]

    with torch.no_grad():
        # A set is worth its best vote, or 1 if it holds an object that no vote found.
        holds = scorer.partition.contains(sets[:, None], object_points[images]) & missed[images]
        held_quality = vote_quality[images] * scored.voted
        bounds = torch.zeros_like(scored.logits)
        bounds.scatter_reduce_(1, votes.classes[images], held_quality, "amax")
        bounds.scatter_reduce_(1, true_classes, holds.float(), "amax")
        # But a leaf that holds either is worth the box that it would report.
        reported = leaf & (scored.voted.any(1) | holds.any(1))
        quality = _quality(paired_box_iou(scored.boxes[:, None], true_boxes))
        reached = torch.zeros_like(bounds).scatter_reduce_(1, true_classes, quality, "amax")
        targets = reached.where(reported[:, None], bounds)
        # Such a leaf also learns to move its box onto the nearest object.
        overlaps = paired_box_iou(scored.pooled_boxes[:, None], true_boxes) * crops.counted[images]
        best_overlap, nearest = overlaps.max(1)
        moved = reported & (best_overlap > 0.4)

    weights = torch.where(leaf, 1.0, 0.3)[:, None]
    class_loss = F.binary_cross_entropy_with_logits(
        scored.logits, targets, weights, reduction="sum"
    )
    box_loss = _box_loss(scored.boxes[moved], true_boxes[moved, nearest[moved]]).sum()
    return (0.5 * class_loss + 2 * box_loss) / moved.sum().clamp(min=len(crops.boxes))
