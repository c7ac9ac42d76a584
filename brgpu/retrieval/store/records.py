"""What the catalogue says of files and pictures."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

from brgpu.images.walk import File


@dataclass(frozen=True, slots=True)
class Record:
    """A file, or a named vector.

    Attributes:
        first, count: Its items have the ids from `first` up to, but without, `first + count`.
        path: The file's absolute path, or the vector's name.
        size, mtime, node: As in `File`, when it was last read.
        key: 16 bytes that name what it shows, and that its copies share. A vector has none.
        hidden: Whether the file is gone, or now shows something else.
        taken: The date taken, as in `Identity`.
    """

    first: int
    count: int
    path: bytes
    size: int | None = None
    mtime: int | None = None
    key: bytes | None = None
    hidden: bool = False
    node: int | None = None
    taken: str | None = None

    @property
    def name(self) -> str:
        """Its path, as Python names files."""
        return os.fsdecode(self.path)

    @property
    def ids(self) -> range:
        """The ids of its items."""
        return range(self.first, self.first + self.count)

    def found_at(self, file: File, taken: str | None) -> "Record":
        """The same items, now visible and in `file`."""
        return replace(
            self,
            path=os.fsencode(file.path),
            size=file.size,
            mtime=file.mtime_ns,
            node=file.node,
            taken=taken,
            hidden=False,
        )


class Picture(NamedTuple):
    """A photo or a video frame. Format versions 1 and 2 recorded no size and no hash.

    Attributes:
        id: Its item's id.
        time: For a frame, the second at which a player shows it.
        start, stop: For a frame, the seconds at which its shot starts and ends.
        width, height: Its upright size in pixels.
        hash: Its `perceptual_hash`.
    """

    id: int
    time: float | None = None
    start: float | None = None
    stop: float | None = None
    width: int | None = None
    height: int | None = None
    hash: bytes | None = None
