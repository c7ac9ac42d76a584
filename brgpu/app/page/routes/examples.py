"""Examples, and the meanings of a query."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

import brgpu
from brgpu.app.page import classes
from brgpu.app.page.notes import Example
from brgpu.app.page.previews import Side, preview
from brgpu.app.page.routes.answers import ConceptInfo, ExampleInfo, current_concept
from brgpu.app.page.routes.inputs import FiniteBox, Id, Meaning, Number, Running, Server, Viewed
from brgpu.errors import BrgpuError
from brgpu.images.load import image_size, load_image, longest_side

router = APIRouter()

InProject = Annotated[Number | None, Query(description="By default a new project.")]


class Part(BaseModel):
    """An item, or a part of one."""

    key: str
    crop: FiniteBox | None = None


@contextmanager
def _staged(server: Server) -> Iterator[Path]:
    """Give a path among the notes for a picture, which goes unless it becomes an example."""
    path = server.session.notes.folder / "files" / f"{secrets.token_hex(8)}.part"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


async def _receive(request: Request, path: Path) -> None:
    with path.open("wb") as file:
        async for chunk in request.stream():
            file.write(chunk)


def _save_part(server: Server, part: Part, path: Path) -> str:
    """Write a part of an item to a file, and return a name for it."""
    hit = server.session.item(part.key)
    image = brgpu.Crop(hit, part.crop) if part.crop else hit
    load_image(image, longest_side(1000)).to_pil().save(path, "PNG", compress_level=1)
    return f"{'Part of' if part.crop else 'Like'} {os.path.basename(hit)}"


def _add(server: Server, concept: int, path: Path) -> ConceptInfo:
    server.session.check_example(path)
    with server.session.notes.transaction(write=True) as db:
        classes.add_examples(db, server.session.notes, concept, [path], as_step=True)
    return current_concept(server, concept)


def _begin(server: Server, project: int | None, name: str, path: Path) -> ConceptInfo:
    server.session.check_example(path)
    with server.session.notes.transaction(write=True) as db:
        concept = classes.create_class(db, project, name, None)
        classes.add_examples(db, server.session.notes, concept, [path], as_step=False)
    return current_concept(server, concept)


def _example(server: Server, concept: int, number: int) -> Example:
    with server.session.notes.transaction() as db:
        return classes.find_example(classes.read_class(db, concept), number)


@router.post("/uploads", status_code=201)
async def search_by_upload(
    server: Running, request: Request, name: str = "Picture", project: InProject = None
) -> ConceptInfo:
    """Starts a class from a picture, whose file is the body. A refused file starts none."""
    with _staged(server) as path:
        await _receive(request, path)
        return await run_in_threadpool(_begin, server, project, name, path)


@router.post("/examples", status_code=201)
def search_by_item(server: Running, part: Part, project: InProject = None) -> ConceptInfo:
    """Starts a class from an item, or from a part of one."""
    with _staged(server) as path:
        return _begin(server, project, _save_part(server, part, path), path)


@router.post("/concepts/{id}/uploads")
async def add_upload(server: Running, id: Id, request: Request) -> ConceptInfo:
    """The body is the picture's file."""
    with _staged(server) as path:
        await _receive(request, path)
        return await run_in_threadpool(_add, server, id, path)


@router.post("/concepts/{id}/examples")
def add_item(server: Running, id: Id, part: Part) -> ConceptInfo:
    with _staged(server) as path:
        _save_part(server, part, path)
        return _add(server, id, path)


@router.get("/concepts/{id}/examples/{number}")
def describe_example(server: Running, id: Id, number: Id) -> ExampleInfo:
    example = _example(server, id, number)
    return ExampleInfo(**vars(example), size=image_size(server.session.notes.file(id, number)))


@router.put("/concepts/{id}/examples/{number}")
def change_example(
    server: Running,
    id: Id,
    number: Id,
    struck: Annotated[bool, Body()] = False,
    crop: Annotated[FiniteBox | None, Body()] = None,
) -> ConceptInfo:
    notes = server.session.notes
    if crop:
        load_image(brgpu.Crop(notes.file(id, number), crop), longest_side(8))  # or say why not
    with notes.transaction(write=True) as db:
        classes.change_example(db, id, Example(number, crop, struck))
    return current_concept(server, id)


@router.delete("/concepts/{id}/examples/{number}")
def remove_example(server: Running, id: Id, number: Id) -> ConceptInfo:
    with server.session.notes.transaction(write=True) as db:
        classes.remove_example(db, id, number)
    return current_concept(server, id)


@router.get("/concepts/{id}/examples/{number}/{side}")
def show_example(server: Running, id: Id, number: Id, side: Side) -> Response:
    """A JPEG. The thumbnail shows only the crop."""
    path = server.session.notes.file(id, number)
    crop = _example(server, id, number).crop
    image = brgpu.Crop(path, crop) if crop and side == "thumbnail" else path
    return Response(preview(image, side), media_type="image/jpeg")


@router.get("/concepts/{id}/senses")
def list_senses(server: Running, id: Id, view: Viewed) -> list[list[str]]:
    """The keys of a few hits for each meaning, among the pictures that pass the filters."""
    senses = server.views.senses(server.session.work_of(id), id, view.filters)
    return [[hit.key for hit in sense.hits] for sense in senses]


@router.put("/concepts/{id}/sense")
def pick_sense(
    server: Running, id: Id, view: Viewed, sense: Annotated[int | None, Body(embed=True)] = None
) -> ConceptInfo:
    """Saves a meaning from that list. The class's `meaning` then names it, and is the default."""
    meaning = None
    if sense is not None:
        senses = server.views.senses(server.session.work_of(id), id, view.filters)
        if not 0 <= sense < len(senses):
            raise BrgpuError(f"There is no sense {sense}: the query has {len(senses)}.")
        meaning = server.session.learner.save_meaning(id, senses[sense].concept)
    with server.session.notes.transaction(write=True) as db:
        classes.set_meaning(db, id, meaning, sense)
    return current_concept(server, id)


@router.get("/concepts/{id}/meanings/{meaning}")
def describe_meaning(server: Running, id: Id, meaning: Meaning) -> list[str]:
    """The keys of a few hits of a saved meaning, or none if it is lost."""
    saved = server.session.learner.load_meaning(id, meaning)
    return [hit.key for hit in server.views.samples(saved)] if saved else []
