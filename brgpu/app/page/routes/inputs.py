"""What the routes share: the server's parts, and the types of their arguments."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Depends, Path, Query, Request
from pydantic import Field, FiniteFloat, StringConstraints

from brgpu.app.page.jobs import Jobs
from brgpu.app.page.session import Session
from brgpu.app.page.views import Filters, Tab, View, Views

_MEANING = r"sense(-[0-9a-f]{12})?"
_LARGEST_ID = 2**63 - 1

Id = Annotated[int, Path(ge=1, le=_LARGEST_ID)]
Number = Annotated[int, Field(ge=1, le=_LARGEST_ID)]
Count = Annotated[int, Field(ge=1, le=100_000)]
FiniteBox = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
Meaning = Annotated[str, Path(pattern=f"^{_MEANING}$")]


@dataclass(frozen=True)
class Server:
    """All that a running page holds.

    Attributes:
        sources: Where it may fetch examples from.
        training: Options of `Detector.train`.
    """

    session: Session
    views: Views
    jobs: Jobs
    sources: list[str]
    training: dict[str, Any]


class Rows(NamedTuple):
    """The places in a list from `start` up to `stop`."""

    start: int
    stop: int


# These are coroutines so that FastAPI calls them at once, and not in a thread each.


async def _server(request: Request) -> Server:
    server: Server = request.app.state.server
    return server


async def _view(
    view: Tab = "best",
    folder: str | None = None,
    media: Literal["photo", "image", "video", ""] = "",
    colour: str | None = None,
    since: str | None = None,
    until: str | None = None,
    meaning: Annotated[str | None, Query(pattern=f"^({_MEANING})?$")] = None,
    min_probability: Annotated[float, Query(ge=0, le=1)] = 0.0,
    fold: bool = False,
) -> View:
    kind = "photo" if media == "image" else media or None
    filters = Filters(folder or None, kind, colour or None, since or None, until or None)
    return View(view, filters, meaning, min_probability, fold)


async def _rows(
    offset: Annotated[int, Query(ge=0, le=1_000_000)] = 0,
    limit: Annotated[int, Query(ge=1, le=100_000)] = 60,
) -> Rows:
    return Rows(offset, offset + limit)


Running = Annotated[Server, Depends(_server)]
Viewed = Annotated[View, Depends(_view)]
Paged = Annotated[Rows, Depends(_rows)]
