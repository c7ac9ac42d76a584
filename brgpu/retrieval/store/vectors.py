"""The full vectors of an index, as 16-bit integers with a scale, or as bits."""

import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.kernels.pq_scan import pq_scan
from brgpu.kernels.row_dot import pack_rows, row_bytes, row_dot, unpack_rows
from brgpu.retrieval.store.shards import Column

#: Two encodings of one picture differ by less than this share of their length, once stored.
ROUNDING = 1e-3


class Vectors:
    """(N, dim) vectors in a column. Every row that is read is checked for damage."""

    def __init__(self, column: Column, dim: int) -> None:
        self.column = column
        self.dim = dim

    @staticmethod
    def width(dim: int) -> int:
        """Bytes to a row."""
        return row_bytes(dim)

    def _sound(self, values: Tensor, rows: Tensor) -> Tensor:
        first = values.view(len(values), -1)[:, 0] if len(values) else values
        if (broken := first.isnan()).any():
            raise BrgpuError(
                f"The index {self.column.folder} is damaged: the vector of item "
                f"{int(rows[broken][0])} fails its checksum."
            )
        return values

    def append(self, vectors: Tensor) -> None:
        """Add (n, dim) float32."""
        self.column.append(pack_rows(vectors, len(self.column)))

    def read(self, rows: Tensor) -> Tensor:
        """(n,) -> (n, dim) float32, on the device of `rows`."""
        return self._sound(unpack_rows(self.column.read(rows), rows, self.dim), rows)

    def score(self, weights: Tensor, rows: Tensor) -> Tensor:
        """(n,) exact inner products."""
        scores = self.column.apply(
            lambda s, local, first: row_dot(s, weights.to(s.device), local, first), rows
        )
        return self._sound(scores, rows)


class Bits(Vectors):
    """Vectors of +-1/sqrt(dim), eight entries to a byte, scored a byte at a time."""

    @staticmethod
    def width(dim: int) -> int:
        return dim // 8

    def _patterns(self, device: torch.device) -> Tensor:
        bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
        return (2.0 * bits - 1) / self.dim**0.5

    def append(self, vectors: Tensor) -> None:
        bits = (vectors > 0).unflatten(1, (-1, 8)) << torch.arange(8, device=vectors.device)
        self.column.append(bits.sum(2).to(torch.uint8))

    def read(self, rows: Tensor) -> Tensor:
        return self._patterns(rows.device)[self.column.verified().read(rows).long()].flatten(1)

    def score(self, weights: Tensor, rows: Tensor) -> Tensor:
        return scan_codes(self.column, weights.view(-1, 8) @ self._patterns(weights.device).T, rows)


def scan_codes(codes: Column, tables: Tensor, rows: Tensor) -> Tensor:
    """`pq_scan` over a column."""
    return codes.verified().apply(
        lambda shard, local, _: pq_scan(shard, tables.to(shard.device), local), rows
    )
