"""Who may talk to the server, and how much they may send."""

import ipaddress
import re
import secrets
from contextlib import suppress
from urllib.parse import quote, unquote

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UPLOAD = 512 * 10**6
_UPLOAD = re.compile(r"/api/concepts/\d+/uploads")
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


class Guard:
    """Without a `token`, only requests addressed to this machine pass. Other sites' never do."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    def _knows(self, offered: str | None) -> bool:
        given, token = ((text or "").encode(errors="replace") for text in (offered, self._token))
        return secrets.compare_digest(given, token)

    def _answer(self, request: Request) -> Response | None:
        """The response to a request that is not to go on."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        home = request.scope["path"] == "/" and request.method == "GET"  # a link may lead here
        if (origin and origin.partition("://")[2] != host) or (
            request.headers.get("sec-fetch-site") in ("cross-site", "same-site") and not home
        ):
            return JSONResponse({"detail": "Requests from other sites are refused."}, 403)
        if self._token is None:
            refusal = {"detail": "Use localhost, or start the server with a token."}
            return None if is_loopback(name.lower()) else JSONResponse(refusal, 403)
        cookie = f"brgpu-{(request.scope.get('server') or ('', 0))[1]}"
        if home and self._knows(request.query_params.get("token")):
            answer = RedirectResponse("/")
            answer.set_cookie(cookie, quote(self._token), httponly=True, samesite="lax")
            return answer
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._knows(bearer) or self._knows(unquote(request.cookies.get(cookie, ""))):
            return None
        return JSONResponse(
            {"detail": "Open the address with ?token=..., as the server printed it."}, 401
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        limit, received = MAX_UPLOAD if _UPLOAD.fullmatch(scope["path"]) else _MAX_JSON, 0

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise HTTPException(413, f"That is over the limit of {limit / 1e6:g} MB.")
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        await (self._answer(Request(scope)) or self._app)(scope, limited, marked)
