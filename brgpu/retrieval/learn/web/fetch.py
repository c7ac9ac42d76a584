"""Downloading examples, and encoding each batch while the next arrives. Nothing is kept on disk."""

import hashlib
import logging
import tempfile
import threading
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from itertools import islice
from pathlib import Path

import httpx
import torch
from torch import Tensor

from brgpu.encoding.encoder import Encoder
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import chunks, extract_all
from brgpu.images.decode import Fit
from brgpu.images.load import Photo, load_image
from brgpu.progress import progress
from brgpu.retrieval.learn.web.http import Busy, Denied, Refused, download, new_client
from brgpu.retrieval.learn.web.sources import WebSource

ASKED = 300  # links asked of a source
KEPT = 200  # pictures learned from: the first to arrive

#: Seconds of silence from a host before a download is dropped. After two in a row, its host is.
PATIENCE = 4.0

log = logging.getLogger("brgpu")


class _Downloads:
    def __init__(self, source: WebSource, fit: Fit) -> None:
        self.failures: Counter[str] = Counter()
        self.denied = False
        self._source = source
        self._fit = fit
        self._slots: dict[str, threading.Semaphore] = {}
        self._strikes: Counter[str] = Counter()
        self._last_strike: dict[str, str] = {}
        self._done = threading.Event()

    def _strike(self, host: str, reason: str) -> str:
        self._last_strike[host] = reason
        self._strikes[host] += 1
        return reason

    def _one(self, client: httpx.Client, link: str, folder: str) -> tuple[bytes, Photo] | str:
        """A picture with the digest of its bytes, or why there is none."""
        host = ""
        try:
            host = httpx.URL(link).host
            with self._slots.setdefault(host, threading.Semaphore(self._source.per_host)):
                if self._done.is_set() or self._strikes[host] >= 2:
                    return self._last_strike.get(host, "slow host")
                body = download(client, link, self._source.credentials, self._done)
                self._strikes[host] = 0
            path = Path(folder, str(threading.get_ident()))
            path.write_bytes(body)
            return hashlib.sha256(body).digest(), load_image(path, self._fit)
        except httpx.TimeoutException:
            return self._strike(host, "slow host")
        except Denied as error:
            self.denied = True
            return self._strike(host, str(error)) if isinstance(error, Busy) else str(error)
        except ImageError:
            return "not an image"
        except Refused as error:
            return str(error)
        except httpx.ProxyError:
            return "refused by the proxy"
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError):
            return "dead link"

    def photos(self, links: list[str]) -> Generator[Photo, None, None]:
        """Distinct pictures, as they arrive."""
        seen = set()
        with (
            tempfile.TemporaryDirectory() as folder,
            new_client(PATIENCE, public_only=True) as client,
            ThreadPoolExecutor(16) as pool,
        ):
            try:
                for job in as_completed(
                    [pool.submit(self._one, client, link, folder) for link in links]
                ):
                    result = job.result()
                    if isinstance(result, str) or result[0] in seen:
                        self.failures[result if isinstance(result, str) else "duplicate"] += 1
                    else:
                        seen.add(result[0])
                        yield result[1]
            finally:
                self._done.set()
                pool.shutdown(cancel_futures=True)


def web_photos(source: WebSource, text: str, fit: Fit) -> Iterator[Photo]:
    """The first `KEPT` pictures to arrive. Only `text` leaves the machine."""
    links = source.links(text, ASKED)
    downloads = _Downloads(source, fit)
    count = 0
    with closing(downloads.photos(links)) as photos:
        for photo in progress(islice(photos, KEPT), "Fetching examples", min(KEPT, len(links))):
            count += 1
            yield photo
    failed = ", ".join(f"{reason}: {n}" for reason, n in downloads.failures.most_common())
    advice = source.advice() if downloads.denied else ""
    if not count:
        raise BrgpuError(
            f"None of the {len(links)} pictures from {source.name} could be used "
            f"({failed}).{advice}"
        )
    skipped = f" (skipped {failed})" if failed else ""
    log.warning("Learning from %d pictures from %s%s.%s", count, source.name, skipped, advice)


def web_vectors(source: WebSource, text: str, encoder: Encoder) -> Tensor:
    """(n, D): those pictures' vectors."""
    batches = chunks(web_photos(source, text, encoder.fit_size), 8)
    return torch.stack(
        [vector for batch in batches for vector in extract_all(encoder, batch, encoder.device)]
    )
