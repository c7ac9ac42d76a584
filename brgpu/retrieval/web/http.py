"""Requests to other people's servers: polite, bounded, and never to a private address."""

import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from email.utils import parsedate_to_datetime
from threading import Event
from typing import Any
from urllib.request import getproxies

import httpx

from brgpu import __version__
from brgpu.errors import BrgpuError

MAX_BYTES, MAX_SECONDS, MAX_WAIT = 50_000_000, 30.0, 60.0

_ATTEMPTS, _REDIRECTS, _USUAL_WAIT = 3, 5, 5.0


class Refused(BrgpuError):
    """A reply that cannot be used. The message is a short reason, with no address in it."""


class Busy(Refused):
    """The server asks for a longer wait than we make."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"told to wait {seconds:.0f} s")
        self.seconds = seconds


def new_client(timeout: float) -> httpx.Client:
    """A client that names brgpu and, from `$BRGPU_CONTACT`, its user. Bodies come uncompressed."""
    contact = os.environ.get("BRGPU_CONTACT") or "image search examples"
    headers = {
        "User-Agent": f"brgpu/{__version__} ({contact})".encode(),
        "Accept-Encoding": b"identity",
    }
    try:
        return httpx.Client(headers=headers, timeout=timeout)  # type: ignore[arg-type]
    except (ImportError, ValueError) as error:
        raise BrgpuError(f"Cannot use the proxy that the environment names: {error}") from error


def is_public(address: str) -> bool:
    """Whether an IP address is one on the open internet."""
    ip = ipaddress.ip_address(address)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_global and not ip.is_multicast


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
    retry: bool = True,
    stop: Event | None = None,
    **options: Any,
) -> Iterator[httpx.Response]:
    """GET, waiting as told after a 429 or 503. The body is not read yet."""
    waited = 0.0
    for attempt in range(1, _ATTEMPTS + 1):
        with closing(
            client.send(client.build_request("GET", url, **options), stream=True)
        ) as reply:
            if reply.status_code not in (429, 503) or not retry:
                yield reply
                return
        waited += (wait := max(0.0, _wait(reply)))
        if waited > MAX_WAIT or attempt == _ATTEMPTS:
            raise Busy(wait)
        if stop is None:
            time.sleep(wait)
        elif stop.wait(wait):
            raise Busy(wait)


def read_body(reply: httpx.Response, stop: Event | None = None) -> bytes:
    """The body, cut off at the limits."""
    deadline, body = time.monotonic() + MAX_SECONDS, bytearray()
    for chunk in reply.iter_bytes():
        body += chunk
        if len(body) > MAX_BYTES:
            raise Refused(f"over the limit of {MAX_BYTES / 1e6:g} MB")
        if time.monotonic() > deadline or (stop and stop.is_set()):
            raise httpx.ReadTimeout(f"over the limit of {MAX_SECONDS:g} s")
    return bytes(body)


def _public_address(url: httpx.URL) -> str:
    if url.scheme not in ("http", "https") or not url.host:
        raise Refused("not a web address")
    addresses = [
        str(info[4][0]) for info in socket.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
    ]
    if not all(map(is_public, addresses)):
        raise Refused("private address")
    return min(addresses, key=lambda address: ":" in address)  # IPv6 is more often broken


def download(client: httpx.Client, link: str, stop: Event) -> bytes:
    """Fetch a stranger's link, checking where it and each redirect lead, until told to `stop`."""
    url = httpx.URL(link)
    for _ in range(_REDIRECTS + 1):
        address = _public_address(url)
        # Connect to the address that was checked, in case the name then points elsewhere.
        target = url if getproxies().keys() & {url.scheme, "all"} else url.copy_with(host=address)
        named: dict[str, Any] = {
            "headers": {"Host": url.netloc.decode()},
            "extensions": {"sni_hostname": url.raw_host.decode()},
        }
        with patient(client, target, stop=stop, **named) as reply:
            if reply.has_redirect_location:
                url = url.join(reply.headers["Location"])
            elif reply.status_code == 200:
                return read_body(reply, stop)
            else:
                raise Refused("dead link")
    raise Refused("too many redirects")
