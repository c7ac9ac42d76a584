"""Encoders by name."""

import os
import re
from collections.abc import Sequence

import torch

from brgpu.encoding.encoder import Encoder
from brgpu.encoding.neural import Pretrained
from brgpu.encoding.phow import BagOfWords, FisherVectors
from brgpu.encoding.picodes import PiCoDes
from brgpu.errors import BrgpuError
from brgpu.images.load import ImageLike
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle

_KINDS: dict[str, type[Encoder]] = {
    "siglip": Pretrained,
    "dinov2": Pretrained,
    "bow": BagOfWords,
    "bow300": BagOfWords,
    "fisher": FisherVectors,
    "picodes": PiCoDes,
}


def restore_encoder(bundle: Bundle, device: torch.device) -> Encoder:
    """The encoder whose `bundle` this is."""
    return _KINDS.get(bundle.settings["name"], Pretrained)(bundle, device)


def load_encoder(path: PathLike, device: torch.device) -> Encoder:
    """Read what `Encoder.save` wrote."""
    with Bundle.opened(path, "encoder") as bundle:
        return restore_encoder(bundle, device)


def is_fitted_on_photos(choice: object) -> bool:
    """Whether `choice` names an encoder that each collection learns for itself."""
    return isinstance(choice, str) and _KINDS.get(choice, Pretrained) is not Pretrained


def make_encoder(
    choice: Encoder | PathLike, sources: Sequence[ImageLike], device: torch.device, seed: int = 0
) -> Encoder:
    """The encoder that a name, model id, model folder or saved encoder stands for.

    The SIFT encoders, by name, are fitted on `sources`.
    """
    if isinstance(choice, Encoder):
        return choice if choice.device == device else restore_encoder(choice.bundle, device)
    name = os.fspath(choice)
    if name not in _KINDS and os.path.isfile(name):
        return load_encoder(name, device)
    model_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.isdir(os.path.dirname(name))
    if name not in _KINDS and not model_id and not os.path.isdir(name):
        raise BrgpuError(
            f"Unknown encoder '{name}'; give {', '.join(_KINDS)}, a model id or a saved encoder."
        )
    return _KINDS.get(name, Pretrained).fit(name, sources, device, seed)
