"""Requests to other people's servers: polite, bounded, and never to a private address."""

import ipaddress
import os
import re
import socket
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from email.utils import parsedate_to_datetime
from threading import Event
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx

from brgpu import __version__
from brgpu.errors import BrgpuError

MAX_BYTES = 50_000_000
MAX_SECONDS = 30.0
MAX_WAIT = 60.0

_ATTEMPTS = 3
_REDIRECTS = 5
_USUAL_WAIT = 5.0

# The last label starts with a letter, unlike that of an address in disguise, such as 127.1.
_DOMAIN_NAME = re.compile(r"(?:[a-z0-9_-]+\.)+(?P<top>[a-z][a-z0-9-]*)\.?")
_PRIVATE_TOP_LEVEL_DOMAINS = frozenset(
    ["arpa", "corp", "home", "internal", "intranet", "lan", "local", "localdomain", "localhost"]
)


class Refused(BrgpuError):
    """A reply that cannot be used. The message is a short reason, with no address in it."""


class Denied(Refused):
    """The server has the picture, but not for this client, or not now."""


class Busy(Denied):
    """The server asks, with a 429 or 503, for a longer wait than we make."""

    def __init__(self, status: int, seconds: float) -> None:
        super().__init__(f"told to wait {seconds:.0f} s")
        self.status = status
        self.seconds = seconds


def contact() -> str:
    """Return how a service's operators can reach this user, from `$BRGPU_CONTACT`, or ""."""
    text = os.environ.get("BRGPU_CONTACT", "").strip()
    if not text.isprintable():
        raise BrgpuError("BRGPU_CONTACT must be one line: an e-mail address or a URL.")
    return text


def new_client(timeout: float, *, public_only: bool = False) -> httpx.Client:
    """Return a client that names brgpu and its user's contact. Bodies come uncompressed.

    Args:
        timeout: Seconds of silence after which a request fails.
        public_only: Whether to refuse all but public web addresses, as a stranger's links need.
    """
    agent = f"brgpu/{__version__}"
    if reach_at := contact():
        agent += f" ({reach_at})"
    headers = {b"User-Agent": agent.encode(), b"Accept-Encoding": b"identity"}
    try:
        transport = _PublicTransport() if public_only else None
        return httpx.Client(headers=headers, timeout=timeout, transport=transport)
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        raise BrgpuError(f"Cannot use the proxy that the environment names: {error}") from error


def is_public(address: str) -> bool:
    """Whether an IP address is one on the open internet."""
    ip = ipaddress.ip_address(address)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_global and not ip.is_multicast


def looks_public(host: str) -> bool:
    """Whether a lower-case host name or IP address can be a public one, without looking it up."""
    try:
        return is_public(host)
    except ValueError:
        name = _DOMAIN_NAME.fullmatch(host)
        return name is not None and name["top"] not in _PRIVATE_TOP_LEVEL_DOMAINS


def _public_address(host: str) -> str:
    """Look a host up, and return one of its addresses if they are all public."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = [str(info[4][0]) for info in found]
    if not all(map(is_public, addresses)):
        raise Refused("private address")
    return min(addresses, key=lambda address: ":" in address)  # IPv6 is more often broken


class _PublicTransport(httpx.BaseTransport):
    """Sends requests to public hosts only, through the environment's proxy where there is one.

    A proxy looks names up itself. Behind one, a local look-up may fail, and would tell the local
    network which hosts are asked for.
    """

    def __init__(self) -> None:
        self._tls = httpx.create_ssl_context()
        self._proxies: dict[str, httpx.HTTPTransport] = {}
        # One pool for each name, since a connection was only certified for the name that opened it.
        self._direct: dict[str, httpx.HTTPTransport] = {}
        named = getproxies()
        for scheme in ("http", "https"):
            if proxy := named.get(scheme) or named.get("all"):
                proxy = proxy if "://" in proxy else f"http://{proxy}"
                self._proxies[scheme] = httpx.HTTPTransport(self._tls, proxy=proxy)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        host = url.raw_host.decode()
        if url.scheme in self._proxies and not proxy_bypass(url.netloc.decode()):
            if not looks_public(host):
                raise Refused("private address")
            return self._proxies[url.scheme].handle_request(request)
        # Connect to the address that was checked, in case the name then points elsewhere.
        pinned = httpx.Request(
            request.method,
            url.copy_with(host=_public_address(host)),
            headers=request.headers,
            extensions={**request.extensions, "sni_hostname": host},
        )
        return self._direct.setdefault(host, httpx.HTTPTransport(self._tls)).handle_request(pinned)

    def close(self) -> None:
        for transport in (*self._proxies.values(), *self._direct.values()):
            transport.close()


def _wait(reply: httpx.Response) -> float:
    """The seconds that a 429 or 503 asks for."""
    try:
        if told := reply.headers.get("Retry-After", "").strip():
            return (
                float(told)
                if told.isdigit()
                else parsedate_to_datetime(told).timestamp() - time.time()
            )
        left, resets = (
            reply.headers[f"X-RateLimit-{name}"].split(",") for name in ("Remaining", "Reset")
        )
        return max(float(reset) for n, reset in zip(left, resets, strict=True) if int(n) == 0)
    except (KeyError, ValueError):
        return _USUAL_WAIT


@contextmanager
def patient(
    client: httpx.Client,
    url: httpx.URL | str,
    *,
    retry: Collection[int] = (429, 503),
    stop: Event | None = None,
    **options: Any,
) -> Iterator[httpx.Response]:
    """GET, waiting as told after a status in `retry`. The body is not read yet."""
    waited = 0.0
    for attempt in range(1, _ATTEMPTS + 1):
        with closing(
            client.send(client.build_request("GET", url, **options), stream=True)
        ) as reply:
            if reply.status_code not in retry:
                yield reply
                return
        waited += (wait := max(0.0, _wait(reply)))
        if waited > MAX_WAIT or attempt == _ATTEMPTS:
            raise Busy(reply.status_code, wait)
        if stop is None:
            time.sleep(wait)
        elif stop.wait(wait):
            raise Busy(reply.status_code, wait)


def read_body(reply: httpx.Response, stop: Event | None = None) -> bytes:
    """The body, cut off at the limits."""
    deadline = time.monotonic() + MAX_SECONDS
    body = bytearray()
    for chunk in reply.iter_bytes():
        body += chunk
        if len(body) > MAX_BYTES:
            raise Refused(f"over the limit of {MAX_BYTES / 1e6:g} MB")
        if time.monotonic() > deadline or (stop and stop.is_set()):
            raise httpx.ReadTimeout(f"over the limit of {MAX_SECONDS:g} s")
    return bytes(body)


def download(
    client: httpx.Client, link: str, credentials: Callable[[httpx.URL], dict[str, str]], stop: Event
) -> bytes:
    """Fetch a stranger's link, following its redirects, until told to `stop`.

    Args:
        client: A client that is `public_only`.
        credentials: Gives the secret headers for an address. It is asked again at each redirect.
    """
    url = httpx.URL(link)
    for _ in range(_REDIRECTS + 1):
        if url.scheme not in ("http", "https") or not url.host:
            raise Refused("not a web address")
        with patient(client, url, stop=stop, headers=credentials(url)) as reply:
            if reply.has_redirect_location:
                url = url.join(reply.headers["Location"])
            elif reply.status_code == 200:
                return read_body(reply, stop)
            elif reply.status_code in (401, 403):
                raise Denied(f"refused with HTTP {reply.status_code}")
            else:
                raise Refused("dead link")
    raise Refused("too many redirects")
