"""Starting, watching and cancelling the page's long jobs."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from brgpu.errors import BrgpuError

_MOST = 2  # at once


@dataclass(frozen=True)
class Order:
    """All that the worker needs for one job. It travels as JSON.

    Attributes:
        kind: "web" fetches examples from `source`. "detect" looks at the best `count` hits that
            pass `filters`, or at every item. "train" trains with `options`, and then detects.
        index, notes: Their folders.
    """

    kind: str
    project: int
    index: str
    notes: str
    device: str
    count: int | None = None
    source: str | None = None
    filters: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


class _Job:
    def __init__(self, order: Order) -> None:
        self.status: dict[str, Any] = {"kind": order.kind, "state": "running", "stage": "Starting"}
        self._started = time.monotonic()
        self._cancelled = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "brgpu.app.page.worker", json.dumps(asdict(order))],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # closed when the server ends, which ends the worker
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _watch(self) -> None:
        with self._process as process:
            for line in process.stdout or ():
                with suppress(ValueError, TypeError):  # a library's own chatter
                    self.status = self.status | json.loads(line)
            code = process.wait()
        ending: dict[str, Any] = {"state": "done", "seconds": time.monotonic() - self._started}
        if code and self._cancelled:
            ending["state"] = "cancelled"
        elif code:
            reason = f"The job ended with status {code}; see the server's output."
            ending |= {"state": "failed", "error": self.status.get("error", reason)}
        self.status = self.status | ending

    def cancel(self) -> None:
        self._cancelled = True
        self._process.kill()  # all that a job writes is atomic
        self._watcher.join()


class Jobs:
    """One at a time for each concept. Each has its own process, so none blocks a search."""

    def __init__(self) -> None:
        self._jobs: dict[int, _Job] = {}
        self._lock = threading.Lock()

    def status(self, project: int) -> dict[str, Any] | None:
        """Of a concept's last job."""
        return job.status if (job := self._jobs.get(project)) else None

    def start(self, order: Order) -> None:
        """Start a job, unless its project or the machine is busy."""
        with self._lock:
            busy = [key for key, job in self._jobs.items() if job.status["state"] == "running"]
            if order.project in busy or len(busy) >= _MOST:
                raise BrgpuError("Another job is running; wait for it, or cancel it.")
            self._jobs[order.project] = _Job(order)

    def cancel(self, project: int) -> None:
        """What it has saved so far is kept."""
        with self._lock:
            if (job := self._jobs.get(project)) and job.status["state"] == "running":
                job.cancel()
