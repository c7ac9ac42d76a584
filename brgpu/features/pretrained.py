"""Pretrained networks, known by their weights and loaded when they are first used."""

import logging
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor, nn

from brgpu.errors import BrgpuError
from brgpu.features.families import FAMILIES
from brgpu.features.hub import (
    COPY_ADVICE,
    fetch,
    quiet_transformers,
    read_config,
    read_preprocessing,
    weights_digest,
)
from brgpu.storage.bundle import Bundle

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

    from brgpu.features.vision import Vision

#: The models that have a short name.
MODELS = {
    "siglip2": "google/siglip2-base-patch16-224",
    "siglip": "google/siglip-base-patch16-224",
    "dinov2": "facebook/dinov2-small",
}

_BILINEAR = 2  # Pillow's number for that filter
_SIGLIP_2_TOKENS = 256_000  # the size of its vocabulary, by which it differs from SigLIP
_NOT_IDENTITY = ("name", "revision", "resampling", "precise_layers")

log = logging.getLogger("brgpu")


def _how_to_run(folder: Path) -> dict[str, Any]:
    """Settings that move a vector only slightly. An index stores them, and keeps its own."""
    settings: dict[str, Any] = {}
    if read_preprocessing(folder).get("resample") == _BILINEAR:
        settings["resampling"] = "bilinear"
    if read_config(folder).get("text_config", {}).get("vocab_size") == _SIGLIP_2_TOKENS:
        settings["precise_layers"] = 1  # in 8 bits, that one errs more than all others together
    return settings


def tokenise(tokeniser: "PreTrainedTokenizerBase", text: str, length: int) -> "BatchEncoding":
    """Cut or pad a text to `length` tokens. Some networks read only the last position."""
    if len(tokeniser(text, verbose=False).input_ids) > length:
        log.warning("The text is cut to its first %d tokens.", length)
    return tokeniser(
        text, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
    )


class Checkpoint:
    """A model's files, wherever they are kept. Subclasses say how to run them.

    Attributes:
        settings: What is stored of it, as JSON: its `name` and `revision`, which say where it
            was found, how it is run, and all that `describe` gives.
        name: Its id on huggingface.co, or its folder.
        family: The `model_type` of its config.
    """

    def __init__(self, settings: dict[str, Any], device: torch.device) -> None:
        self.settings = settings
        self.device = device
        self.name: str = settings["name"]
        self.family: str = settings["family"]

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, Any], torch.device]]:
        """A copy holds only the settings. Its weights are laid out for the CPU that loads them."""
        return type(self), (self.settings, self.device)

    @classmethod
    def check(cls, folder: Path) -> None:
        """Refuse a folder whose config is of a model that this class cannot run."""

    @classmethod
    def describe(cls, folder: Path) -> dict[str, Any]:
        """Say what decides the vectors of the model in `folder`."""
        return {"family": read_config(folder)["model_type"], "weights": weights_digest(folder)}

    @classmethod
    def find(cls, name: str, device: torch.device, advice: str = COPY_ADVICE) -> Self:
        """Find a model by its short name, id or folder, and download it if need be.

        `advice` ends the error if it cannot be downloaded.
        """
        model = MODELS.get(name, name)
        folder = fetch(model, advice=advice, check=cls.check)
        if os.path.isdir(model):
            origin = {"name": str(folder), "revision": None}
        else:
            origin = {"name": model, "revision": folder.name}
        return cls(origin | _how_to_run(folder) | cls.describe(folder), device)

    @cached_property
    def identity(self) -> str:
        """Its family and fingerprint. The same weights are the same model in any place."""
        made_of = {k: v for k, v in self.settings.items() if k not in _NOT_IDENTITY}
        return f"{self.family} [{Bundle(made_of).fingerprint()[:16]}]"

    @cached_property
    def folder(self) -> Path:
        """Its files, which are checked to be the ones that `settings` describe."""
        folder = fetch(self.name, self.settings["revision"], check=self.check)
        for key, value in self.describe(folder).items():
            if value != self.settings[key]:
                raise BrgpuError(
                    f"The model in {folder} is not the {self.identity} that was used before: its "
                    f"{key} changed."
                )
        return folder

    def load_network(self, class_name: str) -> nn.Module:
        """Load the weights into this class of `transformers`, frozen, and on the device."""
        with quiet_transformers() as transformers:
            try:
                # In float32 the weights are mapped, and not converted.
                network, report = getattr(transformers, class_name).from_pretrained(
                    self.folder,
                    dtype=torch.float32,
                    use_safetensors=True,
                    trust_remote_code=False,
                    output_loading_info=True,
                )
            except SafetensorError as error:
                raise BrgpuError(f"The weights in {self.folder} are damaged: {error}.") from error
        if missing := report["missing_keys"]:
            raise BrgpuError(f"The model in {self.folder} lacks weights, such as {min(missing)}.")
        return network.to(self.device).eval().requires_grad_(False)

    def load_tokeniser(self) -> "PreTrainedTokenizerBase":
        """Load the tokeniser of its text network."""
        with quiet_transformers() as transformers:
            return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)


class TextNetwork(NamedTuple):
    """The half of a model that reads words."""

    tokeniser: "PreTrainedTokenizerBase"
    network: nn.Module


class Model(Checkpoint):
    """A network of one of `FAMILIES`, whose image half runs on brgpu's kernels."""

    @classmethod
    def check(cls, folder: Path) -> None:
        family = read_config(folder)["model_type"]
        if family not in FAMILIES:
            raise BrgpuError(f"{folder} holds a {family} model, not one of {', '.join(FAMILIES)}.")

    @classmethod
    def describe(cls, folder: Path) -> dict[str, Any]:
        config = read_config(folder)
        preprocessing = read_preprocessing(folder)
        return super().describe(folder) | {
            "dim": config.get("vision_config", config).get("hidden_size", 768),
            "side": (preprocessing.get("crop_size") or preprocessing["size"])["height"],
            "mean": preprocessing["image_mean"],
            "std": preprocessing["image_std"],
        }

    @property
    def dim(self) -> int:
        """The length of a token, and of an image's vector."""
        return self.settings["dim"]

    @cached_property
    def vision(self) -> "Vision":
        """Its image network."""
        from brgpu.features.vision import Vision

        return Vision(self.folder, self.device, self.settings.get("precise_layers", 0))

    @cached_property
    def text(self) -> TextNetwork:
        """Its text network, in a family that has one."""
        class_name = FAMILIES[self.family].text_model
        assert class_name
        return TextNetwork(self.load_tokeniser(), self.load_network(class_name))

    @torch.no_grad()
    def read(self, text: str) -> Tensor:
        """Return the (D,) vector of some words, of unit length."""
        tokeniser, network = self.text
        text = " ".join(text.lower().split())
        ids = tokenise(tokeniser, text, FAMILIES[self.family].text_length).input_ids
        return F.normalize(network(input_ids=ids.to(self.device)).pooler_output[0], dim=0)
