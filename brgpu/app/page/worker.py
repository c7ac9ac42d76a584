"""A long job of the page, in a process of its own. It reports on stdout, a JSON line at a time."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import brgpu
from brgpu.app.page import tasks
from brgpu.app.page.jobs import Order
from brgpu.app.page.session import Session
from brgpu.errors import BrgpuError
from brgpu.progress import watching

_HEARTBEAT_SECONDS = 0.25


def _say(**news: Any) -> None:
    print(json.dumps(news), flush=True)


def _leave_with_server() -> None:
    """End this process once nobody reads its output, to which it adds spaces that JSON ignores.

    Waiting on a pipe would be simpler, but on Windows a pending read hangs the loading of DLLs.
    """
    with suppress(OSError):
        while True:
            os.write(1, b" ")
            time.sleep(_HEARTBEAT_SECONDS)
    os._exit(1)


def main() -> None:
    """Do the order that the first argument holds."""
    order = Order(**json.loads(sys.argv[1]))
    threading.Thread(target=_leave_with_server, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(10)  # searches come first
    try:
        session = Session(brgpu.Index.open(order.index, device=order.device), Path(order.notes))
        task = {"web": tasks.fetch, "train": tasks.train, "detect": tasks.detect}[order.kind]
        with watching(lambda stage, done, total: _say(stage=stage, done=done, total=total)):
            task(session, order)
    except (BrgpuError, OSError) as error:
        _say(error=str(error).encode(errors="replace").decode())
        sys.exit(1)


if __name__ == "__main__":
    main()
