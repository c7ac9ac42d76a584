"""Everyday nouns as vectors: what a query is set against, and what regions are chosen for."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from brgpu.features.pretrained import Model
from brgpu.storage.bundle import Bundle

#: The nouns, separated by commas and line ends.
TEXT = Path(__file__).with_name("nouns.txt")
#: Their vectors, made by `brgpu reproduce proposer`.
VECTORS = Path(__file__).with_name("nouns.safetensors")

_TEMPERATURE = 0.01  # about SigLIP's own


@dataclass(frozen=True)
class Nouns:
    """The vectors of some hundreds of nouns.

    Attributes:
        model: The identity of the network that read them.
        mean: (D,) what all texts have in common, which says nothing of any.
        centred: (n, D) the vectors, less their mean.
    """

    model: str
    mean: Tensor
    centred: Tensor

    def hubness(self, vectors: Tensor) -> Tensor:
        """Return the (...) soft maximum of (..., D) vectors' scores for all nouns.

        A region that scores highly for something else is less likely to be what is asked for.
        """
        return _TEMPERATURE * (vectors @ self.centred.T / _TEMPERATURE).logsumexp(-1)


@cache
def load_nouns(device: torch.device) -> Nouns:
    """Return the shipped nouns."""
    bundle = Bundle.load(VECTORS, "set of nouns")
    vectors = bundle.tensors["vectors"].to(device, torch.float32)
    mean = vectors.mean(0)
    return Nouns(bundle.settings["model"], mean, vectors - mean)


def has_regions(model: Model) -> bool:
    """Whether `model` is the SigLIP 2 that the nouns and the proposer were made for."""
    return model.family == "siglip" and model.identity == load_nouns(model.device).model
