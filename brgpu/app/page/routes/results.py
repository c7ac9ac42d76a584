"""Jobs and exports. Each is asked for from a class, and boxes and detectors are its project's."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Query, Response

from brgpu.app.page.downloads import download, write_hits
from brgpu.app.page.jobs import Kind, Order
from brgpu.app.page.routes.answers import ConceptInfo, current_concept
from brgpu.app.page.routes.inputs import Count, Id, Running, Viewed
from brgpu.app.page.training import dataset, load_detector
from brgpu.errors import BrgpuError

router = APIRouter(prefix="/concepts/{id}")


@router.post("/job")
def start_job(
    server: Running,
    id: Id,
    view: Viewed,
    kind: Annotated[Kind, Body(embed=True)],
    count: Annotated[Count | None, Body(embed=True)] = None,
    source: Annotated[str | None, Body(embed=True)] = None,
) -> ConceptInfo:
    """Training goes on to detect: in each class's best `count` hits or, without one, everywhere."""
    if kind == "web" and source not in server.sources:
        raise BrgpuError(f"Unknown source; this server offers {', '.join(server.sources)}.")
    session = server.session
    order = Order(
        kind=kind,
        project=session.work_of(id).project.id,
        concept=id,
        index=str(session.index.path),
        notes=str(session.notes.folder),
        device=str(session.index.device),
        view=view,
        count=count,
        source=source,
        options=server.training,
    )
    server.jobs.start(order)
    return current_concept(server, id)


@router.delete("/job")
def cancel_job(server: Running, id: Id) -> ConceptInfo:
    """Stops the project's job or, if it has ended, forgets it."""
    server.jobs.cancel(server.session.work_of(id).project.id)
    return current_concept(server, id)


@router.get("/export/{kind}")
def export(
    server: Running,
    id: Id,
    kind: Literal["csv", "json", "files", "coco", "voc", "yolo", "concept", "detector"],
    view: Viewed,
    count: Annotated[int, Query(ge=1, le=1_000_000)] = 200,
    checked: bool = False,
    val: Annotated[float, Query(ge=0, lt=1)] = 0.2,
) -> Response:
    """The first `count` hits of the view; the project's boxes or detector; or the concept.

    With `checked`, boxes come only from the finished pictures. `val` is the share to hold out.
    """
    work = server.session.work_of(id)
    project = work.project
    name = project.classes[id].name
    if kind in ("coco", "voc", "yolo"):
        data = dataset(server.session.index, work, unfinished_too=not checked, copies=True)
        return download(project.name, kind, partial(data.export, format=kind, val=val))
    if kind == "detector":
        detector, _ = load_detector(server.session, project)
        return download(project.name, "detector.brdet", detector.save)
    if kind == "concept":
        return download(name, "class.concept", server.views.concept(work, id, view).save)
    hits = server.views.listing(work, id, view, 0, count).hits
    target = "files" if kind == "files" else f"hits.{kind}"
    return download(name, target, partial(write_hits, hits, work.of[id]))
