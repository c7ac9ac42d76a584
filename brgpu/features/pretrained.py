"""Frozen SigLIP and DINOv2 networks, from the Hugging Face hub or a folder."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from brgpu.errors import BrgpuError
from brgpu.storage.bundle import Bundle
from brgpu.writable import is_writable, temporary_folder

if TYPE_CHECKING:
    from brgpu.features.vision import Vision

MODELS = {"siglip": "google/siglip-base-patch16-224", "dinov2": "facebook/dinov2-small"}
_FAMILIES = ("siglip", "dinov2", "dinov2_with_registers")
_FILES = (".json", ".safetensors", ".model")  # never a pickle, and never code
_COPY_ADVICE = "Connect once, or copy Hugging Face's cache (HF_HOME) from a machine that has it."

log = logging.getLogger("brgpu")


def _family(folder: Path) -> str:
    try:
        family = json.loads((folder / "config.json").read_bytes())["model_type"]
    except (OSError, ValueError, KeyError) as error:
        raise BrgpuError(f"{folder} has no readable config.json.") from error
    if family not in _FAMILIES:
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


def fetch(model: str, revision: str | None = None, advice: str = _COPY_ADVICE) -> Path:
    """The folder of a model. The network is used only if it is not on this machine yet."""
    if os.path.isdir(model):
        if not _complete(Path(model)):
            raise BrgpuError(
                f"{model} lacks its config, preprocessing, tokeniser or safetensors weights."
            )
        return Path(model).resolve()
    if os.path.isabs(model):
        raise BrgpuError(f"There is no model folder {model}; put it, or a link to it, there.")
    import huggingface_hub as hub

    try:
        with suppress(OSError):  # a home that cannot be read holds no model
            config = hub.try_to_load_from_cache(model, "config.json", revision=revision)
            if isinstance(config, str) and _complete(Path(config).parent):
                return Path(config).parent
        folder = _download(model, revision)
    except BrgpuError:
        raise
    except Exception as error:  # the hub's client and its HTTP library raise many kinds
        raise BrgpuError(f"Cannot download the model {model}: {_cause(error)}. {advice}") from error
    if not _complete(folder):
        raise BrgpuError(f"The model {model} has no image preprocessing or no safetensors weights.")
    return folder


def _download(model: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    kept = is_writable(hub.constants.HF_HUB_CACHE)
    cache = None if kept else temporary_folder()
    token: str | bool = False
    with suppress(OSError):  # it is looked for in the home folder
        token = hub.get_token() or False
    snapshot: Callable[..., Any] = partial(
        hub.snapshot_download, model, revision=revision, cache_dir=cache, token=token
    )
    files = snapshot(allow_patterns=[f"*{end}" for end in _FILES], dry_run=True)
    if size := sum(file.file_size or 0 for file in files if file.will_download):
        term = "once" if kept else "for this run (set HF_HOME to a writable folder to keep it)"
        log.warning("Downloading %s from huggingface.co, %s: %.0f MB.", model, term, size / 1e6)
    # The weights come last, so that their presence means that the download finished.
    for endings in ((".json", ".model"), (".safetensors",)):
        folder = Path(snapshot(allow_patterns=[f"*{end}" for end in endings]))
        _family(folder)  # another kind of model is refused before its weights are fetched
    return folder


def _cause(error: BaseException) -> str:
    """Why a download failed. The hub's client wraps the cause in errors about its own options."""
    from huggingface_hub import errors

    while True:
        if isinstance(error, errors.OfflineModeIsEnabled):
            return "it is not on this machine, and HF_HUB_OFFLINE is set"
        if isinstance(error, errors.GatedRepoError):
            return "it needs a login; set HF_TOKEN"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return "there is no such folder, and no such model on huggingface.co"
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        if isinstance(error, errors.HfHubHTTPError) or getattr(error, "filename", None):
            return reason
        if error.__cause__ is None:
            return f"it is not on this machine, and huggingface.co cannot be reached ({reason})"
        error = error.__cause__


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


class Model:
    """A network named by JSON `settings`, fetched and loaded when it is first used."""

    def __init__(self, settings: dict[str, Any], device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.name: str = settings["name"]
        self.family: str = settings["family"]
        self.dim: int = settings["dim"]

    def __reduce__(self) -> tuple[type["Model"], tuple[dict[str, Any], torch.device]]:
        """A copy holds only the settings. Its weights are laid out for the CPU that loads them."""
        return type(self), (self.settings, self.device)

    @classmethod
    def find(cls, name: str, device: torch.device, advice: str = _COPY_ADVICE) -> "Model":
        """`name` is siglip, dinov2, or the id or folder of any model of those families.

        `advice` ends the error if it cannot be downloaded.
        """
        model = MODELS.get(name, name)
        folder = fetch(model, advice=advice)
        origin = (
            {"name": str(folder), "revision": None}
            if os.path.isdir(model)
            else {"name": model, "revision": folder.name}
        )
        return cls(origin | _describe(folder), device)

    @cached_property
    def identity(self) -> str:
        """The same weights are the same model, wherever they are kept."""
        made_of = {k: v for k, v in self.settings.items() if k not in ("name", "revision")}
        return f"{self.family} [{Bundle(made_of).fingerprint()[:16]}]"

    @cached_property
    def _folder(self) -> Path:
        folder = fetch(self.name, self.settings["revision"])
        if changed := [k for k, v in _describe(folder).items() if v != self.settings[k]]:
            raise BrgpuError(
                f"The model in {folder} is not the {self.identity} that was used before: its "
                f"{changed[0]} changed."
            )
        return folder

    @cached_property
    def vision(self) -> "Vision":
        """Its image network."""
        from brgpu.features.vision import Vision

        return Vision(self._folder, self.device)

    @cached_property
    def text(self) -> tuple[Any, Any]:
        """SigLIP's tokeniser and text network."""
        with _quiet_transformers() as transformers:
            tokeniser = transformers.AutoTokenizer.from_pretrained(self._folder)
            # In float32 the weights are mapped, not converted, and one text is cheap anyway.
            network, report = transformers.SiglipTextModel.from_pretrained(
                self._folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
            )
        if missing := report["missing_keys"]:
            raise BrgpuError(f"The model in {self._folder} lacks weights, such as {min(missing)}.")
        return tokeniser, network.to(self.device).eval().requires_grad_(False)


@contextmanager
def _quiet_transformers() -> Iterator[Any]:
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
