"""Starting, watching and cancelling the page's long jobs."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from brgpu.errors import BrgpuError

_MOST = 2  # at once


class _Job:
    def __init__(self, order: dict[str, Any]) -> None:
        self.status: dict[str, Any] = {
            "kind": order["kind"],
            "state": "running",
            "stage": "Starting",
        }
        self._started, self._cancelled = time.monotonic(), False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "brgpu.app.page.worker", json.dumps(order)],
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

    def status(self, topic: int) -> dict[str, Any] | None:
        """Of a concept's last job."""
        return job.status if (job := self._jobs.get(topic)) else None

    def start(self, order: dict[str, Any]) -> None:
        """`order` is as the worker takes it."""
        with self._lock:
            busy = [key for key, job in self._jobs.items() if job.status["state"] == "running"]
            if order["topic"] in busy or len(busy) >= _MOST:
                raise BrgpuError("Another job is running; wait for it, or cancel it.")
            self._jobs[order["topic"]] = _Job(order)

    def cancel(self, topic: int) -> None:
        """What it has saved so far is kept."""
        with self._lock:
            if (job := self._jobs.get(topic)) and job.status["state"] == "running":
                job.cancel()
