"""A product code of principal components, with 4 bits for each group of them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.encoding.pq import ProductQuantiser

_WIDTH = 8  # the most components in a group


def _slots(variances: Tensor, groups: int) -> Tensor:
    """The component in each of the groups x _WIDTH places; len(variances) marks an empty one.

    Bits are shared out by reverse water-filling, half a bit for each doubling of the variance, and
    components are grouped so that each group has about four.
    """
    count = len(variances)
    logs, order = (variances.double().cpu() + 1e-30).log2().div(2).sort(descending=True)
    levels = torch.linspace(logs[0] - 40, logs[0], 4000, dtype=torch.float64)
    shares = (logs - levels[:, None]).clamp(0, 4)
    bits = shares[(shares.sum(1) <= 4 * groups).int().argmax()].clamp(min=4 / _WIDTH)
    group = ((bits.cumsum(0) - bits / 2) / 4).long()
    rank = torch.arange(count) - torch.searchsorted(group, group)
    used = (group < groups) & (rank < _WIDTH)
    slots = torch.full((groups * _WIDTH,), count)
    slots[(group * _WIDTH + rank)[used]] = order[used]
    return slots.to(variances.device)


@dataclass
class BalancedCode:
    """Codes d centred components in M bytes. A strong one has a group to itself; weak ones share.

    Attributes:
        slots: (2 M * 8,) the component in each place of each group, or d where there is none.
        centroids: (2 M, 16, 8). Group 2 m is in the low four bits of byte m.
    """

    slots: Tensor
    centroids: Tensor

    @classmethod
    def fit(cls, components: Tensor, size: int) -> "BalancedCode":
        """Learn a code of `size` bytes from (N, d) components."""
        slots = _slots(components.var(0, correction=0), 2 * size)
        grouped = F.pad(components.bfloat16(), (0, 1))[:, slots]
        return cls(slots, ProductQuantiser.fit(grouped, _WIDTH, 16, iterations=12).centroids)

    def encode(self, components: Tensor) -> Tensor:
        """(N, d) -> (N, M) uint8."""
        grouped = F.pad(components, (0, 1)).index_select(1, self.slots)
        nibbles = ProductQuantiser(self.centroids).encode(grouped)
        return nibbles[:, 0::2] | nibbles[:, 1::2] << 4

    def decode(self, codes: Tensor, dim: int) -> Tensor:
        """(N, M) -> (N, d), where d is `dim`. A component without a slot is decoded as zero."""
        nibbles = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
        # Entry i of the table is centroid i % 16 of group i // 16.
        entries = nibbles + 16 * torch.arange(len(self.centroids), device=codes.device)
        grouped = F.embedding(entries, self.centroids.flatten(0, 1)).flatten(1)
        places = self.slots.new_full((dim + 1,), len(self.slots))
        places[self.slots] = torch.arange(len(self.slots), device=codes.device)
        return F.pad(grouped, (0, 1)).index_select(1, places[:-1])

    def tables(self, weights: Tensor) -> Tensor:
        """(d,) -> (2 M, 16): the inner product with a code is a sum of one entry a row."""
        return ProductQuantiser(self.centroids).tables(F.pad(weights, (0, 1))[self.slots])
