"""The page's steps, as calls of the Python API on what the notes hold."""

import io
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

import brgpu
from brgpu.app.page.notes import Box, Notes, Project, Span
from brgpu.app.page.work import Keys, Work
from brgpu.datasets.entry import Entry
from brgpu.encoding.identity import same_encoder
from brgpu.errors import MissingError
from brgpu.images.load import ImageLike, image_size, load_image, longest_side
from brgpu.retrieval.arguments import is_like_a_path
from brgpu.storage.atomic import sync
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache


def preview(image: ImageLike, side: int, cache: Cache | None = None) -> bytes:
    """An upright JPEG of any picture. A `cache` keeps those of hits."""

    def make() -> Bundle:
        picture = load_image(image, longest_side(side)).to_pil()
        picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
        return Bundle({}, {"jpeg": torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)})

    if cache and isinstance(image, brgpu.Hit):
        os.stat(image)  # a file that is gone has no preview
        entry = cache.get_or_make(f"{image.key}-{side}", make)
    else:
        entry = make()
    return entry.tensors["jpeg"].numpy().tobytes()


class _Query(NamedTuple):
    """All that a concept depends on, apart from its marks.

    Attributes:
        sense: When the file of the chosen sense was written, if one is chosen.
        examples: The number and the crop of each example that is not struck out.
        commit: The index's.
    """

    project: int
    text: str | None
    sense: int | None
    examples: tuple[tuple[int, Box | None], ...]
    commit: int


class _Mark(NamedTuple):
    key: str
    relevance: str
    span: Span | None


class Session:
    """An index, and the notes on it."""

    def __init__(self, index: brgpu.Index, folder: Path) -> None:
        self.index = index
        self.notes = Notes(folder)
        self._learned = lru_cache(32)(self._learn)
        self._refined = lru_cache(32)(self._refine)
        self._keys = lru_cache(1)(lambda commit: Keys(index))

    @property
    def _commit(self) -> int:
        return int(self.index.snapshot().store.meta["commit"])

    def item(self, key: str, *, hidden: bool = False) -> brgpu.Hit:
        """The item with this key."""
        if is_like_a_path(key) or not (found := self.index.find([key], hidden=hidden)):
            raise MissingError("There is no such item.")
        return found[0]

    def _read(self, number: int) -> tuple[Project, Work]:
        """A concept and its work, once they are under the keys that the index now has."""
        project = self.notes.project(number)
        boxes = self.notes.box_summaries(number)
        noted = {*project.marks, *(summary.key for summary in boxes)}
        keys = self._keys(self._commit)
        keys.look_up(noted)
        if renamed := {key: new for key in noted if (new := keys.current(key)) and new != key}:
            self.notes.rekey(number, renamed)
            project = self.notes.project(number)
            boxes = self.notes.box_summaries(number)
            keys.look_up([*project.marks, *(summary.key for summary in boxes)])
        return project, Work(project, boxes, keys)

    def work(self, project: int) -> Work:
        """A concept's marks and boxes, on today's pictures."""
        return self._read(project)[1]

    @contextmanager
    def new_example(self, project: int) -> Iterator[Path]:
        """Give a path to write a picture to, and keep it if it can be read."""
        path = self.notes.file(project, f"{secrets.token_hex(8)}.part")
        try:
            yield path
            self.index.vectors(path)
            sync(path)
            self.notes.add_example(project, path)
        except brgpu.errors.ImageError as error:
            raise brgpu.BrgpuError(f"That picture cannot be used: {error.reason}.") from error
        finally:
            path.unlink(missing_ok=True)

    def _learn(self, query: _Query) -> brgpu.Concept:
        if query.sense is not None:
            sense = brgpu.Concept.load(self.notes.file(query.project, "sense"))
            # Notes that are kept outside an index are not converted when it is upgraded.
            if same_encoder(sense.encoder, self.index.encoder_identity):
                return sense
        files = ((self.notes.file(query.project, number), crop) for number, crop in query.examples)
        images = [brgpu.Crop(path, crop) if crop else path for path, crop in files]
        words = query.text if self.index.reads_text else None
        if not (images or words):
            raise brgpu.BrgpuError(
                "This collection cannot read words. Add a picture, or fetch examples."
                if query.text
                else "There is nothing to look for yet: add a picture."
            )
        return self.index.learn(words, images)

    def _refine(self, query: _Query, marks: tuple[_Mark, ...]) -> brgpu.Concept:
        hits: dict[str, list[brgpu.Hit]] = {"right": [], "wrong": []}
        by_key = {mark.key: mark for mark in marks}
        for key, hit in self.index.snapshot().items.find(by_key, hidden=True, copies=False):
            mark = by_key[key]
            hits[mark.relevance].append(
                replace(hit, span=mark.span, is_run=True) if mark.span else hit
            )
        has_start = query.examples or (query.text and self.index.reads_text)
        if hits["right"] and not has_start:
            return self.index.learn(None, hits["right"], hits["wrong"])
        if not (hits["right"] or hits["wrong"]):
            return self._learned(query)
        return self.index.refine(self._learned(query), hits["right"], hits["wrong"])

    def concept(self, project: Project) -> brgpu.Concept:
        """Learned from its words, examples, sense and marks."""
        sense_file = self.notes.file(project.id, "sense")
        has_sense = project.sense is not None and sense_file.exists()  # an upgrade may drop it
        query = _Query(
            project.id,
            project.text,
            sense_file.stat().st_mtime_ns if has_sense else None,
            tuple((e.id, e.crop) for e in project.examples if not e.struck),
            self._commit,
        )
        keys = self._keys(query.commit)
        keys.look_up(project.marks)
        marks = tuple(
            _Mark(key, relevance, project.spans.get(key))
            for key, relevance in project.marks.items()
            if keys.edited(key) not in project.marks  # a mark made after an edit overrules this one
        )
        return self._refined(query, marks)

    def best(self, project: Project, count: int, **filters: Any) -> brgpu.Hits:
        """The best hits. Those marked wrong are not among them."""
        return self.index.search(self.concept(project), count, **filters)

    def mark(self, number: int, relevances: Mapping[str, str | None]) -> None:
        """Save marks, by key. That of a video hit covers its span, as the page has shown it."""
        project, work = self._read(number)
        entries: dict[str, str | None] = {}
        spans = {}
        for key, relevance in relevances.items():
            hit = self.item(key, hidden=True)
            if relevance is None:  # or an inherited mark would come back
                entries |= {old: None for old in work.earlier[hit.key] if old in project.marks}
            elif span := self._span(project, hit):
                spans[hit.key] = span
            entries[hit.key] = relevance
        self.notes.mark(number, entries, spans)

    def _span(self, project: Project, hit: brgpu.Hit) -> Span | None:
        if hit.time is not None:
            with suppress(brgpu.BrgpuError):  # there may be nothing to search with yet
                concept = self.concept(project)
                # A suggestion's span stops at all earlier marks. A marked frame is never suggested.
                shown = self.index.suggest(concept, 1, within=hit)
                shown = shown or self.index.search(concept, 1, within=hit)
                return shown[0].span if shown else None
        return None

    def draw(self, number: int, key: str, boxes: list[Box] | None) -> None:
        """Save all the objects in a picture, and mark it to match. None takes the boxes back."""
        project, work = self._read(number)
        hit = self.item(key)
        if boxes is None:
            for noted in (hit.key, *work.earlier[hit.key]):
                self.notes.draw(number, noted, None)
            return
        clipped = brgpu.Dataset([hit], [boxes], [["box"] * len(boxes)]).boxes[0].tolist()
        self.notes.draw(number, hit.key, clipped)
        relevance = "right" if clipped else "wrong"
        if project.marks.get(hit.key) != relevance:
            self.mark(number, {hit.key: relevance})

    def boxes(self, number: int, work: Work, keys: list[str]) -> dict[str, dict[str, Any]]:
        """By key, the `boxes` and `scores` of those of these pictures that have any."""
        noted_as = {key: work.boxes[key].key for key in keys if key in work.boxes}
        drawn = self.notes.boxes(number, list(noted_as.values()))
        return {key: drawn[noted] for key, noted in noted_as.items() if noted in drawn}

    def page(self, number: int, view: str, rows: slice, **filters: Any) -> dict[str, Any]:
        """Some rows of a view, and the milliseconds that each stage took."""
        project, work = self._read(number)
        milliseconds = {}
        if view in ("best", "suggested"):
            start = time.perf_counter()
            concept = self.concept(project)
            learned = time.perf_counter()
            if view == "best":
                hits = self.index.search(concept, rows.stop, **filters)[rows]
            else:
                hits = self.index.suggest(concept, min(rows.stop, 60), **filters)[rows]
            milliseconds["learn"] = 1000 * (learned - start)
            milliseconds["search"] = 1000 * (time.perf_counter() - learned)
        else:
            listed = {
                "marked": [*work.marks][::-1],
                "boxed": work.boxed(),
                "found": work.to_check(),
            }
            hits = self.index.find(listed[view][rows])
        boxes = self.boxes(number, work, [hit.key for hit in hits])
        records = [
            record
            | {"key": hit.key, "mark": work.marks.get(hit.key), "changed": hit.key in work.changed}
            | boxes.get(hit.key, {})
            for hit, record in zip(hits, hits.records(), strict=True)
        ]
        return {"hits": records, "ms": milliseconds}

    def dataset(self, project: Project, *, proposals: bool, copies: bool = False) -> brgpu.Dataset:
        """The pictures with boxes, and as empty ones those marked wrong; none that needs a look."""
        work = self.work(project.id)
        drawn = self.boxes(project.id, work, [*work.boxes] if proposals else work.boxed())
        drawn |= {key: {"boxes": [], "scores": None} for key in work.marked("wrong")}
        entries = []
        for hit in self.index.find(
            [key for key in drawn if key not in work.changed], copies=copies
        ):
            boxes = drawn[hit.key]["boxes"]
            scores = drawn[hit.key]["scores"] or []
            try:
                image = hit if hit.time is not None else os.fspath(hit)
                size = image_size(image)
            except brgpu.errors.ImageError as error:
                if boxes and not scores:
                    raise brgpu.BrgpuError(
                        f"You drew boxes on {error}. Put the file back, or run brgpu index again."
                    ) from error
                continue
            names = [project.name] * len(boxes)
            entries.append(Entry(image, size, boxes, names, [False] * len(boxes), scores=scores))
        return brgpu.Dataset.from_entries(entries, [project.name])
