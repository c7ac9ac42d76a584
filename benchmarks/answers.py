"""Whole answers in a large index with regions."""

from dataclasses import replace

import brgpu
from benchmarks.harness import Row
from benchmarks.inputs import photos
from benchmarks.regions import WORDS, collages


def whole_answers(index):
    """A copy of a concept has no probabilities yet, so each call works them out."""
    concepts = [index.learn(word) for word in WORDS]
    first = concepts[0]
    size = f"{len(index):,} pictures with regions"

    def scan():
        return index.search(replace(first), 100, exact=True)

    peer = "one `exact=True` search", scan
    yield Row(f"`count`, {size}", lambda: index.count(replace(first)), *peer)
    yield Row(
        f"`suggest` for a count, {size}",
        lambda: index.suggest(replace(first), purpose="count"),
        *peer,
    )
    yield Row(
        f"`matches`, {size}",
        lambda: index.matches(replace(first)),
        *peer,
        lambda hits, _: f"{len(hits):,} hits",
    )
    yield Row(
        f"`tag`, {len(concepts)} classes, {size}", lambda: index.tag(map(replace, concepts)), *peer
    )


def answers(device, work):
    """Not run by default: it writes 9 GB."""
    real = brgpu.Index.build(photos(work, 700), work / "real", device=device)
    yield from whole_answers(collages(real, 1_000_000, work / "million"))
