"""Finding the pictures behind a concept's vectors, so that another encoder can learn from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from brgpu.images.load import ImageLike
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.evidence import Place, places_of_same
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.search.objects import sizes_of
from brgpu.retrieval.search.quantisers import block_rows
from brgpu.retrieval.search.snapshot import Snapshot


@dataclass
class Sources:
    """What a concept was taught, as `Index.learn` and `Index.refine` take it.

    Attributes:
        examples: The right ones that were given as examples.
        negatives: The wrong ones that were.
        right, wrong: The marks.
        lost: How many more could not be found.
    """

    examples: list[ImageLike] = field(default_factory=list)
    negatives: list[ImageLike] = field(default_factory=list)
    right: list[ImageLike] = field(default_factory=list)
    wrong: list[ImageLike] = field(default_factory=list)
    lost: int = 0

    def add(self, source: ImageLike | None, *, right: bool, by_mark: bool) -> None:
        """File one example or mark, or count it as lost."""
        if source is None:
            self.lost += 1
        elif not right:
            (self.wrong if by_mark else self.negatives).append(source)
        else:
            (self.right if by_mark else self.examples).append(source)


def _same_in(snapshot: Snapshot, hit: Hit) -> Hit | None:
    """The visible item that shows a hit's picture."""
    (item,) = snapshot.items.ids_of([hit])
    rows = snapshot.cascade.shown(
        snapshot.store.rows([] if item is None else [item]).to(snapshot.device)
    )
    return next(iter(snapshot.items.hits(rows, dead=True)), None)


def _at_place(snapshot: Snapshot, place: Place | None) -> Hit | None:
    hit = place and _same_in(snapshot, Hit(0, None, 0.0, place.time, key=place.content))
    if hit and place and place.start is not None and place.end is not None:
        return replace(hit, span=(place.start, place.end), is_run=True)
    return hit


def _by_vector(vectors: Tensor, old: Snapshot, new: Snapshot) -> list[Hit | None]:
    """For each of the old encoder's (n, D) vectors, the picture in `new` that gave it."""
    found: list[Hit | None] = [None] * len(vectors)
    if len(vectors):
        for rows in old.cascade.visible().split(8 * block_rows(vectors.shape[1])):
            places = places_of_same(vectors.to(old.device), old.store.vectors.read(rows))
            for i in (places >= 0).nonzero()[:, 0].tolist():
                (hit,) = old.items.hits(rows[places[i]][None], dead=True)
                found[i] = found[i] or _same_in(new, hit)
    return found


def _pictures(
    vectors: Tensor, places: Sequence[Place | None], old: Snapshot, new: Snapshot
) -> list[Hit | None]:
    found = [_at_place(new, place) for place in places or [None] * len(vectors)]
    unplaced = [i for i, hit in enumerate(found) if hit is None]
    for i, hit in zip(unplaced, _by_vector(vectors[unplaced], old, new), strict=True):
        found[i] = hit
    return found


def find_sources(
    concept: Concept, old: Snapshot, new: Snapshot, images: Sequence[ImageLike], vectors: Tensor
) -> Sources:
    """Look for a concept's pictures in the index `new`, and among some other `images`.

    Args:
        concept: On the CPU.
        old: An index with the concept's encoder, which tells the picture that gave a vector.
        new: The index that is to learn it.
        images, vectors: Further pictures that it may know, and their old (n, D) vectors.
    """
    sources = Sources()
    for right, taught, places, by_mark in (
        (True, concept.positives, concept.positive_places, concept.by_mark),
        (False, concept.negatives, concept.negative_places, concept.wrong_marks),
    ):
        hits = _pictures(taught, places, old, new)
        among_images = places_of_same(taught, vectors.cpu()).tolist()
        for hit, place, is_mark in zip(hits, among_images, by_mark.tolist(), strict=True):
            source = hit or (images[place] if place >= 0 else None)
            sources.add(source, right=right, by_mark=is_mark)
    if concept.regions:
        objects = concept.regions.keep(concept.regions.boxed)
        flags = zip(objects.right.tolist(), objects.by_mark.tolist(), strict=True)
        for place, box, (right, is_mark) in zip(objects.places, objects.boxes, flags, strict=True):
            if right and not new.regions.count:  # its picture stands for it
                continue
            if hit := _at_place(new, place):
                pixels = tuple((box * sizes_of([hit], new)[0]).tolist())
                sources.add(replace(hit, box=pixels, region=0), right=right, by_mark=is_mark)
            elif place and not right:  # the others have been counted, as pictures or crops
                sources.lost += 1
    return sources
