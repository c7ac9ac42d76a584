"""Item ids, which never change, and the rows of the shards, which a prune closes up."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Ids:
    """Converts between ids and rows. Both are (n,) int64 on the CPU, and sort alike.

    Args:
        pruned: (m, 2) the first id and the length of each deleted range, in order.
    """

    def __init__(self, pruned: Tensor) -> None:
        firsts, counts = pruned.T.contiguous()
        self._firsts = firsts
        self._ends = F.pad(firsts + counts, (1, 0))  # entry i: the end of the range before range i
        self._deleted = F.pad(counts.cumsum(0), (1, 0))  # entry i: the ids deleted before range i
        self._rows_before = firsts - self._deleted[:-1]
        self.deleted = int(self._deleted[-1])

    def of(self, rows: Tensor) -> Tensor:
        """The ids of the items in these rows."""
        return rows + self._deleted[torch.searchsorted(self._rows_before, rows, right=True)]

    def rows(self, ids: Tensor) -> Tensor:
        """The rows of these items, with -1 for one that was deleted."""
        ranges_before = torch.searchsorted(self._firsts, ids, right=True)
        rows = ids - self._deleted[ranges_before]
        return rows.where(ids >= self._ends[ranges_before], -1)
