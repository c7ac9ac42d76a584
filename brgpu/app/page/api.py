"""The JSON API. docs/page.md lists it, and /api/openapi.json describes it."""

import json
import mimetypes
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, Depends, FastAPI, Query, Request, Response
from fastapi import Path as Part
from fastapi.concurrency import contextmanager_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import Field, FiniteFloat, StringConstraints

import brgpu
from brgpu.app.page.downloads import download
from brgpu.app.page.guard import Guard
from brgpu.app.page.jobs import Jobs, Order
from brgpu.app.page.notes import Example, Project
from brgpu.app.page.privacy import protect_notes
from brgpu.app.page.session import Session, preview
from brgpu.errors import BrgpuError, MissingError
from brgpu.features.colours import COLOURS
from brgpu.images.load import image_size, load_image, longest_side
from brgpu.images.walk import is_video
from brgpu.retrieval.arguments import check_text
from brgpu.storage.cache import Cache

_STATIC = Path(__file__).with_name("static")
_SIDES = {"thumbnail": 360, "picture": 1800}

Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
Count = Annotated[int, Field(ge=1, le=100_000)]
Side = Literal["thumbnail", "picture"]


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, which can also hold a path that is not UTF-8."""
    return Response(json.dumps(value), status, {"Cache-Control": "no-store"}, "application/json")


def _jpeg(image: Any, side: str, cache: Cache | None = None) -> Response:
    """An item's address names its content, so a browser may keep it; an example's does not."""
    headers = {"Cache-Control": "private, max-age=86400" if cache else "no-store"}
    return Response(preview(image, _SIDES[side], cache), media_type="image/jpeg", headers=headers)


async def _filters(
    folder: str | None = None, media: str | None = None, colour: str | None = None
) -> dict[str, Any]:
    return {"folder": folder or None, "media": media or None, "colour": colour or None}


Filters = Annotated[dict[str, Any], Depends(_filters)]


async def _view(
    filters: Filters,
    view: Literal["best", "suggested", "marked", "boxed", "found"] = "best",
    offset: Annotated[int, Query(ge=0, le=1_000_000)] = 0,
    limit: Annotated[int, Query(ge=1, le=100_000)] = 60,
) -> dict[str, Any]:
    return filters | {"view": view, "rows": slice(offset, offset + limit)}


View = Annotated[dict[str, Any], Depends(_view)]
Id = Annotated[int, Part(ge=1, lt=2**63)]


def _example(project: Project, number: int) -> Example:
    if (example := next((e for e in project.examples if e.id == number), None)) is None:
        raise MissingError(f"There is no example {number}.")
    return example


def _add_items(app: FastAPI, session: Session, sources: list[str]) -> None:
    index = session.index

    @app.get("/api/index")
    def describe_index() -> Response:
        facts = {"name": index.path.name, "items": len(index), "device": str(index.device)}
        return _json(
            facts | {"reads_text": index.reads_text, "colours": [*COLOURS], "sources": sources}
        )

    @app.get("/api/items/{key}")
    def describe_item(key: str) -> Response:
        hit = session.item(key)
        return _json({"id": hit.id, "path": hit.path, "time": hit.time, "size": image_size(hit)})

    @app.get("/api/items/{key}/video")
    def play_video(key: str) -> Response:
        if (hit := session.item(key)).time is None or not is_video(path := os.fspath(hit)):
            raise MissingError("That item is not in a video.")
        kind = mimetypes.guess_type(path)[0] or "video/mp4"
        return FileResponse(path, media_type=kind, stat_result=os.stat(path))

    @app.get("/api/items/{key}/{side}")
    def show_item(key: str, side: Side) -> Response:
        return _jpeg(session.item(key), side, index.snapshot().store.previews)


def _add_evidence(app: FastAPI, session: Session, described: Any) -> None:
    notes = session.notes

    @app.post("/api/concepts/{id}/uploads")
    async def upload_example(id: Id, request: Request) -> Response:
        """The body is the picture's file."""
        async with contextmanager_in_threadpool(session.new_example(id)) as path:
            with path.open("wb") as file:
                async for chunk in request.stream():
                    file.write(chunk)
        return _json(described(notes.project(id)))

    @app.post("/api/concepts/{id}/examples")
    def crop_item(
        id: Id, key: Annotated[str, Body(embed=True)], crop: Annotated[Box | None, Body()] = None
    ) -> Response:
        image = brgpu.Crop(session.item(key), crop) if crop else session.item(key)
        with session.new_example(id) as path:
            load_image(image, longest_side(1000)).to_pil().save(path, "PNG", compress_level=1)
        return _json(described(notes.project(id)))

    @app.put("/api/concepts/{id}/examples/{number}")
    def change_example(
        id: Id,
        number: Id,
        struck: Annotated[bool, Body()] = False,
        crop: Annotated[Box | None, Body()] = None,
    ) -> Response:
        if crop:
            load_image(brgpu.Crop(notes.file(id, number), crop), longest_side(8))  # or say why not
        notes.change_example(
            id, replace(_example(notes.project(id), number), struck=struck, crop=crop)
        )
        notes.set_sense(id, None)  # the senses were clusters of the examples
        return _json(described(notes.project(id)))

    @app.get("/api/concepts/{id}/examples/{number}")
    def describe_example(id: Id, number: Id) -> Response:
        return _json(
            asdict(_example(notes.project(id), number))
            | {"size": image_size(notes.file(id, number))}
        )

    @app.get("/api/concepts/{id}/examples/{number}/{side}")
    def show_example(id: Id, number: Id, side: Side) -> Response:
        path = notes.file(id, number)
        crop = _example(notes.project(id), number).crop
        return _jpeg(brgpu.Crop(path, crop) if crop and side == "thumbnail" else path, side)

    def senses(project: Project) -> list[Any]:
        return session.index.senses(session.concept(replace(project, sense=None, marks={})), k=4)

    @app.get("/api/concepts/{id}/senses")
    def list_senses(id: Id) -> Response:
        return _json([[hit.key for hit in sense.hits] for sense in senses(notes.project(id))])

    @app.put("/api/concepts/{id}/sense")
    def pick_sense(id: Id, sense: Annotated[int | None, Body(embed=True)] = None) -> Response:
        if sense is not None:
            if not 0 <= sense < len(found := senses(notes.project(id))):
                raise BrgpuError(f"There is no sense {sense}: the query has {len(found)}.")
            found[sense].concept.save(notes.file(id, "sense"))
        notes.set_sense(id, sense)
        return _json(described(notes.project(id)))


def _add_feedback(app: FastAPI, session: Session, described: Any) -> None:
    notes = session.notes

    @app.get("/api/concepts/{id}/hits")
    def hits(id: Id, view: View) -> Response:
        project = notes.project(id)
        return _json(session.page(id, **view) | {"concept": described(project)})

    def after_change(id: int, view: dict[str, Any], **more: Any) -> Response:
        """The change is saved, even if it leaves nothing to rank."""
        project = notes.project(id)
        try:
            page = session.page(id, **view)
        except BrgpuError as error:
            page = {"hits": [], "ms": {}, "error": str(error)}
        return _json(page | {"concept": described(project)} | more)

    @app.post("/api/concepts/{id}/marks")
    def mark(id: Id, marks: dict[str, Literal["right", "wrong"] | None], view: View) -> Response:
        """Saves the marks, by key, and answers as `hits` does."""
        session.mark(id, marks)
        return after_change(id, view)

    @app.post("/api/concepts/{id}/undo")
    def undo(id: Id, view: View) -> Response:
        key = notes.undo(id)
        return after_change(id, view, undone={key: session.work(id).marks.get(key)} if key else {})

    @app.get("/api/concepts/{id}/boxes/{key}")
    def boxes_of(id: Id, key: str) -> Response:
        current = session.item(key, hidden=True).key
        drawn = session.boxes(id, session.work(id), [current]).get(current, {})
        return _json({"boxes": None, "scores": None} | drawn)

    @app.put("/api/concepts/{id}/boxes/{key}")
    def draw(
        id: Id, key: str, boxes: Annotated[list[Box] | None, Body(embed=True)] = None
    ) -> Response:
        """All the objects in a picture, as x0, y0, x1, y1 in its upright original pixels.

        It also marks the picture: right, or with an empty list wrong. Null takes the boxes back.
        """
        session.draw(id, key, boxes)
        return _json(described(notes.project(id)))

    @app.get("/api/concepts/{id}/export/{kind}")
    def export(
        id: Id,
        kind: Literal["csv", "json", "files", "coco", "voc", "yolo", "concept", "detector"],
        filters: Filters,
        count: Annotated[int, Query(ge=1, le=100_000)] = 200,
        checked: bool = False,
    ) -> Response:
        return download(session, notes.project(id), kind, count=count, checked=checked, **filters)


def create_app(
    index: brgpu.Index,
    folder: Path,
    *,
    token: str,
    any_host: bool = False,
    web: Sequence[str] = (),
    training: dict[str, Any] | None = None,
) -> FastAPI:
    """The page for an index, with its notes in `folder`.

    Args:
        token: The secret that every request must give, unless it is for the page's own code.
        any_host: Whether to answer to host names other than this machine's loopback names.
        web: Sources of examples to offer, beside those that need no account.
        training: Options of `Detector.train`.
    """
    app = FastAPI(title="brgpu", docs_url=None, redoc_url=None, openapi_url="/api/openapi.json")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    session = Session(index, folder)
    protect_notes(folder)
    jobs = Jobs()
    sources = [*dict.fromkeys([*web, "commons", "openverse"])]
    notes = session.notes

    def described(project: Project) -> dict[str, Any]:
        return {
            **{name: getattr(project, name) for name in ("id", "name", "text", "sense")},
            "examples": [vars(example) for example in project.examples],
            **session.work(project.id).counts(),
            "detector": notes.file(project.id, "detector").exists(),
            "job": jobs.status(project.id),
        }

    @app.exception_handler(BrgpuError)
    @app.exception_handler(OSError)
    def refuse(_: Request, error: Exception) -> Response:
        return _json({"detail": str(error)}, 404 if isinstance(error, FileNotFoundError) else 400)

    @app.exception_handler(RequestValidationError)
    def misuse(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return _json({"detail": f"{first['loc'][-1]}: {first['msg']}."}, 422)

    @app.get("/api/concepts")
    def list_concepts() -> Response:
        projects = map(notes.project, notes.project_ids())
        return _json(
            [{"id": t.id, "name": t.name, "marks": len(session.work(t.id).marks)} for t in projects]
        )

    @app.post("/api/concepts")
    def create_concept(text: Annotated[Words | None, Body(embed=True)] = None) -> Response:
        try:
            check_text(text)
        except BrgpuError:
            raise BrgpuError(
                "That looks like a file's name. To search by a picture, add it."
            ) from None
        # Words that were searched for before lead back to their marks.
        if text and (known := notes.named(text)):
            return _json(described(notes.project(known)))
        return _json(described(notes.project(notes.create((text or "Pictures")[:80], text))), 201)

    @app.get("/api/concepts/{id}")
    def describe_concept(id: Id) -> Response:
        return _json(described(notes.project(id)))

    @app.patch("/api/concepts/{id}")
    def rename_concept(id: Id, name: Annotated[Words, Body(embed=True)]) -> Response:
        notes.rename(id, name)
        return describe_concept(id)

    @app.delete("/api/concepts/{id}")
    def delete_concept(id: Id) -> Response:
        jobs.cancel(id)
        notes.delete(id)
        return list_concepts()

    @app.post("/api/concepts/{id}/job")
    def start_job(
        id: Id,
        filters: Filters,
        kind: Annotated[Literal["web", "train", "detect"], Body(embed=True)],
        count: Annotated[Count | None, Body(embed=True)] = None,
        source: Annotated[str | None, Body(embed=True)] = None,
    ) -> Response:
        """Training goes on to detect: in the best `count` hits or, without one, in every item."""
        if kind == "web" and source not in sources:
            raise BrgpuError(f"Unknown source; this server offers {', '.join(sources)}.")
        order = Order(
            kind,
            notes.project(id).id,
            index=str(index.path),
            notes=str(folder),
            device=str(index.device),
            count=count,
            source=source,
            filters=filters,
            options=training or {},
        )
        jobs.start(order)
        return describe_concept(id)

    @app.delete("/api/concepts/{id}/job")
    def cancel_job(id: Id) -> Response:
        jobs.cancel(id)
        return describe_concept(id)

    _add_items(app, session, sources)
    _add_evidence(app, session, described)
    _add_feedback(app, session, described)
    app.mount("/", StaticFiles(directory=_STATIC, html=True))
    public_paths = {"/", *(f"/{file.name}" for file in _STATIC.iterdir())}
    app.add_middleware(Guard, token=token, public_paths=public_paths, any_host=any_host)
    return app
