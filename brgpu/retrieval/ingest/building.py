"""Creating an index and writing to it: the steps round `Update`."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from brgpu.distributed import WorkerGroup
from brgpu.encoding.custom import Absent
from brgpu.encoding.encoder import Encoder
from brgpu.encoding.neural import Network
from brgpu.encoding.registry import (
    EncoderLike,
    choose_for_index,
    is_fitted_on_photos,
    load_encoder,
    make_encoder,
    restore_encoder,
)
from brgpu.errors import BrgpuError, ImageError
from brgpu.images.load import ImageLike, as_list, is_path, load_image, longest_side
from brgpu.images.video import sample_frames
from brgpu.images.walk import File, is_video, require_images, walk
from brgpu.progress import progress
from brgpu.retrieval.encoded import choose_detail
from brgpu.retrieval.ingest.codes import update_codes
from brgpu.retrieval.ingest.files import Report
from brgpu.retrieval.ingest.prune import prune_hidden
from brgpu.retrieval.ingest.reading import Reader
from brgpu.retrieval.ingest.update import Update
from brgpu.retrieval.matrices import float_blocks
from brgpu.retrieval.store import catalogue
from brgpu.retrieval.store import folder as store
from brgpu.retrieval.store.records import Record
from brgpu.storage.targets import require_writable

DEFAULT_ENCODER = "siglip2"

_FIT_FRAMES = 200  # stills to fit a vocabulary on, where a collection has few photos

_FEW_PHOTOS = 200  # a vocabulary from fewer serves a larger collection badly

log = logging.getLogger("brgpu")


def find_roots(folders: Any, index: Path, *, prune: bool = False) -> list[str]:
    """Absolute paths, each with media under it or, to `prune` them, with items in the index."""
    named = as_list(folders)
    if not named or not all(map(is_path, named)):
        raise BrgpuError("Give the paths of one or more folders or files.")
    roots = [os.path.abspath(folder) for folder in named]
    for root in roots:
        try:
            require_images([root], video=True)
        except BrgpuError as error:
            if not _has_items_under(index, root):
                raise
            if not prune:
                advice = "If its files are gone for good, --prune deletes their items."
                raise type(error)(f"{error} {advice}") from None
    return roots


def _has_items_under(index: Path, root: str) -> bool:
    if not store.exists(index):
        return False
    with catalogue.transaction(index) as source:
        return len(source.under(root)) > 0


def _stills(roots: list[str]) -> list[ImageLike]:
    paths = [file.path for file in walk(roots, video=True) if isinstance(file, File)]
    stills: list[ImageLike] = []
    videos: list[str] = []
    for path in paths:
        (videos if is_video(path) else stills).append(path)
    videos = videos[:_FIT_FRAMES] if len(stills) < _FIT_FRAMES else []
    for video in videos:
        with suppress(ImageError):  # indexing lists it
            for frame in islice(sample_frames(video), _FIT_FRAMES // len(videos)):
                stills.append(load_image(frame.image, longest_side(500)).pixels)
    return stills


def create_for_files(
    path: Path,
    choice: EncoderLike | None,
    detail: str | None,
    roots: list[str],
    device: torch.device,
) -> Encoder:
    """Make an empty index, and return its encoder, fitted on the files if it needs that."""
    store.require_free(path)
    require_writable(path)
    choice = choice or DEFAULT_ENCODER
    stills = _stills(roots) if is_fitted_on_photos(choice) else []
    encoder = make_encoder(choice, stills, device)
    store.create(path, encoder.dim, encoder, len(stills) or None, choose_detail(encoder, detail))
    return encoder


def require_detail(path: Path, held: str, wanted: str | None) -> None:
    """Refuse to add to an index at another detail than its own."""
    if wanted not in (None, held):
        raise BrgpuError(
            f"The index {path} has the detail {held}; `brgpu upgrade` makes a copy with {wanted}."
        )


def remember_model_folder(path: Path, encoder: Encoder | None) -> None:
    """If the index's model was in a folder, and has been given in another, record that one."""
    if not isinstance(encoder, Network):
        return
    stored = load_encoder(path / store.ENCODER, encoder.device)
    if isinstance(stored, Network) and stored.is_in_folder and stored.name != encoder.name:
        encoder.save(path / store.ENCODER)


def add_files(
    path: Path,
    encoder: Encoder | None,
    roots: list[str],
    workers: WorkerGroup,
    *,
    prune: bool = False,
) -> Report:
    """Bring the index up to date with what is under `roots`. Only the leader calls this."""
    if encoder is None:
        raise BrgpuError(f"The index {path} holds bare vectors, and has no encoder for files.")
    with store.writing(path) as writer:
        workers.share(encoder.record().to(torch.device("cpu")) if workers.size > 1 else None)
        workers.jobs = Reader(encoder, path).jobs
        found = walk(filter(os.path.exists, roots), video=True)
        report = Update(writer, workers, roots).run(found)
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


def help_leader(path: Path, workers: WorkerGroup, choice: EncoderLike | None) -> Encoder | None:
    """Work for the leader during its `add_files`, and return this rank's encoder, if any."""
    record = workers.share(None)
    if record is None:
        return None
    encoder = restore_encoder(record, workers.device)
    if isinstance(encoder, Absent) and choice is not None:  # code does not travel between ranks
        try:
            encoder = choose_for_index(encoder, encoder.identity, choice)
        except BrgpuError as error:
            workers.refuse(BrgpuError(f"The processes were given different encoders. {error}"))
    workers.jobs = Reader(encoder, path).jobs
    workers.serve()
    return None if isinstance(encoder, Absent) else encoder


def add_matrix(
    path: Path, matrix: Any, names: Sequence[object] | None, device: torch.device
) -> Report:
    """Add an `as_matrix` of bare vectors: all of it or, on an error, none."""
    with store.writing(path) as writer:
        if matrix.shape[1] != writer.vectors.dim:
            raise BrgpuError(
                f"The index holds {writer.vectors.dim}-D vectors, not {matrix.shape[1]}-D ones."
            )
        if names is not None:
            names = as_list(names)
            if len(names) != len(matrix):
                raise BrgpuError(f"There are {len(matrix)} vectors, but {len(names)} names.")
            named = enumerate(names, writer.next_id)
            writer.catalogue.put(Record(item, 1, os.fsencode(str(name))) for item, name in named)
        for block in progress(float_blocks(matrix), "Storing"):
            writer.vectors.append(block)
        writer.commit()
        update_codes(writer, device)
    return Report(added=len(matrix))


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
