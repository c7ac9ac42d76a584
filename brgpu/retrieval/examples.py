"""Examples of any kind, as vectors. A file is encoded once, however often it is used."""

import logging
import os
from contextlib import suppress
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brgpu.encoding.encoder import Encoder
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import extract_stream
from brgpu.images.load import as_list, expand, is_still_file
from brgpu.images.walk import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from brgpu.progress import progress
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.matrices import as_matrix, float_blocks
from brgpu.retrieval.reading import content_digest
from brgpu.retrieval.snapshot import Snapshot
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache

log = logging.getLogger("brgpu")


def _is_like_a_path(text: str) -> bool:
    media = os.path.splitext(text)[1].lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES
    folder, separator, _ = text.rpartition(os.sep)
    return (
        media
        or text.startswith(("./", "../", "/", "~/"))
        or bool(separator and os.path.isdir(folder))
    )


def check_text(text: object) -> None:
    """Refuse an empty text, and an example or its path in the place of words."""
    if text is None:
        return
    if not isinstance(text, str) or _is_like_a_path(text.strip()):
        named = f"'{text}'" if isinstance(text, str) else f"A {type(text).__name__}"
        raise BrgpuError(
            f"{named} is no text to search for; give examples as --like or positives=."
        )
    if not text.strip():
        raise BrgpuError("The text is empty.")


def _listed(examples: Any, dim: int) -> list[Any]:
    """Like `as_list`, but (dim,) and (n, dim) floats are vectors, not ids or grey images."""
    if isinstance(examples, Tensor | np.ndarray) and examples.ndim in (1, 2):
        floats = (
            examples.is_floating_point()
            if isinstance(examples, Tensor)
            else examples.dtype.kind == "f"
        )
        if floats and (examples.ndim == 1 or examples.shape[1] == dim):
            return [examples] if examples.ndim == 1 else list(examples)
    return as_list(examples)


def item_id(example: Any, snapshot: Snapshot) -> int | None:
    """The id of an example that is an item of this index."""
    if isinstance(example, Hit):
        return example.id if example.index_id == snapshot.store.numbering else None
    if isinstance(example, Tensor | np.ndarray) and example.ndim == 0:
        example = example.item()
    return int(example) if isinstance(example, Integral) and not isinstance(example, bool) else None


def example_vectors(examples: Any, snapshot: Snapshot, encoder: Encoder | None) -> Tensor:
    """(n, D) float32, in the order given. A folder stands for its images."""
    dim = snapshot.store.vectors.dim

    def kind(example: Any) -> str:
        if item_id(example, snapshot) is not None:
            return "item"
        return (
            "vector" if isinstance(example, Tensor | np.ndarray) and example.ndim == 1 else "image"
        )

    parts = [torch.empty(0, dim, device=snapshot.device)]
    for name, own in groupby(_listed(examples, dim), kind):
        if name == "item":
            ids = [number for e in own if (number := item_id(e, snapshot)) is not None]
            parts.append(snapshot.store.vectors.read(snapshot.checked(ids)))
        elif name == "image":
            parts.append(_image_vectors(list(own), snapshot, encoder))
        for vector in own if name == "vector" else ():
            if len(vector) != dim:
                raise BrgpuError(f"The index holds {dim}-D vectors, not {len(vector)}-D ones.")
            parts += [block.to(snapshot.device) for block in float_blocks(as_matrix(vector[None]))]
    return torch.cat(parts)


def _image_vectors(images: list[Any], snapshot: Snapshot, encoder: Encoder | None) -> Tensor:
    """A file's vector comes from the index, else from the cache, else from the encoder."""
    if encoder is None:
        raise BrgpuError("An index of bare vectors cannot encode images; give item ids or vectors.")
    cache, fresh = Cache("examples", encoder.identity), []
    vectors: list[Tensor | None] = []
    for source, in_folder in expand(images):
        digest, known = None, None
        if is_still_file(source):
            with suppress(ImageError):  # the loader reports it
                digest = content_digest(source)
        if digest:
            with snapshot.catalogue() as files:
                record = next(files.with_digest(digest), None)
                indexed = (
                    record and record.first < len(snapshot.store) and not files.timing(record.first)
                )
            if record and indexed:
                known = snapshot.store.vectors.read(snapshot.checked([record.first]))[0]
            elif entry := cache.get(digest.hex()):
                known = entry.tensors["vector"].to(snapshot.device)
        if known is None:
            fresh.append((len(vectors), source, in_folder, digest))
        vectors.append(known)
    results = extract_stream(
        encoder.encode, (job[1] for job in fresh), encoder.fit_size, encoder.device
    )
    for (place, _, in_folder, digest), result in zip(
        fresh, progress(results, "Encoding examples", len(fresh)), strict=True
    ):
        if isinstance(result, ImageError):
            if not in_folder:
                raise result
            log.warning("Skipped %s", result)
        elif not (in_folder and result[0].drawn):
            vectors[place] = result[1]
            if digest and not result[0].drawn:
                cache.put(digest.hex(), Bundle({}, {"vector": result[1]}))
    if not (good := [vector for vector in vectors if vector is not None]):
        raise BrgpuError("None of the example images can be read.")
    return torch.stack(good)
