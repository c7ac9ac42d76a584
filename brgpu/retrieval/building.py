"""Creating an index and writing to it: the steps round `ingest`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from brgpu.encoding.encoder import Encoder
from brgpu.encoding.registry import is_fitted_on_photos, make_encoder
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.pretrained import MODELS
from brgpu.images.load import Source, as_list, load_image, longest_side
from brgpu.images.video import sample_frames
from brgpu.images.walk import File, find_images, is_video
from brgpu.retrieval import store
from brgpu.retrieval.ingest import Ingest, Report, add_vectors
from brgpu.retrieval.quantisers import update_codes
from brgpu.storage.atomic import PathLike

DEFAULT_ENCODER = "siglip"

_FIT_FRAMES = 200  # stills to fit a vocabulary on, where a collection has few photos

Found = list[File | ImageError]


def find_files(folders: Any) -> tuple[list[str], Found]:
    """The absolute roots, and the media under them."""
    if not (roots := [os.path.abspath(folder) for folder in as_list(folders)]):
        raise BrgpuError("No folder or file was given.")
    return roots, find_images(roots, video=True)


def _stills(found: Found) -> list[Source]:
    paths = [file.path for file in found if isinstance(file, File)]
    stills: list[Source] = [path for path in paths if not is_video(path)]
    videos = (
        [path for path in paths if is_video(path)][:_FIT_FRAMES]
        if len(stills) < _FIT_FRAMES
        else []
    )
    for video in videos:
        with suppress(ImageError):  # indexing lists it
            for frame in islice(sample_frames(video), _FIT_FRAMES // len(videos)):
                stills.append(load_image(frame.image, longest_side(500)).pixels)
    return stills


def create_for_files(
    path: Path, choice: Encoder | PathLike | None, found: Found, device: torch.device
) -> Encoder:
    """Make an empty index, and return its encoder, fitted on the files if it needs that."""
    store.require_free(path)
    choice = choice or DEFAULT_ENCODER
    encoder = make_encoder(choice, _stills(found) if is_fitted_on_photos(choice) else [], device)
    store.create(path, encoder.dim, encoder)
    return encoder


def check_same_encoder(
    own: Encoder | None, choice: Encoder | PathLike | None, identity: str
) -> None:
    """Refuse to add to an index with any encoder but its own."""
    if choice is None or (own and MODELS.get(str(choice), choice) == own.name):
        return
    other = (
        choice
        if is_fitted_on_photos(choice) or not own
        else make_encoder(choice, [], own.device).identity
    )
    if other != identity:
        raise BrgpuError(
            f"The index holds {identity} vectors, not {other} ones; build a new index for those."
        )


def add_files(path: Path, encoder: Encoder | None, roots: list[str], found: Found) -> Report:
    """Bring the index up to date with what was found under `roots`."""
    if encoder is None:
        raise BrgpuError(f"The index {path} holds bare vectors, and has no encoder for files.")
    with store.writing(path) as writer:
        report = Ingest(writer, encoder).run(roots, found)
        if not len(writer) and report.skipped:
            raise BrgpuError(
                "No file could be read. {}: {}".format(*next(iter(report.skipped.items())))
            )
        update_codes(writer, encoder.device)
    return report


def add_matrix(
    path: Path, matrix: Any, names: Sequence[object] | None, device: torch.device
) -> Report:
    """Add bare vectors."""
    with store.writing(path) as writer:
        report = add_vectors(writer, matrix, names)
        update_codes(writer, device)
    return report


def create_from_vectors(
    path: Path, matrix: Any, names: Sequence[object] | None, device: torch.device
) -> Report:
    """Make an index of bare vectors. If they are refused, no index is left."""
    store.create(path, matrix.shape[1], None)
    try:
        return add_matrix(path, matrix, names, device)
    except BrgpuError:
        store.discard_if_empty(path)
        raise


def compress(path: Path, device: torch.device) -> None:
    """Train the codes on the index as it is now."""
    with store.writing(path) as writer:
        update_codes(writer, device, force=True)
