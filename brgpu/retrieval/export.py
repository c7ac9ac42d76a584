"""Writing hits as tables and as copied files."""

import csv
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from brgpu.errors import BrgpuError, MissingError
from brgpu.images.load import is_path, is_still_file, load_image
from brgpu.images.walk import IGNORE_MARK
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike, copy_file, replacing
from brgpu.storage.targets import check_file, check_folder, require_marked

_KINDS = {".csv": "table", ".json": "table", ".png": "sheet", ".jpg": "sheet", ".jpeg": "sheet"}
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def checked_kind(target: PathLike, force: bool) -> str:
    """Whether `target` is to be a "table", a "sheet" or a folder of "copies". Call it early."""
    if not is_path(target):
        raise BrgpuError(f"The target must be a path, not {target!r}.")
    path = Path(target)
    if kind := _KINDS.get(path.suffix.lower()):
        check_file(path, force)
        return kind
    require_marked(path, IGNORE_MARK)  # among a user's files, copies could replace some
    check_folder(path, force)
    return "copies"


def _as_text(value: Any) -> Any:
    """Keep a spreadsheet from running a name as a formula. Absolute paths never need it."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA) else value
    )


def _cells(row: dict[str, Any]) -> dict[str, Any]:
    """A record as CSV has it, with a column for each side of its box."""
    cells = {name: _as_text(value) for name, value in row.items() if name != "box"}
    return cells | dict(zip(("x0", "y0", "x1", "y1"), row.get("box", ()), strict=False))


def write_table(rows: list[dict[str, Any]], target: PathLike) -> None:
    """CSV or JSON, by the suffix. A path that is not UTF-8 keeps its bytes."""
    with replacing(target) as temporary:
        if Path(target).suffix.lower() == ".json":
            temporary.write_text(json.dumps(rows, indent=1))
            return
        with temporary.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
            cells = [_cells(row) for row in rows]
            columns = dict.fromkeys(name for row in cells for name in row)
            writer = csv.DictWriter(file, columns or ("path", "score", "time"))
            writer.writeheader()
            writer.writerows(cells)


def copy_files(hits: Sequence[Any], target: PathLike) -> None:
    """Copy photos, and save video hits' frames, under names that start with the rank."""
    if gone := next((hit for hit in hits if not os.path.isfile(hit)), None):
        raise MissingError(f"Cannot copy {gone.path}: it is not there.")
    folder = Path(target)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / IGNORE_MARK).touch()
    for rank, hit in enumerate(progress(hits, "Copying"), 1):
        source = Path(hit)
        stem = f"{rank:04}_{os.fsdecode(os.fsencode(source.stem)[:200])}"
        if is_still_file(hit):
            with replacing(folder / (stem + source.suffix), durable=False) as temporary:
                copy_file(source, temporary)
        else:
            with replacing(folder / f"{stem}_{hit.time:.2f}s.jpg", durable=False) as temporary:
                load_image(hit).to_pil().save(temporary, "JPEG", quality=95)
