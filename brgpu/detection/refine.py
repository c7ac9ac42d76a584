"""Box refinement, beyond the paper: ridge regression from a leaf's features to the true box."""

import torch
from torch import Tensor

from brgpu.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from brgpu.kernels.inner import inner

_RIDGE = 1.0  # relative to the features' variance; chosen on VOC 2007 val


def box_offsets(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return the (..., 4) offsets from xyxy `boxes` to `targets`, as R-CNN encodes them.

    They are the shift of the centre in units of the box's size, then the log ratios of the sizes.
    """
    centre, size = xyxy_to_cxcywh(boxes).chunk(2, -1)
    target_centre, target_size = xyxy_to_cxcywh(targets).chunk(2, -1)
    return torch.cat([(target_centre - centre) / size, (target_size / size).log()], -1)


def shift_boxes(boxes: Tensor, offsets: Tensor) -> Tensor:
    """Undo `box_offsets`. A box moves by at most its size, and is scaled by at most e."""
    centre, size = xyxy_to_cxcywh(boxes).chunk(2, -1)
    shift, growth = offsets.clamp(-1, 1).chunk(2, -1)
    return cxcywh_to_xyxy(torch.cat([centre + shift * size, size * growth.exp()], -1))


def fit_refiner(x: Tensor, offsets: Tensor) -> Tensor:
    """Regress (n, 4) `offsets` on (n, F) features. Returns (F + 1, 4): weights, then the bias."""
    mean = x.float().mean(0)
    x = x - mean
    gram = inner(x, x)
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-6)
    weights = x.T @ torch.cholesky_solve(offsets - offsets.mean(0), torch.linalg.cholesky(gram))
    bias = offsets.mean(0) - mean @ weights
    return torch.cat([weights, bias[None]])


def refine(refiner: Tensor, x: Tensor, boxes: Tensor) -> Tensor:
    """Move the (N, 4) middle boxes of leaves by the offsets that their (N, F) features predict."""
    return shift_boxes(boxes, x @ refiner[:-1] + refiner[-1])
