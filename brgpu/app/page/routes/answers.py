"""The API's responses, and how each is made from a project's work."""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import zip_longest
from typing import Annotated, Any

from fastapi.responses import JSONResponse
from pydantic import BaseModel, SkipValidation

import brgpu
from brgpu.app.page.history import Step
from brgpu.app.page.jobs import JobStatus
from brgpu.app.page.labels import Box, Label, Mark
from brgpu.app.page.notes import Example
from brgpu.app.page.routes.inputs import Server
from brgpu.app.page.views import Listing
from brgpu.app.page.work import ClassWork, State, Work
from brgpu.errors import BrgpuError
from brgpu.images.raster import Size

#: Text from the file system, which may not be UTF-8.
FileText = Annotated[str, SkipValidation]


class AsciiJSON(JSONResponse):
    """JSON in ASCII, which can also hold a path that is not UTF-8."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


class IndexInfo(BaseModel):
    """The collection. `has_objects` says whether it has regions."""

    name: FileText
    items: int
    device: str
    reads_text: bool
    has_objects: bool
    colours: list[str]
    sources: list[str]


class FolderInfo(BaseModel):
    """A folder, and the number of indexed files in it and below it."""

    path: str
    files: int


class ItemInfo(BaseModel):
    """A photo or a frame, with its upright width and height."""

    id: int
    key: str
    path: FileText | None
    time: float | None
    size: Size


class ExampleInfo(BaseModel):
    """An example, with its upright width and height."""

    id: int
    crop: Box | None
    struck: bool
    size: Size


class StepInfo(BaseModel):
    """An entry of a project's history, and the class in which it was made."""

    id: int
    words: str
    concept: int | None


class ConceptInfo(BaseModel):
    """A class, with its counts and its project's detector and job.

    `right` and `wrong` count pictures, `drawn` accepted boxes, and `changed` the pictures that
    need a look after an edit. A class is `in_dataset` once it has a box.
    """

    id: int
    project: int
    name: str
    text: str | None
    without: str | None
    meaning: str | None
    sense: int | None
    examples: list[Example]
    right: int
    wrong: int
    drawn: int
    to_check: int
    changed: int
    in_dataset: bool
    detector: bool
    job: JobStatus | None


class ProjectInfo(BaseModel):
    """A project. `revision` grows with each change to it, and `commit` with each to the index.

    `finished` counts the pictures that are finished for every class in the dataset, `boxes` the
    boxes in those, and `unfinished` the other pictures that have a box.
    """

    id: int
    name: str
    revision: int
    commit: int
    items: int
    concepts: list[ConceptInfo]
    finished: int
    boxes: int
    unfinished: int
    detector: bool
    job: JobStatus | None
    undo: StepInfo | None
    redo: StepInfo | None


class ProjectEntry(BaseModel):
    """A project in a list, with its classes' ids."""

    id: int
    name: str
    concepts: list[int]


class ConceptEntry(BaseModel):
    """A class in a list, with its number of marked pictures."""

    id: int
    project: int
    name: str
    marks: int


class Labelling(BaseModel):
    """One class in one picture: a person's label, and all the detector's boxes, the best first."""

    state: State
    label: Label
    proposed: tuple[Box, ...]
    scores: tuple[float, ...]


class Boxes(BaseModel):
    """A person's boxes, or else the detector's unanswered ones, which have scores."""

    boxes: tuple[Box, ...] | None = None
    scores: tuple[float, ...] | None = None


class HitInfo(Boxes):
    """A hit. `labels` has each class of the project of which anything is known in its picture."""

    id: int
    key: str
    path: FileText | None
    time: float | None
    start: float | None
    end: float | None
    size: Size | None
    score: float
    probability: float | None
    box: Box | None
    region: int | None
    group: int | None
    mark: Mark | None
    state: State
    changed: bool
    labels: dict[int, Labelling]


class HitsPage(BaseModel):
    """Some hits of a view, and the milliseconds that each stage took.

    After a change, `error` says why there is nothing to rank, and `undone` gives the marks of the
    pictures that an undo has changed.
    """

    hits: list[HitInfo]
    ms: dict[str, float]
    concept: ConceptInfo
    revision: int
    error: FileText | None = None
    undone: dict[str, Mark | None] = {}


class Candidate(BaseModel):
    """A region of a picture. It has a probability if it is the class's best box in its place."""

    box: Box
    probability: float | None


class CountInfo(BaseModel):
    """About how many pictures show the class, a 90% interval, and how many are marked right."""

    estimate: int
    low: int
    high: int
    accepted: int


class News(BaseModel):
    """A project after a change, and the labels of the pictures concerned, by key and by class.

    `refused` lists the pictures that an edit left alone, and `step` is what was undone or redone.
    """

    project: ProjectInfo
    labels: dict[str, dict[int, Labelling]]
    refused: list[str] = []
    step: StepInfo | None = None


def step_info(step: Step | None) -> StepInfo | None:
    """Describe a step, if there is one."""
    return step and StepInfo(**step._asdict())


def concept_info(server: Server, work: Work, concept: int) -> ConceptInfo:
    """Describe a class of a project."""
    one = work.project.class_(concept)
    own = work.of[concept]
    right = sum(own.labels[key].mark == "right" for key in own.marked)
    return ConceptInfo(
        **vars(one),
        right=right,
        wrong=len(own.marked) - right,
        drawn=sum(len(own.labels[key].boxes) for key in own.boxed if key not in own.edited),
        to_check=work.count_to_check(concept),
        changed=len(own.edited),
        in_dataset=one in work.dataset_classes,
        detector=server.session.notes.detector_file(one.project).exists(),
        job=server.jobs.status(work.project),
    )


def current_concept(server: Server, concept: int) -> ConceptInfo:
    """Describe a class as it now stands."""
    return concept_info(server, server.session.work_of(concept), concept)


def project_info(server: Server, work: Work) -> ProjectInfo:
    """Describe a project."""
    project = work.project
    works = [work.of[one.id] for one in work.dataset_classes]
    return ProjectInfo(
        id=project.id,
        name=project.name,
        revision=project.revision,
        commit=work.commit,
        items=len(server.session.index),
        concepts=[concept_info(server, work, concept) for concept in project.classes],
        finished=len(work.finished),
        boxes=sum(len(own.labels[key].boxes) for own in works for key in work.finished),
        unfinished=len(work.unfinished),
        detector=server.session.notes.detector_file(project.id).exists(),
        job=server.jobs.status(project),
        undo=step_info(project.undo),
        redo=step_info(project.redo),
    )


def labellings(work: Work, key: str) -> dict[int, Labelling]:
    """Describe a picture, for each class of which anything is known in it."""
    described = {}
    for concept, own in work.of.items():
        if key in own.labels or key in own.taught or key in own.proposals:
            boxes, scores = own.proposals.get(key, ((), ()))
            described[concept] = Labelling(
                state=own.state(key), label=own.label(key), proposed=boxes, scores=scores
            )
    return described


def news(server: Server, project: int, keys: Iterable[str]) -> News:
    """Describe a project and some of its pictures as they now stand."""
    work = server.session.work(project)
    labels = {key: labellings(work, key) for key in keys}
    return News(project=project_info(server, work), labels=labels)


def boxes_of(work: ClassWork, key: str) -> Boxes:
    """Describe a picture's boxes of one class."""
    label = work.label(key)
    if label.boxes or label.finished:
        return Boxes(boxes=label.boxes)
    proposal = work.proposal(key)
    return Boxes(boxes=proposal.boxes or None, scores=proposal.scores or None)


def _hit_info(
    hit: brgpu.Hit, size: Size | None, group: int | None, work: Work, concept: int
) -> HitInfo:
    own = work.of[concept]
    start, end = hit.span or (None, None)
    return HitInfo(
        **vars(boxes_of(own, hit.key)),
        id=hit.id,
        key=hit.key,
        path=hit.path,
        time=hit.time,
        start=start,
        end=end,
        size=size,
        score=hit.score,
        probability=hit.probability,
        box=hit.box,
        region=hit.region,
        group=group,
        mark=own.label(hit.key).mark,
        state=own.state(hit.key),
        changed=hit.key in own.edited,
        labels=labellings(work, hit.key),
    )


def hits_page(server: Server, work: Work, concept: int, listing: Listing) -> HitsPage:
    """Describe some hits of a class."""
    hits = listing.hits
    sizes = server.session.sizes(hits)
    for place, hit in enumerate(hits):
        if sizes[place] is None and hit.origin and labellings(work, hit.key):  # boxes need it
            with suppress(BrgpuError, OSError):
                sizes[place] = server.session.size(hit)
    rows = zip_longest(hits, sizes, listing.groups)
    return HitsPage(
        hits=[_hit_info(hit, size, group, work, concept) for hit, size, group in rows],
        ms=listing.milliseconds,
        concept=concept_info(server, work, concept),
        revision=work.project.revision,
    )
