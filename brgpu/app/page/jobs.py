"""Starting, watching and cancelling the page's long jobs."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel

from brgpu.app.page.notes import Notes, Project
from brgpu.app.page.views import View
from brgpu.errors import BrgpuError, MissingError

Kind = Literal["web", "train", "detect"]

#: Python's arguments for a job, before its order.
WORKER = ["-m", "brgpu.app.page.worker"]

_MOST = 2  # at once
_SIGNALS_TO_STOP = (signal.SIGINT, signal.SIGTERM)  # Ctrl-C reaches the worker too

log = logging.getLogger("brgpu")


class Order(BaseModel):
    """All that the worker needs for one job. It travels as JSON.

    Attributes:
        kind: "web" fetches examples of `concept` from `source`. "detect" looks at each class's
            best `count` hits that pass the view's filters, or at every item. "train" trains with
            `options`, and then detects.
        concept, view: The class that was open, and how it was viewed.
        index, notes: Their folders.
    """

    kind: Kind
    project: int
    concept: int
    index: Any  # pydantic's str refuses a path that is not UTF-8
    notes: Any
    device: str
    view: View = View()
    count: int | None = None
    source: str | None = None
    options: dict[str, Any] = {}


class JobStatus(BaseModel):
    """How a project's last job stands. It is "interrupted" if its server ended first."""

    kind: Kind
    state: Literal["running", "done", "cancelled", "failed", "interrupted"] = "running"
    stage: str = "Starting"
    done: int | None = None
    total: int | None = None
    seconds: float | None = None
    error: str | None = None


class _Job:
    def __init__(self, order: Order, notes: Notes) -> None:
        self.status = JobStatus(kind=order.kind)
        self._project = order.project
        self._notes = notes
        self._started = time.monotonic()
        self._cancelled = False
        notes.set_job(order.project, self.status.model_dump_json())
        self._process = subprocess.Popen(
            [sys.executable, "-P", *WORKER, json.dumps(order.model_dump())],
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
                    self.status = JobStatus(**self.status.model_dump() | json.loads(line))
            code = process.wait()
        ending = self.status.model_copy()
        ending.seconds = time.monotonic() - self._started
        if not code:
            ending.state = "done"
        elif self._cancelled:
            ending.state = "cancelled"
        elif -code in _SIGNALS_TO_STOP:
            ending.state = "interrupted"
        else:
            ending.state = "failed"
            ending.error = ending.error or f"The job ended with status {code}; see the output."
        shutil.rmtree(self._notes.job_folder(self._project), ignore_errors=True)
        try:
            self._notes.set_job(self._project, ending.model_dump_json())
        except MissingError:  # the project has been deleted
            pass
        except BrgpuError as error:
            log.warning("%s", error)
        self.status = ending

    def cancel(self) -> None:
        self._cancelled = True
        self._process.kill()  # all that a job writes is atomic
        self._watcher.join()


class Jobs:
    """One at a time for each project. Each has its own process, so none blocks a search."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._jobs: dict[int, _Job] = {}
        self._lock = threading.Lock()

    def status(self, project: Project) -> JobStatus | None:
        """Return the status of a project's last job."""
        if job := self._jobs.get(project.id):
            return job.status
        if project.job is None:
            return None
        status = JobStatus.model_validate_json(project.job)
        if status.state == "running":
            status.state = "interrupted"
        return status

    def start(self, order: Order) -> None:
        """Start a job, unless its project or the machine is busy."""
        with self._lock:
            busy = [key for key, job in self._jobs.items() if job.status.state == "running"]
            if order.project in busy or len(busy) >= _MOST:
                raise BrgpuError("Another job is running; wait for it, or cancel it.")
            self._jobs[order.project] = _Job(order, self._notes)

    def cancel(self, project: int) -> None:
        """Stop a project's job, and keep what it has saved. If it has ended, forget it."""
        with self._lock:
            if (job := self._jobs.get(project)) and job.status.state == "running":
                job.cancel()
            else:
                self._notes.set_job(project, None)
                self._jobs.pop(project, None)
