"""Search results."""

import os
from dataclasses import dataclass, field
from typing import Any, SupportsIndex, overload

from PIL.Image import Image

from brgpu.errors import BrgpuError
from brgpu.pictures.save import save_picture
from brgpu.pictures.sheet import contact_sheet
from brgpu.retrieval import export
from brgpu.storage.atomic import PathLike

_SHOWN = 50  # tiles in a notebook


@dataclass(frozen=True)
class Hit:
    """An item that was found. It can be used wherever an image or its path can."""

    id: int
    path: str | None  #: the file or, in an index of vectors, the name if it has one
    score: float
    time: float | None = None  #: in a video, the seconds at which the scored frame is shown
    span: tuple[float, float] | None = None  #: the start and end of its shot
    inliers: int | None = None  #: after `Index.find_instance`, the matches that fit one homography
    index_id: str = field(default="", repr=False)
    #: Names its content, for `Index.find`. Unlike the id, it outlives a prune or a rebuild.
    key: str = field(default="", repr=False)

    def __fspath__(self) -> str:
        if self.path is None:
            raise BrgpuError(f"Item {self.id} is a bare vector: it has no file.")
        return self.path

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
            export.write_table(self.records(), target)

    def _repr_jpeg_(self) -> bytes | None:
        return self[:_SHOWN].sheet()._repr_jpeg_() if any(hit.path for hit in self) else None
