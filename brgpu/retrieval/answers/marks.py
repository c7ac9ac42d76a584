"""A concept's marks, as far as they lie on pictures of one collection."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.retrieval.concept import Concept
from brgpu.retrieval.evidence import Place, same_vectors
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.keys import PictureKey
from brgpu.retrieval.search.snapshot import Snapshot

_BOX_FITS = 0.7  # the chance that a marked box is right, if its picture shows the thing


class MarkedRows(NamedTuple):
    """n marks, on the CPU.

    Attributes:
        rows: (n,) their pictures.
        right: (n,) bool.
        reach: (n,) float64, the chance of a right mark if the picture does show the thing. It is
            under 1 for a mark on an object.
    """

    rows: Tensor
    right: Tensor
    reach: Tensor


def _rows_at(places: Sequence[Place | None], count: int, snapshot: Snapshot) -> Tensor:
    """The (count,) rows of marked pictures, with -1 for one that is hidden or is not there."""
    placed = {i: place for i, place in enumerate(places) if place}
    rows = torch.full((count,), -1)
    if placed:
        hits = [Hit(0, None, 0.0, place.time, key=place.content) for place in placed.values()]
        ids = zip(placed, snapshot.items.ids_of(hits), strict=True)
        found = {i: item for i, item in ids if item is not None}
        rows[list(found)] = snapshot.items.rows(list(found.values()))
        rows[~torch.isin(rows, snapshot.cascade.shown(rows.to(snapshot.device)).cpu())] = -1
    return rows


def _covered(places: Sequence[Place | None], own_rows: Tensor, snapshot: Snapshot) -> Tensor:
    """The marked pictures' `own_rows`, and those of their copies and of the rest of their runs."""
    if not any(places) or not snapshot.store.meta["has_encoder"]:
        return own_rows[own_rows >= 0].unique()
    by_content = defaultdict(list)
    for place in filter(None, places):
        by_content[place.content].append(place)
    ids = []
    with snapshot.items.catalogue() as source:
        for content, marked in by_content.items():
            key = PictureKey.parse(content)
            for record in source.with_digest(key.content) if key else ():
                pictures = source.pictures(record.ids)
                ids += [one.id for one in pictures if any(m.covers(one.time) for m in marked)]
    return torch.cat([own_rows[own_rows >= 0], snapshot.store.rows(ids)]).unique()


class Judged(NamedTuple):
    """What a person has said of a collection's pictures.

    Attributes:
        right, wrong: The rows that are settled, by a mark or as an example.
        marks: The marks alone. Examples were chosen for being right or wrong, so they say nothing
            of how often a hit is.
    """

    right: Tensor
    wrong: Tensor
    marks: MarkedRows


def find_judged(concept: Concept, snapshot: Snapshot) -> Judged:
    """Look a concept's pictures up."""
    concept = concept.to(torch.device("cpu"))
    right = _rows_at(concept.positive_places, len(concept.positives), snapshot)
    wrong = _rows_at(concept.negative_places, len(concept.negatives), snapshot)
    whole = torch.ones(len(right), dtype=torch.bool)
    doubted = wrong[:0]  # the pictures with a wrong box, and no other mark
    if taught := concept.regions:
        by_object = taught.pictures[taught.boxed & taught.right & ~taught.picture_too]
        whole = ~same_vectors(concept.positives, by_object)
        boxes = taught.keep(taught.boxed & taught.by_mark & ~taught.right)
        doubted = _rows_at(boxes.places, len(boxes.places), snapshot).unique()
        doubted = doubted[~torch.isin(doubted, torch.cat([right, wrong]))]
    parts = (right[concept.by_mark], wrong[concept.wrong_marks], doubted)
    rows = torch.cat(parts)
    is_right = torch.arange(len(rows)) < len(parts[0])
    is_whole = F.pad(whole[concept.by_mark], (0, len(parts[1])), value=True)
    is_whole = F.pad(is_whole, (0, len(doubted)), value=False)
    reach = torch.where(is_whole, 1.0, _BOX_FITS).double()
    marks = MarkedRows(*(values[rows >= 0] for values in (rows, is_right, reach)))
    return Judged(
        _covered(concept.positive_places, right, snapshot),
        _covered(concept.negative_places, wrong, snapshot),
        marks,
    )
