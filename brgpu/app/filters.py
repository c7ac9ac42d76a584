"""The options that choose part of a collection, which several commands share."""

import csv
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from brgpu.errors import BrgpuError

#: The heading of these options in a command's help.
FILTERS = "Filters"

Folders = Annotated[
    list[Path] | None,
    Option("--folder", help="Only items in this folder.", rich_help_panel=FILTERS),
]
Media = Annotated[
    str | None, Option("--media", help="Only photo or video.", rich_help_panel=FILTERS)
]
Colours = Annotated[
    list[str] | None,
    Option("--colour", "--color", help="Only pictures with this colour.", rich_help_panel=FILTERS),
]
Taken = Annotated[
    str | None,
    Option(
        "--taken",
        help="Only what was taken then: 2019-06, 2019-06..2019-09, 2019.. or ..2019-06-30.",
        rich_help_panel=FILTERS,
    ),
]
Within = Annotated[
    Path | None,
    Option(
        "--within",
        help="Only the files that this lists: one a line, or in the column path of a .csv.",
        rich_help_panel=FILTERS,
    ),
]


def _listed_paths(listing: Path) -> list[str]:
    with listing.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        if "\0" in file.read(4096):
            raise BrgpuError(f"{listing} is not text in UTF-8; --within takes a list of files.")
        file.seek(0)
        if listing.suffix.lower() != ".csv":
            return [path for line in file if (path := line.rstrip("\r\n"))]
        try:
            rows = csv.DictReader(file)
            if "path" not in (rows.fieldnames or ()):
                raise BrgpuError(
                    f"{listing} has no column 'path'. It must be UTF-8, with commas between its "
                    "columns, and their names in its first line."
                )
            return [row["path"] for row in rows if row["path"]]
        except csv.Error as error:
            raise BrgpuError(f"{listing} cannot be read as CSV: {error}.") from error


def filters(
    folder: Folders, media: Media, colour: Colours, taken: Taken, within: Within
) -> dict[str, Any]:
    """The arguments of `Index.search` that these options stand for."""
    dates: object = taken
    if taken and ".." in taken:
        dates = tuple(end.strip() or None for end in taken.split("..", 1))
    paths = _listed_paths(within) if within else None
    return {"folder": folder, "media": media, "colour": colour, "taken": dates, "within": paths}
