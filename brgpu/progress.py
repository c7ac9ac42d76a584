"""Progress bars, on stderr."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`. In a terminal or a notebook, show a bar once they take half a second."""
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    yield from tqdm(items, what, total, leave=False, delay=0.5, disable=not watched, unit="")
