"""The regions of an index: 224 bytes each, in a code that is the same for every index.

A region's bytes are 213 for its vector, one for each trait, and two for each side of its box.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.detection.objects.regions import TRAITS, Regions
from brgpu.encoding.balanced import BalancedCode
from brgpu.errors import BrgpuError
from brgpu.indexing import take
from brgpu.kernels.region_scan import CHECKSUM_BYTES, pack_regions, region_scan, unpack_regions
from brgpu.retrieval.store.shards import Column
from brgpu.storage.bundle import Bundle

#: It is part of the format: no stored region can be read with any other.
CODE = Path(__file__).with_name("region-code.safetensors")

_VECTOR_BYTES = 213
_BOX_BYTES = 8
_BYTES = _VECTOR_BYTES + TRAITS + _BOX_BYTES
_TRAIT_RANGES = ((-0.05, 0.3), (-12.0, 0.0), (-12.0, 0.0))  # the values of the bytes 0 and 255
_LAST_STEP = 65_535  # of a box's side
_FOR_WORDS = 0.7  # the share of the code's care that goes to the directions of text queries
_ROUGH_BYTES = 32  # of a vector's code. The first hold its strongest components


@dataclass(frozen=True)
class RegionCode:
    """Codes the principal components of a vector, after stretching it where queries tend to point.

    Attributes:
        mean: (D,).
        analysis, synthesis: (D, D) from centred vectors to components, and back.
        code: Of the components.
    """

    mean: Tensor
    analysis: Tensor
    synthesis: Tensor
    code: BalancedCode

    @staticmethod
    def fit(vectors: Tensor, queries: Tensor) -> Bundle:
        """Learn a code from (N, D) region vectors and (n, D) typical queries, for a file."""
        mean = vectors.mean(0)
        moments = queries.T @ queries
        identity = torch.eye(len(mean), device=mean.device)
        values, axes = torch.linalg.eigh(identity.lerp(moments / moments.diag().mean(), _FOR_WORDS))
        stretch = axes * values.sqrt()
        stretched = (vectors - mean) @ stretch
        analysis = (stretch @ torch.linalg.eigh(stretched.T @ stretched).eigenvectors).half()
        code = BalancedCode.fit((vectors - mean) @ analysis.float(), _VECTOR_BYTES)
        synthesis = analysis.float().inverse().half()
        return Bundle(
            {}, {"mean": mean, "analysis": analysis, "synthesis": synthesis, **vars(code)}
        )

    def trait_scale(self) -> tuple[Tensor, Tensor]:
        """The (3,) values of a trait's byte 0, and of one step."""
        low, high = self.mean.new_tensor(_TRAIT_RANGES).unbind(1)
        return low, (high - low) / 255

    def encode(self, regions: Regions) -> Tensor:
        """Return the (..., 224) uint8 codes of any number of regions."""
        components = (regions.vectors - self.mean) @ self.analysis
        vectors = self.code.encode(components.flatten(0, -2)).view(*components.shape[:-1], -1)
        low, step = self.trait_scale()
        traits = ((regions.traits - low) / step).round().clamp(0, 255)
        sides = (_LAST_STEP * regions.boxes).round().int()
        parts = (vectors, traits, sides % 256, sides // 256)
        return torch.cat([part.to(torch.uint8) for part in parts], -1)

    def decode(self, codes: Tensor) -> Regions:
        """The inverse of `encode`. A vector is off by about an eighth of its length."""
        vector_codes, trait_codes, _ = codes.split([_VECTOR_BYTES, TRAITS, _BOX_BYTES], -1)
        components = self.code.decode(vector_codes.flatten(0, -2), len(self.mean))
        vectors = (components @ self.synthesis + self.mean).unflatten(0, codes.shape[:-1])
        low, step = self.trait_scale()
        return Regions(torch.cat([vectors, low + step * trait_codes], -1), boxes_of(codes))

    def tables(self, weights: Tensor) -> Tensor:
        """Return the (448, 16) tables by which `region_scan` applies (D + 3,) weights."""
        of_vector, of_traits = weights.split([len(self.mean), TRAITS])
        low, step = self.trait_scale()
        nibbles = torch.arange(16, device=weights.device)
        halves = torch.stack([nibbles, 16 * nibbles])  # what a byte's two halves stand for
        traits = ((of_traits * step)[:, None, None] * halves).flatten(0, 1)
        tables = torch.cat([self.code.tables(self.synthesis @ of_vector), traits])
        tables[0] += of_vector @ self.mean + of_traits @ low
        return F.pad(tables, (0, 0, 0, 2 * _BOX_BYTES))


def boxes_of(codes: Tensor) -> Tensor:
    """Return the (..., 4) boxes in (..., 224) codes, as shares of their pictures' sides."""
    low_bytes, high_bytes = codes[..., -_BOX_BYTES:].float().chunk(2, -1)
    return (low_bytes + 256 * high_bytes) / _LAST_STEP


@cache
def load_code(device: torch.device) -> RegionCode:
    """Return the shipped code."""
    tensors = Bundle.load(CODE, "region code").to(device).tensors
    code = BalancedCode(tensors["slots"], tensors["centroids"])
    matrices = tensors["analysis"].float(), tensors["synthesis"].float()
    return RegionCode(tensors["mean"], *matrices, code)


def rows_of(regions: Regions, count: int) -> Tensor:
    """Pack (B, count) regions, or (B, 1) with each repeated, as B rows on the CPU."""
    codes = load_code(regions.boxes.device).encode(regions)
    return pack_regions(codes.expand(-1, count, -1)).cpu()


class StoredRegions:
    """A column with the `count` regions of each item. Whatever gives a result is checked."""

    def __init__(self, column: Column, count: int) -> None:
        self.column = column
        self.count = count

    @staticmethod
    def width(count: int) -> int:
        """Bytes to a row."""
        return count * _BYTES + CHECKSUM_BYTES

    def _require(self, intact: Tensor, rows: Tensor) -> None:
        if not intact.all():
            raise BrgpuError(
                f"The index {self.column.folder} is damaged: the regions in row "
                f"{int(rows[~intact][0])} fail their checksum."
            )

    def packed(self, rows: Tensor) -> Tensor:
        """(n,) -> (n, width) uint8, on the device of `rows`."""
        return pack_regions(self.codes(rows))

    def codes(self, rows: Tensor) -> Tensor:
        """(n,) -> (n, count, 224) uint8, on the device of `rows`."""
        codes, intact = unpack_regions(self.column.read(rows), self.count)
        self._require(intact, rows)
        return codes

    def _bytes(self, rows: Tensor, first: int, count: int) -> Tensor:
        """(n,) -> (n, regions, count): only some bytes of each region, which are not checked."""
        part = slice(first * self.count, (first + count) * self.count)
        lines = self.column.apply(lambda shard, local, _: shard[local, part], rows)
        return lines.unflatten(1, (count, self.count)).mT

    def boxes(self, rows: Tensor) -> Tensor:
        """(n,) -> (n, count, 4), as from `boxes_of`, for rows that a scan has checked."""
        return boxes_of(self._bytes(rows, _BYTES - _BOX_BYTES, _BOX_BYTES))

    def best_traits(self, tables: Tensor, rows: Tensor) -> Tensor:
        """(n,) -> (n, 3) the traits of each item's best region."""
        best = self.scores(tables, rows).argmax(1, keepdim=True)
        codes = take(self._bytes(rows, _VECTOR_BYTES, TRAITS), best)[:, 0]
        low, step = load_code(rows.device).trait_scale()
        return low + step * codes

    def _scan(
        self, tables: Tensor, rows: Tensor, *, lines: Tensor | None = None, best: bool = False
    ) -> Tensor:
        def scan(shard: Tensor, local: Tensor, _: int) -> Tensor:
            return region_scan(shard, tables.to(shard.device), local, lines=lines, best=best)

        scores = self.column.apply(scan, rows)
        self._require(~scores[:, 0].isnan(), rows)
        return scores

    def scores(self, tables: Tensor, rows: Tensor) -> Tensor:
        """(n,) -> (n, count), for `RegionCode.tables`."""
        return self._scan(tables, rows)

    def best_scores(self, tables: Tensor, rows: Tensor) -> Tensor:
        """(n,) -> (n,) the score of each item's best region."""
        return self._scan(tables, rows, best=True)[:, 0]

    def rough_best_scores(self, tables: Tensor, rows: Tensor) -> Tensor:
        """`best_scores`, less a constant, from the first bytes of each vector and its traits."""
        traits = torch.arange(_VECTOR_BYTES, _VECTOR_BYTES + TRAITS)
        lines = torch.cat([torch.arange(_ROUGH_BYTES), traits])
        return self._scan(tables, rows, lines=lines, best=True)[:, 0]
