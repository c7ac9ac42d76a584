"""What a search sees of an index: its last commit."""

import random
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.progress import progress
from brgpu.retrieval.items import Items
from brgpu.retrieval.search.cascade import Cascade
from brgpu.retrieval.search.filters import Filters
from brgpu.retrieval.search.quantisers import Quantisers
from brgpu.retrieval.store.catalogue import Catalogue
from brgpu.retrieval.store.folder import Store
from brgpu.svm.linear import Pool


class Snapshot:
    """One commit of an index, spread over some devices, of which the first leads.

    Attributes:
        count: The number of visible items.
    """

    def __init__(self, folder: Path, source: Catalogue, devices: Sequence[torch.device]) -> None:
        self.store = Store(folder, source)
        self.device = devices[0]
        self.items = Items(self.store)
        self.filters = Filters(self.items)
        hidden_ids = source.hidden()
        hidden = self.store.rows(hidden_ids)
        if len(hidden) < len(hidden_ids):
            raise BrgpuError(
                f"The index {folder} is damaged: its catalogue lists items that it lacks."
            )
        self.count = len(self.store) - len(hidden)
        self.cascade = Cascade(self.store, hidden, self.store.rows(source.misfits()), devices)
        self._pools: dict[int, Pool] = {}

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
    def _typical_rows(self) -> Tensor:
        return self.sample(128)

    def median_score(self, weights: Tensor) -> float:
        """Roughly the median of all items' inner products with (D,) weights."""
        return float(self.store.vectors.score(weights, self._typical_rows).median())

    def pool(self, size: int) -> Pool:
        """A random sample of about `size` visible items, to learn against."""
        if not self.count:
            raise BrgpuError(f"The index {self.store.folder} is empty.")
        if size not in self._pools:
            self._pools[size] = Pool(self.store.vectors.read(self.sample(size)))
        return self._pools[size]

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
            "cascade": bool(self.store.trained_on),
            "bytes": sum(path.stat().st_size for path in files),
            "skipped": [{"path": path, "reason": reason} for path, reason in skipped.items()],
        }
