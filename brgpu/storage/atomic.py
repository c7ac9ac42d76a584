"""Files that appear whole or not at all."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from brgpu.errors import BrgpuError

PathLike = str | os.PathLike[str]


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's list of names, are on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[Path]:
    """Give a temporary path beside `path`, and move it there if the block succeeds.

    With `durable`, the new file also survives a power cut.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        yield temporary
        if durable:
            sync(temporary)
        temporary.replace(target)
        if durable:
            sync(target.parent)
    finally:
        temporary.unlink(missing_ok=True)


def refuse_existing(path: PathLike, force: bool) -> None:
    """Guard an export's target."""
    if Path(path).is_dir():
        raise BrgpuError(f"{path} is a folder; give a file name.")
    if os.path.lexists(path) and not force:
        raise BrgpuError(f"{path} exists; choose another name, or replace it with --force.")


def require_writable(path: PathLike) -> None:
    """Fail now, not after long work, if `path` cannot be written."""
    folder = next(parent for parent in Path(path).absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BrgpuError(f"Cannot write {path}: {error.strerror}.") from error
