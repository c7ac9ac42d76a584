"""From what a user gives as `encoder`, or from what a file holds, to an `Encoder`."""

import os
import re
from collections.abc import Sequence

import torch

from brgpu.encoding.builtin import Fitted
from brgpu.encoding.custom import Absent
from brgpu.encoding.encoder import Encoder
from brgpu.encoding.identity import same_encoder
from brgpu.encoding.neural import ImageText, Pretrained, find_network
from brgpu.encoding.phow import BagOfWords, FisherVectors
from brgpu.encoding.picodes import PiCoDes
from brgpu.errors import BrgpuError
from brgpu.features.pretrained import MODELS
from brgpu.images.load import ImageLike, is_path
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle

#: An encoder; or its name, a model's id or folder, or a file that an encoder was saved to.
EncoderLike = Encoder | PathLike

#: The encoders that each collection learns for itself, by name.
FITTED: dict[str, type[Fitted]] = {
    "bow": BagOfWords,
    "bow300": BagOfWords,
    "fisher": FisherVectors,
    "picodes": PiCoDes,
}


def restore_encoder(record: Bundle, device: torch.device) -> Encoder:
    """Make the encoder whose `record` this is or, for a user's own, the `Absent` stand-in."""
    if "custom" in record.settings:
        return Absent(record, device)
    if "image_text" in record.settings:
        return ImageText(record, device)
    if record.settings["name"] in FITTED:
        return FITTED[record.settings["name"]](record, device)
    return Pretrained(record, device)


def load_encoder(path: PathLike, device: torch.device) -> Encoder:
    """Read what `Encoder.save` wrote."""
    with Bundle.opened(path, "encoder") as record:
        return restore_encoder(record, device)


def is_fitted_on_photos(choice: object) -> bool:
    """Whether `choice` names an encoder that each collection learns for itself."""
    return isinstance(choice, str) and choice in FITTED


def _is_model_id(name: str) -> bool:
    """Whether `name` is like owner/model, and not like a mistyped path."""
    has_the_form = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
    return has_the_form and not os.path.isdir(os.path.dirname(name))


def _encoder_named(
    name: str, images: Sequence[ImageLike], device: torch.device, seed: int
) -> Encoder:
    if name in FITTED:
        return FITTED[name].fit(name, images, device, seed)
    if name not in MODELS and os.path.isfile(name):
        return load_encoder(name, device)
    if name in MODELS or os.path.isdir(name) or _is_model_id(name):
        return find_network(name, device)
    names = ", ".join([*MODELS, *FITTED])
    raise BrgpuError(f"Unknown encoder '{name}'; give {names}, a model id or a saved encoder.")


def make_encoder(
    choice: EncoderLike, images: Sequence[ImageLike], device: torch.device, seed: int = 0
) -> Encoder:
    """Make the encoder that `choice` stands for. One of `FITTED` is fitted on `images`."""
    if isinstance(choice, Encoder):
        encoder = choice.to(device)
    elif is_path(choice):
        encoder = _encoder_named(os.fspath(choice), images, device, seed)
    else:
        raise BrgpuError(
            f"encoder takes a name, a path or an Encoder, not {type(choice).__name__}. Wrap a "
            "torch module in brgpu.TorchEncoder."
        )
    if isinstance(encoder, Absent):
        raise encoder.error
    return encoder


def choose_for_index(stored: Encoder | None, identity: str, choice: EncoderLike) -> Encoder:
    """Return the encoder to use with an index, and refuse a `choice` that is not the index's.

    Args:
        stored: What the index's files give; None for bare vectors.
        identity: The identity that the index holds.
        choice: What the user gave. It may have the code or the folder that `stored` lacks.
    """
    if stored is None:
        raise BrgpuError(f"The index holds bare {identity}, and takes no encoder.")
    if isinstance(choice, str) and MODELS.get(choice, choice) == stored.name:
        return stored
    if is_fitted_on_photos(choice):
        other = str(choice)
    else:
        given = make_encoder(choice, [], stored.device)
        if same_encoder(given.identity, identity):
            return given
        other = given.identity
    raise BrgpuError(
        f"The index holds {identity} vectors, not {other} ones; build a new index for those."
    )
