"""`brgpu serve`."""

import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from typer import Argument, BadParameter, Option

import brgpu
from brgpu.app.common import DeviceNames, open_index, print_row
from brgpu.app.detection import Assignments, parse_settings
from brgpu.errors import BrgpuError


def _warm_up(index: "brgpu.Index") -> None:
    """Load the models while the person opens the page. They see any error when they search."""
    with suppress(BrgpuError, OSError):
        index.search(
            index.learn("photo") if index.reads_text else index.learn(None, index.sample(1)), 1
        )


def serve(
    index: Annotated[Path, Argument(help="The index folder.")],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[
        str, Option(help="Any address but this machine's own needs a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None, Option(envvar="BRGPU_TOKEN", help="A secret of 16 characters or more.")
    ] = None,
    notes: Annotated[
        Path | None, Option(help="Where to keep marks and boxes; by default in the index.")
    ] = None,
    web: Annotated[
        list[str] | None, Option(help="Also offer examples from brave or searxng:ADDRESS.")
    ] = None,
    assignments: Assignments = None,
    device: DeviceNames = None,
) -> None:
    """Search, mark, draw boxes, train and export, in a web browser."""
    import uvicorn

    from brgpu.app.page.api import create_app
    from brgpu.app.page.guard import is_loopback

    if not is_loopback(host) and not token:
        raise BadParameter(f"Others can reach {host}: give a secret as --token or in BRGPU_TOKEN.")
    if token is not None and len(token) < 16:
        raise BadParameter("A token needs 16 characters or more.")
    opened, options = open_index(index, device), parse_settings(assignments)
    folder = (notes or opened.path / "page").absolute()
    app = create_app(opened, folder, token=token, web=web or (), training=options)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise BrgpuError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else an answer waits 40 ms
    name = {"0.0.0.0": socket.gethostname(), "::": socket.gethostname()}.get(host, host)
    address = f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}/"
    print_row(
        f"{len(opened):,} items on {opened.device}. Open {address}"
        + (f"?token={quote(token)}" if token else "")
    )
    threading.Thread(target=_warm_up, args=[opened]).start()
    uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).run([listener])
