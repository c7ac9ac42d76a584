"""The proposer: the detector's dense pass with one class, "object", on SigLIP 2's tokens."""

import math
from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brgpu.detection.neural.evidence import gather_evidence
from brgpu.detection.neural.network import DenseNetwork, DenseOutput
from brgpu.detection.tokens import SPREAD, Tokens
from brgpu.kernels.linear import fastest_dtype
from brgpu.storage.bundle import Bundle

#: Made by `brgpu reproduce proposer`.
WEIGHTS = Path(__file__).with_name("proposer.safetensors")
#: The layers whose tokens it reads. The early ones know where edges lie within a patch.
LAYERS = (3, 6, 9, 12)
#: Each of the 14 x 14 tokens is split in four. This is the image's side in the dense pass's pixels.
SIDE = 28 * Tokens.step

_TOKEN = 768  # channels of a layer
_NARROW = 256  # channels that all layers' tokens are reduced to
_PART = 128  # channels of a quarter of a token
_VOTES = 256  # the strongest, which are clustered into proposals


class Proposals(NamedTuple):
    """K boxes in each of B images, the likeliest first.

    Attributes:
        boxes: (B, K, 4) xyxy, as shares of the image's width and height.
        logits: (B, K) that a box fits an object; minus infinity for padding.
    """

    boxes: Tensor
    logits: Tensor


class Proposer(nn.Module):
    """Proposes boxes round anything that looks like an object."""

    def __init__(self) -> None:
        super().__init__()
        self.narrow = nn.Linear(len(LAYERS) * _TOKEN, _NARROW)
        self.split = nn.Linear(_NARROW, 4 * _PART)
        self.network = DenseNetwork(_PART, classes=1)

    def forward(self, hidden: Tensor) -> DenseOutput:
        """Run the dense pass on the (B, 14, 14, 4, 768) normalised tokens of `LAYERS`."""
        fast = fastest_dtype(hidden.device) == torch.bfloat16
        with torch.autocast(hidden.device.type, torch.bfloat16, enabled=fast):
            quarters = self.split(F.gelu(self.narrow(hidden.flatten(3))))
        grid = quarters.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return self.network.dense(SPREAD * grid)

    @torch.no_grad()
    def propose(self, hidden: Tensor, count: int) -> Proposals:
        """Return `count` proposals for each image, of which at least one is not padding."""
        dense = self(hidden)
        size = dense.boxes.new_full((2,), SIDE)
        votes = gather_evidence(dense, size, _VOTES, least=-math.inf)
        lacking = count - votes.logits.shape[1]  # padding by a negative number cuts
        boxes = F.pad(votes.boxes, (0, 0, 0, lacking)) / SIDE
        return Proposals(boxes.clamp(0, 1), F.pad(votes.logits, (0, lacking), value=-math.inf))

    def bundle(self) -> Bundle:
        """Return its weights, in bfloat16."""
        return Bundle({}, {name: value.bfloat16() for name, value in self.state_dict().items()})

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        """Restore it, frozen, on the device of the bundle's tensors."""
        with torch.device("meta"):
            proposer = cls()
        weights = {
            name: value.to(fastest_dtype(value.device)) for name, value in bundle.tensors.items()
        }
        proposer.load_state_dict(weights, assign=True)
        return proposer.requires_grad_(False)
