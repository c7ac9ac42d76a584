"""Finding the images in folders."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from brgpu.errors import BrgpuError, ImageError, MissingError
from brgpu.images.file_types import IMAGE_SUFFIXES, RAW_SUFFIXES, VIDEO_SUFFIXES, is_media, is_video
from brgpu.images.system_folders import is_system_folder
from brgpu.storage.atomic import PathLike
from brgpu.storage.folders import EXPORT_LIST

__all__ = [
    "IGNORE_MARK",
    "IMAGE_SUFFIXES",
    "RAW_SUFFIXES",
    "VIDEO_SUFFIXES",
    "File",
    "find_images",
    "is_video",
    "require_images",
    "stat_file",
    "walk",
    "walk_files",
]

#: A folder that holds a file of this name is passed over. Exported copies get one.
IGNORE_MARK = ".brgpu-ignore"
_63_BITS = 2**63 - 1  # SQLite holds no more, and some drives date files to 1601
_FAT_TICK_NS = 10_000_000
_SPREAD = 0x9E3779B97F4A7C15  # an odd multiplier, which sends neighbouring inodes far apart


class File(NamedTuple):
    """A file that a walk found, with what tells whether it has changed since another walk.

    Attributes:
        path: The name by which it was reached.
        size: Its length in bytes.
        mtime_ns: When it was last written, in nanoseconds since 1970, modulo 2**63.
        node: A mix of its inode and change time, in [0, 2**63). It differs when another file of
            the same size and time has taken this name.
    """

    path: str
    size: int
    mtime_ns: int
    node: int


def _as_file(path: str, info: os.stat_result) -> File:
    # The device number is left out, since it changes whenever a drive is mounted anew.
    # So do the inodes of FAT, exFAT and some network drives, which are known by their coarse times.
    inode = info.st_ino if info.st_ctime_ns % _FAT_TICK_NS else 0
    node = (inode * _SPREAD + info.st_ctime_ns) & _63_BITS
    return File(path, info.st_size, info.st_mtime_ns & _63_BITS, node)


def stat_file(path: str) -> File:
    """The file at `path`, as a walk would give it. Raises `OSError`."""
    return _as_file(path, os.stat(path))


def walk(
    roots: Iterable[PathLike], *, video: bool = False, once: bool = True
) -> Iterator[File | ImageError]:
    """Yield the media under `roots` in name order, and an error for what cannot be reached.

    Links are followed last, so that a file goes by its own name if it has one here. With `once`,
    each real file comes once, and exported copies not at all. Hidden files and folders, snapshots,
    bins and previews are passed over, but a root is taken whatever its name.
    """
    seen: set[str] = set()  # real paths of folders, and of files reached other than by their folder
    links: list[str] = []
    file_folders: set[str] = set()  # the folders of those files

    def visit(path: str, real: str, *, named: bool, listed: bool) -> Iterator[File | ImageError]:
        if real in seen:
            return
        try:
            info = os.stat(path)
            if stat.S_ISDIR(info.st_mode):
                if named or not is_system_folder(real):
                    yield from enter(path, real, named)
            elif stat.S_ISREG(info.st_mode) and (named or is_media(path, video=video)):
                if not listed:
                    seen.add(real)
                    file_folders.add(os.path.dirname(real))
                yield _as_file(path, info)
        except OSError as error:
            dead = isinstance(error, FileNotFoundError) and os.path.islink(path)
            yield ImageError(path, "dead link" if dead else error.strerror or str(error))

    def enter(folder: str, real: str, named: bool) -> Iterator[File | ImageError]:
        seen.add(real)
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=attrgetter("name"))
        if not named and (IGNORE_MARK if once else EXPORT_LIST) in map(attrgetter("name"), entries):
            seen.remove(real)  # it may yet be named as a root
            return
        for entry in entries:
            if (name := entry.name)[0] == ".":
                continue
            if entry.is_symlink():
                if not is_system_folder(real + os.sep + name):
                    links.append(entry.path)
                continue
            if name[name.rfind(".") :].lower() in IMAGE_SUFFIXES and real not in file_folders:
                try:  # nearly every entry goes this way, at a third of the cost of `visit`
                    info = os.stat(entry.path)  # on Windows, `entry.stat()` has no inode
                except OSError:
                    pass
                else:
                    if stat.S_ISREG(info.st_mode):
                        yield _as_file(entry.path, info)
                        continue
            yield from visit(entry.path, real + os.sep + name, named=False, listed=True)

    def follow(path: str, *, named: bool) -> Iterator[File | ImageError]:
        real = os.path.realpath(path)
        if not once and os.path.isfile(real):
            yield from visit(path, path, named=named, listed=True)
        elif not (os.path.dirname(real) in seen and _is_listed(real, video)):
            yield from visit(path, real, named=named, listed=False)

    for root in [os.fspath(root) for root in roots]:
        if not os.path.exists(root):
            raise MissingError(f"There is no file or folder {root}.")
        yield from follow(root, named=True)
    for link in links:  # grows as linked folders are entered
        yield from follow(link, named=False)


def _is_listed(path: str, video: bool) -> bool:
    with suppress(OSError):
        return (
            not Path(path).name.startswith(".")
            and os.path.isfile(path)
            and is_media(path, video=video)
        )
    return False


def walk_files(folder: PathLike) -> list[str]:
    """Every name of an image in a dataset's folder, which may be an export, but not hold one."""
    return [found.path for found in walk([folder], once=False) if isinstance(found, File)]


def require_images(roots: Iterable[PathLike], *, video: bool = False) -> None:
    """A root without any image is an error."""
    for root in roots:
        if not any(isinstance(found, File) for found in walk([root], video=video)):
            raise BrgpuError(f"There are no images in {os.fspath(root)}.")


def find_images(roots: Iterable[PathLike], *, video: bool = False) -> list[File | ImageError]:
    """`walk`, after `require_images`."""
    require_images(roots := list(roots), video=video)
    return list(walk(roots, video=video))
