"""A long job of the page, in a process of its own. It reports on stdout, a JSON line at a time."""

import hashlib
import io
import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import brgpu
from brgpu.app.page.jobs import Order
from brgpu.app.page.notes import Project
from brgpu.app.page.session import Session
from brgpu.detection.settings import BACKGROUND
from brgpu.errors import BrgpuError
from brgpu.images.load import longest_side
from brgpu.progress import progress, watching
from brgpu.storage.cache import file_digest

_HEARTBEAT_SECONDS = 0.25


def _fetch(session: Session, project: Project, order: Order) -> None:
    from brgpu.retrieval.learn.web.fetch import web_photos
    from brgpu.retrieval.learn.web.sources import web_source

    if not project.text:
        raise BrgpuError("A web search needs words to search for.")
    known = {
        file_digest(session.notes.file(project.id, example.id)) for example in project.examples
    }
    for photo in web_photos(web_source(order.source or True), project.text, longest_side(500)):
        photo.to_pil().save(buffer := io.BytesIO(), "JPEG", quality=92)
        if hashlib.sha256(buffer.getvalue()).hexdigest() not in known:  # struck out, perhaps
            with session.new_example(project.id) as path:
                path.write_bytes(buffer.getvalue())


def _train(session: Session, project: Project, order: Order) -> None:
    data = session.dataset(project, proposals=False)
    work = session.work(project.id)
    known = {*work.marks, *work.boxed()}
    background = [h for h in session.index.sample(BACKGROUND) if h.key not in known]
    detector = brgpu.Detector.train(
        data, background=background, device=session.index.device, **order.options
    )
    detector.save(session.notes.file(project.id, "detector"))
    _detect(session, project, order)


def _detect(session: Session, project: Project, order: Order) -> None:
    """The cascade: retrieval shortlists, and the detector localises."""
    if not (path := session.notes.file(project.id, "detector")).exists():
        raise BrgpuError("There is no detector yet; draw some boxes, and train one.")
    detector = brgpu.Detector.load(path, device=session.index.device)
    count = order.count
    hits = session.best(project, count, **order.filters) if count else session.index.items()
    work = session.work(project.id)
    settled = {*work.marked("wrong"), *work.boxed()}
    shown = progress(hits, "Finding boxes", min(count or len(session.index), len(session.index)))
    for found in detector.stream((hit for hit in shown if hit.key not in settled), skip=True):
        if isinstance(hit := found.image, brgpu.Hit):
            session.notes.propose(project.id, hit.key, found.boxes.tolist(), found.scores.tolist())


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
        job = {"web": _fetch, "train": _train, "detect": _detect}[order.kind]
        with watching(lambda stage, done, total: _say(stage=stage, done=done, total=total)):
            job(session, session.notes.project(order.project), order)
    except (BrgpuError, OSError) as error:
        _say(error=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
