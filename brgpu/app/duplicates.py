"""`brgpu duplicates`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from brgpu.app.common import DeviceName, Json, open_index, print_json, print_row
from brgpu.app.filters import Colours, Folders, Media, Taken, Within, filters


def duplicates(
    index: Annotated[Path, Argument(help="The index folder.")],
    folder: Folders = None,
    media: Media = None,
    colour: Colours = None,
    taken: Taken = None,
    within: Within = None,
    device: DeviceName = None,
    as_json: Json = False,
) -> None:
    """List groups of copies, each with its original first. Prints group, id and path."""
    chosen = filters(folder, media, colour, taken, within)
    groups = open_index(index, device).duplicates(**chosen)
    numbered = list(enumerate(groups, 1))
    if as_json:
        print_json([row | {"group": number} for number, hits in numbered for row in hits.records()])
        return
    for number, hits in numbered:
        for hit in hits:
            print_row(number, hit.id, hit.path or "")
