"""The cascade's codes: 96 bytes for the coarse stage and, for wide vectors, the paper's PQ."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.encoding.pca import PCA
from brgpu.encoding.pq import ProductQuantiser, paper_width
from brgpu.kernels.inner import inner
from brgpu.progress import progress
from brgpu.retrieval.store import Store, Writer
from brgpu.storage.bundle import Bundle

COARSE_BYTES = 96  # the most that faiss's GPU index takes

#: A collection gets codes from this many items and bytes of vectors or, if its vectors are wide,
#: from these bytes alone. Until then an exact scan takes milliseconds.
CASCADE_ITEMS, CASCADE_BYTES, WIDE_BYTES = 20_000, 2**25, 2**30

_PARTS, _WIDTH = 2 * COARSE_BYTES, 8  # sub-quantisers of 4 bits, on up to 8 components each
_WIDE = 4096  # dimensions; above this, a shortlist is re-ranked on PQ codes first
_GROWTH = 3  # the quantisers are trained again when the collection has grown this many times


def _slots(variances: Tensor) -> Tensor:
    """The component in each of the _PARTS x _WIDTH places; len(variances) marks an empty one.

    Bits are shared out by reverse water-filling, half a bit for each doubling of the variance, and
    components are grouped so that each group has about four.
    """
    count = len(variances)
    logs, order = (variances.double().cpu() + 1e-30).log2().div(2).sort(descending=True)
    levels = torch.linspace(logs[0] - 40, logs[0], 4000, dtype=torch.float64)
    shares = (logs - levels[:, None]).clamp(0, 4)
    bits = shares[(shares.sum(1) <= 4 * _PARTS).int().argmax()].clamp(min=4 / _WIDTH)
    groups = ((bits.cumsum(0) - bits / 2) / 4).long()
    rank = torch.arange(count) - torch.searchsorted(groups, groups)
    used = (groups < _PARTS) & (rank < _WIDTH)
    slots = torch.full((_PARTS * _WIDTH,), count)
    slots[(groups * _WIDTH + rank)[used]] = order[used]
    return slots.to(variances.device)


@dataclass
class Quantisers:
    """The coarse code is a PQ code of the vector's principal components.

    Unlike the paper's, it needs no SVM of its own: it approximates the same inner product.
    """

    axes: Tensor  #: (d, D)
    offset: Tensor  #: (d,) the projected mean
    slots: Tensor
    coarse: Tensor  #: (192, 16, 8) centroids
    fine: Tensor | None = None  #: (M, 256, 4 or 8) centroids

    @classmethod
    def fit(cls, store: Store, device: torch.device) -> "Quantisers":
        """Train on two random samples: variances on the axes' own sample would be overstated."""
        dim, generator = store.vectors.dim, torch.Generator().manual_seed(0)
        size = 16_384 if dim <= _WIDE else min(4096, 2**29 // dim)

        def sample() -> Tensor:
            rows = torch.randperm(len(store), generator=generator)[:size].sort().values.to(device)
            kind = torch.float32 if dim <= _WIDE else torch.bfloat16
            return torch.cat(
                [store.vectors.read(part).to(kind) for part in rows.split(_block(dim))]
            )

        pca, x = PCA.fit(sample(), min(1024, 2**26 // dim)), sample()
        z = torch.cat([pca.encode(part) for part in x.split(_block(dim))])
        slots = _slots(z.var(0, correction=0))
        fine = ProductQuantiser.fit(x, paper_width(dim)).centroids if dim > _WIDE else None
        del x  # this is the peak of indexing's memory
        z = F.pad(z.bfloat16(), (0, 1))[:, slots]
        coarse = ProductQuantiser.fit(z, _WIDTH, 16, iterations=12)
        return cls(pca.axes, pca.axes @ pca.mean, slots, coarse.centroids, fine)

    def encode(self, x: Tensor) -> Tensor:
        """(N, D) -> (N, 96) uint8 coarse codes, the even sub-quantisers in the low four bits."""
        z = F.pad(inner(x, self.axes) - self.offset, (0, 1)).index_select(1, self.slots)
        nibbles = ProductQuantiser(self.coarse).encode(z)
        return nibbles[:, 0::2] | nibbles[:, 1::2] << 4

    def tables(self, weights: Tensor) -> Tensor:
        """(D,) -> (192, 16): the coarse score is a sum of one entry a row, plus a constant."""
        return ProductQuantiser(self.coarse).tables(F.pad(self.axes @ weights, (0, 1))[self.slots])

    @classmethod
    def load(cls, store: Store, device: torch.device) -> "Quantisers":
        """Those of a store that has codes."""
        return cls(**Bundle.load(store.quantisers, "set of quantisers").to(device).tensors)


def byte_tables(tables: Tensor) -> Tensor:
    """(192, 16) -> (96, 256): the same code, read a byte at a time."""
    return (tables[0::2, None, :] + tables[1::2, :, None]).flatten(1)


def _block(dim: int) -> int:
    return max(64, 2**21 // dim)


def update_codes(writer: Writer, device: torch.device, *, force: bool = False) -> None:
    """Give every item its codes and commit, training the quantisers first if that is due."""
    count = len(writer)
    size = count * writer.vectors.column.width
    large = (count >= CASCADE_ITEMS and size >= CASCADE_BYTES) or size >= WIDE_BYTES
    ever = count + writer.meta.get("pruned", 0)
    new = min(count, ever - writer.trained_on)
    if new and (force or (large and count >= _GROWTH * (count - new))):
        quantisers = Quantisers.fit(writer, device)
        fine = 1 if quantisers.fine is None else len(quantisers.fine)
        writer.meta["codes"] = {"trained_on": ever, "coarse": COARSE_BYTES, "fine": fine}
        writer.open_codes(writer.catalogue)
        tensors = {name: value for name, value in vars(quantisers).items() if value is not None}
        Bundle({}, tensors).save(writer.quantisers, "set of quantisers")
    elif writer.trained_on and len(writer.coarse) < count:
        quantisers = Quantisers.load(writer, device)
    else:
        return
    rows = torch.arange(len(writer.coarse), count, device=device)
    for part in progress(rows.split(_block(writer.vectors.dim)), "Compressing"):
        x = writer.vectors.read(part)
        writer.coarse.append(quantisers.encode(x))
        if quantisers.fine is not None:
            writer.fine.append(ProductQuantiser(quantisers.fine).encode(x))
    writer.commit()
