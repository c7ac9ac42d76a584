"""Model folders in Hugging Face's layout: finding, downloading and reading them."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from brgpu.errors import BrgpuError
from brgpu.features.families import FAMILIES
from brgpu.writable import is_writable, temporary_folder

COPY_ADVICE = "Connect once, or copy Hugging Face's cache (HF_HOME) from a machine that has it."

# Nothing else is downloaded: never a pickle, and never code.
_SMALL_FILES = ["*.json", "*.model", "*.txt"]
_WEIGHT_FILES = ["*.safetensors"]

log = logging.getLogger("brgpu")


def read_config(folder: Path) -> dict[str, Any]:
    """Read a model's config.json, which is sure to have a `model_type`."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return config | {"model_type": str(config["model_type"])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BrgpuError(f"{folder} has no readable config.json.") from error


def read_preprocessing(folder: Path) -> dict[str, Any]:
    """Read the settings of a model's image processor. They are empty if it has none."""
    combined = folder / "processor_config.json"  # where a whole processor is saved
    alone = folder / "preprocessor_config.json"
    try:
        if alone.exists():
            return json.loads(alone.read_bytes())
        if combined.exists():
            return json.loads(combined.read_bytes()).get("image_processor", {})
    except ValueError as error:
        raise BrgpuError(f"The image preprocessing in {folder} is damaged: {error}.") from error
    return {}


def weights_digest(folder: Path) -> str:
    """Hash 64 samples of each file of weights, which tells checkpoints apart at once."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            for i in range(64):
                file.seek(path.stat().st_size * i // 64)
                digest.update(file.read(2**14))
    return digest.hexdigest()


def _lacking(folder: Path) -> str | None:
    """Name a part of a model that the folder lacks, if there is one."""
    if not (folder / "config.json").exists():
        return "config.json"
    if not read_preprocessing(folder):
        return "image preprocessing (preprocessor_config.json)"
    index = folder / "model.safetensors.index.json"
    weights = ["model.safetensors"]
    if index.exists():
        weights = json.loads(index.read_bytes())["weight_map"].values()
    if not all((folder / name).exists() for name in weights):
        return "safetensors weights, which save_pretrained writes; pickled ones are never read"
    family = FAMILIES.get(read_config(folder)["model_type"])
    reads_text = family is None or family.text_model
    if reads_text and not (folder / "tokenizer_config.json").exists():
        return "tokeniser (tokenizer_config.json)"
    return None


def fetch(
    model: str,
    revision: str | None = None,
    advice: str = COPY_ADVICE,
    check: Callable[[Path], object] = read_config,
) -> Path:
    """Return the folder of a model. The network is used only if it is not on this machine yet.

    Args:
        model: A folder, or an id on huggingface.co.
        revision: For an id, the commit; by default the latest.
        advice: What to tell the user if the download fails.
        check: Raises if a folder's config is of the wrong kind. It is called before any weights
            are downloaded.
    """
    if os.path.isdir(model):
        folder = Path(model).resolve()
    elif os.path.isabs(model):
        raise BrgpuError(f"There is no model folder {model}; put it, or a link to it, there.")
    else:
        try:
            folder = _cached(model, revision) or _download(model, revision, check)
        except BrgpuError:
            raise
        except Exception as error:  # the hub's client and its HTTP library raise many kinds
            raise BrgpuError(
                f"Cannot download the model {model}: {_cause(error)}. {advice}"
            ) from error
    check(folder)
    if part := _lacking(folder):
        raise BrgpuError(f"The model {model} lacks its {part}.")
    return folder


def _cached(model: str, revision: str | None) -> Path | None:
    import huggingface_hub as hub

    with suppress(OSError):  # a home that cannot be read holds no model
        config = hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(config, str) and not _lacking(Path(config).parent):
            return Path(config).parent
    return None


def _download(model: str, revision: str | None, check: Callable[[Path], object]) -> Path:
    import huggingface_hub as hub

    kept = is_writable(hub.constants.HF_HUB_CACHE)
    cache = None if kept else temporary_folder()
    token: str | bool = False
    with suppress(OSError):  # it is looked for in the home folder
        token = hub.get_token() or False
    snapshot: Callable[..., Any] = partial(
        hub.snapshot_download, model, revision=revision, cache_dir=cache, token=token
    )
    files = snapshot(allow_patterns=_SMALL_FILES + _WEIGHT_FILES, dry_run=True)
    if size := sum(file.file_size or 0 for file in files if file.will_download):
        term = "once" if kept else "for this run (set HF_HOME to a writable folder to keep it)"
        log.warning("Downloading %s from huggingface.co, %s: %.0f MB.", model, term, size / 1e6)
    check(Path(snapshot(allow_patterns=_SMALL_FILES)))
    # The weights come last, so that their presence means that the download finished.
    return Path(snapshot(allow_patterns=_WEIGHT_FILES))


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


@contextmanager
def quiet_transformers() -> Iterator[ModuleType]:
    """Give the `transformers` module, without its progress bars and its reports on loading."""
    import transformers

    logs = transformers.utils.logging
    level = logs.get_verbosity()
    had_bars = logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield transformers
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()
