"""The part of a concept that scores regions, and the regions that it was taught."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from brgpu.retrieval.evidence import Place
from brgpu.storage.bundle import Bundle


@dataclass(frozen=True)
class TaughtRegions:
    """n regions that were marked, or that stand for a picture that was.

    Attributes:
        features, boxes: (n, D + 3) and (n, 4), as in `Regions`.
        pictures: (n, D) the vector by which the concept knows each one's picture.
        right: (n,) bool.
        boxed: (n,) bool, whether a person chose it. If not, it was its picture's likeliest region.
        by_mark: (n,) bool, whether it was marked among hits, and not given as an example.
        picture_too: (n,) bool, whether its picture was marked in its own right.
        places: Where each one's picture is, if it is in a collection.
    """

    features: Tensor
    boxes: Tensor
    pictures: Tensor
    right: Tensor
    boxed: Tensor
    by_mark: Tensor
    picture_too: Tensor
    places: Sequence[Place | None]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if name != "places"}

    def keep(self, flags: Tensor) -> "TaughtRegions":
        """The part that (n,) flags choose."""
        kept = {name: value[flags] for name, value in self._tensors().items()}
        return TaughtRegions(**kept, places=tuple(compress(self.places, flags.tolist())))

    def join(self, more: "TaughtRegions") -> "TaughtRegions":
        """These, and then `more`."""
        pairs = zip(self._tensors().items(), more._tensors().values(), strict=True)
        joined = {name: torch.cat([first, second]) for (name, first), second in pairs}
        return TaughtRegions(**joined, places=(*self.places, *more.places))

    def to(self, device: torch.device) -> "TaughtRegions":
        """The same, on `device`."""
        return self.from_bundle(self.bundle().to(device))

    def bundle(self) -> Bundle:
        """What a file holds."""
        return Bundle({"places": self.places}, self._tensors())

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> "TaughtRegions":
        """The inverse of `bundle`."""
        places = tuple(place and Place(*place) for place in bundle.settings["places"])
        return cls(**bundle.tensors, places=places)


@dataclass(frozen=True)
class RegionWeights:
    """A region scores <weights, features> + bias, with one set of weights for each purpose.

    Attributes:
        of_object: (D + 3,) to rank boxes.
        of_picture: (D + 3,) to rank pictures by their best region.
        object_bias, picture_bias: The bias of each.
    """

    of_object: Tensor
    of_picture: Tensor
    object_bias: float
    picture_bias: float

    def bundle(self) -> Bundle:
        """What a file holds."""
        tensors = {"of_object": self.of_object, "of_picture": self.of_picture}
        return Bundle({"biases": [self.object_bias, self.picture_bias]}, tensors)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> "RegionWeights":
        """The inverse of `bundle`."""
        tensors = bundle.tensors
        return cls(tensors["of_object"], tensors["of_picture"], *bundle.settings["biases"])
