"""Settings and tensors in one safetensors file, with a kind, a format version and a checksum.

Opening one runs no code from it.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from brgpu.errors import BrgpuError, MissingError
from brgpu.storage.atomic import PathLike, replacing, set_mode

#: The format version that this release writes of each kind, if not 1. All earlier ones open.
VERSIONS = {"concept": 2, "detector": 2, "encoder": 2, "index": 3, "page": 3}


def check_version(path: PathLike, kind: str, version: int) -> None:
    """Refuse what a later release wrote."""
    if version > (newest := VERSIONS.get(kind, 1)):
        raise BrgpuError(
            f"{path} has format version {version}, but this brgpu reads up to {newest}; "
            "upgrade brgpu."
        )


@dataclass
class Bundle:
    """The state of anything fitted: JSON `settings` and named `tensors`."""

    settings: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def put(self, name: str, part: "Bundle") -> None:
        """Nest `part` under `name`."""
        self.settings[name] = part.settings
        self.tensors |= {f"{name}.{key}": value for key, value in part.tensors.items()}

    def part(self, name: str) -> "Bundle":
        """What was nested under `name`."""
        inner = {k[len(name) + 1 :]: v for k, v in self.tensors.items() if k.startswith(f"{name}.")}
        return Bundle(self.settings[name], inner)

    def to(self, device: torch.device) -> "Bundle":
        """The same, with its tensors on `device`."""
        return Bundle(self.settings, {k: v.to(device) for k, v in self.tensors.items()})

    def cloned(self) -> "Bundle":
        """The same, with tensors that share no memory, as a file needs them."""
        return Bundle(self.settings, {k: v.clone() for k, v in self.tensors.items()})

    def fingerprint(self) -> str:
        """SHA-256 of everything in it."""
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
            if tensor.numel():
                digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def save(self, path: PathLike, kind: str, *, durable: bool = True) -> None:
        """Write atomically. An existing file is replaced only if it is of the same `kind`."""
        check_replaceable(path, kind)
        header = {
            "brgpu": kind,
            "version": str(VERSIONS.get(kind, 1)),
            "settings": json.dumps(self.settings),
            "sha256": self.fingerprint(),
        }
        tensors = {k: v.detach().cpu().contiguous() for k, v in self.tensors.items()}
        with replacing(path, durable=durable) as temporary:
            temporary.touch()
            usual = temporary.stat().st_mode  # safetensors would leave it private to this user
            try:
                save_file(tensors, temporary, header)
            except SafetensorError as error:
                raise OSError(f"Cannot write {path}: {error}") from error
            set_mode(temporary, usual)

    @classmethod
    def load(cls, path: PathLike, kind: str) -> "Bundle":
        """Read a file of this `kind` to the CPU, and verify it."""
        if not Path(path).exists():
            raise MissingError(f"There is no {kind} at {path}.")
        if (found := kind_of(path)) != kind:
            what = (
                f"is a brgpu {found}, not a {kind}" if found else f"is damaged, or no brgpu {kind}"
            )
            raise BrgpuError(f"{path} {what}.")
        with safe_open(path, "pt") as file:
            header = file.metadata()
            # Copies are aligned, so sums round as before saving, and outlive the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        try:
            version = int(header["version"])
            bundle = cls(json.loads(header["settings"]), tensors)
        except (KeyError, ValueError) as error:
            raise BrgpuError(f"{path} is damaged: its header cannot be read.") from error
        check_version(path, kind, version)
        if bundle.fingerprint() != header.get("sha256"):
            raise BrgpuError(f"{path} is damaged: its checksum does not match.")
        return bundle

    @classmethod
    @contextmanager
    def opened(cls, path: PathLike, kind: str) -> Iterator["Bundle"]:
        """`load`, for a block that takes it apart: a part that is missing is named as damage."""
        bundle = cls.load(path, kind)
        try:
            yield bundle
        except (KeyError, TypeError, AttributeError) as error:
            raise BrgpuError(f"{path} is damaged: it is not laid out as a {kind} is.") from error


def check_replaceable(path: PathLike, kind: str) -> None:
    """Refuse to write a bundle of this `kind` over any other file."""
    if Path(path).exists() and kind_of(path) != kind:
        raise BrgpuError(f"{path} exists and is not a brgpu {kind}; choose another name.")


def kind_of(path: PathLike) -> str | None:
    """What a file says that it is, if it is a bundle."""
    if not Path(path).is_file():
        return None
    try:
        with safe_open(path, "pt") as file:
            kind: str | None = (file.metadata() or {}).get("brgpu")
            return kind
    except SafetensorError:
        return None
