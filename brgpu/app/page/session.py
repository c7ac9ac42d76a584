"""An index and the notes on it: reading a project's work, and changing its labels."""

import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import brgpu
from brgpu.app.page import history
from brgpu.app.page.classes import separate_names
from brgpu.app.page.history import ConflictError, Direction, Recorder, Step
from brgpu.app.page.labels import Box, Edit, Label, Mark, Span, as_boxes, describe, merge
from brgpu.app.page.learner import Learner
from brgpu.app.page.notes import Notes, project_of, read_project
from brgpu.app.page.work import Work, WorkReader
from brgpu.errors import BrgpuError, ImageError, MissingError
from brgpu.images.load import image_size
from brgpu.images.raster import Size
from brgpu.retrieval.arguments import is_like_a_path
from brgpu.storage.atomic import sync


class Travel(NamedTuple):
    """A step that was undone or redone, and the keys of the pictures that this changed."""

    step: Step
    keys: list[str]


class Session:
    """An index, and the notes on it. Any number of threads and processes may share the notes."""

    def __init__(self, index: brgpu.Index, folder: Path) -> None:
        self.index = index
        self.notes = Notes(folder)
        self.learner = Learner(index, self.notes)
        self._reader = lru_cache(1)(partial(WorkReader, index))

    @property
    def commit(self) -> int:
        """The number of the index's last commit."""
        return int(self.index.snapshot().store.meta["commit"])

    def item(self, key: str, *, hidden: bool = False) -> brgpu.Hit:
        """Return the item with this key."""
        if is_like_a_path(key) or not (found := self.index.find([key], hidden=hidden)):
            raise MissingError("There is no such item.")
        return found[0]

    def sizes(self, hits: Sequence[brgpu.Hit]) -> list[Size | None]:
        """Return each picture's upright size, if the index recorded it."""
        with self.index.snapshot().items.catalogue() as source:
            pictures = [source.picture(hit.id) for hit in hits]
        return [(one.width, one.height) if one.width and one.height else None for one in pictures]

    def size(self, hit: brgpu.Hit) -> Size:
        """Return a picture's upright size, from its file if need be."""
        return self.sizes([hit])[0] or image_size(hit)

    def check_example(self, path: Path) -> None:
        """Refuse a file that cannot be learned from, and otherwise see it onto the disk."""
        try:
            self.index.vectors(path)
        except ImageError as error:
            raise BrgpuError(f"That picture cannot be used: {error.reason}.") from error
        sync(path)

    def work(self, project: int) -> Work:
        """Return a project's work, on today's pictures."""
        reader = self._reader(self.commit)
        with self.notes.transaction() as db:
            return reader.read(db, project)

    def work_of(self, concept: int) -> Work:
        """Return the work of the project that has a class."""
        reader = self._reader(self.commit)
        with self.notes.transaction() as db:
            return reader.read(db, project_of(db, concept))

    def edit(self, project: int, edits: Sequence[Edit]) -> list[str]:
        """Save edits as one step.

        Returns:
            The keys of the pictures that were left alone, because they are gone or because the
            edit would overrule what another tab has done since.
        """
        found = self.index.snapshot().items.find({e.key for e in edits}, hidden=True, copies=False)
        hits = dict(found)
        reader = self._reader(self.commit)
        with self.notes.transaction(write=True) as db:
            work = reader.read(db, project)
            merged = []
            refused = set()
            for concept, key, before, after in edits:
                label = None
                if key in hits and concept in work.of:
                    current = work.of[concept].label(hits[key].key)
                    label = merge(before, after, current)
                if label is None:
                    refused.add(key)
                else:
                    merged.append(Edit(concept, key, current, self._fitted(label, hits[key])))
            kept = [e._replace(key=hits[e.key].key) for e in merged if e.key not in refused]
            _save(db, work, kept)
        return sorted(refused)

    def mark(self, concept: int, marks: Mapping[str, Mark | None]) -> None:
        """Save marks, by key, as one step. That of a video hit covers its span."""
        changes = {}
        for key, mark in marks.items():
            hit = self.item(key, hidden=True)
            span = self._span(concept, hit) if mark else None
            changes[hit] = partial(Label.marked, mark=mark, span=span)
        self._change(concept, changes)

    def draw(self, concept: int, key: str, boxes: Sequence[Box] | None) -> None:
        """Finish a picture with these boxes of a class. None takes its boxes back."""
        hit = self.item(key)
        span = self.work_of(concept).of[concept].label(hit.key).span or self._span(concept, hit)
        if boxes:
            width, height = size = self.size(hit)
            if not (boxes := _clipped(boxes, size)):  # which would say that the thing is absent
                raise BrgpuError(f"No box has an area within the picture's {width} by {height}.")
        self._change(concept, {hit: partial(Label.with_boxes, boxes=boxes, span=span)})

    def travel(
        self, project: int, direction: Direction, expected: int | None = None
    ) -> Travel | None:
        """Undo or redo one step, if there is one. If one is `expected`, refuse any other."""
        with self.notes.transaction(write=True) as db:
            read_project(db, project)
            step = history.next_step(db, project, direction)
            if expected is not None and (step is None or step.id != expected):
                raise ConflictError(
                    f"Nothing was {direction}ne, because the history has changed meanwhile."
                )
            if step is None:
                return None
            keys = history.travel(db, project, step, direction)
            separate_names(db, project)
        return Travel(step, keys)

    def _change(self, concept: int, changes: Mapping[brgpu.Hit, Callable[[Label], Label]]) -> None:
        """Change labels as they now stand."""
        reader = self._reader(self.commit)
        with self.notes.transaction(write=True) as db:
            work = reader.read(db, project_of(db, concept))
            edits = []
            for hit, change in changes.items():
                label = work.of[concept].label(hit.key)
                edits.append(Edit(concept, hit.key, label, change(label)))
            _save(db, work, edits)

    def _fitted(self, label: Label, hit: brgpu.Hit) -> Label:
        """Keep a label's boxes within its picture, which an edit may have made smaller."""
        if not label.boxes or label.edited:
            return label
        boxes = _clipped(label.boxes, self.size(hit))
        return replace(label, boxes=boxes, finished=label.finished and bool(boxes))

    def _span(self, concept: int, hit: brgpu.Hit) -> Span | None:
        """Return the seconds of video that a search shows for a frame."""
        if hit.time is None:
            return None
        work = self.work_of(concept)
        with suppress(BrgpuError):  # there may be nothing to search with yet
            learned = self.learner.concept(work, concept, work.project.classes[concept].meaning)
            # A suggestion's span stops at all earlier marks. A marked frame is never suggested.
            shown = self.index.suggest(learned, 1, within=hit)
            shown = shown or self.index.search(learned, 1, within=hit)
            return shown[0].span if shown else None
        return None


def _clipped(boxes: Iterable[Box], size: Size) -> tuple[Box, ...]:
    """Clip boxes to a picture, and drop those that this leaves without an area."""
    clipped = []
    for box in boxes:
        if box[2] < box[0] or box[3] < box[1]:
            raise BrgpuError(f"The box {list(box)} is inverted: give x0, y0, x1, y1.")
        x0, y0, x1, y1 = (min(max(v, 0), most) for v, most in zip(box, size * 2, strict=True))
        if x0 < x1 and y0 < y1:
            clipped.append((x0, y0, x1, y1))
    return as_boxes(clipped)


def _save(db: sqlite3.Connection, work: Work, edits: Sequence[Edit]) -> None:
    """Store labels under today's keys, as one step."""
    edits = [edit for edit in edits if edit.before != edit.after]
    if not edits:
        return
    recorder = Recorder(db, work.project.id)
    for concept, key, _, label in edits:
        if label.is_only_present:  # boxes under the picture's earlier keys would show through
            for earlier in work.of[concept].boxed_as.get(key, ()):
                recorder.set_label(concept, earlier, None)
        recorder.set_label(concept, key, label)
    names = dict.fromkeys(work.project.classes[edit.concept].name for edit in edits)
    recorder.commit(f"{', '.join(names)}: {describe(edits)}", edits[0].concept)
