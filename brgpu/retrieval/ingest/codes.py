"""Keeping the cascade's codes up to date as a collection grows and drifts."""

import torch
from torch import Tensor

from brgpu.encoding.pq import ProductQuantiser
from brgpu.progress import progress
from brgpu.retrieval.search.quantisers import COARSE_BYTES, Quantisers, block_rows
from brgpu.retrieval.store.folder import Writer
from brgpu.storage.bundle import Bundle

#: A collection gets codes from this many items and bytes of vectors or, if its vectors are wide,
#: from these bytes alone. Until then an exact scan takes milliseconds.
CASCADE_ITEMS = 20_000
CASCADE_BYTES = 2**25
WIDE_BYTES = 2**30

_GROWTH = 3  # the quantisers are trained again when the collection has grown this many times
_DRIFT = 0.05  # or when new misfits make up this share of it, and so slow every search
# A misfit's error is this many robust standard deviations above the median, and this many times
# the median. On SigLIP vectors that drifted from cats to all of VOC, misses began above twice.
_DEVIATIONS = 5
_LEAST_RATIO = 1.5
_ERRORS_SAMPLED = 1024


def update_codes(writer: Writer, device: torch.device, *, force: bool = False) -> None:
    """Give every item its codes and commit, training the quantisers first if that is due."""
    count = len(writer)
    new = writer.added_since_training
    size = count * writer.vectors.column.width
    large = (count >= CASCADE_ITEMS and size >= CASCADE_BYTES) or size >= WIDE_BYTES
    if new and (force or (large and count >= _GROWTH * (count - new))):
        _encode(writer, _train(writer, device))
    elif writer.trained_on and count and not _is_checked(writer):
        _encode(writer, Quantisers.load(writer, device))
        new_misfits = writer.rows(writer.catalogue.misfits()) >= count - new
        if new_misfits.sum() > _DRIFT * count:
            _encode(writer, _train(writer, device))
    if writer.catalogue.changed:
        writer.commit()


def _is_checked(writer: Writer) -> bool:
    return "error_limit" in writer.meta["codes"] and len(writer.coarse) == len(writer)


def _train(writer: Writer, device: torch.device) -> Quantisers:
    """Fit and save new quantisers, and start empty columns for their codes."""
    quantisers = Quantisers.fit(writer, device)
    writer.meta["codes"] = {
        "trained_on": len(writer) + writer.meta.get("pruned", 0),
        "coarse": COARSE_BYTES,
        "fine": 1 if quantisers.fine is None else len(quantisers.fine),
    }
    writer.open_codes(writer.catalogue)
    tensors = {name: value for name, value in vars(quantisers).items() if value is not None}
    Bundle({}, tensors).save(writer.quantisers, "set of quantisers")
    return quantisers


def _error_limit(writer: Writer, quantisers: Quantisers) -> float:
    """The greatest error that is ordinary among the items that the quantisers were trained on."""
    trained = max(1, len(writer) - writer.added_since_training)
    rows = torch.arange(
        0, trained, max(1, trained // _ERRORS_SAMPLED), device=quantisers.axes.device
    )
    blocks = rows.split(block_rows(writer.vectors.dim))
    errors = torch.cat([quantisers.encode(writer.vectors.read(block)).errors for block in blocks])
    median = errors.median()
    deviation = 1.48 * (errors - median).abs().median()
    return float(torch.maximum(median + _DEVIATIONS * deviation, _LEAST_RATIO * median))


def _encode(writer: Writer, quantisers: Quantisers) -> None:
    """Append the codes that are missing, and list the misfits among the rows not yet checked."""
    codes = writer.meta["codes"]
    first = len(writer.coarse) if "error_limit" in codes else 0
    if "error_limit" not in codes:
        codes["error_limit"] = _error_limit(writer, quantisers)
    rows = torch.arange(first, len(writer), device=quantisers.axes.device)
    misfits: list[Tensor] = []
    for block in progress(rows.split(block_rows(writer.vectors.dim)), "Compressing"):
        vectors = writer.vectors.read(block)
        coded = quantisers.encode(vectors)
        misfits.append(block[coded.errors > codes["error_limit"]].cpu())
        has_code = max(0, len(writer.coarse) - int(block[0]))
        writer.coarse.append(coded.codes[has_code:])
        if quantisers.fine is not None and has_code < len(block):
            writer.fine.append(ProductQuantiser(quantisers.fine).encode(vectors[has_code:]))
    first_id = int(writer.ids.of(torch.tensor(first)))
    writer.catalogue.replace_misfits(first_id, writer.ids.of(torch.cat(misfits)))
