"""Reading annotation files, and finding the files that they name."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from brgpu.errors import BrgpuError
from brgpu.images.decode import was_drawn
from brgpu.images.system_folders import is_system_folder
from brgpu.images.walk import RAW_SUFFIXES

MAX_DEPTH = 100


class Line(NamedTuple):
    """A line of a text file."""

    where: str  #: the file and line number, for messages
    text: str


def too_deep(path: Path) -> BrgpuError:
    """Return the error for an annotation file that is nested past `MAX_DEPTH`."""
    return BrgpuError(f"{path}: it is nested over the limit of {MAX_DEPTH} deep.")


def check_depth(document: object, path: Path) -> None:
    """Refuse parsed JSON or YAML past `MAX_DEPTH`. What YAML's aliases share is visited once."""
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(v): v for v in level if isinstance(v, list | dict)}.values()
        if not nested:
            return
        level = [v for node in nested for v in (node.values() if isinstance(node, dict) else node)]
    raise too_deep(path)


def read_lines(path: Path) -> list[Line]:
    """Return a text file's lines, stripped, without the blank ones."""
    try:
        lines = enumerate(path.read_text("utf-8-sig").split("\n"), 1)
    except UnicodeDecodeError as error:
        raise BrgpuError(f"{path} is not UTF-8 text.") from error
    return [Line(f"{path}, line {number}", text.strip()) for number, text in lines if text.strip()]


def folded(name: str) -> str:
    """Return a file name as a disk that ignores case and the form of accents compares it."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


@lru_cache(16)
def _listing(folder: Path, changed: int) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in os.listdir(folder):
        names[folded(name)].append(name)
    return names


def existing(path: Path) -> Path | None:
    """Return `path` as the disk spells it, which may differ in case and the form of accents."""
    if os.path.exists(path):
        return path
    if path.parent == path or len(path.parts) > MAX_DEPTH:
        return None
    if (folder := existing(path.parent)) is None or not folder.is_dir():
        return None
    with suppress(OSError):
        names = _listing(folder, folder.stat().st_mtime_ns).get(folded(path.name), [])
        return folder / names[0] if len(names) == 1 else None
    return None


def visible(folder: Path, *patterns: str) -> list[Path]:
    """Return what matches the glob patterns under `folder`, without hidden and system files."""

    def is_shown(path: Path) -> bool:
        return path == folder or (not is_hidden(path) and is_shown(path.parent))

    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if is_shown(path)]


def is_hidden(path: Path) -> bool:
    """Tell whether an absolute path is one that a search for images would pass over."""
    return path.name.startswith(".") or is_system_folder(str(path))


def have_same_bytes(paths: Sequence[Path] | Sequence[str]) -> bool:
    """Tell whether the files all have the same bytes."""
    return all(filecmp.cmp(paths[0], other, shallow=False) for other in paths[1:])


def photos_among(images: Iterable[str]) -> list[str]:
    """Return the images that are neither camera RAW files nor pictures that brgpu drew."""
    developed = (path for path in images if Path(path).suffix.lower() not in RAW_SUFFIXES)
    return [path for path in developed if not was_drawn(path)]


def only_image(annotation: Path, images: Sequence[str]) -> str:
    """Return the one that `annotation` describes, of images that all have its name."""
    if len(images) > 1:
        images = photos_among(images) or images
    if len(images) > 1:
        raise BrgpuError(f"{annotation} could belong to {images[0]} or to {images[1]}.")
    return images[0]
