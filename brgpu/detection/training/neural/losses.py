"""What the dense pass and the ranker are trained towards."""

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.boxes import paired_box_iou
from brgpu.detection.neural.network import Dense, centres
from brgpu.detection.neural.scene import Scene
from brgpu.detection.partition import descend
from brgpu.detection.search import Limits, search
from brgpu.detection.tokens import Tokens
from brgpu.detection.training.neural.crops import Crops

_VOTERS = 9  # tokens that learn to vote for each object
_PATHS = 10  # followed in each crop: to its best votes, and as many to objects that got none
_MINING = Limits(calls=96, stop=0.004, width=3)
_KEPT = 0.12  # of the sets met on the way to a leaf


def _box_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """(n,): 1 - IoU, and the edges' errors in box sizes, which also teach boxes that miss."""
    sides = (targets[:, 2:] - targets[:, :2]).tile(2).clamp(min=Tokens.step)
    return 1 - paired_box_iou(boxes, targets) + ((boxes - targets).abs() / sides).log1p().mean(1)


def unsure_tokens(crops: Crops, classes: int) -> Tensor:
    """(B, H W, classes): where a vote is neither right nor wrong."""
    middle = centres(crops.tokens.shape[1:3], crops.boxes.device)
    inside = (crops.boxes[:, :, None, :2] <= middle) & (middle < crops.boxes[:, :, None, 2:])
    ignored = inside.all(3) & ~crops.counted[..., None]
    by_class = ignored.mT.float() @ F.one_hot(crops.classes, classes).float()
    return (by_class > 0) | crops.unsure.flatten(1)[..., None]


def dense_loss(dense: Dense, crops: Crops, unsure: Tensor) -> Tensor:
    """Each object is taught to the tokens that are near its centre and already do best on it."""
    images, box = crops.counted.nonzero().unbind(1)
    boxes, classes = crops.boxes[images, box], crops.classes[images, box]
    with torch.no_grad():
        middle = centres(crops.tokens.shape[1:3], boxes.device)
        reach = ((boxes[:, 2:] - boxes[:, :2]) / 2).clamp(min=0.6 * Tokens.step)[:, None]
        away = (middle - (boxes[:, None, :2] + boxes[:, None, 2:]) / 2) / reach  # (n, H W, 2)
        overlaps = paired_box_iou(dense.boxes[images], boxes[:, None])
        fitness = dense.logits[images, :, classes].sigmoid().sqrt() * (overlaps + 0.05) ** 4
        fitness *= (-away.square().sum(2)).exp() * (away.abs().amax(2) < 1)
        fitness /= fitness.amax(1, keepdim=True).clamp(min=1e-30)
        fitness, tokens = fitness.topk(min(_VOTERS, fitness.shape[1]))
        # A token that two objects want goes to the one that needs it more.
        where = images[:, None] * dense.logits.shape[1] + tokens
        claims = fitness + 0.01 * overlaps.gather(1, tokens)
        best = claims.new_zeros(dense.logits.shape[:2].numel())
        best.scatter_reduce_(0, where.flatten(), claims.flatten(), "amax")
        owner, rank = ((claims == best[where]) & (fitness > 0)).nonzero().unbind(1)
        quality = overlaps.gather(1, tokens).amax(1).clamp(min=0.2)
        images, tokens = images[owner], tokens[owner, rank]
        weights = fitness[owner, rank] * quality[owner]
        targets = torch.zeros_like(dense.logits)
        targets[images, tokens, classes[owner]] = weights
    votes = F.binary_cross_entropy_with_logits(
        dense.logits, targets, (~unsure | (targets > 0)).float(), reduction="sum"
    )
    placed = _box_loss(dense.boxes[images, tokens], boxes[owner]) @ weights
    return (votes + 4 * placed) / weights.sum().clamp(min=len(dense.logits))


def _quality(overlaps: Tensor) -> Tensor:
    """A box counts from an IoU of 0.5; of two that count, the tighter should come first."""
    return ((overlaps - 0.35) / 0.45).clamp(0, 1)


def _violations(scene: Scene) -> tuple[Tensor, Tensor, Tensor]:
    """Images, sets and leaf flags: the highest scorers without a vote that a search runs into."""
    seen = []

    def augmented(lanes: Tensor, sets: Tensor, leaf: Tensor) -> Tensor:
        verdict = scene.judge(lanes, sets, leaf)
        scores = verdict.logits.amax(1).sigmoid()
        alarm = ~verdict.voted.any(1) & (scores > _MINING.stop)
        seen.append([v[alarm] for v in (lanes, sets, leaf, scores)])
        return (scores + alarm).masked_fill(leaf, 0)

    search(scene.partition, scene.spaces, augmented, _MINING)
    *found, scores = map(torch.cat, zip(*seen, strict=True))
    worst = scores.topk(min(len(scores), 3 * _PATHS * len(scene.spaces))).indices
    return found[0][worst], found[1][worst], found[2][worst]


def ranking_loss(scene: Scene, crops: Crops, generator: torch.Generator) -> Tensor:
    """Section 4.4, online: on the paths to the votes and objects, and where the search goes astray.

    A set's target is the bound that it should give: the quality of the best box that it holds.
    """
    votes, partition, device = scene.evidence, scene.partition, crops.boxes.device
    same = votes.classes[:, :, None] == crops.classes[:, None]
    overlaps = paired_box_iou(votes.boxes[:, :, None], crops.boxes[:, None]) * same
    overlaps *= votes.logits.isfinite()[..., None]
    missed = crops.counted & (overlaps.amax(1) < 0.5)
    points, worth = scene.place(crops.boxes), _quality(overlaps.amax(2))
    chance = torch.rand(votes.logits.shape, generator=generator).to(device) * votes.logits.shape[1]
    followed = votes.logits.isfinite() & (
        (torch.arange(votes.logits.shape[1], device=device) < _PATHS) | (chance < _PATHS)
    )
    followed[:, 0] = True  # so that every weight has a gradient, as DDP needs
    goals = torch.cat([followed, missed & (missed.cumsum(1) <= _PATHS)], 1)
    images, goal = goals.nonzero().unbind(1)
    owners, sets, leaf, on_path = descend(
        partition, torch.cat([scene.points, points], 1)[images, goal], scene.spaces[images]
    )
    drawn = torch.rand(len(sets), generator=generator).to(device) < _KEPT
    keep = (leaf & on_path & (goal < votes.logits.shape[1])[owners]) | drawn
    on_paths = images[owners[keep]], sets[keep], leaf[keep]
    images, sets, leaf = map(torch.cat, zip(on_paths, _violations(scene), strict=True))
    verdict = scene.judge(images, sets, leaf)
    with torch.no_grad():
        holds = partition.contains(sets[:, None], points[images]) & missed[images]
        bounds, classes = torch.zeros_like(verdict.logits), crops.classes[images]
        bounds.scatter_reduce_(1, votes.classes[images], worth[images] * verdict.voted, "amax")
        bounds.scatter_reduce_(1, classes, holds.float(), "amax")
        final = leaf & (verdict.voted.any(1) | holds.any(1))
        reached = _quality(paired_box_iou(verdict.boxes[:, None], crops.boxes[images]))
        reached = torch.zeros_like(bounds).scatter_reduce_(1, classes, reached, "amax")
        near = paired_box_iou(verdict.start[:, None], crops.boxes[images]) * crops.counted[images]
        near, nearest = near.max(1)
        moved = final & (near > 0.4)
    ranked = F.binary_cross_entropy_with_logits(
        verdict.logits,
        reached.where(final[:, None], bounds),
        torch.where(leaf, 1.0, 0.3)[:, None],
        reduction="sum",
    )
    placed = _box_loss(verdict.boxes[moved], crops.boxes[images[moved], nearest[moved]]).sum()
    return (0.5 * ranked + 2 * placed) / moved.sum().clamp(min=len(crops.boxes))
