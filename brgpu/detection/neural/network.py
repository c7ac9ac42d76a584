"""The ranker's weights: a dense pass over an image's tokens, and a network that scores sets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brgpu.detection.tokens import SPREAD, Tokens
from brgpu.kernels.linear import fastest_dtype

CELLS = 6  #: a set is described by this many cells each way: 4 on its box, and a ring round it
GEOMETRY = 16  #: and by this many numbers
_FINE, _COARSE, _POOLED, _HIDDEN = 128, 160, 48, 256


def _norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class _Conv(nn.Linear):
    """3 x 3, on (B, H, W, C). Its weight is a matrix, as Muon needs."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(9 * inputs, outputs)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        y = F.conv2d(_norm(x).permute(0, 3, 1, 2), weight, self.bias, self.stride, padding=1)
        return y.permute(0, 2, 3, 1)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix, self.out = _Conv(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.out(F.relu(self.mix(x)))


def _doubled(x: Tensor, like: Tensor) -> Tensor:
    y = F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2, mode="bilinear").permute(0, 2, 3, 1)
    return y[:, : like.shape[1], : like.shape[2]].to(like.dtype)


def _output(inputs: int, outputs: int, bias: float = 0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, bias)
    return layer


@dataclass
class Dense:
    """What the dense pass says at each of a batch's (B, H, W) tokens."""

    logits: Tensor  #: (B, H W, classes): that an object is centred near here
    boxes: Tensor  #: (B, H W, 4): its box, xyxy in working pixels
    hidden: Tensor  #: (B, H W, 128)
    pooled: Tensor  #: (B, H, W, 48): what sets are described by


def centres(shape: Sequence[int], device: torch.device) -> Tensor:
    """(rows * columns, 2): x and y of each token's centre, in working pixels."""
    y, x = (torch.arange(n, device=device) for n in shape)
    return (torch.cartesian_prod(y, x).flip(1) + 0.5) * Tokens.step


class Network(nn.Module):
    """Only `by_class` depends on the classes, so the rest carries over to new ones."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.body = nn.ModuleDict(
            {
                "entry": nn.Linear(dim, _FINE),
                "down": nn.ModuleList(_Conv(n, _COARSE, 2) for n in (_FINE, _COARSE, _COARSE)),
                "falling": nn.ModuleList(_Block(_COARSE) for _ in range(3)),
                "rising": nn.ModuleList(_Block(_COARSE) for _ in range(2)),
                "narrow": nn.Linear(_COARSE, _FINE),
                "fine": nn.Sequential(_Block(_FINE), _Block(_FINE)),
                "pooled": nn.Linear(_FINE, _POOLED),
                "cells": nn.Linear(CELLS**2 * _POOLED + _FINE, _HIDDEN),
                "shape": nn.Sequential(
                    nn.Linear(GEOMETRY, 64), nn.ReLU(), nn.Linear(64, 2 * _HIDDEN)
                ),
                "judge": nn.Linear(_HIDDEN, _HIDDEN),
            }
        )
        # Five outputs each: a logit that all classes share, and four numbers for a box.
        self.shared = nn.ModuleDict({"token": _output(_FINE, 5), "set": _output(_HIDDEN, 5)})
        self.by_class = nn.ModuleDict(
            {
                "affinity": _output(dim, classes, -math.log(200 * classes)),
                "token": _output(_FINE, classes),
                "set": _output(_HIDDEN, classes),
            }
        )

    def _narrow(self, x: Tensor) -> torch.autocast:
        fast = fastest_dtype(x.device) == torch.bfloat16
        return torch.autocast(x.device.type, torch.bfloat16, enabled=fast)

    def dense(self, tokens: Tensor) -> Dense:
        """A small U-Net over (B, H, W, D) tokens, in the units of `Tokens`."""
        body: dict[str, nn.ModuleList] = dict(self.body.items())  # type: ignore[arg-type]
        with self._narrow(tokens):
            tokens = tokens.to(fastest_dtype(tokens.device)) / SPREAD
            levels = [body["entry"](tokens)]
            for down, block in zip(body["down"], body["falling"], strict=True):
                levels.append(block(down(levels[-1])))
            x = levels.pop()
            for block in body["rising"]:
                x = block(_doubled(x, skip := levels.pop()) + skip)
            hidden = _norm(body["fine"](_doubled(body["narrow"](x), levels[0]) + levels[0]))
            pooled, hidden = body["pooled"](hidden), hidden.flatten(1, 2)
            anything, sides = self.shared["token"](hidden).float().split([1, 4], 2)
            own = self.by_class["token"](hidden).float()
            own = own + self.by_class["affinity"](tokens.flatten(1, 2))
        # A side may lie half a token behind the centre: a tiny object need not cover one.
        reach = ((sides + 1).clamp(max=6).exp() - 0.5) * Tokens.step
        middle = centres(tokens.shape[1:3], tokens.device)
        low, high = middle - reach[..., :2], middle + reach[..., 2:]
        boxes = torch.cat([low, torch.maximum(high, low + 1)], 2)
        return Dense(anything + own, boxes, hidden, pooled)

    def sets(self, cells: Tensor, witness: Tensor, geometry: Tensor) -> tuple[Tensor, Tensor]:
        """For N sets: (N, classes) to add to the dense pass's logits, and (N, 4) box offsets.

        The geometry scales and shifts the hidden layer: the task mapping of eq. 4, made smooth.
        """
        with self._narrow(cells):
            scale, shift = self.body["shape"](geometry).chunk(2, 1)
            x = _norm(self.body["cells"](torch.cat([cells, witness.to(cells.dtype)], 1)))
            x = F.relu(x * (1 + scale) + shift)
            x = _norm(x + F.relu(self.body["judge"](x)))
            anything, offsets = self.shared["set"](x).float().split([1, 4], 1)
            return anything + self.by_class["set"](x).float(), 0.2 * offsets
