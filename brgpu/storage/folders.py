"""Folders of output that appear whole, and that replace only what brgpu wrote there before."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from brgpu.errors import BrgpuError
from brgpu.storage.atomic import PathLike, replacing, require_writable

#: Lists what an export wrote, in its top folder.
EXPORT_LIST = ".brgpu-export"


def check_folder(folder: PathLike, force: bool) -> None:
    """Guard an export's target."""
    path = Path(folder)
    if os.path.lexists(path) and not path.is_dir():
        raise BrgpuError(f"{path} is a file; give a folder.")
    if path.is_dir() and any(path.iterdir()) and not force:
        raise BrgpuError(f"{path} exists; choose another name, or write into it with --force.")
    require_writable(path)


def _files(folder: Path) -> set[str]:
    walked = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {path.relative_to(folder).as_posix() for path in walked} - {EXPORT_LIST}


def _note(folder: Path, names: set[str]) -> None:
    with replacing(folder / EXPORT_LIST) as temporary:
        temporary.write_text(json.dumps(sorted(names)))


@contextmanager
def replacing_folder(folder: PathLike) -> Iterator[Path]:
    """Give a temporary folder, and move it or its files to `folder` if the block succeeds."""
    target = Path(os.path.realpath(folder))
    merge = target.is_dir()  # it may be a mount point, or somebody's working folder
    staged = (target if merge else target.parent) / f".{secrets.token_hex(8)}.part"
    staged.mkdir(parents=True)
    try:
        yield staged
        new = _files(staged)
        if not merge:
            _note(staged, new)
            staged.rename(target)
            return
        there = _files(target)
        try:
            ours = there & set(json.loads((target / EXPORT_LIST).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            ours = set()
        if clash := [name for name in new - ours if os.path.lexists(target / name)]:
            raise BrgpuError(f"{target / min(clash)} exists, and brgpu did not write it.")
        _note(target, ours | new)
        for name in sorted(new, key=lambda name: -name.count("/")):  # the top's files list the rest
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(target / name)
        for name in ours - new:
            (target / name).unlink()
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # it goes only if that emptied it
                    (target / parent).rmdir()
        _note(target, new)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
