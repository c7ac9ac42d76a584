"""Box refinement, beyond the paper: ridge regression from a leaf's features to the true box."""

import torch
from torch import Tensor

from brgpu.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from brgpu.kernels.inner import inner

_RIDGE = 1.0  # relative to the features' variance; chosen on VOC 2007 val


def box_offsets(boxes: Tensor, targets: Tensor) -> Tensor:
    """(..., 4): the shift from `boxes` to `targets` in box sizes, and the log ratio of sizes."""
    (centre, size), (to_centre, to_size) = (
        xyxy_to_cxcywh(boxes).chunk(2, -1),
        xyxy_to_cxcywh(targets).chunk(2, -1),
    )
    return torch.cat([(to_centre - centre) / size, (to_size / size).log()], -1)


def shift_boxes(boxes: Tensor, offsets: Tensor) -> Tensor:
    """The inverse of `box_offsets`, limited to a box's size and a factor of e."""
    (centre, size), (shift, growth) = (
        xyxy_to_cxcywh(boxes).chunk(2, -1),
        offsets.clamp(-1, 1).chunk(2, -1),
    )
    return cxcywh_to_xyxy(torch.cat([centre + shift * size, size * growth.exp()], -1))


def fit_refiner(x: Tensor, offsets: Tensor) -> Tensor:
    """(n, F) features and (n, 4) offsets -> (F + 1, 4): weights, then the bias."""
    mean = x.float().mean(0)
    x = x - mean
    gram = inner(x, x)
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-6)
    weights = x.T @ torch.cholesky_solve(offsets - offsets.mean(0), torch.linalg.cholesky(gram))
    return torch.cat([weights, (offsets.mean(0) - mean @ weights)[None]])


def refine(refiner: Tensor, x: Tensor, boxes: Tensor) -> Tensor:
    """Move the (N, 4) middle boxes of leaves with (N, F) features."""
    return shift_boxes(boxes, x @ refiner[:-1] + refiner[-1])
