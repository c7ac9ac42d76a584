"""Copying an index with another encoder or detail. Every picture keeps its id and its key.

The copy starts as the old catalogue without rows, in a hidden folder, and takes its name when every
picture has been encoded. A run that is stopped goes on from its last commit.
"""

import logging
import os
import shutil
import sqlite3
import stat
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from brgpu.distributed import WorkerGroup
from brgpu.encoding.encoder import Encoder
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import Extracted, Keyed, chunks, extract_keyed
from brgpu.features.colours import colour_shares
from brgpu.images.load import ImageLike, Moment
from brgpu.images.perceptual import perceptual_hash
from brgpu.images.video import is_mirrored
from brgpu.progress import progress
from brgpu.retrieval.encoded import Encoded, PictureEncoder
from brgpu.retrieval.ingest import edits
from brgpu.retrieval.ingest.building import add_files
from brgpu.retrieval.ingest.codes import update_codes
from brgpu.retrieval.ingest.files import Report
from brgpu.retrieval.ingest.update import COMMIT_EVERY
from brgpu.retrieval.store import catalogue
from brgpu.retrieval.store import folder as store
from brgpu.retrieval.store.checks import has_left
from brgpu.retrieval.store.records import Picture, Record
from brgpu.storage.atomic import copy_file, replacing, set_mode
from brgpu.storage.targets import require_writable

#: The folder in an index that holds the page's notes.
PAGE = "page"

_BATCH = 16  # pictures that are written at a time
_TEMPORARY = ("-journal", "-wal", "-shm", ".part", ".lock")

log = logging.getLogger("brgpu")


class _Item(NamedTuple):
    record: Record
    picture: Picture


def check_upgrade(old: Path, out: Path) -> None:
    """Refuse a target that is taken, and an index that would lose pictures in the copy."""
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise BrgpuError(f"{out} exists; choose another name.")
    if out.is_dir() and (out.resolve().is_mount() or out.samefile(os.curdir)):
        raise BrgpuError(f"The copy cannot take the place of {out}; name a new folder in it.")
    if old.resolve() in out.resolve().parents:
        raise BrgpuError(f"{out} is inside the index; choose another place.")
    require_writable(out)
    with catalogue.transaction(old) as source:
        if not source.meta()["has_encoder"]:
            raise BrgpuError(f"The index {old} holds bare vectors, and has no pictures to encode.")
        records = list(source.visible())
    for some in progress(list(chunks(records, 100)), "Checking"):
        with catalogue.transaction(old) as source:  # a long one would hold up the index's writer
            left = [record.name for record in some if has_left(record, source)]
        if left:
            raise BrgpuError(
                f"{left[0]} is gone or has changed. Mount its drive, or bring the index up to "
                "date with `brgpu index`, and then upgrade it."
            )


def _copy_database(source: Path, target: Path) -> None:
    """Copy its last commit, even while it is being written."""
    with (
        closing(sqlite3.connect(catalogue.address_of(source), timeout=60, uri=True)) as old,
        closing(sqlite3.connect(target)) as new,
    ):
        old.backup(new)


def _start(old: Path, staged: Path, encoder: Encoder, settings: dict[str, object]) -> None:
    """Make a catalogue of the old index's visible files, with new `settings` and no rows."""
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    _copy_mode(old, staged)
    encoder.save(staged / store.ENCODER)
    with replacing(staged / catalogue.NAME) as temporary:
        _copy_database(old / catalogue.NAME, temporary)
    with catalogue.transaction(staged, write=True) as source:
        # This reads the old rows, to convert an earlier format, and writes only to the copy.
        writer = store.Writer(old, source)
        if source.upgraded:
            edits.retire_mirrored_videos(writer)
        hidden = list(source.hidden_records())
        for key in filter(None, (record.key for record in hidden)):
            source.put_digest(key, key)  # so that a file that returns gets its key back
        source.delete(hidden)
        source.replace_misfits(0, torch.empty(0, dtype=torch.long))
        source.set_state(settings | {"generation": 0, "pruned": 0, "fitted_on": None}, {})
        source.commit()


def _can_resume(staged: Path, settings: dict[str, object]) -> bool:
    if not store.exists(staged):
        return False
    with catalogue.transaction(staged) as source:
        meta = source.meta()
    return all(meta.get(name) == settings[name] for name in ("copy_of", "encoder", "detail"))


def _pending(writer: store.Writer) -> list[Record]:
    """The files that have a picture without a row."""
    last_done = int(writer.ids.of(torch.tensor(len(writer) - 1))) if len(writer) else -1
    records = [*writer.catalogue.visible(), *writer.catalogue.hidden_records()]
    return sorted((r for r in records if r.ids[-1] > last_done), key=lambda record: record.first)


def _images(writer: store.Writer, records: list[Record]) -> Iterator[Keyed[_Item, ImageLike]]:
    done = len(writer)
    for record in records:
        rows = writer.ids.rows(torch.tensor(record.ids))
        for picture in writer.catalogue.pictures(record.ids[int((rows < done).sum()) :]):
            image = record.name if picture.time is None else Moment(record.name, picture.time)
            yield Keyed(_Item(record, picture), image)


def _append(writer: store.Writer, batch: list[Keyed[_Item, Extracted[Encoded]]]) -> None:
    """Write the rows of some pictures. One that can no longer be read gets zeros."""
    count = len(batch)
    vectors = torch.zeros(count, writer.vectors.dim)
    colours = torch.zeros(count, writer.colours.width, dtype=torch.uint8)
    regions = torch.zeros(count, writer.regions.column.width, dtype=torch.uint8)
    for row, (item, result) in enumerate(batch):
        if isinstance(result, ImageError):
            _note_lost(writer, item.record, result)
            continue
        photo, encoded = result
        image = photo.to_pil()
        vectors[row] = encoded.vector
        colours[row] = colour_shares(image)
        if encoded.regions is not None:
            regions[row] = encoded.regions
        width, height = photo.size
        picture = item.picture._replace(width=width, height=height)
        if picture.hash or picture.time is None:  # a frame's key says whether it had one
            picture = picture._replace(hash=perceptual_hash(image))
        writer.catalogue.put_pictures([picture])
    writer.append(vectors, colours, regions if writer.regions.count else None)


def _note_lost(writer: store.Writer, record: Record, error: ImageError) -> None:
    """Hide a file that can no longer be read, and have the next scan try it."""
    if error.passing:
        raise error
    source = writer.catalogue
    if record.key:
        source.put_digest(record.key, record.key)
    source.put([replace(record, key=None, hidden=True)])
    source.set_skipped(source.skipped() | {record.name: error.reason})


def _encode_all(staged: Path, encoder: Encoder) -> Report:
    with store.writing(staged) as writer:
        encode = PictureEncoder(encoder, writer.detail)
        records = _pending(writer)
        report = Report()
        results = extract_keyed(encode, _images(writer, records), encode.fit_size, encode.device)
        last_commit = time.monotonic()
        for batch in chunks(progress(results, "Encoding", sum(r.count for r in records)), _BATCH):
            _append(writer, batch)
            report.encoded += sum(not isinstance(result, ImageError) for _, result in batch)
            if time.monotonic() - last_commit > COMMIT_EVERY:
                writer.commit()
                last_commit = time.monotonic()
        writer.commit()
        update_codes(writer, encoder.device)
        report.added = len(writer) - len(writer.catalogue.hidden())
        report.skipped = writer.catalogue.skipped()
    return report


def _add_mirrored_videos(old: Path, staged: Path, encoder: Encoder, report: Report) -> None:
    """Index anew the videos that `_start` retired, since an earlier format had them upside down."""
    with catalogue.transaction(old) as source:
        videos = [record.name for record in source.undigested_videos()]
    if mirrored := list(filter(is_mirrored, videos)):
        more = add_files(staged, encoder, mirrored, WorkerGroup(encoder.device))
        report.added += more.added
        report.encoded += more.encoded
        report.skipped |= more.skipped


def _copy_mode(source: Path, target: Path) -> None:
    """Keep a copy as private as its source, but let its owner write to it."""
    set_mode(target, source.stat().st_mode | stat.S_IWUSR)


def _copy_notes(source: Path, target: Path) -> None:
    """Copy a file or a folder: first any database, and after it the files that it names."""
    if source.is_dir():
        target.mkdir(0o700)
        for child in sorted(source.iterdir(), key=lambda path: path.suffix != ".sqlite"):
            if not child.name.endswith(_TEMPORARY):
                _copy_notes(child, target / child.name)
    elif source.suffix == ".sqlite":
        _copy_database(source, target)
    else:
        copy_file(source, target)
    _copy_mode(source, target)


def _copy_page(old: Path, new: Path) -> None:
    shutil.rmtree(new, ignore_errors=True)
    if os.access(old, os.R_OK):
        _copy_notes(old, new)
    elif old.exists():
        log.warning("The page's notes in %s are another user's, and are not copied.", old)


@contextmanager
def upgrading(old: Path, out: Path, encoder: Encoder, detail: str) -> Iterator[tuple[Path, Report]]:
    """Give the finished copy in its hidden folder, and move it to `out` if the block succeeds."""
    out = out.resolve()  # a link to an empty folder stays a link
    staged = out.with_name(f".{out.name}.upgrading")
    with catalogue.transaction(old) as source:
        meta = source.meta()
    settings = store.new_settings(encoder.dim, encoder, detail)
    settings["copy_of"] = [meta["id"], meta["commit"]]
    if not _can_resume(staged, settings):
        _start(old, staged, encoder, settings)
    report = _encode_all(staged, encoder)
    _add_mirrored_videos(old, staged, encoder, report)
    _copy_page(old / PAGE, staged / PAGE)
    yield staged, report
    if out.is_dir():
        _copy_mode(out, staged)
        out.rmdir()
    staged.rename(out)
