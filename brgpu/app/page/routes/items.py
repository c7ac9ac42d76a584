"""The collection, and its pictures."""

import mimetypes
import os
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import FileResponse

from brgpu.app.page.previews import Side, item_preview
from brgpu.app.page.routes.answers import FolderInfo, IndexInfo, ItemInfo
from brgpu.app.page.routes.inputs import Running
from brgpu.errors import MissingError
from brgpu.features.colours import COLOURS
from brgpu.images.walk import is_video

router = APIRouter()

_WINDOW = r"^[0-9]{1,7}(,[0-9]{1,7}){3}$"


@router.get("/index")
def describe_index(server: Running) -> IndexInfo:
    index = server.session.index
    return IndexInfo(
        name=index.path.name,
        items=len(index),
        device=str(index.device),
        reads_text=index.reads_text,
        has_objects=index.detail != "low",
        colours=[*COLOURS],
        sources=server.sources,
    )


@router.get("/folders")
def list_folders(server: Running) -> list[FolderInfo]:
    return [FolderInfo(path=path, files=files) for path, files in server.views.folders().items()]


@router.get("/items/{key}")
def describe_item(server: Running, key: str) -> ItemInfo:
    hit = server.session.item(key)
    size = server.session.size(hit)
    return ItemInfo(id=hit.id, key=hit.key, path=hit.path, time=hit.time, size=size)


@router.get("/items/{key}/video")
def play_video(server: Running, key: str) -> Response:
    if (hit := server.session.item(key)).time is None or not is_video(path := os.fspath(hit)):
        raise MissingError("That item is not in a video.")
    kind = mimetypes.guess_type(path)[0] or "video/mp4"
    return FileResponse(path, media_type=kind, stat_result=os.stat(path))


@router.get("/items/{key}/{side}")
def show_item(
    server: Running,
    key: str,
    side: Side,
    crop: Annotated[str | None, Query(pattern=_WINDOW)] = None,
) -> Response:
    """A JPEG, of all of the item or of the part `x0,y0,x1,y1`."""
    window = None
    if crop:
        x0, y0, x1, y1 = map(int, crop.split(","))
        window = (x0, y0, x1, y1)
    cache = server.session.index.snapshot().store.previews
    jpeg = item_preview(server.session.item(key), side, window, cache)
    headers = {"Cache-Control": "private, max-age=86400"}  # a key names what it shows
    return Response(jpeg, media_type="image/jpeg", headers=headers)
