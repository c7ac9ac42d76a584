"""Search results."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import torch
from PIL.Image import Image
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.indexing import Rows, is_single_row, select_rows
from brgpu.pictures.save import save_picture
from brgpu.pictures.sheet import Highlight, contact_sheet
from brgpu.retrieval import export
from brgpu.retrieval.store.checks import locate
from brgpu.retrieval.store.records import Record
from brgpu.storage.atomic import PathLike

if TYPE_CHECKING:
    from pandas import DataFrame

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
        origin: Where its index recorded its file, by which it follows a rename.
        is_run: Whether `span` is a run of matching frames, which a mark on it then covers.
        box: From a search of an index with regions, where the thing is: x0, y0, x1, y1 in pixels
            of the upright original. For a picture it is that of its best object.
        region: If the hit is one object, and not its whole picture, its number in that picture.
        probability: From a search for a concept, the chance from 0 to 1 that it is right. It is 1
            for a right example or mark, and otherwise rises with the score.
    """

    id: int
    path: str | None
    score: float
    time: float | None = None
    span: tuple[float, float] | None = None
    inliers: int | None = None
    key: str = field(default="", repr=False)
    origin: Origin | None = field(default=None, repr=False, compare=False)
    is_run: bool = field(default=False, repr=False, compare=False)
    box: tuple[float, float, float, float] | None = None
    region: int | None = None
    probability: float | None = field(default=None, compare=False)

    def __fspath__(self) -> str:
        if self.path is None:
            raise BrgpuError(f"Item {self.id} is a bare vector: it has no file.")
        return locate(self.origin.record, self.origin.folder) if self.origin else self.path

    @property
    def content(self) -> str:
        """The part of `key` that all frames of a video share."""
        return self.origin.record.key.hex() if self.origin and self.origin.record.key else self.key

    @property
    def order(self) -> tuple[float, int, int]:
        """What hits are sorted by: a higher score first, then a lower id, then a lower region."""
        return -self.score, self.id, self.region or 0

    @property
    def caption(self) -> str:
        """Its probability or else its score, its time and its file name, as on a contact sheet."""
        when = "" if self.time is None else f" {int(self.time // 60)}:{self.time % 60:04.1f}"
        name = f"item {self.id}" if self.path is None else os.path.basename(self.path)
        value = f"{self.score:.2f}" if self.probability is None else f"{self.probability:.0%}"
        return f"{value}{when}  {name}"


class Hits(list[Hit]):
    """A list of hits, best first. In a notebook it shows as a grid of pictures.

    A number gives one `Hit`. A slice, several numbers or a boolean mask give `Hits`, as does `+`.

    >>> hits = Hits([Hit(7, "a.jpg", 0.9), Hit(2, "b.jpg", 0.5), Hit(4, "c.jpg", -0.25)])
    >>> hits[hits.scores > 0].ids
    tensor([7, 2])
    >>> hits[[2, 0]] == hits[2:] + hits[:1]
    True
    """

    @overload  # type: ignore[override]
    def __getitem__(self, key: int) -> Hit: ...
    @overload
    def __getitem__(self, key: Rows) -> "Hits": ...
    def __getitem__(self, key: int | Rows) -> "Hit | Hits":
        hit_in = super().__getitem__
        chosen = [hit_in(row) for row in select_rows(key, len(self))]
        return chosen[0] if is_single_row(key) else Hits(chosen)

    def __add__(self, more: list[Hit]) -> "Hits":  # type: ignore[override]
        return Hits([*self, *more])

    @property
    def ids(self) -> Tensor:
        """(n,) int64, on the CPU."""
        return torch.tensor([hit.id for hit in self], dtype=torch.long)

    @property
    def scores(self) -> Tensor:
        """(n,) float64, on the CPU."""
        return torch.tensor([hit.score for hit in self], dtype=torch.float64)

    @property
    def probabilities(self) -> Tensor:
        """(n,) float64, on the CPU; NaN for a hit that has none."""
        values = [math.nan if hit.probability is None else hit.probability for hit in self]
        return torch.tensor(values, dtype=torch.float64)

    def records(self) -> list[dict[str, Any]]:
        """The hits as rows for JSON.

        Returns:
            For each hit its `path`, `score`, `time` and `id`, the `start` and `end` of its span,
            and any `inliers`, `box`, `region` and `probability`. Times are in seconds, and None for
            a photo.
        """
        return [_record(hit) for hit in self]

    def to_pandas(self) -> "DataFrame":
        """Return `records` as a table, with a column for each side of a box. It needs pandas."""
        import pandas

        rows = [export.flattened(record) for record in self.records()]
        table = pandas.DataFrame(rows, columns=None if rows else list(_record(Hit(0, None, 0.0))))
        return table.astype(dict.fromkeys(("time", "start", "end"), float))

    def sheet(self) -> Image:
        """Draw a contact sheet.

        Returns:
            A PIL image with a captioned thumbnail of each hit, row by row, and any box. That of an
            object shows only its surroundings.
        """
        images = [hit if hit.path else None for hit in self]
        boxes = [hit.box and Highlight(hit.box, close_up=hit.region is not None) for hit in self]
        return contact_sheet(images, [hit.caption for hit in self], boxes)

    def export(self, target: PathLike, *, force: bool = False) -> None:
        """Write the hits to the disk.

        Args:
            target: A .csv or .json table of `records`, a .png or .jpg `sheet` or, with any other
                name, a folder for copies of the photos and the videos' frames.
            force: Replace the target if it exists. Nothing else is ever replaced or deleted.
        """
        kind = export.checked_kind(target, force)
        if kind == "sheet":
            save_picture(self.sheet(), target, force=force)
        elif kind == "copies":
            export.copy_files(self, target)
        else:
            export.write_table(Hits(map(_at_current_path, self)).records(), target)

    def _repr_jpeg_(self) -> bytes | None:
        return self[:_SHOWN].sheet()._repr_jpeg_() if any(hit.path for hit in self) else None


def _record(hit: Hit) -> dict[str, Any]:
    start, end = hit.span or (None, None)
    record: dict[str, Any] = {"path": hit.path, "score": hit.score, "time": hit.time, "id": hit.id}
    record |= {"start": start, "end": end}
    optional = {
        "inliers": hit.inliers,
        "box": hit.box and list(hit.box),
        "region": hit.region,
        "probability": hit.probability,
    }
    return record | {name: value for name, value in optional.items() if value is not None}


def _at_current_path(hit: Hit) -> Hit:
    with suppress(BrgpuError):
        return replace(hit, path=os.fspath(hit))
    return hit
