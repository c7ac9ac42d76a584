"""Giving one file its items: those that it had, those of a file that has left, or new ones."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch

from brgpu.images.walk import File
from brgpu.retrieval.ingest.moves import Moves
from brgpu.retrieval.ingest.reading import Reading
from brgpu.retrieval.ingest.scenes import join_visits
from brgpu.retrieval.store.catalogue import Content
from brgpu.retrieval.store.folder import Writer
from brgpu.retrieval.store.records import Picture, Record

_BUFFER = 2**20  # numbers held before they are written


@dataclass
class Report:
    """What one call of `Index.build` or `Index.add` did.

    Attributes:
        added: The number of new items.
        encoded: How many of those went through the encoder. The others are copies.
        hidden: The number of files that are gone, or whose pixels have changed.
        pruned: The number of items deleted.
        skipped: The paths that could not be read, or only in part, with the reasons.
    """

    added: int = 0
    encoded: int = 0
    hidden: int = 0
    pruned: int = 0
    skipped: dict[str, str] = field(default_factory=dict)


def picture_of(reading: Reading, item: int) -> Picture:
    """What the catalogue records of a picture. A frame's video must have been read to its end."""
    width, height = reading.size or (None, None)
    picture = Picture(item, width=width, height=height, hash=reading.hash)
    if reading.moment and (shot := reading.moment.shot):
        return picture._replace(time=reading.moment.time, start=shot.start, stop=shot.end)
    return picture


class Files:
    """Writes the records and rows of one pass, and counts them in `report`."""

    def __init__(self, writer: Writer, moves: Moves, report: Report) -> None:
        self._writer = writer
        self._catalogue = writer.catalogue
        self._moves = moves
        self._report = report
        self._waiting: list[Reading] = []
        self._hidden_now: set[int] = set()  # the first ids of the records that this pass hid

    def flush(self) -> None:
        """Write the rows that are waiting."""
        if self._waiting:
            regions = [r.regions for r in self._waiting if r.regions is not None]
            self._writer.append(
                torch.stack([r.vector for r in self._waiting]),  # type: ignore[misc]
                torch.stack([r.colours for r in self._waiting]),  # type: ignore[misc]
                torch.stack(regions) if regions else None,
            )
            self._waiting = []

    def hide(self, records: Iterable[Record]) -> None:
        """Keep these records' items out of every search, until their files return."""
        for record in records:
            record = replace(record, hidden=True)
            self._catalogue.put([record])
            self._moves.note_hidden(record)
            self._hidden_now.add(record.first)
        self._report.hidden = len(self._hidden_now)

    def note_restored(self, records: Iterable[Record]) -> None:
        """Correct the report for hidden records whose files it had counted as new."""
        for record in records:
            self._hidden_now.discard(record.first)
            self._report.added -= record.count
            self._report.encoded -= record.count
        self._report.hidden = len(self._hidden_now)

    def append(self, readings: Iterable[Reading]) -> list[Picture]:
        """Append the rows of a file's new pictures. They have no record yet."""
        first = self._writer.next_id + len(self._waiting)
        described = []
        for reading in readings:
            assert reading.vector is not None
            self._waiting.append(reading)
            described.append(replace(reading, vector=None, colours=None, regions=None))
            if len(self._waiting) * len(reading.vector) >= _BUFFER:
                self.flush()
        pictures = [picture_of(reading, item) for item, reading in enumerate(described, first)]
        return join_visits(pictures) if len(pictures) > 1 else pictures

    def record(self, file: File, content: Content, pictures: list[Picture]) -> None:
        """Make appended pictures those of a file."""
        record = Record(pictures[0].id, len(pictures), b"", key=content.key)
        self._catalogue.put([record.found_at(file, content.taken)])
        self._catalogue.put_pictures(pictures)
        self._catalogue.set_successor(content.key, None)
        self._report.added += len(pictures)

    def reuse(self, file: File, content: Content) -> bool:
        """Give a file the items that it had before it left or moved, or else copies of its copy's.

        Returns:
            Whether it has come from another path.
        """
        copies = self._moves.copies(content.key)
        path = os.fsencode(file.path)
        if os.path.realpath(path) in copies.present:  # its folder has another name too
            return False
        if (free := copies.claim(path)) is None:
            self._copy(copies.original, file, content)
            return False
        self._catalogue.put([free.found_at(file, content.taken)])
        self._catalogue.set_successor(content.key, None)
        self._hidden_now.discard(free.first)
        self._report.hidden = len(self._hidden_now)
        self._moves.note_move(free.name, file.path)
        return free.path != path

    def _copy(self, original: Record, file: File, content: Content) -> None:
        self.flush()
        writer = self._writer
        pictures = enumerate(self._catalogue.pictures(original.ids), writer.next_id)
        self.record(file, content, [picture._replace(id=item) for item, picture in pictures])
        for rows in writer.rows(original.ids).split(256):
            regions = writer.regions.column.read(rows) if writer.regions.count else None
            writer.append(writer.vectors.read(rows), writer.colours.read(rows), regions)

    def describe(self, key: bytes, reading: Reading) -> None:
        """Record a photo's size and hash where an earlier format did not."""
        first = next(self._catalogue.with_key(key))
        if reading.hash and not reading.moment and not self._catalogue.picture(first.first).hash:
            records = list(self._catalogue.with_key(key))
            self._catalogue.put_pictures(picture_of(reading, record.first) for record in records)
