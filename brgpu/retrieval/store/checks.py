"""Whether the files on the disk are still what the catalogue says, and where a picture is now."""

import os
from collections.abc import Container
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from brgpu.errors import BrgpuError, ImageError
from brgpu.images.identity import identify
from brgpu.images.walk import File, stat_file
from brgpu.retrieval.store import catalogue
from brgpu.retrieval.store.catalogue import Catalogue
from brgpu.retrieval.store.records import Record
from brgpu.storage.cache import file_digest

# Bytes. A larger file of the recorded size and time is believed, since reading every video of a
# collection that was copied to another disk would stall whoever looks at the hits.
_TOO_LONG_TO_READ = 2**27
_COPIES_TRIED = 100  # a placeholder picture may have a million


def bytes_digest(path: str | os.PathLike[str]) -> bytes:
    """16 bytes that name a file's bytes. Raises `ImageError`."""
    try:
        return bytes.fromhex(file_digest(path))[:16]
    except OSError as error:
        raise ImageError(os.fspath(path), error.strerror or str(error)) from error


def is_gone(path: str | bytes) -> bool:
    """Whether there is no such file. A drive that fails has not lost its files."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _is_as_recorded(record: Record, *, trusting: bool = False) -> bool:
    """Whether the file's size, time and node say that nobody has touched it.

    If `trusting`, the node is passed over where none was recorded, or the file is very large.
    """
    try:
        file = stat_file(record.name)
    except OSError:
        return False
    trusted = trusting and (record.node is None or file.size > _TOO_LONG_TO_READ)
    same_stamp = (record.size, record.mtime) == (file.size, file.mtime_ns)
    return same_stamp and (trusted or record.node == file.node)


@lru_cache(4096)
def _cached_bytes_digest(file: File) -> bytes:
    return bytes_digest(file.path)


@lru_cache(4096)
def _cached_pixels_digest(file: File) -> bytes:
    return identify(file.path).digest


def _shows(path: str, digests: Container[bytes]) -> bool:
    """Whether the bytes or the pixels of a file have one of these digests."""
    with suppress(OSError, ImageError):
        file = stat_file(path)
        return _cached_bytes_digest(file) in digests or _cached_pixels_digest(file) in digests
    return False


def has_left(record: Record, source: Catalogue) -> bool:
    """Whether a record's file is gone, or shows something else by now."""
    if record.key is None or _is_as_recorded(record):
        return False
    if not os.access(record.path, os.R_OK):
        return is_gone(record.path)
    return not _shows(record.name, source.digests_of(record.key))


def locate(record: Record, index: Path) -> str:
    """The path of a file that shows what `record` did when it was read from this index.

    If there is none, and nothing else has taken its path, that path is returned all the same: its
    reader will report that it is missing.

    Raises:
        ImageError: The picture is nowhere, and its path holds another.
    """
    if record.key is None or _is_as_recorded(record, trusting=True):
        return record.name
    digests = [record.key]
    candidates = [record]
    with suppress(BrgpuError), catalogue.transaction(index) as source:
        digests = source.digests_of(record.key)
        current = source.record_of(record.first)
        candidates = [current] if current and current.key == record.key else []
        candidates += [record, *islice(source.with_key(record.key), _COPIES_TRIED)]
    for candidate in candidates:
        if _is_as_recorded(candidate, trusting=True) or _shows(candidate.name, digests):
            return candidate.name
    if os.access(record.path, os.R_OK):
        raise ImageError(record.name, "it has changed since it was indexed; index it again")
    return record.name
