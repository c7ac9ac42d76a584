"""The search services: from words to links to thumbnails, in the service's order."""

import json
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, ClassVar

import httpx

from brgpu.errors import BrgpuError
from brgpu.retrieval.learn.web.http import Busy, Refused, new_client, patient, read_body

_MAX_PAGES = 20

log = logging.getLogger("brgpu")


class WebSource(ABC):
    """A service at `base`, by default its public address, used with `key` if it takes one."""

    name: ClassVar[str]
    default_base: ClassVar[str] = ""
    key_variable: ClassVar[str] = ""
    #: How many downloads one of its image hosts may be asked for at once.
    per_host: ClassVar[int] = 6
    #: What a status means here, where that is not the usual.
    refusals: ClassVar[dict[int, str]] = {}

    def __init__(self, base: str | None = None, key: str | None = None) -> None:
        self.base = (base or self.default_base).rstrip("/")
        self._key = (key or os.environ.get(self.key_variable, "")).strip()
        if not self.base.startswith(("http://", "https://")):
            raise BrgpuError(
                f"{self.name} needs an address, as in {self.name.lower()}:https://host."
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise BrgpuError(f"The key in {self.key_variable} has characters that no key has.")

    @abstractmethod
    def _pages(self, client: httpx.Client, text: str) -> Iterator[list[str | None]]: ...

    def credentials(self, url: httpx.URL) -> dict[str, str]:
        """Return the secret headers to send with a download from `url`; by default none."""
        return {}

    def advice(self) -> str:
        """Return what a user can do about a refusal, as a sentence after a space, or ""."""
        return ""

    def _get(
        self,
        client: httpx.Client,
        path: str,
        params: dict[str, Any],
        headers: dict[str, str] | None = None,
    ) -> Any:
        retry = {429, 503} - self.refusals.keys()
        with patient(
            client, self.base + path, params=params, headers=headers, retry=retry
        ) as reply:
            if (status := reply.status_code) in self.refusals:
                raise BrgpuError(f"{self.name} {self.refusals[status]}.")
            if status in (401, 403, 422) and self._key:
                raise BrgpuError(
                    f"{self.name} refused the key in {self.key_variable} (HTTP {status})."
                )
            if status != 200:
                advice = self.advice() if status in (401, 403) else ""
                raise BrgpuError(f"{self.name} refused the search (HTTP {status}).{advice}")
            return json.loads(read_body(reply))

    def _explained(self, text: str) -> Iterator[list[str | None]]:
        try:
            with new_client(timeout=20) as client:
                yield from islice(self._pages(client, text), _MAX_PAGES)
        except Busy as busy:
            when = f"try again in {busy.seconds:.0f} s"
            if busy.status == 503:
                raise BrgpuError(f"{self.name} is busy; {when}.") from None
            raise BrgpuError(
                f"The quota at {self.name} is used up; {when}.{self.advice()}"
            ) from None
        except httpx.ProxyError as error:
            raise BrgpuError(f"The proxy refused to connect to {self.name}: {error}.") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise BrgpuError(
                f"Cannot reach {self.name} ({type(error).__name__}); is this machine offline?"
            ) from None
        except (
            Refused,
            json.JSONDecodeError,
            UnicodeDecodeError,
            LookupError,
            TypeError,
            AttributeError,
        ):
            raise BrgpuError(f"{self.name} sent a reply that its API does not describe.") from None

    def links(self, text: str, wanted: int) -> list[str]:
        """Up to `wanted` distinct links. A failure after the first page keeps what came before."""
        found: dict[str, None] = {}
        try:
            for page in self._explained(text):
                before = len(found)
                found |= dict.fromkeys(link for link in page if link and isinstance(link, str))
                if len(found) >= wanted or len(found) == before:
                    break
        except BrgpuError as error:
            if not found:
                raise
            log.warning("%s Going on with the first %d results.", error, len(found))
        if not found:
            raise BrgpuError(f"{self.name} has no pictures for '{text}'.")
        return list(found)[:wanted]


class Commons(WebSource):
    """Wikimedia Commons. No key is needed, but its User-Agent policy asks for `$BRGPU_CONTACT`."""

    name = "Wikimedia Commons"
    default_base = "https://commons.wikimedia.org"
    per_host = 2

    def advice(self) -> str:
        """Return a reminder of the contact, by which Wikimedia admits and limits its clients."""
        return " Wikimedia needs a working e-mail address or URL of yours in BRGPU_CONTACT."

    def _pages(self, client: httpx.Client, text: str) -> Iterator[list[str | None]]:
        query = {
            "action": "query",
            "format": "json",
            "formatversion": 2,
            "generator": "search",
            "gsrnamespace": 6,
            "gsrlimit": 50,
            "prop": "imageinfo",
            "iiprop": "url",
            "iiurlwidth": 330,
            "gsrsearch": f"{_plain(text)} filetype:bitmap filemime:image/jpeg",
        }
        more: dict[str, Any] | None = {}
        while more is not None:
            reply = self._get(client, "/w/api.php", query | more)
            if "error" in reply:
                error = reply["error"]
                advice = self.advice() if error.get("code") == "ratelimited" else ""
                raise BrgpuError(f"{self.name} refused the search: {error.get('info')}{advice}")
            pages = sorted(reply.get("query", {}).get("pages", []), key=lambda page: page["index"])
            yield [(page.get("imageinfo") or [{}])[0].get("thumburl") for page in pages]
            more = reply.get("continue")


class Openverse(WebSource):
    """Openverse. With `photos`, only what is catalogued as a photograph, which hides many."""

    name = "Openverse"
    default_base = "https://api.openverse.org"
    key_variable = "OPENVERSE_TOKEN"

    def __init__(
        self, base: str | None = None, key: str | None = None, *, photos: bool = False
    ) -> None:
        super().__init__(base, key)
        self._filter = {"category": "photograph"} if photos else {}

    def credentials(self, url: httpx.URL) -> dict[str, str]:
        """Return the token for Openverse's own server, which limits thumbnails by token too."""
        if self._key and _origin(url) == _origin(httpx.URL(self.base)):
            return {"Authorization": f"Bearer {self._key}"}
        return {}

    def advice(self) -> str:
        """Return a reminder of the token, which raises the limits but also expires."""
        if self._key:
            return f" Check that the token in {self.key_variable} has not expired."
        return f" A token in {self.key_variable} raises the limits."

    def _pages(self, client: httpx.Client, text: str) -> Iterator[list[str | None]]:
        size = 50 if self._key else 20
        headers = self.credentials(httpx.URL(self.base))
        for page in range(1, 240 // size + 1):  # it gives no more for one query
            reply = self._get(
                client,
                "/v1/images/",
                {"q": _plain(text), "page": page, "page_size": size} | self._filter,
                headers,
            )
            yield [hit.get("thumbnail") or hit.get("url") for hit in reply["results"]]
            if page >= reply["page_count"]:
                return


class SearXNG(WebSource):
    """Your own SearXNG instance, whose address may be private."""

    name = "SearXNG"
    refusals: ClassVar[dict[int, str]] = {
        403: "refuses JSON; add 'json' to search.formats in its settings",
        429: "is limiting requests; turn its limiter off, or let this machine pass it",
    }

    def _pages(self, client: httpx.Client, text: str) -> Iterator[list[str | None]]:
        for page in count(1):
            query = {
                "q": _plain(text),
                "categories": "images",
                "format": "json",
                "pageno": page,
                "safesearch": 1,
            }
            reply = self._get(client, "/search", query)
            if not reply["results"] and reply.get("unresponsive_engines"):
                raise BrgpuError(
                    f"{self.name}'s engines did not answer: {reply['unresponsive_engines']}."
                )
            links = (
                hit.get("thumbnail_src") or hit.get("img_src") or "" for hit in reply["results"]
            )
            yield [f"https:{link}" if link.startswith("//") else link for link in links]


class Brave(WebSource):
    """Brave's image search, which is paid for by the request."""

    name = "Brave"
    default_base = "https://api.search.brave.com"
    key_variable = "BRAVE_API_KEY"

    def _pages(self, client: httpx.Client, text: str) -> Iterator[list[str | None]]:
        if not self._key:
            raise BrgpuError(f"{self.name} needs a key; put it in {self.key_variable}.")
        if len(words := _plain(text)) > 400 or len(words.split()) > 50:
            raise BrgpuError(f"{self.name} takes at most 400 characters and 50 words.")
        query = {"q": words, "count": 200, "safesearch": "strict", "spellcheck": "false"}
        reply = self._get(
            client, "/res/v1/images/search", query, {"X-Subscription-Token": self._key}
        )
        yield [
            (h.get("thumbnail") or {}).get("src") or (h.get("properties") or {}).get("url")
            for h in reply["results"]
        ]


def _origin(url: httpx.URL) -> tuple[str, bytes]:
    return url.scheme, url.netloc


def _plain(text: str) -> str:
    """`text` without the services' operators, such as `-word`, `site:`, `!bang` and `OR`."""
    return " ".join(re.sub(r"""[!:"*?~|()<>\\]|(?<!\S)[-+]+""", " ", text.lower()).split())


def web_source(choice: "WebSource | str | bool") -> WebSource:
    """A source from its name, or name:address. True means Wikimedia Commons."""
    if isinstance(choice, WebSource):
        return choice
    kinds = {
        "commons": Commons,
        "wikimedia": Commons,
        "openverse": Openverse,
        "searxng": SearXNG,
        "brave": Brave,
    }
    name, _, base = ("commons" if choice is True else str(choice)).partition(":")
    if name.lower() not in kinds:
        raise BrgpuError(
            f"Unknown web source '{name}'; choose commons, openverse, searxng:ADDRESS or brave."
        )
    source: WebSource = kinds[name.lower()](base or None)
    return source
