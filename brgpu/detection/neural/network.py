"""The ranker's weights: a dense pass over an image's tokens, and a network that scores sets.

The dense pass is a small U-Net, which predicts a box and a logit for each class at every token.
Such a prediction is a *vote*. The set network corrects the best vote that a set of boxes holds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brgpu.detection.tokens import SPREAD, Tokens
from brgpu.kernels.linear import fastest_dtype

CELLS = 6  # a set is described by this many cells each way: 4 on its box, and a ring round it
GEOMETRY = 16  # numbers that describe a set's shape, place and votes
_FINE = 128  # channels of the U-Net at the resolution of the tokens
_COARSE = 160  # channels at its three lower resolutions
_POOLED = 48  # channels of the map that cells are pooled from
_HIDDEN = 256  # width of the set network


def _norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class _Conv(nn.Linear):
    """A layer norm and a 3 x 3 convolution of (B, H, W, C). Muon needs its weight as a matrix."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(9 * inputs, outputs)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        y = F.conv2d(_norm(x).permute(0, 3, 1, 2), weight, self.bias, self.stride, padding=1)
        return y.permute(0, 2, 3, 1)


class _Block(nn.Module):
    """A residual block, on (B, H, W, C)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = _Conv(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.out(F.relu(self.mix(x)))


def _upsample(x: Tensor, like: Tensor) -> Tensor:
    """Double the resolution of (B, H, W, C), and match the size and type of `like`."""
    y = F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2, mode="bilinear").permute(0, 2, 3, 1)
    return y[:, : like.shape[1], : like.shape[2]].to(like.dtype)


def _output(inputs: int, outputs: int, bias: float = 0) -> nn.Linear:
    """Return a last layer that at first gives `bias`, whatever its input."""
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs, device=torch.get_default_device())
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, bias)
    return layer


@dataclass
class DenseOutput:
    """What the dense pass gives at each of a batch's (B, H, W) tokens.

    Attributes:
        logits: (B, H W, classes) logits that an object is centred near the token.
        boxes: (B, H W, 4) box of that object, xyxy in working pixels.
        hidden: (B, H W, 128) features that those were predicted from.
        pooled: (B, H, W, 48) features that are pooled to describe a set.
    """

    logits: Tensor
    boxes: Tensor
    hidden: Tensor
    pooled: Tensor


def token_centres(shape: Sequence[int], device: torch.device) -> Tensor:
    """Return the (H W, 2) x and y of the centres of (H, W) tokens, in working pixels."""
    y, x = (torch.arange(n, device=device) for n in shape)
    return (torch.cartesian_prod(y, x).flip(1) + 0.5) * Tokens.step


class DenseNetwork(nn.Module):
    """The dense pass, for tokens of `dim` channels and this many `classes`.

    Only `by_class` depends on the classes, so the rest carries over to new ones. The names of the
    layers are the keys of their weights in a saved detector.
    """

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
            }
        )
        # Five outputs: a logit that all classes share, and four numbers for a box.
        self.shared = nn.ModuleDict({"token": _output(_FINE, 5)})
        self.by_class = nn.ModuleDict(
            {
                "affinity": _output(dim, classes, -math.log(200 * classes)),
                "token": _output(_FINE, classes),
            }
        )

    def _autocast(self, x: Tensor) -> torch.autocast:
        """Compute in bfloat16, if that is faster on the device of `x`."""
        fast = fastest_dtype(x.device) == torch.bfloat16
        return torch.autocast(x.device.type, torch.bfloat16, enabled=fast)

    def dense(self, tokens: Tensor) -> DenseOutput:
        """Run the dense pass on (B, H, W, D) tokens, in the units of `Tokens`."""
        body: dict[str, nn.ModuleList] = dict(self.body.items())  # type: ignore[arg-type]
        with self._autocast(tokens):
            tokens = tokens.to(fastest_dtype(tokens.device)) / SPREAD
            levels = [body["entry"](tokens)]
            for down, block in zip(body["down"], body["falling"], strict=True):
                levels.append(block(down(levels[-1])))
            x = levels.pop()
            for block in body["rising"]:
                skip = levels.pop()
                x = block(_upsample(x, skip) + skip)
            skip = levels.pop()
            hidden = _norm(body["fine"](_upsample(body["narrow"](x), skip) + skip))
            pooled = body["pooled"](hidden)
            hidden = hidden.flatten(1, 2)
            objectness, sides = self.shared["token"](hidden).float().split([1, 4], 2)
            class_logits = self.by_class["token"](hidden).float()
            class_logits = class_logits + self.by_class["affinity"](tokens.flatten(1, 2))
        # A side may lie half a token behind the centre: a tiny object need not cover one.
        reach = ((sides + 1).clamp(max=6).exp() - 0.5) * Tokens.step
        centres = token_centres(tokens.shape[1:3], tokens.device)
        low = centres - reach[..., :2]
        high = centres + reach[..., 2:]
        boxes = torch.cat([low, torch.maximum(high, low + 1)], 2)
        return DenseOutput(objectness + class_logits, boxes, hidden, pooled)


class Network(DenseNetwork):
    """The dense pass, and the set network."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__(dim, classes)
        self.body["cells"] = nn.Linear(CELLS**2 * _POOLED + _FINE, _HIDDEN)
        self.body["shape"] = nn.Sequential(
            nn.Linear(GEOMETRY, 64), nn.ReLU(), nn.Linear(64, 2 * _HIDDEN)
        )
        self.body["judge"] = nn.Linear(_HIDDEN, _HIDDEN)
        self.shared["set"] = _output(_HIDDEN, 5)
        self.by_class["set"] = _output(_HIDDEN, classes)

    def sets(self, cells: Tensor, vote_hidden: Tensor, geometry: Tensor) -> tuple[Tensor, Tensor]:
        """Run the set network on N sets.

        The geometry scales and shifts the hidden layer: the task mapping of eq. 4, made smooth.

        Args:
            cells: (N, 36 * 48) means of `DenseOutput.pooled` in the cells on each set's box.
            vote_hidden: (N, 128) `DenseOutput.hidden` of its best vote, or zeros if it has none.
            geometry: (N, 16).

        Returns:
            (N, classes) to add to the dense pass's logits, and (N, 4) offsets for `shift_boxes`.
        """
        with self._autocast(cells):
            scale, shift = self.body["shape"](geometry).chunk(2, 1)
            x = _norm(self.body["cells"](torch.cat([cells, vote_hidden.to(cells.dtype)], 1)))
            x = F.relu(x * (1 + scale) + shift)
            x = _norm(x + F.relu(self.body["judge"](x)))
            objectness, offsets = self.shared["set"](x).float().split([1, 4], 1)
            return objectness + self.by_class["set"](x).float(), 0.2 * offsets
