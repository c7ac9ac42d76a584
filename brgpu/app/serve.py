"""`brgpu serve`."""

import socket
import sys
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


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise BrgpuError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else an answer waits 40 ms
    return listener


def _address(host: str, port: int, token: str) -> str:
    """Return the address to open in a browser."""
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}/?token={quote(token)}"


def serve(
    index: Annotated[Path, Argument(help="The index folder.")],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[
        str, Option(help="Any address but this machine's own needs a secret in BRGPU_TOKEN.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        Option(
            envvar="BRGPU_TOKEN",
            help="Your own secret. Other users can see arguments, so prefer the variable.",
        ),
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
    from brgpu.app.page.privacy import MIN_TOKEN_LENGTH, personal_token, protect_output

    chosen_token = token
    # The personal token opens all of this user's indexes, so it never crosses a network.
    if not (chosen_token or is_loopback(host)):
        raise BadParameter(f"Others can reach {host}: put a secret token in BRGPU_TOKEN.")
    if chosen_token and len(chosen_token) < MIN_TOKEN_LENGTH:
        raise BadParameter(f"A token needs {MIN_TOKEN_LENGTH} characters or more.")
    opened = open_index(index, device)
    token = chosen_token or personal_token()
    app = create_app(
        opened,
        (notes or opened.path / "page").absolute(),
        token=token,
        any_host=bool(chosen_token),
        web=web or (),
        training=parse_settings(assignments),
    )
    protect_output(sys.stdout)
    listener = _listen(host, port)
    address = _address(host, listener.getsockname()[1], token)
    print_row(f"{len(opened):,} items on {opened.device}. Open {address}")
    threading.Thread(target=_warm_up, args=[opened]).start()
    # An access log would hold the token, which is in every picture's address.
    config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none")
    uvicorn.Server(config).run([listener])
