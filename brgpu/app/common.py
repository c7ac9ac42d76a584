"""Options and output that the commands share."""

import json
import re
from typing import Annotated, Any

from typer import Option

Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Force = Annotated[bool, Option("--force", help="Replace earlier output.")]
DeviceName = Annotated[
    str | None, Option("--device", help="cpu, cuda or cuda:N; by default CUDA if there is one.")
]


def printable(text: object) -> str:
    """`text` on one line, with control characters escaped so that a terminal shows them."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


def print_row(*cells: object) -> None:
    """A line of tab-separated cells."""
    print("\t".join(map(printable, cells)), flush=True)


def print_json(document: Any) -> None:
    """The whole of a command's output."""
    print(json.dumps(document))
