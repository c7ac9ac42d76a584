"""What a search sees of an index: its last commit."""

import random
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.progress import progress
from brgpu.retrieval.items import Items
from brgpu.retrieval.search.cascade import Cascade, Score
from brgpu.retrieval.search.filters import Filters
from brgpu.retrieval.search.quantisers import Quantisers
from brgpu.retrieval.store.catalogue import Catalogue
from brgpu.retrieval.store.folder import Store
from brgpu.retrieval.store.regions import load_code
from brgpu.svm.linear import Pool

_REGION_POOL = 1024


def typical_size(dim: int) -> int:
    """How many random items stand for a collection: 1,024, or as many as fit in 320 MB."""
    return min(1024, 80_000_000 // dim)


class Snapshot:
    """One commit of an index, spread over some devices, of which the first leads.

    Attributes:
        count: The number of visible items.
        regions: Those of the store, whose `count` is 0 if it has none.
    """

    def __init__(self, folder: Path, source: Catalogue, devices: Sequence[torch.device]) -> None:
        self.store = Store(folder, source)
        self.device = devices[0]
        self.regions = self.store.regions
        self.items = Items(self.store)
        self.filters = Filters(self.items)
        hidden_ids = source.hidden()
        hidden = self.store.rows(hidden_ids)
        lacks_regions = self.regions.count and len(self.regions.column) < len(self.store)
        if len(hidden) < len(hidden_ids) or lacks_regions:
            raise BrgpuError(
                f"The index {folder} is damaged: its catalogue lists items that it lacks."
            )
        self.count = len(self.store) - len(hidden)
        self.cascade = Cascade(self.store, hidden, self.store.rows(source.misfits()), devices)
        self._pools: dict[int, Pool] = {}
        self._memos: WeakKeyDictionary[object, dict[str, dict[Any, Any]]] = WeakKeyDictionary()

    def memo(self, name: str, owner: object) -> dict[Any, Any]:
        """A dictionary for what is worked out about `owner` on this commit. It goes with either."""
        return self._memos.setdefault(owner, {}).setdefault(name, {})

    def passing(self, **filters: object) -> Tensor | None:
        """The visible rows that pass the filters of `Index.search`, or None if there is none."""
        rows = self.filters.rows(**filters)
        return None if rows is None else self.cascade.shown(rows.to(self.device))

    def require_regions(self) -> None:
        """Refuse an index that knows no objects."""
        if not self.regions.count:
            raise BrgpuError(
                f"The index {self.store.folder} has no regions, so it cannot find objects; "
                "`brgpu upgrade` makes a copy that has."
            )

    def vectors(self, ids: Sequence[int]) -> Tensor:
        """(n, D) float32 vectors of items, on the leading device."""
        return self.store.vectors.read(self.items.rows(ids).to(self.device))

    def sample(self, size: int) -> Tensor:
        """About `size` visible rows, the same ones each time."""
        count = min(len(self.store), size * len(self.store) // max(1, self.count))
        drawn = sorted(random.Random(0).sample(range(len(self.store)), count))
        rows = self.cascade.shown(torch.tensor(drawn, dtype=torch.long, device=self.device))
        return rows if len(rows) else self.cascade.visible()[:size]

    @cached_property
    def _few_rows(self) -> Tensor:
        return self.sample(128)

    @cached_property
    def typical_rows(self) -> Tensor:
        """Some random rows that stand for the collection."""
        return self.sample(typical_size(self.store.vectors.dim))

    @property
    def typical_pool(self) -> Pool:
        """Their vectors."""
        return self.pool(typical_size(self.store.vectors.dim))

    def median_score(self, score: Score) -> float:
        """Roughly the median of all items' scores."""
        return float(score(self._few_rows).median())

    def pool(self, size: int) -> Pool:
        """A random sample of about `size` visible items, to learn against."""
        if not self.count:
            raise BrgpuError(f"The index {self.store.folder} is empty.")
        if size not in self._pools:
            self._pools[size] = Pool(self.store.vectors.read(self.sample(size)))
        return self._pools[size]

    @cached_property
    def region_pool(self) -> Pool:
        """A random sample of the visible items' regions, to learn against."""
        if not self.count:
            raise BrgpuError(f"The index {self.store.folder} is empty.")
        codes = self.regions.codes(self.sample(_REGION_POOL)).flatten(0, 1)
        drawn = random.Random(0).sample(range(len(codes)), min(len(codes), _REGION_POOL))
        return Pool(load_code(self.device).decode(codes[drawn]).vectors)

    def probe(self, weights: Tensor) -> tuple[Tensor, int]:
        """The vectors of roughly the best 50 items, and the number of all items."""
        return self.store.vectors.read(self.cascade.search(weights, 50, watched=50)[0]), self.count

    def describe(self) -> dict[str, Any]:
        """A summary, after checking every shard against its checksum."""
        for column in self.store.columns.values():
            blocks = column.blocks(max(1, 2**24 // column.width))
            for _ in progress(blocks, f"Checking {column.name}"):
                pass
        if self.store.trained_on:
            Quantisers.load(self.store, torch.device("cpu"))
        with self.items.catalogue() as source:
            source.check()
            skipped = source.skipped()
        files = [
            path
            for path in self.store.folder.glob("[!.]*.*")
            if path.suffix in (".bin", ".sqlite", ".safetensors")
        ]
        return {
            "items": self.count,
            "hidden": len(self.store) - self.count,
            "encoder": self.store.meta["encoder"],
            **({"vocabulary from photos": n} if (n := self.store.meta.get("fitted_on")) else {}),
            "dimensions": self.store.vectors.dim,
            "detail": self.store.detail,
            "cascade": bool(self.store.trained_on),
            "bytes": sum(path.stat().st_size for path in files),
            "skipped": [{"path": path, "reason": reason} for path, reason in skipped.items()],
        }
