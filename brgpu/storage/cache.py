"""A disk cache keyed by content and settings. Deleting any of it is always safe."""

import hashlib
import os
import random
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from brgpu.errors import BrgpuError, number_from_environment
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle, kind_of


def file_digest(path: PathLike) -> str:
    """SHA-256 of a file's bytes."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _root() -> Path:
    if named := os.environ.get("BRGPU_CACHE"):
        return Path(named)
    from platformdirs import user_cache_dir

    return Path(user_cache_dir("brgpu"))


def cache_folder() -> Path | None:
    """Where large temporary files go, if it can be written to: the system's place may be memory."""
    return _root() if os.access(_root(), os.W_OK) else None


def _trim(root: Path, limit: float) -> None:
    """Delete the entries that were written longest ago, down to `limit` bytes."""
    entries = [(path.stat(), path) for path in root.glob("[0-9a-f]" * 32 + "/[!.]*")]
    for info, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (limit := limit - info.st_size) < 0 and kind_of(path) == "cache entry":
            path.unlink()


class Cache:
    """Bundles under `$BRGPU_CACHE`, or else the user's cache folder.

    `key` is whatever decides the entries' values, apart from their names; it must fit in JSON.
    """

    def __init__(self, *key: object) -> None:
        self._limit = 1e9 * number_from_environment("BRGPU_CACHE_GB", 20)
        self.folder = _root() / Bundle({"key": key}).fingerprint()[:32]

    def get(self, name: str) -> Bundle | None:
        """The entry, or None if it is absent or damaged."""
        try:
            return Bundle.load(self.folder / name, "cache entry")
        except (BrgpuError, OSError):
            return None

    def put(self, name: str, entry: Bundle) -> None:
        """Store an entry. A full or read-only disk only costs time later."""
        with suppress(OSError, BrgpuError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # entries show private photos
            (self.folder / name).unlink(missing_ok=True)
            entry.save(self.folder / name, "cache entry", durable=False)
            size = (self.folder / name).stat().st_size
            limit = self._limit
            if random.SystemRandom().random() * limit < 20 * size:  # some 20 times a cacheful
                _trim(self.folder.parent, limit)

    def clear(self) -> None:
        """Delete every entry."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def get_or_make(self, name: str, make: Callable[[], Bundle]) -> Bundle:
        """The entry, made and stored first if need be."""
        if (entry := self.get(name)) is None:
            self.put(name, entry := make())
        return entry
