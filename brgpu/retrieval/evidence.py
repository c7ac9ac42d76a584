"""Examples and marks, as vectors with their places in a collection."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.retrieval.store.vectors import ROUNDING

_PROBES = 16
_PAIRS = 2**22  # distances held at a time


@lru_cache(4)
def _probes(dim: int, device: torch.device) -> Tensor:
    """(dim, 16) random directions, along which distances keep their size on average."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(dim, _PROBES, generator=generator).to(device) / _PROBES**0.5


def places_of_same(a: Tensor, b: Tensor) -> Tensor:
    """Where each (n, D) row of `a` is among those of `b`, up to the rounding of storage; or -1."""
    if not len(a) or not len(b):
        return a.new_full((len(a),), -1, dtype=torch.long)
    probes = _probes(a.shape[1], a.device)
    known = b @ probes
    nearest = [
        torch.cdist(block, known, compute_mode="donot_use_mm_for_euclid_dist").min(1)
        for block in (a @ probes).split(max(1, _PAIRS // len(b)))
    ]
    distances, places = map(torch.cat, zip(*nearest, strict=True))
    return places.where(distances <= ROUNDING * a.norm(dim=1), -1)


def same_vectors(a: Tensor, b: Tensor) -> Tensor:
    """Which of the (n, D) rows of `a` are among those of `b`, up to the rounding of storage."""
    return places_of_same(a, b) >= 0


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
