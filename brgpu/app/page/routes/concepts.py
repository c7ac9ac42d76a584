"""Classes, which the API calls concepts: finding, making, renaming and removing them."""

from typing import Annotated

from fastapi import APIRouter, Body, Response
from pydantic import BaseModel

from brgpu.app.page import classes
from brgpu.app.page.routes.answers import ConceptEntry, ConceptInfo, current_concept
from brgpu.app.page.routes.inputs import Id, Number, Running, Words
from brgpu.errors import BrgpuError
from brgpu.retrieval.arguments import is_like_a_path

router = APIRouter(prefix="/concepts")


class Search(BaseModel):
    """Words to search for, and the project for a new class: by default a new one.

    A class that already has these words or this name is given in its place: from that project or,
    if `anywhere`, from another.
    """

    text: Words | None = None
    project: Number | None = None
    anywhere: bool = True


class ConceptChange(BaseModel):
    """A new name, or words for what is not wanted. Only the fields that are given change."""

    name: Words | None = None
    without: Words | None = None


def _check_words(text: str | None) -> None:
    if text and is_like_a_path(text):
        raise BrgpuError("That looks like a file's name. To search by a picture, drop it here.")


@router.get("")
def list_concepts(server: Running) -> list[ConceptEntry]:
    """Those of all projects, the newest first."""
    entries = []
    for project in server.session.notes.projects():
        work = server.session.work(project.id)
        entries += [
            ConceptEntry(id=n, project=project.id, name=one.name, marks=len(work.of[n].marked))
            for n, one in work.project.classes.items()
        ]
    return sorted(entries, key=lambda entry: -entry.id)


@router.post("")
def find_or_create_concept(
    server: Running, response: Response, search: Search | None = None
) -> ConceptInfo:
    search = search or Search()
    _check_words(text := search.text)
    with server.session.notes.transaction(write=True) as db:
        concept = text and classes.find_class(db, text, search.project, anywhere=search.anywhere)
        if not concept:
            concept = classes.create_class(db, search.project, text or "Pictures", text)
            response.status_code = 201
    return current_concept(server, concept)


@router.get("/{id}")
def describe_concept(server: Running, id: Id) -> ConceptInfo:
    return current_concept(server, id)


@router.patch("/{id}")
def change_concept(server: Running, id: Id, change: ConceptChange) -> ConceptInfo:
    for part in (change.without or "").split(","):
        _check_words(part.strip())
    if change.without and not server.session.index.reads_text:
        raise BrgpuError("This collection cannot read words; say no to some hits instead.")
    with server.session.notes.transaction(write=True) as db:
        if change.name:
            classes.rename_class(db, id, change.name)
        if "without" in change.model_fields_set:
            classes.set_without(db, id, change.without)
    return current_concept(server, id)


@router.post("/{id}/copy", status_code=201)
def copy_concept(
    server: Running, id: Id, project: Annotated[Number, Body(embed=True)]
) -> ConceptInfo:
    """Copies it into a project, with its examples and labels."""
    with server.session.notes.transaction(write=True) as db:
        copy = classes.copy_class(db, server.session.notes, id, project)
    return current_concept(server, copy)


@router.delete("/{id}")
def remove_concept(server: Running, id: Id) -> list[ConceptEntry]:
    """Its project's undo brings it back."""
    with server.session.notes.transaction(write=True) as db:
        classes.remove_class(db, id)
    return list_concepts(server)
