"""Frozen SigLIP and DINOv2 networks, from the Hugging Face hub or a folder."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from brgpu.errors import BrgpuError

MODELS = {"siglip": "google/siglip-base-patch16-224", "dinov2": "facebook/dinov2-small"}
#: The `transformers` class of each family's image network.
NETWORKS = {
    "siglip": "SiglipVisionModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
}
_FILES = (".json", ".safetensors", ".model")  # never a pickle, and never code

log = logging.getLogger("brgpu")


def _family(folder: Path) -> str:
    try:
        family = json.loads((folder / "config.json").read_bytes())["model_type"]
    except (OSError, ValueError, KeyError) as error:
        raise BrgpuError(f"{folder} has no readable config.json.") from error
    if family not in NETWORKS:
        raise BrgpuError(f"{folder} holds a {family} model; only SigLIP and DINOv2 are supported.")
    return str(family)


def _complete(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    weights = (
        json.loads(index.read_bytes())["weight_map"].values()
        if index.exists()
        else ["model.safetensors"]
    )
    if not all(
        (folder / name).exists() for name in ("config.json", "preprocessor_config.json", *weights)
    ):
        return False
    return _family(folder) != "siglip" or (folder / "tokenizer_config.json").exists()


def fetch(model: str, revision: str | None = None) -> Path:
    """The folder of a model. The network is used only if it is not on this machine yet."""
    if os.path.isdir(model):
        if not _complete(Path(model)):
            raise BrgpuError(
                f"{model} lacks its config, preprocessing, tokeniser or safetensors weights."
            )
        return Path(model).resolve()
    import huggingface_hub as hub

    try:
        config = hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(config, str) and _complete(Path(config).parent):
            return Path(config).parent
        files = hub.snapshot_download(
            model, revision=revision, allow_patterns=[f"*{end}" for end in _FILES], dry_run=True
        )
        size = sum(file.file_size or 0 for file in files if file.will_download)
        log.warning("Downloading %s from huggingface.co, once: %.0f MB.", model, size / 1e6)
        # The weights come last, so that their presence means that the download finished.
        for endings in ((".json", ".model"), (".safetensors",)):
            folder = Path(
                hub.snapshot_download(
                    model, revision=revision, allow_patterns=[f"*{end}" for end in endings]
                )
            )
            _family(folder)  # another kind of model is refused before its weights are fetched
    except BrgpuError:
        raise
    except Exception as error:  # the hub's client and its HTTP library raise many kinds
        reason = str(error).strip().partition("\n")[0]
        raise BrgpuError(
            f"Cannot download the model {model} ({reason}). Give a model folder as the encoder, "
            "or use bow, which needs no download."
        ) from error
    if not _complete(folder):
        raise BrgpuError(f"The model {model} has no image preprocessing or no safetensors weights.")
    return folder


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it; elsewhere it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The `transformers` module, without bars or reports on the half of a model not loaded."""
    import transformers

    logs = transformers.utils.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield transformers
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()


def load_network(kind: str, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    """A frozen model of the `transformers` class named `kind`."""
    with quiet_transformers() as transformers:
        network, report = getattr(transformers, kind).from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    if report["missing_keys"]:
        raise BrgpuError(
            f"The model in {folder} lacks weights, such as {min(report['missing_keys'])}."
        )
    return network.to(device).eval().requires_grad_(False)
