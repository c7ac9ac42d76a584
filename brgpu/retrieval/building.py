"""Creating an index and writing to it: the steps round `ingest`."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from brgpu.encoding.encoder import Encoder
from brgpu.encoding.registry import is_fitted_on_photos, make_encoder, restore_encoder
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.pretrained import MODELS
from brgpu.features.team import Team
from brgpu.images.load import Source, as_list, load_image, longest_side
from brgpu.images.video import sample_frames
from brgpu.images.walk import File, is_video, require_images, walk
from brgpu.retrieval import store
from brgpu.retrieval.ingest import Ingest, Report, add_vectors
from brgpu.retrieval.prune import prune_hidden
from brgpu.retrieval.quantisers import update_codes
from brgpu.retrieval.reading import Reader
from brgpu.storage.atomic import PathLike, require_writable

DEFAULT_ENCODER = "siglip"

_FIT_FRAMES = 200  # stills to fit a vocabulary on, where a collection has few photos

_FEW_PHOTOS = 200  # a vocabulary from fewer serves a larger collection badly

log = logging.getLogger("brgpu")


def find_roots(folders: Any) -> list[str]:
    """Absolute paths, each with some media under it."""
    if not (roots := [os.path.abspath(folder) for folder in as_list(folders)]):
        raise BrgpuError("No folder or file was given.")
    require_images(roots, video=True)
    return roots


def _stills(roots: list[str]) -> list[Source]:
    paths = [file.path for file in walk(roots, video=True) if isinstance(file, File)]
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
    path: Path, choice: Encoder | PathLike | None, roots: list[str], device: torch.device
) -> Encoder:
    """Make an empty index, and return its encoder, fitted on the files if it needs that."""
    store.require_free(path)
    require_writable(path)
    choice = choice or DEFAULT_ENCODER
    stills = _stills(roots) if is_fitted_on_photos(choice) else []
    encoder = make_encoder(choice, stills, device)
    store.create(path, encoder.dim, encoder, len(stills) or None)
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


def add_files(
    path: Path, encoder: Encoder | None, roots: list[str], team: Team, prune: bool
) -> Report:
    """Bring the index up to date with what is under `roots`. The `team`'s leader calls this."""
    if encoder is None:
        raise BrgpuError(f"The index {path} holds bare vectors, and has no encoder for files.")
    with store.writing(path) as writer:
        team.share(encoder.bundle.to(torch.device("cpu")) if team.size > 1 else None)
        team.jobs = Reader(encoder).jobs
        report = Ingest(writer, team, roots).run(walk(roots, video=True))
        if not len(writer) and report.skipped:
            raise BrgpuError(
                "No file could be read. {}: {}".format(*next(iter(report.skipped.items())))
            )
        if prune:
            report.pruned = prune_hidden(writer, roots)
        update_codes(writer, encoder.device)
        seen = writer.meta.get("fitted_on") or _FEW_PHOTOS
        if report.added and seen < min(_FEW_PHOTOS, len(writer) / 3):
            log.warning(
                "The vocabulary was fitted on only %d of these %d items. To refit it, index them "
                "with --encoder %s and a new --out; this index and its concepts stay as they are.",
                seen,
                len(writer),
                encoder.name,
            )
    return report


def help_leader(team: Team) -> None:
    """What the other ranks do during `add_files`."""
    if bundle := team.share(None):
        team.jobs = Reader(restore_encoder(bundle, team.device)).jobs
        team.serve()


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
