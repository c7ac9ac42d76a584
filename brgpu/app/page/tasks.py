"""What the page's jobs do. None of them writes a label, so none can overrule a person."""

import hashlib
import io
from collections.abc import Iterable

import brgpu
from brgpu.app.page.classes import add_examples
from brgpu.app.page.jobs import Order
from brgpu.app.page.labels import Proposal
from brgpu.app.page.session import Session
from brgpu.app.page.training import CLASS_IDS, dataset, load_detector
from brgpu.app.page.views import View, Views
from brgpu.app.page.work import Work
from brgpu.detection.settings import BACKGROUND
from brgpu.errors import BrgpuError
from brgpu.images.load import longest_side
from brgpu.progress import progress
from brgpu.storage.cache import file_digest


def fetch(session: Session, order: Order) -> None:
    """Add examples from the web, as one step."""
    from brgpu.retrieval.learn.web.fetch import web_photos
    from brgpu.retrieval.learn.web.sources import web_source

    notes = session.notes
    if not (text := notes.project(order.project).class_(order.concept).text):
        raise BrgpuError("A web search needs words to search for.")
    # Those that were struck out or removed are not to come back.
    known = set(map(file_digest, notes.folder.glob(f"files/{order.concept:d}-[0-9]*")))
    folder = notes.job_folder(order.project)
    folder.mkdir(exist_ok=True)
    files = []
    for photo in web_photos(web_source(order.source or True), text, longest_side(500)):
        photo.to_pil().save(buffer := io.BytesIO(), "JPEG", quality=92)
        if (digest := hashlib.sha256(buffer.getvalue()).hexdigest()) not in known:
            known.add(digest)
            files.append(folder / digest)
            files[-1].write_bytes(buffer.getvalue())
            session.check_example(files[-1])
    if files:
        with notes.transaction(write=True) as db:
            add_examples(db, notes, order.concept, files, as_step=True)


def train(session: Session, order: Order) -> None:
    """Train the project's detector on its finished pictures, and then `detect`."""
    work = session.work(order.project)
    data = dataset(session.index, work)

    def may_be_empty(key: str) -> bool:
        marks = (work.of[one.id].label(key).mark for one in work.dataset_classes)
        return key not in work.finished and "right" not in marks

    background = [hit for hit in session.index.sample(BACKGROUND) if may_be_empty(hit.key)]
    detector = brgpu.Detector.train(
        data, background=background, device=session.index.device, **order.options
    )
    ids = {one.name: one.id for one in work.dataset_classes}
    detector.origin[CLASS_IDS] = [ids[name] for name in detector.classes]
    detector.save(session.notes.detector_file(order.project))
    detect(session, order)


def detect(session: Session, order: Order) -> None:
    """The cascade: retrieval shortlists, and the detector proposes boxes."""
    work = session.work(order.project)
    detector, ids = load_detector(session, work.project)
    pairs = zip(detector.classes, ids, strict=True)
    classes = {name: concept for name, concept in pairs if concept in work.of}
    candidates: Iterable[brgpu.Hit]
    if order.count:
        candidates = _shortlist(session, work, classes.values(), order)
    else:
        candidates = Views(session).everything(order.view.filters)

    def is_open(hit: brgpu.Hit) -> bool:
        return not all(work.of[concept].label(hit.key).is_settled for concept in classes.values())

    hits = progress(candidates, "Finding boxes", len(session.index))
    for found in detector.stream((hit for hit in hits if is_open(hit)), skip=True):
        if isinstance(found.image, brgpu.Hit):
            proposals = {concept: _proposal(found, name) for name, concept in classes.items()}
            session.notes.propose(order.project, found.image.key, proposals)


def _shortlist(session: Session, work: Work, classes: Iterable[int], order: Order) -> brgpu.Hits:
    """Return each class's best hits, and each picture once."""
    views = Views(session)
    hits: dict[str, brgpu.Hit] = {}
    for concept in classes:
        meaning = order.view.meaning if concept == order.concept else None
        view = View("best", order.view.filters, meaning)
        best = views.listing(work, concept, view, 0, order.count or 0).hits
        hits |= {hit.key: hit for hit in best}
    return brgpu.Hits(hits.values())


def _proposal(found: brgpu.Detections, name: str) -> Proposal:
    chosen = found[[row for row, label in enumerate(found.labels) if label == name]]
    boxes = chosen.boxes.double().round(decimals=1).tolist()
    return Proposal(tuple(map(tuple, boxes)), tuple(chosen.scores.tolist()))
