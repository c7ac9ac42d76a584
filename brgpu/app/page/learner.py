"""Learning a `brgpu.Concept` from a class and its labels."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import brgpu
from brgpu.app.page.labels import SAME_BOX, SAME_THING, Box, Span, iou
from brgpu.app.page.notes import Class, Notes
from brgpu.app.page.work import Work
from brgpu.encoding.identity import same_encoder
from brgpu.errors import BrgpuError

_REMEMBERED = 32  # concepts
# This many examples count as much as words do. On the page fewer do too, or adding one would seem
# to do nothing.
_AS_MANY_AS_WORDS = 16


class Query(NamedTuple):
    """All that a concept depends on, apart from its labels.

    Attributes:
        examples: The number and the crop of each example that is not struck out.
        commit: The index's.
    """

    concept: int
    text: str | None
    without: str | None
    meaning: str | None
    examples: tuple[tuple[int, Box | None], ...]
    commit: int

    @classmethod
    def of(cls, one: Class, meaning: str | None, commit: int) -> "Query":
        """Return a class's query, narrowed to a meaning if one is named."""
        examples = tuple((e.id, e.crop) for e in one.examples if not e.struck)
        return cls(one.id, one.text, one.without, meaning, examples, commit)


class _Answer(NamedTuple):
    """Yes or no, to a picture or to a box in it."""

    key: str
    is_right: bool
    span: Span | None
    box: Box | None = None


class _Learned(NamedTuple):
    query: Query
    answers: frozenset[_Answer]
    concept: brgpu.Concept


class Learner:
    """Learns concepts. It goes on from one that it remembers, so a new mark costs one `refine`."""

    def __init__(self, index: brgpu.Index, notes: Notes) -> None:
        self._index = index
        self._notes = notes
        self._learned: deque[_Learned] = deque(maxlen=_REMEMBERED)
        self.start = lru_cache(_REMEMBERED)(self._start)

    def concept(self, work: Work, concept: int, meaning: str | None) -> brgpu.Concept:
        """Return what a class's words, examples, labels and this meaning of it teach."""
        query = Query.of(work.project.class_(concept), meaning, work.commit)
        answers = list(self._answers(work, concept))
        everything = frozenset(answers)
        usable = [
            one for one in [*self._learned] if one.query == query and one.answers <= everything
        ]
        known = max(usable, key=lambda one: len(one.answers), default=None)
        if known and known.answers == everything:
            return known.concept
        right, wrong = self._as_hits([a for a in answers if not known or a not in known.answers])
        can_start = query.examples or (query.text and self._index.reads_text)
        if right and not (known or can_start):
            learned = self._index.learn(None, right, wrong, without=self._unwanted(query))
        else:
            learned = known.concept if known else self.start(query)
            if right or wrong:
                learned = self._index.refine(learned, right, wrong)
        self._learned.append(_Learned(query, everything, learned))
        return learned

    def save_meaning(self, concept: int, meaning: brgpu.Concept) -> str:
        """Keep a meaning in a file that never changes, and return its name."""
        digest = hashlib.sha256(meaning.weights.cpu().numpy().tobytes()).hexdigest()
        name = f"sense-{digest[:12]}"
        meaning.save(self._notes.file(concept, name))
        return name

    def load_meaning(self, concept: int, name: str) -> brgpu.Concept | None:
        """Return a meaning, unless an upgrade of the index has dropped it or passed it by."""
        if not (path := self._notes.file(concept, name)).exists():
            return None
        meaning = brgpu.Concept.load(path)
        return meaning if same_encoder(meaning.encoder, self._index.encoder_identity) else None

    def _start(self, query: Query) -> brgpu.Concept:
        """Return the concept of a query alone."""
        if query.meaning and (meaning := self.load_meaning(query.concept, query.meaning)):
            return meaning
        files = ((self._notes.file(query.concept, number), crop) for number, crop in query.examples)
        images = [brgpu.Crop(path, crop) if crop else path for path, crop in files]
        words = query.text if self._index.reads_text else None
        if not (images or words):
            raise BrgpuError(
                "This collection cannot read words. Add an example, or fetch some."
                if query.text
                else "There is nothing to look for yet: add an example."
            )
        weight = 0.5 if words and 0 < len(images) < _AS_MANY_AS_WORDS else None
        return self._index.learn(
            words, images, without=self._unwanted(query), example_weight=weight
        )

    def _unwanted(self, query: Query) -> list[str]:
        parts = (query.without or "").split(",") if self._index.reads_text else []
        return [part.strip() for part in parts if part.strip()]

    def _answers(self, work: Work, concept: int) -> Iterator[_Answer]:
        has_regions = self._index.detail != "low"
        for key, label in work.of[concept].taught.items():
            knows_boxes = has_regions and not label.edited
            if label.mark and (label.present or not (knows_boxes and label.boxes)):
                yield _Answer(key, label.mark == "right", label.span)
            if knows_boxes:
                yield from (_Answer(key, True, label.span, box) for box in label.boxes)
                yield from (_Answer(key, False, label.span, box) for box in label.rejected)

    def _as_hits(self, answers: Sequence[_Answer]) -> tuple[list[brgpu.Hit], list[brgpu.Hit]]:
        """Return the right hits and the wrong ones.

        A box teaches through the index's region that fits it, so no file is read and no network
        runs. An accepted box that no region fits says only that its picture is right.
        """
        keys = dict.fromkeys(answer.key for answer in answers)
        pictures = dict(self._index.snapshot().items.find(keys, hidden=True, copies=False))
        answers = [answer for answer in answers if answer.key in pictures]
        regions = defaultdict(list)
        if boxed := {pictures[answer.key].id for answer in answers if answer.box}:
            for one in self._index.objects(boxed):
                regions[one.id].append(one)
        hits: dict[bool, dict[brgpu.Hit, None]] = {True: {}, False: {}}
        for key, is_right, span, box in answers:
            hit = pictures[key]
            if box:
                region = _region_at(box, regions[hit.id], SAME_THING if is_right else SAME_BOX)
                if not (region or is_right):
                    continue
                hit = region or hit
            hits[is_right][replace(hit, span=span, is_run=True) if span else hit] = None
        return [*hits[True]], [hit for hit in hits[False] if hit not in hits[True]]


def _region_at(box: Box, regions: Sequence[brgpu.Hit], least_iou: float) -> brgpu.Hit | None:
    overlaps = [iou(box, region.box) if region.box else 0.0 for region in regions]
    best = max(overlaps, default=0.0)
    return regions[overlaps.index(best)] if best >= least_iou else None
