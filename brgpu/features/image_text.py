"""Image-text models that `transformers` runs, such as CLIP. No code from a model is ever run."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from brgpu.errors import BrgpuError
from brgpu.features.families import FAMILIES
from brgpu.features.hub import quiet_transformers, read_config, read_preprocessing
from brgpu.features.pretrained import Checkpoint
from brgpu.images.decode import Size
from brgpu.images.load import longest_side
from brgpu.storage.bundle import Bundle

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedModel

_MAX_ASPECT = 16  # a longer strip is squashed, since its pixels could otherwise fill the memory
_ANY_SIZE = longest_side(1024, least=8)  # for a processor that has a rule of its own
_USUAL_TEXT_POSITIONS = 512


def loading_size(preprocessing: Mapping[str, Any], size: Size) -> Size:
    """Return the (width, height) that a processor resizes an image to, so that it is done once."""
    wanted = preprocessing.get("size") or {}
    if not isinstance(wanted, dict):  # in early configs, a number is either a side or a square
        wanted = {"shortest_edge": wanted}
    if wanted.get("height") and wanted.get("width"):
        return wanted["width"], wanted["height"]
    edge = wanted.get("shortest_edge")
    if not edge:
        return _ANY_SIZE(size)
    width, height = (min(edge * side // min(size), edge * _MAX_ASPECT) for side in size)
    return width, height


def _without_bookkeeping(config: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out of a config what says only where from, and by which version, it was saved."""
    return {
        key: _without_bookkeeping(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "transformers_version" and not key.startswith("_")
    }


class ImageTextModule(nn.Module):
    """A model with its image processor: from (B, 3, H, W) images in [0, 1] to (B, D) vectors."""

    def __init__(self, network: "PreTrainedModel", processor: "BaseImageProcessor") -> None:
        super().__init__()
        self.network = network
        self.processor = processor

    def forward(self, images: Tensor) -> Tensor:
        pixels = (images * 255).round().to(torch.uint8)
        inputs = self.processor(
            list(pixels.cpu()), input_data_format="channels_first", return_tensors="pt"
        )
        return self.network.get_image_features(**inputs.to(images.device)).pooler_output

    @property
    def text_positions(self) -> int:
        """How many tokens of text it can read."""
        config = self.network.config.get_text_config()
        return getattr(config, "max_position_embeddings", _USUAL_TEXT_POSITIONS)

    def text_features(self, tokens: Mapping[str, Tensor]) -> Tensor:
        """Return the (B, D) vectors of what its tokeniser gave."""
        return self.network.get_text_features(**tokens).pooler_output


class ImageTextModel(Checkpoint):
    """A checkpoint whose class in `transformers` gives both image features and text features."""

    @classmethod
    def check(cls, folder: Path) -> None:
        family = read_config(folder)["model_type"]
        with quiet_transformers() as transformers:
            network = None
            if family in transformers.CONFIG_MAPPING:
                network = transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[family], None)
        if not (hasattr(network, "get_image_features") and hasattr(network, "get_text_features")):
            raise BrgpuError(
                f"{folder} holds a {family} model, which is neither one of {', '.join(FAMILIES)} "
                "nor an image-text model of transformers; load it, and wrap it in TorchEncoder."
            )

    @classmethod
    def describe(cls, folder: Path) -> dict[str, Any]:
        return super().describe(folder) | {
            "config": Bundle(_without_bookkeeping(read_config(folder))).fingerprint(),
            "preprocessing": _without_bookkeeping(read_preprocessing(folder)),
        }

    def load_module(self) -> ImageTextModule:
        """Load the network and its image processor."""
        with quiet_transformers() as transformers:
            try:
                processor = transformers.AutoImageProcessor.from_pretrained(
                    self.folder, trust_remote_code=False
                )
            except BrgpuError:
                raise
            except ValueError as error:
                raise BrgpuError(
                    f"The image processor in {self.folder} is not one that transformers has."
                ) from error
        return ImageTextModule(self.load_network("AutoModel"), processor)
