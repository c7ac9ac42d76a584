"""Search results."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex, overload

from PIL.Image import Image

from brgpu.errors import BrgpuError
from brgpu.pictures.save import save_picture
from brgpu.pictures.sheet import contact_sheet
from brgpu.retrieval import export
from brgpu.retrieval.store.checks import locate
from brgpu.retrieval.store.records import Record
from brgpu.storage.atomic import PathLike

_SHOWN = 50  # tiles in a notebook


class Origin(NamedTuple):
    """The folder of the index that a hit came from, and what that said of the hit's file."""

    folder: Path
    record: Record


@dataclass(frozen=True)
class Hit:
    """An item that was found. It can be used wherever an image or its path can.

    A hit keeps meaning its picture. If the file is renamed and indexed again, `os.fspath(hit)`
    gives the new path, and if the old path shows something else, it raises `BrgpuError`.

    Attributes:
        id: The item's number in its index. It never changes, and is never used again.
        path: Its file when it was found or, in an index of vectors, its name if it has one.
        score: Higher is better.
        time: In a video, the second at which the scored frame is shown.
        span: In a video, the seconds at which its run of matching frames starts and ends or, if
            it came from no search, at which its shot does.
        inliers: After `Index.find_instance`, the number of matches that fit one homography.
        key: Names what it shows, for `Index.find`. Copies share it, in every index, and editing a
            file's tags, rating or dates leaves it as it is.
    """

    id: int
    path: str | None
    score: float
    time: float | None = None
    span: tuple[float, float] | None = None
    inliers: int | None = None
    key: str = field(default="", repr=False)
    origin: Origin | None = field(default=None, repr=False, compare=False)
    is_run: bool = field(default=False, repr=False, compare=False)  #: whether `span` is a run

    def __fspath__(self) -> str:
        if self.path is None:
            raise BrgpuError(f"Item {self.id} is a bare vector: it has no file.")
        return locate(self.origin.record, self.origin.folder) if self.origin else self.path

    @property
    def content(self) -> str:
        """The part of `key` that all frames of a video share."""
        return self.origin.record.key.hex() if self.origin and self.origin.record.key else self.key

    @property
    def caption(self) -> str:
        """Its score, time and file name."""
        when = "" if self.time is None else f" {int(self.time // 60)}:{self.time % 60:04.1f}"
        name = f"item {self.id}" if self.path is None else os.path.basename(self.path)
        return f"{self.score:.2f}{when}  {name}"


class Hits(list[Hit]):
    """A list of hits, best first. In a notebook it shows as a grid of pictures."""

    @overload
    def __getitem__(self, key: SupportsIndex) -> Hit: ...
    @overload
    def __getitem__(self, key: slice) -> "Hits": ...
    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Hits(found) if isinstance(key, slice) else found

    def records(self) -> list[dict[str, Any]]:
        """The hits as JSON-ready rows."""
        return [
            {"path": h.path, "score": h.score, "time": h.time, "id": h.id}
            | dict(zip(("start", "end"), h.span or (None, None), strict=True))
            | ({} if h.inliers is None else {"inliers": h.inliers})
            for h in self
        ]

    def sheet(self) -> Image:
        """A contact sheet, as a PIL image."""
        return contact_sheet(
            [hit if hit.path else None for hit in self], [hit.caption for hit in self]
        )

    def export(self, target: PathLike, *, force: bool = False) -> None:
        """Write .csv, .json, a .png or .jpg sheet or, for any other name, a folder of copies.

        An existing target is refused unless `force`. Nothing else is ever replaced or deleted.
        """
        kind = export.check_target(target, force)
        if kind == "sheet":
            save_picture(self.sheet(), target, force=force)
        elif kind == "copies":
            export.copy_files(self, target)
        else:
            export.write_table(Hits(map(_at_current_path, self)).records(), target)

    def _repr_jpeg_(self) -> bytes | None:
        return self[:_SHOWN].sheet()._repr_jpeg_() if any(hit.path for hit in self) else None


def _at_current_path(hit: Hit) -> Hit:
    with suppress(BrgpuError):
        return replace(hit, path=os.fspath(hit))
    return hit
