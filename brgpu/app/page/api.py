"""The page's server: its routers, its own code, and the guard in front of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles

import brgpu
from brgpu.app.page.guard import Guard
from brgpu.app.page.history import ConflictError
from brgpu.app.page.jobs import Jobs
from brgpu.app.page.notes import NotesError
from brgpu.app.page.privacy import protect_notes
from brgpu.app.page.routes import concepts, examples, hits, items, projects, results
from brgpu.app.page.routes.answers import AsciiJSON
from brgpu.app.page.routes.inputs import Server
from brgpu.app.page.session import Session
from brgpu.app.page.views import Views
from brgpu.errors import BrgpuError

_STATIC = Path(__file__).with_name("static")
_STATUSES = {FileNotFoundError: 404, ConflictError: 409, NotesError: 503}


async def _refuse(_: Request, error: Exception) -> Response:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 400)
    return AsciiJSON({"detail": str(error)}, status)


async def _explain_misuse(_: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    return AsciiJSON({"detail": f"{first['loc'][-1]}: {first['msg']}."}, 422)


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
    folder.mkdir(0o700, parents=True, exist_ok=True)
    session = Session(index, folder)
    protect_notes(folder)
    sources = [*dict.fromkeys([*web, "commons", "openverse"])]
    app = FastAPI(
        title="brgpu",
        docs_url=None,
        redoc_url=None,
        openapi_url="/api/openapi.json",
        default_response_class=AsciiJSON,
    )
    app.state.server = Server(session, Views(session), Jobs(session.notes), sources, training or {})
    app.add_exception_handler(BrgpuError, _refuse)
    app.add_exception_handler(OSError, _refuse)
    app.add_exception_handler(RequestValidationError, _explain_misuse)
    for routes in (hits, projects, items, concepts, examples, results):
        app.include_router(routes.router, prefix="/api")
    app.mount("/", StaticFiles(directory=_STATIC, html=True))
    public_paths = {"/", *(f"/{file.name}" for file in _STATIC.iterdir())}
    app.add_middleware(Guard, token=token, public_paths=public_paths, any_host=any_host)
    return app
