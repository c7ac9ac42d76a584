"""Projects: their labels, and their history."""

from typing import Annotated

from fastapi import APIRouter, Body
from pydantic import BaseModel, FiniteFloat

from brgpu.app.page import classes
from brgpu.app.page.history import Direction
from brgpu.app.page.labels import Edit, Label, as_boxes
from brgpu.app.page.routes.answers import (
    News,
    ProjectEntry,
    ProjectInfo,
    news,
    project_info,
    step_info,
)
from brgpu.app.page.routes.inputs import FiniteBox, Id, Number, Running, Server, Words

router = APIRouter(prefix="/projects")

Expected = Annotated[Number | None, Body(embed=True, description="The step that is meant.")]


class GivenLabel(BaseModel):
    """All that a person says of one class in one picture."""

    boxes: list[FiniteBox] = []
    rejected: list[FiniteBox] = []
    present: bool = False
    finished: bool = False
    edited: bool = False
    span: tuple[FiniteFloat, FiniteFloat] | None = None

    def as_label(self) -> Label:
        boxes = as_boxes(self.boxes)
        rejected = tuple(box for box in as_boxes(self.rejected) if box not in boxes)
        lacks_box = self.present and not boxes  # finished, it would count as empty
        finished = self.finished and not lacks_box
        return Label(boxes, rejected, self.present, finished, self.edited, self.span)


class GivenEdit(BaseModel):
    """A label as its editor saw it, and as it is to be."""

    concept: Number
    key: str
    before: GivenLabel = GivenLabel()
    after: GivenLabel


@router.get("")
def list_projects(server: Running) -> list[ProjectEntry]:
    """The newest first."""
    projects = server.session.notes.projects()
    return [ProjectEntry(id=one.id, name=one.name, concepts=[*one.classes]) for one in projects]


@router.get("/{id}")
def describe_project(server: Running, id: Id) -> ProjectInfo:
    return project_info(server, server.session.work(id))


@router.patch("/{id}")
def rename_project(
    server: Running, id: Id, name: Annotated[Words, Body(embed=True)]
) -> ProjectInfo:
    with server.session.notes.transaction(write=True) as db:
        classes.rename_project(db, id, name)
    return describe_project(server, id)


@router.delete("/{id}")
def delete_project(server: Running, id: Id) -> list[ProjectEntry]:
    """For good, with its history and its files."""
    server.jobs.cancel(id)
    classes.delete_project(server.session.notes, id)
    return list_projects(server)


@router.post("/{id}/look")
def look_up_labels(server: Running, id: Id, keys: Annotated[list[str], Body(embed=True)]) -> News:
    """The labels of some pictures. It changes nothing."""
    return news(server, id, keys)


@router.post("/{id}/labels")
def edit_labels(
    server: Running, id: Id, edits: Annotated[list[GivenEdit], Body(embed=True)]
) -> News:
    """Saves edits as one step. One that would overrule work that its editor missed is refused."""
    given = [Edit(e.concept, e.key, e.before.as_label(), e.after.as_label()) for e in edits]
    refused = server.session.edit(id, given)
    if len(concepts := {edit.concept for edit in edits}) == 1:
        server.views.learn_soon(*concepts)
    answer = news(server, id, (edit.key for edit in edits))
    answer.refused = refused
    return answer


def _travel(server: Server, project: int, direction: Direction, expected: int | None) -> News:
    travel = server.session.travel(project, direction, expected)
    answer = news(server, project, travel.keys if travel else ())
    answer.step = step_info(travel and travel.step)
    return answer


@router.post("/{id}/undo")
def undo(server: Running, id: Id, step: Expected = None) -> News:
    return _travel(server, id, "undo", step)


@router.post("/{id}/redo")
def redo(server: Running, id: Id, step: Expected = None) -> News:
    return _travel(server, id, "redo", step)
