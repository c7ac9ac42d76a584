"""Encoding example images. A file is encoded once, however often it is used."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from brgpu.encoding.encoder import Encoder
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import extract_stream
from brgpu.images.load import Crop, ImageLike, InputImage, is_still_file
from brgpu.progress import progress
from brgpu.retrieval.encoded import Encoded, PictureEncoder
from brgpu.retrieval.evidence import Place
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store.checks import bytes_digest
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache

log = logging.getLogger("brgpu")


class EncodedImage(NamedTuple):
    """An example, and its place if it is one of the index's photos."""

    encoded: Encoded
    place: Place | None = None


def _indexed(digest: bytes, snapshot: Snapshot) -> EncodedImage | None:
    """What the index holds of the photo with these bytes, if anything."""
    with snapshot.items.catalogue() as source:
        record = next(source.with_digest(digest), None)
        if record is None or record.first >= snapshot.store.next_id:
            return None
        if source.picture(record.first).time is not None:
            return None
    vector = snapshot.vectors([record.first])[0]
    rows = snapshot.items.rows([record.first])
    regions = snapshot.regions.packed(rows)[0] if snapshot.regions.count else None
    return EncodedImage(Encoded(vector, regions), Place(record.key.hex()) if record.key else None)


def _file_digest(image: ImageLike | ImageError) -> bytes | None:
    if is_still_file(image):
        with suppress(ImageError):  # the loader reports it
            return bytes_digest(image)
    return None


def _cached(cache: Cache, digest: bytes, device: torch.device) -> EncodedImage | None:
    if (entry := cache.get(digest.hex())) is None:
        return None
    return EncodedImage(Encoded(entry.tensors["vector"].to(device), entry.tensors.get("regions")))


def encode_images(
    images: Sequence[InputImage], snapshot: Snapshot, encoder: Encoder | None
) -> dict[int, EncodedImage]:
    """Encode images as the index does, or take them from it or from the cache.

    Returns:
        By its place in `images`, and in that order, each image that can be used. The regions of a
        `Crop` are all its box.
    """
    if encoder is None:
        raise BrgpuError("An index of bare vectors cannot encode images; give item ids or vectors.")
    encode = PictureEncoder(encoder, snapshot.store.detail)
    cache = Cache("examples", encoder.identity, snapshot.store.detail)
    digests = [_file_digest(image.source) for image in images]
    done: dict[int, EncodedImage] = {}
    for i, digest in enumerate(digests):
        if digest and (
            known := _indexed(digest, snapshot) or _cached(cache, digest, encode.device)
        ):
            done[i] = known
    new = [i for i in range(len(images)) if i not in done]
    sources = (images[i].source for i in new)
    results = extract_stream(encode, sources, encode.fit_size, encode.device)
    for i, result in zip(new, progress(results, "Encoding examples", len(new)), strict=True):
        source, in_folder = images[i]
        if isinstance(result, ImageError):
            if not in_folder:
                raise result
            log.warning("Skipped %s", result)
            continue
        photo, encoded = result
        if isinstance(source, Crop) and snapshot.regions.count:
            encoded = encoded._replace(regions=encode.crop_regions(source))
        if not (photo.drawn and in_folder):
            done[i] = EncodedImage(encoded)
        if (digest := digests[i]) and not photo.drawn:
            tensors = {name: v for name, v in encoded._asdict().items() if v is not None}
            cache.put(digest.hex(), Bundle({}, tensors))
    if not done:
        raise BrgpuError("None of the example images can be read.")
    return dict(sorted(done.items()))
