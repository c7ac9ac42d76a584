"""A disk cache keyed by content and settings. Deleting any of it is always safe."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_dir

from brgpu.errors import BrgpuError
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle


def file_digest(path: PathLike) -> str:
    """SHA-256 of a file's bytes."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Cache:
    """Bundles under `$BRGPU_CACHE`, or else the user's cache folder.

    `key` is whatever decides the entries' values, apart from their names; it must fit in JSON.
    """

    def __init__(self, *key: object) -> None:
        root = Path(os.environ.get("BRGPU_CACHE") or user_cache_dir("brgpu"))
        self.folder = root / Bundle({"key": key}).fingerprint()[:32]

    def get(self, name: str) -> Bundle | None:
        """The entry, or None if it is absent or damaged."""
        try:
            return Bundle.load(self.folder / name, "cache entry")
        except (BrgpuError, OSError):
            return None

    def put(self, name: str, entry: Bundle) -> None:
        """Store an entry. A full or read-only disk only costs time later."""
        with suppress(OSError, BrgpuError):
            (self.folder / name).unlink(missing_ok=True)
            entry.save(self.folder / name, "cache entry", durable=False)

    def get_or_make(self, name: str, make: Callable[[], Bundle]) -> Bundle:
        """The entry, made and stored first if need be."""
        if (entry := self.get(name)) is None:
            self.put(name, entry := make())
        return entry
