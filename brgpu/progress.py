"""Progress: bars on stderr, or reports to whoever is watching."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

#: Told what is being done, how much of it is, and of how much if that is known.
Watcher = Callable[[str, int, int | None], None]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    """Report the block's progress, a few times a second, in place of bars."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def _reported(items: Iterable[T], what: str, total: int | None, watcher: Watcher) -> Iterator[T]:
    told = 0.0
    for done, item in enumerate(items):
        if time.monotonic() - told > 0.2:
            watcher(what, done, total)
            told = time.monotonic()
        yield item


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`. In a terminal or a notebook, show a bar once they take half a second."""
    if watcher := _watcher.get():
        return _reported(items, what, len(items) if isinstance(items, Sized) else total, watcher)
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        return iter(items)
    from tqdm import tqdm

    return iter(tqdm(items, what, total, leave=False, delay=0.5, unit=""))
