"""What every experiment needs: VOC's splits, results that outlive an interruption, and output."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from brgpu import __version__
from brgpu.datasets.dataset import Dataset
from brgpu.datasets.voc import voc_splits
from brgpu.experiments.vectors import content_key
from brgpu.pictures.save import save_drawing
from brgpu.storage.atomic import replacing
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache

_STAND_INS = {"trainval": "train", "test": "val"}  # for a small copy of VOC that has only those


@dataclass
class Study:
    """One run of `brgpu reproduce`."""

    voc: Path
    out: Path
    quick: bool
    chosen: list[str] | None
    device: torch.device
    distractors: Path | None = None
    ignore: Path | None = None
    web_examples: Path | None = None
    pool: Path | None = None
    _splits: dict[str, Dataset] = field(default_factory=dict)
    _keys: dict[str, str] = field(default_factory=dict)

    def _split_name(self, name: str) -> str:
        return name if "test" in voc_splits(self.voc) else _STAND_INS.get(name, name)

    def split(self, name: str) -> Dataset:
        """A split or, in a quick run, some 40 of its images, half of them with the classes."""
        if name not in self._splits:
            data = Dataset.open(self.voc, self._split_name(name))
            if self.quick:
                own = [
                    i
                    for i, names in enumerate(data.labels)
                    if set(names) & set(self.chosen or data.classes[:2])
                ]
                data = data.subset(
                    sorted({*own[:20], *range(0, len(data), max(1, len(data) // 20))})
                )
            self._splits[name] = data
        return self._splits[name]

    def classes(self, usual: Sequence[str] | None = None) -> list[str]:
        """The classes to score: those asked for, else the `usual` ones that exist, else all."""
        data = self.split("trainval")
        known = [name for name in usual or () if name in data.classes]
        return data.only(
            self.chosen or (data.classes[:2] if self.quick else known or data.classes)
        ).classes

    def describe(self, train: str, test: str) -> str:
        """What a result was trained and scored on."""
        sizes = (f"{self._split_name(s)} ({len(self.split(s)):,} images)" for s in (train, test))
        return ("A quick run, not to be quoted: " if self.quick else "") + " to ".join(sizes) + "."

    def remember(
        self, key: Any, splits: Sequence[str], compute: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """`compute()`, from the cache if it was run before with this `key` on the same data."""
        for name in set(splits) - self._keys.keys():
            data = self.split(name)
            truth = [(e.boxes.tolist(), e.names, e.ignore, e.truncated) for e in data.entries]
            self._keys[name] = Bundle(
                {"files": content_key(data.images), "truth": truth}
            ).fingerprint()
        cache = Cache(
            "results", __version__, self.device.type, [self._keys[name] for name in splits]
        )
        return cache.get_or_make(
            Bundle({"key": key}).fingerprint(), lambda: Bundle(compute())
        ).settings

    def table(
        self, name: str, title: str, header: Sequence[str], rows: Sequence[Sequence[Any]], note: str
    ) -> None:
        """Print a Markdown table, and save it as `name`.md."""

        def cell(value: Any) -> str:
            return (
                ""
                if value is None
                else f"{value:.2f}"
                if isinstance(value, float | np.floating)
                else str(value)
            )

        lines = [
            "| " + " | ".join(map(cell, row)) + " |"
            for row in [header, ["---"] * len(header), *rows]
        ]
        text = "\n".join([f"## {title}", "", *lines, "", note, ""])
        print(text, flush=True)
        with replacing(self.out / f"{name}.md") as temporary:
            temporary.write_text(text, "utf-8")

    def figure(self, name: str, image: Image) -> None:
        """Save a plot as `name`.png."""
        save_drawing(image, self.out / f"{name}.png")


def percent(values: Iterable[float]) -> float:
    """The mean of fractions, in per cent."""
    return 100 * float(np.mean(list(values)))
