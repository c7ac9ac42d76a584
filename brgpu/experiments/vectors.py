"""Encoded images for the retrieval experiments, cached on disk so that a run resumes."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from brgpu.encoding.encoder import Encoder
from brgpu.encoding.registry import make_encoder, restore_encoder
from brgpu.errors import ImageError
from brgpu.features.batches import chunks, extract_stream
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache, file_digest


def content_key(paths: Sequence[object]) -> str:
    """A name for these files' bytes, in this order."""
    return Bundle({"files": [file_digest(str(path)) for path in paths]}).fingerprint()


def encode_files(encoder: Encoder, *sets: Sequence[PathLike]) -> Tensor:
    """(N, dim) float16 vectors of all `sets`, on the CPU."""
    cache = Cache("vectors", encoder.identity)

    def encode(chunk: list[PathLike]) -> Bundle:
        vectors = []
        for result in extract_stream(encoder, chunk, encoder.fit_size, encoder.device):
            if isinstance(result, ImageError):
                raise result
            vectors.append(result.output.half().cpu())
        return Bundle({}, {"x": torch.stack(vectors)})

    out = torch.empty(sum(map(len, sets)), encoder.dim, dtype=torch.float16)
    batches = [chunk for paths in sets for chunk in chunks(paths, 128)]
    first = 0
    for chunk in progress(batches, f"Encoding, {encoder.name}"):
        entry = cache.get_or_make(content_key(chunk), partial(encode, chunk))
        out[first : first + len(chunk)] = entry.tensors["x"]
        first += len(chunk)
    return out


def fitted_encoder(name: str, paths: Sequence[PathLike], device: torch.device) -> Encoder:
    """The encoder of this name, fitted on `paths`."""
    entry = Cache("encoder", name).get_or_make(
        content_key(paths), lambda: make_encoder(name, paths, device).record()
    )
    return restore_encoder(entry, device)
