"""A learned concept: a weight vector, and the evidence that it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.retrieval.evidence import Evidence, Place, same_vectors
from brgpu.retrieval.region_concept import RegionWeights, TaughtRegions
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle

# The optional parts that a file nests, by the name of their field.
_PARTS: dict[str, type[TaughtRegions | RegionWeights]] = {
    "regions": TaughtRegions,
    "region_weights": RegionWeights,
}


@dataclass(frozen=True, eq=False)
class Concept:
    """What `Index.learn` returns. A whole picture scores <weights, vector> + bias.

    In an index with regions that is two fifths of its score, and its best region gives the rest.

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
        regions: The objects that were marked, and a region for each picture that was.
        region_weights: What scores regions, once it has been learned on an index that has them.
        wrong_by_mark: (m,) bool, as `by_mark` for the negatives. None means all.
        start: The weights that it had before its first mark, as a concept with no examples.
        example_weight: As given to `Index.learn`.
        without: The concepts of what is not wanted in the same picture.
        guessed: Whether its examples are hits that no person has judged, as from `Index.senses`.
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
    regions: TaughtRegions | None = None
    region_weights: RegionWeights | None = None
    wrong_by_mark: Tensor | None = None
    start: "Concept | None" = None
    example_weight: float | None = None
    without: Sequence["Concept"] = ()
    guessed: bool = False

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

    @property
    def wrong_marks(self) -> Tensor:
        """(m,) bool, which negatives were marked among hits, and not given as examples."""
        if self.wrong_by_mark is None:
            return self.by_mark.new_ones(len(self.negatives))
        return self.wrong_by_mark

    def _weights_alone(self) -> "Concept":
        blank = self.blank(self.encoder, None, self.prior[:0])
        return replace(blank, weights=self.weights, region_weights=self.region_weights)

    @property
    def _wrong_objects(self) -> int:
        taught = self.regions
        return sum(map(bool, taught.keep(taught.boxed & ~taught.right).places)) if taught else 0

    @property
    def count(self) -> int:
        """The number of its examples and marks."""
        return len(self.positives) + len(self.negatives) + self._wrong_objects

    def __repr__(self) -> str:
        marks = f"{len(self.positives)} right, {len(self.negatives) + self._wrong_objects} wrong"
        unwanted = "".join(f" without {other.text or 'pictures'!r}" for other in self.without)
        return f"Concept({self.text!r}{unwanted}, {marks}, {self.encoder})"

    def to(self, device: torch.device) -> "Concept":
        """Move the vectors of its words, examples and marks, and its weights.

        Args:
            device: Where to.

        Returns:
            A copy.
        """
        moved: dict[str, Any] = {
            name: value.to(device)
            for name, value in vars(self).items()
            if isinstance(value, Tensor | TaughtRegions)
        }
        return replace(self, **moved)

    def with_positives(self, flags: Tensor) -> "Concept":
        """Keep only some of its positives, without learning again.

        Args:
            flags: (n,) bool, which ones.

        Returns:
            A concept with the same words and negatives.
        """
        kept = _earlier(self.positives, self.positive_places).keep(flags)
        return replace(
            self,
            positives=kept.vectors,
            positive_places=tuple(kept.places),
            by_mark=self.by_mark[flags],
        )

    def marked(
        self, right: Evidence | Tensor, wrong: Evidence | Tensor, *, on_hits: bool = False
    ) -> "Concept":
        """Add evidence without learning from it, which is the first step of `Index.refine`.

        Args:
            right, wrong: (n, D) and (m, D) vectors. A later mark wins, and `wrong` is the latest.
            on_hits: Whether they were marked among hits, and not given as examples.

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
        examples = positives.vectors[~self.by_mark.to(device)]
        is_mark = ~same_vectors(right.vectors, examples) & on_hits  # an example stays one
        positives = positives.keep(kept).join(right)
        kept_wrong = ~(negatives.clashes_with(right) | _repeated(negatives, wrong))
        negatives = negatives.keep(kept_wrong).join(wrong)
        return replace(
            self,
            positives=positives.vectors,
            positive_places=tuple(positives.places),
            by_mark=torch.cat([self.by_mark.to(device)[kept], is_mark]),
            negatives=negatives.vectors,
            negative_places=tuple(negatives.places),
            wrong_by_mark=F.pad(
                self.wrong_marks.to(device)[kept_wrong], (0, len(wrong.vectors)), value=on_hits
            ),
            start=(self.start or self._weights_alone()) if on_hits else None,
        )

    def save(self, path: PathLike) -> None:
        """Write the concept to one file, which appears whole or not at all.

        Args:
            path: Where to. If a file is there, it is replaced only if it is another concept.
        """
        self._bundle().cloned().save(path, "concept")

    def _bundle(self) -> Bundle:
        tensors = {k: v for k, v in vars(self).items() if isinstance(v, Tensor)}
        nested = {*tensors, *_PARTS, "start"}
        settings = {name: value for name, value in vars(self).items() if name not in nested}
        bundle = Bundle(settings | {"without": len(self.without)}, tensors)
        for name in _PARTS:
            if part := getattr(self, name):
                bundle.put(name, part.bundle())
        if self.start:
            bundle.put("start", self.start._bundle())
        for number, other in enumerate(self.without):
            bundle.put(f"without-{number}", other._bundle())
        return bundle

    @classmethod
    def _from_bundle(cls, bundle: Bundle) -> "Concept":
        own_tensors = {name: value for name, value in bundle.tensors.items() if "." not in name}
        fields: dict[str, Any] = bundle.settings | own_tensors
        for name in _PARTS.keys() & fields.keys():
            fields[name] = _PARTS[name].from_bundle(bundle.part(name))
        for name in ("positive_places", "negative_places"):  # format version 1 has none
            fields[name] = tuple(place and Place(*place) for place in fields.get(name, ()))
        if "start" in fields:
            fields["start"] = cls._from_bundle(bundle.part("start"))
        names = [f"without-{number}" for number in range(fields.get("without", 0))]
        fields["without"] = tuple(cls._from_bundle(bundle.part(name)) for name in names)
        return cls(**{name: value for name, value in fields.items() if name not in names})

    @classmethod
    def load(cls, path: PathLike) -> "Concept":
        """Read a concept that `save` wrote, in this or any earlier release.

        Args:
            path: Its file. Opening it runs no code.

        Returns:
            The concept, with its tensors on the CPU.
        """
        with Bundle.opened(path, "concept") as bundle:
            return cls._from_bundle(bundle)


def _earlier(vectors: Tensor, places: Sequence[Place | None]) -> Evidence:
    return Evidence(vectors, places) if places else Evidence.of(vectors)


def _repeated(old: Evidence, new: Evidence) -> Tensor:
    """(n,) flags: which of `old` are given again. Frames that look alike may cover other times."""
    given_again = set(new.places)
    needless = [not place or place.time is None or place in given_again for place in old.places]
    flags = torch.tensor(needless, dtype=torch.bool, device=old.vectors.device)
    return flags & same_vectors(old.vectors, new.vectors)
