"""Writing hits as tables and as copied files."""

import csv
import json
import os
from collections.abc import Iterable, Sequence
from itertools import chain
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


def check_table(target: PathLike, force: bool) -> None:
    """Refuse a target that is taken, or that is not named as a table."""
    if not is_path(target) or _KINDS.get(Path(target).suffix.lower()) != "table":
        raise BrgpuError(f"A table is written to a .csv or a .json file, not to {target}.")
    check_file(Path(target), force)


def flattened(record: dict[str, Any]) -> dict[str, Any]:
    """A record with a column for each side of its box."""
    cells = {name: value for name, value in record.items() if name != "box"}
    return cells | dict(zip(("x0", "y0", "x1", "y1"), record.get("box", ()), strict=False))


def write_csv(columns: Iterable[str], rows: Iterable[Iterable[Any]], target: PathLike) -> None:
    """A path that is not UTF-8 keeps its bytes."""
    with (
        replacing(target) as temporary,
        temporary.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        csv.writer(file).writerows(map(_as_text, row) for row in chain([columns], rows))


def write_table(records: list[dict[str, Any]], target: PathLike) -> None:
    """CSV or JSON, by the suffix."""
    if Path(target).suffix.lower() == ".json":
        with replacing(target) as temporary:
            temporary.write_text(json.dumps(records, indent=1))
        return
    rows = [flattened(record) for record in records]
    columns = dict.fromkeys(name for row in rows for name in row) or ("path", "score", "time")
    write_csv(columns, (map(row.get, columns) for row in rows), target)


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
