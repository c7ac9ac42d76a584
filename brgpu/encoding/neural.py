"""Encoders that are pretrained networks, from huggingface.co or a folder."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.encoding.builtin import BuiltIn
from brgpu.encoding.custom import TorchEncoder
from brgpu.errors import BrgpuError
from brgpu.features.families import FAMILIES
from brgpu.features.hub import fetch, read_config
from brgpu.features.image_text import ImageTextModel, ImageTextModule, loading_size
from brgpu.features.pretrained import MODELS, Model, tokenise
from brgpu.images.raster import BilinearSize, Size
from brgpu.storage.bundle import Bundle

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ADVICE = "Give a model folder as the encoder, or use bow, which needs no download."


class Network(BuiltIn):
    """An encoder whose weights stay in a model folder. Its `name` is the folder, or a model id."""

    @property
    def is_in_folder(self) -> bool:
        """Whether it was given as a folder, which may move, and not as an id."""
        return os.path.isabs(self.name)

    def _require_folder(self) -> None:
        if self.is_in_folder and not os.path.isdir(self.name):
            raise BrgpuError(
                f"There is no model folder {self.name}. Give its new place as the encoder, to "
                "Index.open, or to Index.build or `brgpu index`, which remember it."
            )


class Pretrained(Network):
    """The pooled output of a network of `FAMILIES`. The whole image is squashed to a square."""

    @cached_property
    def identity(self) -> str:
        return Model(self.bundle.settings, self.device).identity

    @cached_property
    def model(self) -> Model:
        """Its network, which is loaded when it is first run."""
        self._require_folder()
        return Model(self.bundle.settings, self.device)

    def fit_size(self, size: Size) -> Size:
        side = self.bundle.settings["side"]
        return BilinearSize(side, side) if "resampling" in self.bundle.settings else (side, side)

    def encode(self, images: Tensor) -> Tensor:
        return F.normalize(self.model.vision.pooled(images), dim=1)

    @property
    def reads_text(self) -> bool:
        return FAMILIES[self.bundle.settings["family"]].text_model is not None

    def encode_text(self, text: str) -> Tensor:
        return self.model.read(text) if self.reads_text else super().encode_text(text)


class ImageText(Network):
    """Any other image-text model of `transformers`, such as CLIP, with its own preprocessing."""

    @cached_property
    def _model(self) -> ImageTextModel:
        return ImageTextModel(self.bundle.settings["image_text"], self.device)

    @cached_property
    def identity(self) -> str:
        return self._model.identity

    @cached_property
    def _torch_encoder(self) -> TorchEncoder:
        self._require_folder()
        module = self._model.load_module()
        encoder = TorchEncoder(module, text=self._read_words)
        encoder.name = self._model.family
        if "dim" in self.bundle.settings:  # that spares it the test images
            encoder.dim = self.bundle.settings["dim"]
        return encoder

    @cached_property
    def _tokeniser(self) -> "PreTrainedTokenizerBase":
        return self._model.load_tokeniser()

    def _read_words(self, text: str) -> Tensor:
        module = self._torch_encoder.module
        assert isinstance(module, ImageTextModule)
        length = min(self._tokeniser.model_max_length, module.text_positions)
        return module.text_features(tokenise(self._tokeniser, text, length).to(self.device))

    @classmethod
    def of(cls, model: ImageTextModel) -> "ImageText":
        """Make the encoder of a model. This runs it, to learn the length of its vectors."""
        settings = {"name": model.name, "image_text": model.settings}
        encoder = cls(Bundle(settings), model.device)
        encoder.bundle.settings["dim"] = encoder._torch_encoder.dim
        return encoder

    def fit_size(self, size: Size) -> Size:
        return loading_size(self._model.settings["preprocessing"], size)

    def encode(self, images: Tensor) -> Tensor:
        return self._torch_encoder(images)

    def encode_text(self, text: str) -> Tensor:
        return self._torch_encoder.text_vector(text)


def find_network(name: str, device: torch.device) -> Network:
    """Make the encoder of a model's short name, id or folder, and download it if need be."""

    def has_family(folder: Path) -> bool:
        return read_config(folder)["model_type"] in FAMILIES

    def check(folder: Path) -> None:
        if not has_family(folder):
            ImageTextModel.check(folder)

    if has_family(fetch(MODELS.get(name, name), advice=_ADVICE, check=check)):
        return Pretrained(Bundle(Model.find(name, device).settings), device)
    return ImageText.of(ImageTextModel.find(name, device))
