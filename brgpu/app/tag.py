"""`brgpu tag`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

import brgpu
from brgpu.app.common import DeviceNames, Force, Json, open_index, print_json, print_row
from brgpu.app.filters import Colours, Folders, Media, Taken, Within, filters


def tag(
    index: Annotated[Path, Argument(help="The index folder.")],
    classes: Annotated[list[str] | None, Argument(help="Words for each class.")] = None,
    concept: Annotated[
        list[Path] | None, Option(help="A saved concept, as a class with its file's name.")
    ] = None,
    export: Annotated[
        Path | None, Option(help="Write the table to this .csv or .json, and do not print it.")
    ] = None,
    folder: Folders = None,
    media: Media = None,
    colour: Colours = None,
    taken: Taken = None,
    within: Within = None,
    force: Force = False,
    device: DeviceNames = None,
    as_json: Json = False,
) -> None:
    """Give each picture its probability of each class. Prints a table with a header."""
    names = [*(classes or []), *(path.stem for path in concept or [])]
    if not names or len(set(names)) < len(names):
        raise BadParameter("Give one or more classes, each once.")
    from brgpu.retrieval.export import check_table

    if export:
        check_table(export, force)
    queries = [*(classes or []), *map(brgpu.Concept.load, concept or [])]
    chosen = filters(folder, media, colour, taken, within)
    tags = open_index(index, device).tag(dict(zip(names, queries, strict=True)), **chosen)
    if export:
        tags.export(export, force=force)
    if as_json:
        print_json(tags.records())
    elif not export:
        print_row(*tags.columns)
        for row in tags.rows():
            print_row(*("" if cell is None else cell for cell in row))
