"""Folders of output that appear whole, and that replace only what brgpu wrote there before."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from brgpu.errors import BrgpuError
from brgpu.storage.atomic import PathLike, replacing

#: Lists what an export wrote, in its top folder.
EXPORT_LIST = ".brgpu-export"


def _files_under(folder: Path) -> set[str]:
    """Return the path of each file within `folder`, with forward slashes."""
    files: set[str] = set()
    for parent, _, names in os.walk(folder):
        within = Path(parent).relative_to(folder).as_posix()
        files.update(f"{within}/{name}".removeprefix("./") for name in names)
    return files - {EXPORT_LIST}


def _read_export_list(folder: Path) -> set[str]:
    try:
        return set(json.loads((folder / EXPORT_LIST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return set()


def _write_export_list(folder: Path, names: set[str]) -> None:
    with replacing(folder / EXPORT_LIST) as temporary:
        temporary.write_text(json.dumps(sorted(names)))


def _merge(staged: Path, target: Path) -> None:
    """Move the staged files into a folder, and delete what is left of an earlier export there."""
    new = _files_under(staged)
    earlier = _files_under(target) & _read_export_list(target)
    clashes = [name for name in new - earlier if os.path.lexists(target / name)]
    if clashes:
        raise BrgpuError(f"{target / min(clashes)} exists, and brgpu did not write it.")
    _write_export_list(target, earlier | new)  # so that a rerun after a crash may replace both
    for name in sorted(new, key=lambda name: -name.count("/")):  # the top's files list the rest
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(target / name)
    for name in earlier - new:
        (target / name).unlink()
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # it goes only if that emptied it
                (target / parent).rmdir()
    _write_export_list(target, new)


@contextmanager
def replacing_folder(folder: PathLike) -> Iterator[Path]:
    """Give a temporary folder, and move it or its files to `folder` if the block succeeds."""
    target = Path(os.path.realpath(folder))
    # A folder that exists is kept, since it may be a mount point or somebody's working folder.
    exists = target.is_dir()
    staged = (target if exists else target.parent) / f".{secrets.token_hex(8)}.part"
    staged.mkdir(parents=True)
    try:
        yield staged
        if exists:
            _merge(staged, target)
        else:
            _write_export_list(staged, _files_under(staged))
            staged.rename(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
