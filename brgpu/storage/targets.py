"""Checks of the places that output is to go to. Call them before long work, and not after it."""

import os
import tempfile
from pathlib import Path

from brgpu.errors import BrgpuError
from brgpu.storage.atomic import PathLike


def require_writable(path: PathLike) -> None:
    """Refuse a path at which nothing can be made."""
    folder = next(parent for parent in Path(path).absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BrgpuError(f"Cannot write {path}: {error.strerror}.") from error


def check_file(path: PathLike, force: bool) -> None:
    """Refuse a target that is a folder, is not writable or, without `force`, exists."""
    if Path(path).is_dir():
        raise BrgpuError(f"{path} is a folder; give a file name.")
    if os.path.lexists(path) and not force:
        raise BrgpuError(f"{path} exists; choose another name, or replace it with --force.")
    require_writable(path)


def check_folder(folder: PathLike, force: bool) -> None:
    """Refuse a target that is a file, is not writable or, without `force`, is not empty."""
    path = Path(folder)
    if os.path.lexists(path) and not path.is_dir():
        raise BrgpuError(f"{path} is a file; give a folder.")
    if _has_files(path) and not force:
        raise BrgpuError(f"{path} exists; choose another name, or write into it with --force.")
    require_writable(path / "file")


def require_marked(folder: PathLike, mark: str) -> None:
    """Refuse a folder of the user's own: one with files, but none named `mark`."""
    path = Path(folder)
    if _has_files(path) and not (path / mark).exists():
        raise BrgpuError(f"{path} holds other files; choose a new or empty folder.")


def _has_files(path: Path) -> bool:
    return path.is_dir() and any(path.iterdir())
