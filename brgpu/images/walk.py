"""Finding the images in folders."""

import logging
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from brgpu.errors import BrgpuError, ImageError, MissingError
from brgpu.images.file_types import IMAGE_SUFFIXES, RAW_SUFFIXES, VIDEO_SUFFIXES, is_media, is_video
from brgpu.images.system_folders import PLAINLY_NAMED_BINS, is_system_folder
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

log = logging.getLogger("brgpu")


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


@cache  # a folder is often walked twice
def _note_bin(path: str) -> None:
    log.warning("Passed over %s, which is named as a recycle bin; name it to read it.", path)


class _Walker:
    """The state of one `walk`. A `real` path is absolute and has no links in it.

    Attributes:
        links: The links that have been met, which are followed after everything else.
    """

    def __init__(self, *, video: bool, once: bool) -> None:
        self.links: list[str] = []
        self._video = video
        self._once = once
        # The real paths of entered folders, and of files that were named or reached by a link.
        self._seen: set[str] = set()
        self._folders_of_seen_files: set[str] = set()

    def follow(self, path: str, *, is_root: bool) -> Iterator[File | ImageError]:
        """Yield the media at or under a root or a link."""
        real = os.path.realpath(path)
        if not self._once and os.path.isfile(real):
            yield from self._visit(path, path, is_root=is_root)
        elif not (os.path.dirname(real) in self._seen and _is_listed(real, self._video)):
            yield from self._visit(path, real, is_root=is_root, remember=True)

    def _visit(
        self, path: str, real: str, *, is_root: bool = False, remember: bool = False
    ) -> Iterator[File | ImageError]:
        """Yield a file, or a folder's media. With `remember`, its folder skips the file later."""
        if real in self._seen:
            return
        try:
            info = os.stat(path)
            if stat.S_ISDIR(info.st_mode):
                if is_root or not is_system_folder(real):
                    yield from self._enter(path, real, is_root)
            elif stat.S_ISREG(info.st_mode) and (is_root or is_media(path, video=self._video)):
                if remember:
                    self._seen.add(real)
                    self._folders_of_seen_files.add(os.path.dirname(real))
                yield _as_file(path, info)
        except OSError as error:
            is_dead = isinstance(error, FileNotFoundError) and os.path.islink(path)
            yield ImageError(path, "dead link" if is_dead else error.strerror or str(error))

    def _enter(self, folder: str, real: str, is_root: bool) -> Iterator[File | ImageError]:
        self._seen.add(real)
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=attrgetter("name"))
        mark = IGNORE_MARK if self._once else EXPORT_LIST
        if not is_root and mark in map(attrgetter("name"), entries):
            self._seen.remove(real)  # it may yet be named as a root
            return
        has_seen_files = real in self._folders_of_seen_files
        for entry in entries:
            name = entry.name
            if name[0] == ".":
                continue
            if entry.is_symlink():
                if not is_system_folder(real + os.sep + name):
                    self.links.append(entry.path)
                continue
            if name[name.rfind(".") :].lower() in IMAGE_SUFFIXES and not has_seen_files:
                try:  # nearly every entry goes this way, at a third of the cost of `_visit`
                    info = os.stat(entry.path)  # on Windows, `entry.stat()` has no inode
                except OSError:
                    pass
                else:
                    if stat.S_ISREG(info.st_mode):
                        yield _as_file(entry.path, info)
                        continue
            if name in PLAINLY_NAMED_BINS and self._once and (is_root or os.path.ismount(real)):
                _note_bin(entry.path)
                continue
            yield from self._visit(entry.path, real + os.sep + name)


def walk(
    roots: Iterable[PathLike], *, video: bool = False, once: bool = True
) -> Iterator[File | ImageError]:
    """Yield the media under `roots` in name order, and an error for what cannot be reached.

    Links are followed last, so that a file goes by its own name if it has one here. Hidden files
    and folders, snapshots, bins and previews are passed over.

    Args:
        roots: Files and folders, which are taken whatever their names.
        video: Whether videos count, besides images.
        once: Whether each real file comes once, and exported copies not at all. A dataset needs
            every name of a file, since its annotations refer to them.

    Raises:
        MissingError: A root does not exist.
    """
    walker = _Walker(video=video, once=once)
    for root in [os.fspath(root) for root in roots]:
        if not os.path.exists(root):
            raise MissingError(f"There is no file or folder {root}.")
        yield from walker.follow(root, is_root=True)
    for link in walker.links:  # grows as linked folders are entered
        yield from walker.follow(link, is_root=False)


def _is_listed(path: str, video: bool) -> bool:
    """Whether a walk of a file's folder yields the file."""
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
    """Raise a `BrgpuError` that names the first root without any image."""
    for root in roots:
        if not any(isinstance(found, File) for found in walk([root], video=video)):
            raise BrgpuError(f"There are no images in {os.fspath(root)}.")


def find_images(roots: Iterable[PathLike], *, video: bool = False) -> list[File | ImageError]:
    """List all that `walk` yields. A root without any image is an error."""
    roots = list(roots)
    require_images(roots, video=video)
    return list(walk(roots, video=video))
