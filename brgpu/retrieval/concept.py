"""A learned concept: a weight vector, and the evidence that it came from."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle

_ROUNDING = 1e-3  # of a vector's length


def same_vectors(a: Tensor, b: Tensor) -> Tensor:
    """Which of the (n, D) rows of `a` are among those of `b`, up to the rounding of storage."""
    if not len(a) or not len(b):
        return a.new_zeros(len(a), dtype=torch.bool)
    probes = (
        torch.randn(a.shape[1], 16, generator=torch.Generator().manual_seed(0)).to(a.device) / 4
    )
    distances = torch.cdist(a @ probes, b @ probes, compute_mode="donot_use_mm_for_euclid_dist")
    return distances.amin(1) <= _ROUNDING * a.norm(dim=1)


@dataclass(frozen=True)
class Concept:
    """What `Index.learn` returns. An item's score is <weights, vector> + bias.

    Examples and marks are kept as vectors, so a concept can be searched for and refined on any
    index with the same encoder.
    """

    encoder: str  #: the identity of the encoder that its vectors belong to
    text: str | None
    prior: Tensor  #: (0 or 1, D): the vector of `text`
    positives: Tensor  #: (n, D)
    negatives: Tensor  #: (m, D)
    by_mark: Tensor  #: (n,) which positives were marked among hits, not given as examples
    weights: Tensor  #: (D,)
    bias: float = 0.0

    @classmethod
    def blank(cls, encoder: str, text: str | None, prior: Tensor) -> "Concept":
        """A concept with no examples and no weights yet."""
        none = prior[:0]
        return cls(encoder, text, prior, none, none, none[:, 0].bool(), none.sum(0))

    def __repr__(self) -> str:
        marks = f"{len(self.positives)} right, {len(self.negatives)} wrong"
        return f"Concept({self.text!r}, {marks}, {self.encoder})"

    def marked(self, right: Tensor, wrong: Tensor, *, on_hits: bool = False) -> "Concept":
        """With these vectors as evidence too. The later mark wins, and `wrong` is the latest."""
        right = right[~same_vectors(right, wrong)]
        new = torch.cat([right, wrong])
        positives, negatives = (old.to(new.device) for old in (self.positives, self.negatives))
        kept = ~same_vectors(positives, new)
        return replace(
            self,
            positives=torch.cat([positives[kept], right]),
            by_mark=torch.cat(
                [self.by_mark.to(new.device)[kept], kept.new_full((len(right),), on_hits)]
            ),
            negatives=torch.cat([negatives[~same_vectors(negatives, new)], wrong]),
        )

    def save(self, path: PathLike) -> None:
        """Write one file, atomically. Only another concept is ever replaced."""
        tensors = {k: v.clone() for k, v in vars(self).items() if isinstance(v, Tensor)}
        Bundle({k: v for k, v in vars(self).items() if k not in tensors}, tensors).save(
            path, "concept"
        )

    @classmethod
    def load(cls, path: PathLike) -> "Concept":
        """Read what `save` wrote."""
        with Bundle.opened(path, "concept") as bundle:
            fields: dict[str, Any] = bundle.settings | bundle.tensors
            return cls(**fields)
