"""A learned concept: a weight vector, and the evidence that it came from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brgpu.retrieval.store.vectors import ROUNDING
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle

_PROBES = 16
_PAIRS = 2**22  # distances held at a time


@lru_cache(4)
def _probes(dim: int, device: torch.device) -> Tensor:
    """(dim, 16) random directions, along which distances keep their size on average."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(dim, _PROBES, generator=generator).to(device) / _PROBES**0.5


def same_vectors(a: Tensor, b: Tensor) -> Tensor:
    """Which of the (n, D) rows of `a` are among those of `b`, up to the rounding of storage."""
    if not len(a) or not len(b):
        return a.new_zeros(len(a), dtype=torch.bool)
    probes = _probes(a.shape[1], a.device)
    known = b @ probes
    nearest = [
        torch.cdist(block, known, compute_mode="donot_use_mm_for_euclid_dist").amin(1)
        for block in (a @ probes).split(max(1, _PAIRS // len(b)))
    ]
    return torch.cat(nearest) <= ROUNDING * a.norm(dim=1)


class Place(NamedTuple):
    """Where in a collection a marked picture is.

    Attributes:
        content: The key of its photo or video.
        time: For a frame, the second at which it is shown.
        start, end: For a frame, the seconds that its mark covers.
    """

    content: str
    time: float | None = None
    start: float | None = None
    end: float | None = None

    def covers(self, time: float | None) -> bool:
        """Whether its mark holds for the picture at this time in the same file."""
        if time is None or self.start is None or self.end is None:
            return time == self.time
        return time == self.time or self.start <= time < self.end


class Evidence(NamedTuple):
    """Examples or marks: (n, D) vectors, and the place of each that is an item of an index."""

    vectors: Tensor
    places: Sequence[Place | None]

    @classmethod
    def of(cls, given: "Evidence | Tensor") -> "Evidence":
        """Evidence as it is, or from vectors that have no places."""
        return cls(given, [None] * len(given)) if isinstance(given, Tensor) else given

    def keep(self, flags: Tensor) -> "Evidence":
        """The part that (n,) flags choose."""
        if flags.all():
            return self
        return Evidence(self.vectors[flags], list(compress(self.places, flags.tolist())))

    def join(self, more: "Evidence") -> "Evidence":
        """This, and then `more`."""
        if not len(self.vectors):
            return more
        return Evidence(torch.cat([self.vectors, more.vectors]), [*self.places, *more.places])

    def clashes_with(self, opposite: "Evidence") -> Tensor:
        """(n,) flags: which are the same picture as one of `opposite`, or share a run with it."""
        by_content = defaultdict(list)
        for other in filter(None, opposite.places):
            by_content[other.content].append(other)
        overlaps = [
            _overlaps(place, by_content[place.content]) if place else False for place in self.places
        ]
        flags = torch.tensor(overlaps, dtype=torch.bool, device=self.vectors.device)
        return flags | same_vectors(self.vectors, opposite.vectors)


def _overlaps(place: Place, opposites: Iterable[Place]) -> bool:
    return any(place.covers(other.time) or other.covers(place.time) for other in opposites)


@dataclass(frozen=True)
class Concept:
    """What `Index.learn` returns. An item's score is <weights, vector> + bias.

    Examples and marks are kept as vectors, so a concept can be searched for and refined on any
    index with the same encoder. A search leaves out the pictures that it holds as wrong.

    Attributes:
        encoder: The identity of the encoder that its vectors belong to.
        text: The words that it was learned from, if any.
        prior: (0 or 1, D), the vector of `text`.
        positives, negatives: (n, D) and (m, D), the examples and marks that are right and wrong.
        by_mark: (n,) bool, which positives were marked among hits, and not given as examples.
        weights: (D,) float32.
        bias: Added to every score.
        pool: The folder of the index of negatives that it was learned against, if there was one.
        positive_places, negative_places: For each of those, its `Place` if it has one.
    """

    encoder: str
    text: str | None
    prior: Tensor
    positives: Tensor
    negatives: Tensor
    by_mark: Tensor
    weights: Tensor
    bias: float = 0.0
    pool: str | None = None
    positive_places: Sequence[Place | None] = ()
    negative_places: Sequence[Place | None] = ()

    @classmethod
    def blank(cls, encoder: str, text: str | None, prior: Tensor) -> "Concept":
        """Start a concept, as `Index.learn` does.

        Args:
            encoder, text, prior: As in the attributes.

        Returns:
            A concept with no examples, and weights of zero.
        """
        none = prior[:0]
        return cls(encoder, text, prior, none, none, none[:, 0].bool(), none.sum(0))

    def __repr__(self) -> str:
        marks = f"{len(self.positives)} right, {len(self.negatives)} wrong"
        return f"Concept({self.text!r}, {marks}, {self.encoder})"

    def without_positives(self) -> "Concept":
        """Return a concept with the same words and negatives, and no positives."""
        return replace(
            self, positives=self.positives[:0], by_mark=self.by_mark[:0], positive_places=()
        )

    def marked(
        self, right: Evidence | Tensor, wrong: Evidence | Tensor, *, on_hits: bool = False
    ) -> "Concept":
        """Add evidence without learning from it, which is the first step of `Index.refine`.

        Args:
            right, wrong: (n, D) and (m, D) vectors. A later mark wins, and `wrong` is the latest.
            on_hits: Whether `right` was marked among hits, and not given as examples.

        Returns:
            A new concept, which still has the old weights.
        """
        right = Evidence.of(right)
        wrong = Evidence.of(wrong)
        device = right.vectors.device
        positives = _earlier(self.positives.to(device), self.positive_places)
        negatives = _earlier(self.negatives.to(device), self.negative_places)
        right = right.keep(~right.clashes_with(wrong))
        kept = ~(positives.clashes_with(wrong) | same_vectors(positives.vectors, right.vectors))
        positives = positives.keep(kept).join(right)
        negatives = negatives.keep(~negatives.clashes_with(right))
        negatives = negatives.keep(~_repeated(negatives, wrong)).join(wrong)
        by_mark = [self.by_mark.to(device)[kept], kept.new_full((len(right.vectors),), on_hits)]
        return replace(
            self,
            positives=positives.vectors,
            positive_places=tuple(positives.places),
            by_mark=torch.cat(by_mark),
            negatives=negatives.vectors,
            negative_places=tuple(negatives.places),
        )

    def save(self, path: PathLike) -> None:
        """Write the concept to one file, which appears whole or not at all.

        Args:
            path: Where to. If a file is there, it is replaced only if it is another concept.
        """
        tensors = {k: v.clone() for k, v in vars(self).items() if isinstance(v, Tensor)}
        settings = {k: v for k, v in vars(self).items() if k not in tensors}
        Bundle(settings, tensors).save(path, "concept")

    @classmethod
    def load(cls, path: PathLike) -> "Concept":
        """Read a concept that `save` wrote, in this or any earlier release.

        Args:
            path: Its file. Opening it runs no code.

        Returns:
            The concept, with its tensors on the CPU.
        """
        with Bundle.opened(path, "concept") as bundle:
            fields: dict[str, Any] = bundle.settings | bundle.tensors
            for name in ("positive_places", "negative_places"):  # format version 1 has none
                fields[name] = tuple(place and Place(*place) for place in fields.get(name, ()))
            return cls(**fields)


def _earlier(vectors: Tensor, places: Sequence[Place | None]) -> Evidence:
    return Evidence(vectors, places) if places else Evidence.of(vectors)


def _repeated(old: Evidence, new: Evidence) -> Tensor:
    """(n,) flags: which of `old` are given again. Frames that look alike may cover other times."""
    given_again = set(new.places)
    needless = [not place or place.time is None or place in given_again for place in old.places]
    flags = torch.tensor(needless, dtype=torch.bool, device=old.vectors.device)
    return flags & same_vectors(old.vectors, new.vectors)
