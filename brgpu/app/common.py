"""Options and output that the commands share."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import brgpu

Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Force = Annotated[bool, Option("--force", help="Replace earlier output.")]
DeviceName = Annotated[
    str | None, Option("--device", help="cpu, cuda or cuda:N; by default CUDA if there is one.")
]
DetailName = Annotated[
    Literal["low", "normal", "high"] | None,
    Option(
        "--detail",
        help="One vector a picture; also 32 objects (the default with siglip2); or 64, from tiles.",
    ),
]
DeviceNames = Annotated[
    str | None, Option("--device", help="cpu, cuda, cuda:N, or several cards, as cuda:0,cuda:1.")
]


def open_index(path: Path, devices: str | None) -> "brgpu.Index":
    """An index on the devices that `DeviceNames` lists."""
    return brgpu.Index.open(path, device=[*devices.split(",")] if devices else None)


def under_torchrun() -> bool:
    """Whether this process is one of several that share the command's work."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def speaks() -> bool:
    """Whether this process gives the command's output."""
    return not under_torchrun() or os.environ.get("RANK") == "0"


def printable(text: object) -> str:
    """`text` on one line, with control characters escaped so that a terminal shows them."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


def print_row(*cells: object) -> None:
    """A line of tab-separated cells."""
    print("\t".join(map(printable, cells)), flush=True)


def print_json(document: Any) -> None:
    """The whole of a command's output."""
    print(json.dumps(document))
