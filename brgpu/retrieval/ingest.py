"""Bringing an index up to date with files. Only content that it has not seen is encoded."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brgpu.encoding.encoder import Encoder
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import batch_size, chunks, extract_all
from brgpu.features.colours import colour_shares
from brgpu.images.load import Photo, in_background, load_image
from brgpu.images.video import Frame, sample_frames
from brgpu.images.walk import File, is_video
from brgpu.progress import progress
from brgpu.retrieval.catalogue import Record, Timing
from brgpu.retrieval.store import Writer
from brgpu.storage.cache import file_digest

_COMMIT_EVERY = 20.0  # seconds of work that a kill can lose
_LARGEST = 1e15  # so that squared lengths fit float32


@dataclass
class Report:
    """What one call of `add` did."""

    added: int = 0  #: new items
    encoded: int = 0  #: of those, how many went through the encoder
    hidden: int = 0  #: files that are gone or have changed
    skipped: dict[str, str] = field(default_factory=dict)  #: path -> reason


def content_digest(path: str | os.PathLike[str]) -> bytes:
    """What the catalogue knows a file's content by."""
    try:
        return bytes.fromhex(file_digest(path))[:16]
    except OSError as error:
        raise ImageError(os.fspath(path), error.strerror or str(error)) from error


def _is_under(path: str, roots: Sequence[str]) -> bool:
    return any(path == root or path.startswith(os.path.join(root, "")) for root in roots)


class Ingest:
    """One pass over the files `found` under absolute `roots`."""

    def __init__(self, writer: Writer, encoder: Encoder) -> None:
        self.writer, self.encoder, self.report = writer, encoder, Report()
        self._catalogue, self._committed = writer.catalogue, time.monotonic()

    def run(self, roots: Sequence[str], found: Iterable[File | ImageError]) -> Report:
        """Hide what is gone, add what is new, and commit."""
        known = {os.fsdecode(r.path): r for r in self._catalogue.visible()}
        earlier = self._catalogue.skipped()
        changed = []
        for file in found:
            if isinstance(file, ImageError):
                self.report.skipped[file.path] = file.reason
                continue
            record = known.pop(file.path, None)
            if record is None or (record.size, record.mtime) != (file.size, file.mtime_ns):
                changed.append((file, record))
            elif file.path in earlier:  # a video that was kept in part
                self.report.skipped[file.path] = earlier[file.path]
        self._hide([record for path, record in known.items() if _is_under(path, roots)])
        self._add(changed)
        elsewhere = {path: why for path, why in earlier.items() if not _is_under(path, roots)}
        self._catalogue.set_skipped(elsewhere | self.report.skipped)
        self.writer.commit()
        return self.report

    def _hide(self, records: list[Record]) -> None:
        self._catalogue.put(replace(record, hidden=True) for record in records)
        self.report.hidden += len(records)

    def _add(self, changed: list[tuple[File, Record | None]]) -> None:
        digests = in_background(lambda pair: content_digest(pair[0].path), changed)
        waiting: dict[bytes, File] = {}
        twins: dict[bytes, list[File]] = {}
        for (file, old), digest in zip(
            changed, progress(digests, "Reading", len(changed)), strict=True
        ):
            if old and old.digest != digest:
                self._hide([old])
            if isinstance(digest, ImageError):
                self.report.skipped[file.path] = digest.reason
            elif old and old.digest == digest:
                self._catalogue.put([replace(old, mtime=file.mtime_ns)])
            elif digest in waiting or next(self._catalogue.with_digest(digest), None):
                twins.setdefault(digest, []).append(file)
            else:
                waiting[digest] = file
        videos = {digest: file for digest, file in waiting.items() if is_video(file.path)}
        self._add_photos(
            [(file, digest) for digest, file in waiting.items() if digest not in videos]
        )
        for digest, file in progress(list(videos.items()), "Indexing videos"):
            self._add_video(file, digest)
        for digest, files in twins.items():
            if digest in waiting and (reason := self.report.skipped.get(waiting[digest].path)):
                self.report.skipped |= {file.path: reason for file in files}
            self._reuse(files, digest)

    def _load(self, source: str | Frame) -> tuple[Photo, Tensor]:
        photo = load_image(
            source.image if isinstance(source, Frame) else source, self.encoder.fit_size
        )
        return photo, colour_shares(photo.to_pil())

    def _append(self, loaded: list[tuple[Photo, Tensor]]) -> None:
        if loaded:
            photos, colours = zip(*loaded, strict=True)
            vectors = torch.stack(extract_all(self.encoder.encode, photos, self.encoder.device))
            self.writer.vectors.append(vectors)
            self.writer.colours.append(torch.stack(colours))
            self.report.encoded += len(loaded)

    def _record(
        self, file: File, digest: bytes, first: int, timings: Sequence[Timing] = ()
    ) -> None:
        count = len(timings) or 1
        self._catalogue.put(
            [Record(first, count, os.fsencode(file.path), file.size, file.mtime_ns, digest)]
        )
        self._catalogue.put_timings(first, timings)
        self.report.added += count

    def _commit_if_due(self) -> None:
        if time.monotonic() - self._committed > _COMMIT_EVERY:
            self.writer.commit()
            self._committed = time.monotonic()

    def _add_photos(self, files: list[tuple[File, bytes]]) -> None:
        loaded = progress(
            in_background(lambda pair: self._load(pair[0].path), files), "Indexing", len(files)
        )
        for batch in chunks(zip(files, loaded, strict=True), batch_size(self.encoder.device)):
            good: list[tuple[Photo, Tensor]] = []
            for (file, digest), result in batch:
                if isinstance(result, ImageError):
                    self.report.skipped[file.path] = result.reason
                elif not result[0].drawn:
                    self._record(file, digest, len(self.writer) + len(good))
                    good.append(result)
            self._append(good)
            self._commit_if_due()

    def _add_video(self, file: File, digest: bytes) -> None:
        first, moments, batch = len(self.writer), [], []
        try:
            for frame in sample_frames(file.path):
                moments.append((frame.time, frame.shot))
                batch.append(self._load(frame))
                if len(batch) == batch_size(self.encoder.device):
                    self._append(batch)
                    batch = []
        except ImageError as error:
            self.report.skipped[file.path] = error.reason
        self._append(batch)
        if moments:
            self._record(file, digest, first, [(at, shot.start, shot.end) for at, shot in moments])
            self._commit_if_due()

    def _reuse(self, files: list[File], digest: bytes) -> None:
        """A file that moved or came back keeps its items; a copy gets copies of them."""
        records = list(self._catalogue.with_digest(digest))
        free = [r for r in reversed(records) if r.hidden or not os.path.exists(r.path)]
        present = {os.path.realpath(r.path) for r in records if not r.hidden}
        for file in files if records else ():
            if os.path.realpath(path := os.fsencode(file.path)) in present:
                continue  # indexed under another name of its folder
            if free:
                record = free.pop()
                self._catalogue.put([replace(record, path=path, mtime=file.mtime_ns, hidden=False)])
                self.report.hidden = max(0, self.report.hidden - record.hidden)
                continue
            timings = [t for row in records[0].rows if (t := self._catalogue.timing(row))]
            self._record(file, digest, len(self.writer), timings)
            for rows in torch.tensor(records[0].rows).split(256):
                self.writer.vectors.append(self.writer.vectors.read(rows))
                self.writer.colours.append(self.writer.colours.read(rows))
            self._commit_if_due()


def as_matrix(vectors: Any) -> Any:
    """`vectors` as an (n, dim) tensor or array of real numbers, uncopied if it is one."""
    try:
        matrix = vectors.detach() if isinstance(vectors, Tensor) else np.asarray(vectors)
    except (ValueError, TypeError) as error:
        raise BrgpuError("Vectors must be rows of numbers, all of one length.") from error
    real = not matrix.is_complex() if isinstance(matrix, Tensor) else matrix.dtype.kind in "fiub"
    if not real or matrix.ndim != 2 or not matrix.shape[1]:
        raise BrgpuError(
            f"Vectors must be real numbers of shape (N, D), not {matrix.dtype} of "
            f"{tuple(matrix.shape)}."
        )
    return matrix


def float_blocks(matrix: Any) -> Iterator[Tensor]:
    """An `as_matrix` in float32 blocks that fit a cache. Refuses values that would spoil scores."""
    step = max(1, 2**20 // matrix.shape[1])
    for first in range(0, len(matrix), step):
        part = matrix[first : first + step]
        block = (
            part.float()
            if isinstance(part, Tensor)
            else torch.from_numpy(np.array(part, np.float32))
        )
        low, high = block.aminmax(dim=1)
        if len(bad := (~(torch.maximum(-low, high) < _LARGEST)).nonzero()):
            raise BrgpuError(
                f"Vector {first + int(bad[0])} holds NaN, infinity or a value above {_LARGEST:g}."
            )
        yield block


def add_vectors(writer: Writer, matrix: Any, names: Sequence[object] | None) -> Report:
    """Append an `as_matrix` and commit: all of it or, on an error, none."""
    if matrix.shape[1] != writer.vectors.dim:
        raise BrgpuError(
            f"The index holds {writer.vectors.dim}-D vectors, not {matrix.shape[1]}-D ones."
        )
    if names is not None:
        if len(names) != len(matrix):
            raise BrgpuError(f"There are {len(matrix)} vectors, but {len(names)} names.")
        writer.catalogue.put(
            Record(row, 1, os.fsencode(str(name))) for row, name in enumerate(names, len(writer))
        )
    for block in progress(
        float_blocks(matrix), "Storing", -(-len(matrix) // max(1, 2**20 // matrix.shape[1]))
    ):
        writer.vectors.append(block)
    writer.commit()
    return Report(added=len(matrix))
