"""Encoders that are pretrained networks: SigLIP, which also reads words, and DINOv2."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.encoding.encoder import Encoder
from brgpu.features.pretrained import Model
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike
from brgpu.storage.bundle import Bundle

_TOKENS = 64  # SigLIP reads its last position, so every text is padded to this length

log = logging.getLogger("brgpu")


class Pretrained(Encoder):
    """The pooled output of a frozen network. The whole image is squashed to its square input."""

    @classmethod
    def fit(cls, name: str, sources: Sequence[ImageLike], device: torch.device, seed: int) -> Self:
        """`name` is as `Model.find` takes it."""
        advice = "Give a model folder as the encoder, or use bow, which needs no download."
        return cls(Bundle(Model.find(name, device, advice).settings), device)

    @cached_property
    def _model(self) -> Model:
        return Model(self.bundle.settings, self.device)

    @cached_property
    def identity(self) -> str:
        return self._model.identity

    def fit_size(self, size: Size) -> Size:
        return self.bundle.settings["side"], self.bundle.settings["side"]

    def encode(self, images: Tensor) -> Tensor:
        return F.normalize(self._model.vision.pooled(images), dim=1)

    @property
    def reads_text(self) -> bool:
        return self._model.family == "siglip"

    @torch.no_grad()
    def encode_text(self, text: str) -> Tensor:
        if not self.reads_text:
            return super().encode_text(text)
        tokeniser, network = self._model.text
        text = " ".join(text.lower().split())
        if len(tokeniser(text, verbose=False).input_ids) > _TOKENS:
            log.warning("The text is cut to its first %d tokens.", _TOKENS)
        ids = tokeniser(
            text, padding="max_length", max_length=_TOKENS, truncation=True, return_tensors="pt"
        ).input_ids
        return F.normalize(network(input_ids=ids.to(self.device)).pooler_output[0], dim=0)
