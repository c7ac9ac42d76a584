"""The ranking function f, for all classes at once, in a batch of images."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.boxes import clip_boxes, cxcywh_to_xyxy, xyxy_to_cxcywh
from brgpu.detection.neural.evidence import Evidence
from brgpu.detection.neural.network import CELLS, Network
from brgpu.detection.overlap import union_box
from brgpu.detection.partition import Partition
from brgpu.detection.refine import box_offsets, shift_boxes
from brgpu.detection.tokens import Tokens

_NO_VOTE = -8.0  # the logit of a class that nothing in a set voted for
_CELL_EDGES = (-0.2, 0, 0.25, 0.5, 0.75, 1, 1.2)  # along each axis, in units of the box's side


@dataclass
class SetScores:
    """What the ranker says of N sets. Boxes are xyxy, in working pixels.

    Attributes:
        logits: (N, classes) logits that the set holds an object's box.
        prior: (N, classes) logits of the best votes in the set, before the set network's change.
        boxes: (N, 4) box of the object, which has a meaning only for a leaf.
        pooled_boxes: (N, 4) box that the features were pooled from, and that `boxes` refines.
        voted: (N, K) whether the set holds each of its image's votes.
    """

    logits: Tensor
    prior: Tensor
    boxes: Tensor
    pooled_boxes: Tensor
    voted: Tensor


class SetScorer:
    """Scores a set from the best vote among its boxes, and from the features that it covers.

    Args:
        network: The weights.
        partition: The kind of sets.
        pooled: (B, H, W, C) `DenseOutput.pooled`, zero outside each image.
        evidence: The images' votes.
        spaces: (B, 5) search spaces.

    Attributes:
        vote_points: (B, K, 4) boxes of the votes, as points of the partition.
    """

    def __init__(
        self,
        network: Network,
        partition: Partition,
        pooled: Tensor,
        evidence: Evidence,
        spaces: Tensor,
    ) -> None:
        self.network = network
        self.partition = partition
        self.evidence = evidence
        self.spaces = spaces
        self.vote_points = self.legal_points(evidence.boxes)
        self._table = F.pad(pooled.float().cumsum(1).cumsum(2), (0, 0, 1, 0, 1, 0))
        self._cell_edges = spaces.new_tensor(_CELL_EDGES)

    def legal_points(self, boxes: Tensor) -> Tensor:
        """Convert (B, n, 4) xyxy boxes to legal points of the partition."""
        return self.partition.points_inside(boxes, self.spaces[:, None])

    def _cells(self, images: Tensor, boxes: Tensor) -> Tensor:
        """Return the (N, 36 C) mean features in the cells on (N, 4) boxes.

        Bilinear interpolation of a summed-area table is exact where a cell cuts through a token.
        """
        _, rows, columns, channels = self._table.shape
        low, high = (boxes / Tokens.step)[..., None].chunk(2, 1)
        edges = low + (high - low) * self._cell_edges  # (N, 2, 7), in tokens
        sides = edges.diff().clamp(min=0.05)
        last = edges.new_tensor([[columns - 1], [rows - 1]])
        edges = edges.clamp(0 * last, last)
        before = edges.floor().clamp(max=last - 1)
        # Each edge has two neighbours in the table, so these four are (N, 7, 2).
        x, y = torch.stack([before, before + 1], 3).long().unbind(1)
        x_weights, y_weights = torch.stack([before + 1 - edges, edges - before], 3).unbind(1)
        # Each corner of a cell has four, so these two are (N, 7, 7, 2, 2).
        row_starts = (images[:, None, None] * rows + y) * columns
        entries = row_starts[:, :, None, :, None] + x[:, None, :, None]
        weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None]
        corners = F.embedding_bag(
            entries.view(-1, 4),
            self._table.view(-1, channels),
            mode="sum",
            per_sample_weights=weights.view(-1, 4),
        ).view(len(boxes), CELLS + 1, CELLS + 1, channels)
        areas = sides[:, 1, :, None] * sides[:, 0, None]
        return (corners.diff(dim=1).diff(dim=2) / areas[..., None]).flatten(1)

    def score(self, images: Tensor, sets: Tensor, leaf: Tensor) -> SetScores:
        """Score (N, 8) `sets`, given their (N,) image numbers and whether each is a leaf."""
        votes = self.evidence
        logits = votes.logits[images]
        voted = self.partition.contains(sets[:, None], self.vote_points[images])
        voted &= logits > _NO_VOTE
        logits = logits.where(voted, _NO_VOTE)
        prior = logits.new_full((len(sets), self.network.classes), _NO_VOTE)
        prior.scatter_reduce_(1, votes.classes[images], logits, "amax")
        best_logit, best_vote = logits.max(1)
        has_vote = (best_logit > _NO_VOTE)[:, None]

        # A leaf is pooled from its likeliest box, and any other set from the union of its boxes.
        size = self.spaces[images, :2]
        hulls = self.partition.hull(sets)
        likeliest = votes.boxes[images, best_vote].where(has_vote, self.partition.middle_box(sets))
        pooled_boxes = likeliest.where(leaf[:, None], clip_boxes(union_box(hulls), size))

        cxcywh = xyxy_to_cxcywh(pooled_boxes).clamp(min=1)
        centre, sides = cxcywh.chunk(2, 1)
        low, smallest, high, largest = hulls.chunk(4, 1)
        geometry = [
            (sides / (8 * Tokens.step)).log(),
            2 * centre / size - 1,
            (high - low) / sides,
            1 - smallest / largest,
            box_offsets(cxcywh_to_xyxy(cxcywh), likeliest) / 2,
            torch.stack([leaf, has_vote[:, 0], best_logit / 3, voted.sum(1).log1p()], 1),
        ]
        change, offsets = self.network.sets(
            self._cells(images, pooled_boxes),
            votes.hidden[images, best_vote] * has_vote,
            torch.cat(geometry, 1),
        )
        boxes = shift_boxes(pooled_boxes, offsets)
        return SetScores(prior + change, prior, boxes, pooled_boxes, voted)
