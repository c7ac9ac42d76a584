"""The page's steps, as calls of the Python API on what the notes hold."""

import io
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

import brgpu
from brgpu.app.page.notes import Notes, Topic
from brgpu.datasets.entry import Entry
from brgpu.errors import MissingError
from brgpu.images.load import Source, image_size, is_path, load_image, longest_side
from brgpu.storage.atomic import sync
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache


def preview(image: Source, side: int, cache: Cache | None = None) -> bytes:
    """An upright JPEG of any picture. A `cache` keeps those of files."""

    def make() -> Bundle:
        picture = load_image(image, longest_side(side)).to_pil()
        picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
        return Bundle({}, {"jpeg": torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)})

    if cache and is_path(image):
        facts = os.stat(image)
        stamp = [os.fspath(image), facts.st_size, facts.st_mtime_ns, getattr(image, "time", None)]
        entry = cache.get_or_make(Bundle({"of": stamp, "side": side}).fingerprint(), make)
    else:
        entry = make()
    return entry.tensors["jpeg"].numpy().tobytes()


class Desk:
    """An index, and the notes on it."""

    def __init__(self, index: brgpu.Index, folder: Path) -> None:
        self.index, self.notes = index, Notes(folder)
        self._base, self._refined = lru_cache(32)(self._learn), lru_cache(32)(self._refine)

    def item(self, key: str) -> brgpu.Hit:
        """The item with this key."""
        if not (found := self.index.find([key])):
            raise MissingError("There is no such item.")
        return found[0]

    @contextmanager
    def new_example(self, topic: int) -> Iterator[Path]:
        """Give a path to write a picture to, and keep it if it can be read."""
        path = self.notes.file(topic, f"{secrets.token_hex(8)}.part")
        try:
            yield path
            self.index.vectors(path)
            sync(path)
            self.notes.add_example(topic, path)
        except brgpu.errors.ImageError as error:
            raise brgpu.BrgpuError(f"That picture cannot be used: {error.reason}.") from error
        finally:
            path.unlink(missing_ok=True)

    def _learn(
        self, topic: int, text: str | None, sense: int | None, examples: Any, _: int
    ) -> brgpu.Concept:
        if sense is not None:
            return brgpu.Concept.load(self.notes.file(topic, "sense"))
        files = ((self.notes.file(topic, number), crop) for number, crop in examples)
        images = [brgpu.Crop(path, crop) if crop else path for path, crop in files]
        if not (images or (text and self.index.reads_text)):
            raise brgpu.BrgpuError(
                "There is nothing to look for yet: add a picture."
                if not text
                else "This collection cannot read words. Add a picture, or fetch examples."
            )
        return self.index.learn(text if self.index.reads_text else None, images)

    def _refine(self, base: Any, right: Any, wrong: Any) -> brgpu.Concept:
        good, bad = self.index.find(right, hidden=True), self.index.find(wrong, hidden=True)
        if good and not (
            base[3] or (base[1] and self.index.reads_text)
        ):  # neither examples nor words
            return self.index.learn(None, good, bad)
        return self.index.refine(self._base(*base), good, bad) if good or bad else self._base(*base)

    def concept(self, topic: Topic) -> brgpu.Concept:
        """Learned from its words, examples, sense and marks."""
        chosen = (
            None if topic.sense is None else self.notes.file(topic.id, "sense").stat().st_mtime_ns
        )
        examples = tuple((e.id, e.crop and tuple(e.crop)) for e in topic.examples if not e.struck)
        base = (topic.id, topic.text, chosen, examples, self.index.snapshot().store.meta["commit"])
        return self._refined(base, tuple(topic.marked("right")), tuple(topic.marked("wrong")))

    def best(self, topic: Topic, count: int, **filters: Any) -> brgpu.Hits:
        """The best hits, less those marked wrong."""
        wrong, concept, spare = set(topic.marked("wrong")), self.concept(topic), 0
        while True:
            hits = self.index.search(concept, count + spare, **filters)
            kept = brgpu.Hits(hit for hit in hits if hit.key not in wrong)
            if len(kept) >= count or len(hits) < count + spare:
                return kept[:count]
            spare = 2 * spare + len(wrong)

    def page(self, topic: Topic, view: str, rows: slice, **filters: Any) -> dict[str, Any]:
        """Some rows of a view, and the milliseconds that each stage took."""
        times = [time.perf_counter()]
        if view in ("best", "suggested"):
            concept = self.concept(topic)
            times.append(time.perf_counter())
            hits = (
                self.best(topic, rows.stop, **filters)
                if view == "best"
                else self.index.suggest(concept, min(rows.stop, 60), **filters)
            )[rows]
        else:
            keys = (
                [*topic.marks][::-1]
                if view == "marked"
                else [*self.notes.boxes(topic.id, checked=view == "boxed")]
            )
            hits = self.index.find(keys[rows])
        times.append(time.perf_counter())
        boxes = self.notes.boxes(topic.id, keys=[hit.key for hit in hits])
        records = [
            record | {"key": hit.key, "mark": topic.marks.get(hit.key)} | boxes.get(hit.key, {})
            for hit, record in zip(hits, hits.records(), strict=True)
        ]
        stages = zip(("learn", "search"), times[1:] if len(times) > 2 else (), times, strict=False)
        return {"hits": records, "ms": {name: 1000 * (end - start) for name, end, start in stages}}

    def dataset(self, topic: Topic, *, checked: bool | None, copies: bool = False) -> brgpu.Dataset:
        """The pictures with boxes, and as empty ones those marked wrong."""
        drawn = self.notes.boxes(topic.id, checked=checked)
        drawn |= {key: {"boxes": [], "scores": None} for key in topic.marked("wrong")}
        entries = []
        for hit in self.index.find(drawn, copies=copies):
            boxes, scores = drawn[hit.key]["boxes"], drawn[hit.key]["scores"] or []
            image = hit if hit.time is not None else os.fspath(hit)
            names, flags = [topic.name] * len(boxes), [False] * len(boxes)
            try:
                entries.append(Entry(image, image_size(hit), boxes, names, flags, scores=scores))
            except brgpu.errors.ImageError as error:
                if boxes and not scores:
                    raise brgpu.BrgpuError(
                        f"You drew boxes on {error}. Put the file back, or run brgpu index again."
                    ) from error
        return brgpu.Dataset.from_entries(entries, [topic.name])
