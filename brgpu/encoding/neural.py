"""Encoders that are pretrained networks: SigLIP, which also reads words, and DINOv2."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.encoding.encoder import Encoder
from brgpu.errors import BrgpuError
from brgpu.features.pretrained import (
    MODELS,
    NETWORKS,
    fastest_dtype,
    fetch,
    load_network,
    quiet_transformers,
)
from brgpu.images.decode import Size
from brgpu.images.load import Source
from brgpu.storage.bundle import Bundle

_TOKENS = 64  # SigLIP reads its last position, so every text is padded to this length

log = logging.getLogger("brgpu")


def _describe(folder: Path) -> dict[str, Any]:
    """What decides a model's vectors: its family, preprocessing and weights."""
    config, processor = (
        json.loads((folder / f"{n}.json").read_bytes()) for n in ("config", "preprocessor_config")
    )
    weights = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):  # 64 samples tell checkpoints apart, at once
        with path.open("rb") as file:
            for i in range(64):
                file.seek(path.stat().st_size * i // 64)
                weights.update(file.read(2**14))
    return {
        "family": config["model_type"],
        "dim": config.get("vision_config", config).get("hidden_size", 768),
        "side": (processor.get("crop_size") or processor["size"])["height"],
        "mean": processor["image_mean"],
        "std": processor["image_std"],
        "weights": weights.hexdigest(),
    }


class Pretrained(Encoder):
    """The pooled output of a frozen network. The whole image is squashed to its square input."""

    duplicate_cosine = 0.95

    @classmethod
    def fit(cls, name: str, sources: Sequence[Source], device: torch.device, seed: int) -> Self:
        """`name` is siglip, dinov2, or the id or folder of any model of those families."""
        model = MODELS.get(name, name)
        folder = fetch(model)
        origin = (
            {"name": str(folder), "revision": None}
            if os.path.isdir(model)
            else {"name": model, "revision": folder.name}
        )
        return cls(Bundle(origin | _describe(folder)), device)

    @cached_property
    def identity(self) -> str:
        """The same weights are the same encoder, wherever they are kept."""
        made_of = {k: v for k, v in self.bundle.settings.items() if k not in ("name", "revision")}
        return f"{made_of['family']} [{Bundle(made_of).fingerprint()[:16]}]"

    @cached_property
    def _folder(self) -> Path:
        folder = fetch(self.name, self.bundle.settings["revision"])
        if changed := [k for k, v in _describe(folder).items() if v != self.bundle.settings[k]]:
            raise BrgpuError(
                f"The model in {folder} is not the {self.identity} that made these vectors: its "
                f"{changed[0]} changed."
            )
        return folder

    @cached_property
    def _vision(self) -> Any:
        kind = NETWORKS[self.bundle.settings["family"]]
        return load_network(kind, self._folder, self.device, fastest_dtype(self.device))

    @cached_property
    def _text(self) -> tuple[Any, Any]:
        with quiet_transformers() as transformers:
            tokeniser = transformers.AutoTokenizer.from_pretrained(self._folder)
        # In float32 the weights are mapped, not converted, and one text is cheap anyway.
        return tokeniser, load_network("SiglipTextModel", self._folder, self.device, torch.float32)

    def fit_size(self, size: Size) -> Size:
        return self.bundle.settings["side"], self.bundle.settings["side"]

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        mean, std = (
            torch.tensor(self.bundle.settings[k], device=images.device).view(3, 1, 1)
            for k in ("mean", "std")
        )
        pixels = ((images / 255 - mean) / std).to(self._vision.dtype)
        return F.normalize(self._vision(pixel_values=pixels).pooler_output.float(), dim=1)

    @property
    def reads_text(self) -> bool:
        return bool(self.bundle.settings["family"] == "siglip")

    @torch.no_grad()
    def encode_text(self, text: str) -> Tensor:
        if not self.reads_text:
            return super().encode_text(text)
        tokeniser, network = self._text
        text = " ".join(text.lower().split())
        if len(tokeniser(text, verbose=False).input_ids) > _TOKENS:
            log.warning("The text is cut to its first %d tokens.", _TOKENS)
        ids = tokeniser(
            text, padding="max_length", max_length=_TOKENS, truncation=True, return_tensors="pt"
        ).input_ids
        return F.normalize(network(input_ids=ids.to(self.device)).pooler_output[0], dim=0)
