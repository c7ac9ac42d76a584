"""A class's hits, and its marks and boxes one at a time."""

from typing import Annotated

from fastapi import APIRouter, Body

from brgpu.app.page.labels import Mark
from brgpu.app.page.routes.answers import (
    Boxes,
    Candidate,
    ConceptInfo,
    CountInfo,
    HitsPage,
    boxes_of,
    current_concept,
    hits_page,
)
from brgpu.app.page.routes.inputs import FiniteBox, Id, Paged, Rows, Running, Server, Viewed
from brgpu.app.page.views import Listing, View
from brgpu.errors import BrgpuError

router = APIRouter(prefix="/concepts/{id}")


@router.get("/hits")
def list_hits(server: Running, id: Id, view: Viewed, rows: Paged) -> HitsPage:
    work = server.session.work_of(id)
    return hits_page(server, work, id, server.views.listing(work, id, view, *rows))


@router.get("/count")
def count(server: Running, id: Id, view: Viewed) -> CountInfo:
    """About how many of the pictures that pass the filters show the class."""
    work = server.session.work_of(id)
    found = server.views.count(work, id, view)
    return CountInfo(**vars(found), accepted=server.views.count_accepted(work.of[id], view.filters))


def _after_change(server: Server, concept: int, view: View, rows: Rows) -> HitsPage:
    """The change is saved, even if it leaves nothing to rank."""
    try:
        return list_hits(server, concept, view, rows)
    except BrgpuError as error:
        page = hits_page(server, server.session.work_of(concept), concept, Listing([], {}))
        page.error = str(error)
        return page


@router.post("/marks")
def mark(
    server: Running, id: Id, marks: dict[str, Mark | None], view: Viewed, rows: Paged
) -> HitsPage:
    """Saves marks on pictures, by key, and answers as `hits` does."""
    server.session.mark(id, marks)
    return _after_change(server, id, view, rows)


@router.post("/undo")
def undo(server: Running, id: Id, view: Viewed, rows: Paged) -> HitsPage:
    """Undoes the last step of the class's project, and answers as `hits` does."""
    session = server.session
    travel = session.travel(session.work_of(id).project.id, "undo")
    page = _after_change(server, id, view, rows)
    work = session.work_of(id).of[id]
    page.undone = {key: work.label(key).mark for key in travel.keys} if travel else {}
    return page


@router.get("/boxes/{key}")
def list_boxes(server: Running, id: Id, key: str) -> Boxes:
    return boxes_of(server.session.work_of(id).of[id], server.session.item(key, hidden=True).key)


@router.put("/boxes/{key}")
def draw(
    server: Running,
    id: Id,
    key: str,
    boxes: Annotated[list[FiniteBox] | None, Body(embed=True)] = None,
) -> ConceptInfo:
    """Finishes a picture with these boxes, as x0, y0, x1, y1 in its upright original pixels.

    That also marks it: right, or with an empty list wrong. Null takes the boxes back.
    """
    server.session.draw(id, key, boxes)
    return current_concept(server, id)


@router.get("/candidates/{key}")
def list_candidates(server: Running, id: Id, key: str, view: Viewed) -> list[Candidate]:
    """Every box that the index has in a picture."""
    session = server.session
    regions = server.views.objects_in(session.item(key), session.work_of(id), id, view)
    return [Candidate(box=one.box, probability=one.probability) for one in regions if one.box]
