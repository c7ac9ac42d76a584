"""Files that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]

# How shares, FUSE mounts and FAT drives say that they do not offer an operation.
_REFUSALS = frozenset(
    getattr(errno, name) for name in "EACCES EBADF EINVAL ENOSYS ENOTSUP EOPNOTSUPP EPERM".split()
)


@contextmanager
def _if_supported() -> Iterator[None]:
    """Pass over what the file system does not offer. A failing or full disk is still an error."""
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's list of names, are on the disk, if it can tell."""
    if os.name == "posix":
        with _if_supported():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def set_mode(path: Path, mode: int) -> None:
    """Set a file's permissions, if its file system has any."""
    with _if_supported():
        path.chmod(mode)


def copy_file(source: PathLike, target: PathLike) -> None:
    """Copy a file, with its times and permissions if the target's file system takes them."""
    shutil.copyfile(source, target)
    with _if_supported():
        shutil.copystat(source, target)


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
