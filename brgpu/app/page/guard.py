"""Who may talk to the server, and how much they may send."""

import ipaddress
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import unquote

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UPLOAD = 512 * 10**6
_UPLOAD = re.compile(r"/api(/concepts/\d+)?/uploads")
_MAX_JSON = 4 * 10**6
_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; frame-ancestors 'none'; base-uri 'none'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


def is_loopback(host: str | None) -> bool:
    """Whether a name or address can only be this machine."""
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def _is_from_another_site(request: Request) -> bool:
    origin = request.headers.get("origin")
    if origin and origin.partition("://")[2] != request.headers.get("host"):
        return True
    follows_link = request.method == "GET" and request.scope["path"] == "/"
    return request.headers.get("sec-fetch-site") in ("cross-site", "same-site") and not follows_link


def _host_name(request: Request) -> str:
    host = request.headers.get("host", "").lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


class Guard:
    """Middleware that refuses requests without the token, from other sites, or over the size limit.

    A request gives the token as `Authorization: Bearer`, or a GET as `?token=`, which is all that
    a link, an `<img>` or a `<video>` can send. There is no cookie, because a browser would send it
    to every port of this machine, and so to other users' servers.

    Args:
        public_paths: What can be read without the token: the page's own code, which a bookmark
            must load before the browser can send the token that it has stored.
        any_host: Whether to answer to host names other than this machine's loopback names.
    """

    def __init__(
        self, app: ASGIApp, token: str, public_paths: Collection[str], any_host: bool
    ) -> None:
        self._app = app
        self._token = token.encode(errors="replace")
        self._public_paths = public_paths
        self._any_host = any_host

    def _is_token(self, offered: str) -> bool:
        return secrets.compare_digest(offered.encode(errors="replace"), self._token)

    def _is_authorised(self, request: Request) -> bool:
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_token(bearer) or self._is_token(unquote(bearer)):  # or as in the address
            return True
        if request.method not in ("GET", "HEAD"):
            return False
        if "token" in request.query_params:
            return self._is_token(request.query_params["token"])
        return request.scope["path"] in self._public_paths

    def _refusal(self, request: Request) -> Response | None:
        """Return the response to a request that must not go on, or None to one that may."""
        if _is_from_another_site(request):
            return JSONResponse({"detail": "Requests from other sites are refused."}, 403)
        if not (self._any_host or is_loopback(_host_name(request))):
            detail = "Use localhost, or start the server with a secret in BRGPU_TOKEN."
            return JSONResponse({"detail": detail}, 403)
        if not self._is_authorised(request):
            detail = (
                "Open the address that brgpu serve printed, with its ?token=. "
                "A program sends that token as Authorization: Bearer."
            )
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        limit = MAX_UPLOAD if _UPLOAD.fullmatch(scope["path"]) else _MAX_JSON
        received = 0

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise HTTPException(413, f"That is over the limit of {limit / 1e6:g} MB.")
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [*message["headers"], *_HEADERS]
                # Answers are private, and stored scripts would be stale after an upgrade.
                if not any(name == b"cache-control" for name, _ in headers):
                    headers.append((b"cache-control", b"no-store"))
                message["headers"] = headers
            await send(message)

        await (self._refusal(Request(scope)) or self._app)(scope, limited, marked)
