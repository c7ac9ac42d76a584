"""What the options of `brgpu search` say about the thing to look for."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from typer import BadParameter

import brgpu
from brgpu.errors import BrgpuError


def cropped(like: list[Path], crop: str | None) -> list[Any]:
    """The examples of --like, cut to any --crop."""
    if crop is None:
        return like
    try:
        (image,) = like
        x0, y0, x1, y1 = map(int, crop.split(","))
    except ValueError:
        raise BadParameter(
            "--crop takes x0,y0,x1,y1 in whole pixels, and exactly one --like."
        ) from None
    return [brgpu.Crop(image, (x0, y0, x1, y1))]


class Mark(NamedTuple):
    """A picture's id and, if the mark is on one of its objects, that one's number."""

    item: int
    region: int | None

    @classmethod
    def parse(cls, text: str) -> "Mark":
        if not (match := re.fullmatch(r"(-?[0-9]{1,18})(?::([0-9]{1,3}))?", text.strip())):
            raise BadParameter(
                f"A mark is an id as search prints it, such as 8 or 8:3, not {text}."
            )
        return cls(int(match[1]), None if match[2] is None else int(match[2]))

    def example(self, index: "brgpu.Index") -> "int | brgpu.Hit":
        if self.region is None:
            return self.item
        objects = index.objects(self.item)
        if self.region >= len(objects):
            raise BrgpuError(f"Item {self.item} has no object {self.region}.")
        return objects[self.region]


def _unwanted(text: str) -> "str | Path | brgpu.Concept":
    """A value of --without. A word stays a word, even if a file or a folder has that name."""
    from brgpu.retrieval.arguments import is_like_a_path
    from brgpu.storage.bundle import kind_of

    if text.endswith(".concept") or (Path(text).suffix and kind_of(text) == "concept"):
        return brgpu.Concept.load(text)
    return Path(text) if is_like_a_path(text) else text


@dataclass(frozen=True)
class QueryOptions:
    """The query's options, as they were given."""

    text: str | None
    like: list[Any]
    unlike: list[Path]
    without: list[str]
    example_weight: float | None
    right: list[Mark]
    wrong: list[Mark]
    web: str | None
    saved: Path | None
    pool: Path | None

    def concept(self, index: "brgpu.Index") -> "brgpu.Concept":
        """Learn from the words and examples, or load what was saved; then add the marks."""
        right: list[Any] = [mark.example(index) for mark in self.right]
        wrong: list[Any] = [mark.example(index) for mark in self.wrong]
        learn = partial(
            index.learn,
            negatives=self.unlike,
            without=list(map(_unwanted, self.without)),
            example_weight=self.example_weight,
            web=self.web,
            pool=self.pool,
        )
        if self.saved:
            concept = brgpu.Concept.load(self.saved)
            right = [*self.like, *right]
            wrong = [*self.unlike, *wrong]
        elif self.text is None and not self.like:  # the right marks are the only examples
            concept = learn(None, right)
            right = []
        else:
            concept = learn(self.text, self.like)
        if right or wrong or (self.saved and self.pool):
            concept = index.refine(concept, right, wrong, pool=self.pool)
        return concept
