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
from brgpu.errors import BrgpuError
from brgpu.experiments.vectors import content_key
from brgpu.pictures.save import save_drawing
from brgpu.storage.atomic import replacing
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import Cache

_STAND_INS = {"trainval": "train", "test": "val"}  # for a small copy of VOC that has only those


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.2f}" if isinstance(value, float | np.floating) else str(value)


@dataclass
class Study:
    """One run of `brgpu reproduce`.

    Attributes:
        voc: The folder of PASCAL VOC 2007.
        out: Where tables and figures go.
        quick: Whether to use few images and classes, only to see that it runs.
        chosen: The classes that the user asked for, if any.
        device: Where to compute.
        distractors: For VISOR, a folder of images to add to the collection that is searched.
        ignore: A JSON file that gives, for a class, patterns of the distractors that show it.
        web_examples: A folder with a subfolder of example images for each class.
        pool: A folder of images to learn against.
        coco_files: COCO's "dev" and "test" annotations, for the experiments on objects.
        others: Further datasets for those.
    """

    voc: Path
    out: Path
    quick: bool
    chosen: list[str] | None
    device: torch.device
    distractors: Path | None = None
    ignore: Path | None = None
    web_examples: Path | None = None
    pool: Path | None = None
    coco_files: dict[str, Path | None] = field(default_factory=dict)
    others: list[Path] = field(default_factory=list)
    _splits: dict[str, Dataset] = field(default_factory=dict)
    _keys: dict[str, str] = field(default_factory=dict)

    def _split_name(self, name: str) -> str:
        return name if "test" in voc_splits(self.voc) else _STAND_INS.get(name, name)

    def split(self, name: str) -> Dataset:
        """Return a split or, in a quick run, a few of its images."""
        if name not in self._splits:
            data = Dataset.open(self.voc, self._split_name(name))
            self._splits[name] = self._few_images(data) if self.quick else data
        return self._splits[name]

    def coco(self, name: str) -> Dataset:
        """Return COCO's "dev" or "test" photos or, in a quick run, the first eight."""
        if (path := self.coco_files.get(name)) is None:
            raise BrgpuError(f"This experiment needs --coco-{name}.")
        data = Dataset.open(path)
        return data[:8] if self.quick else data

    def _few_images(self, data: Dataset) -> Dataset:
        """Choose up to 20 images with the classes, and about as many at even steps."""
        wanted = set(self.chosen or data.classes[:2])
        with_classes = [i for i, names in enumerate(data.labels) if wanted & set(names)]
        evenly = range(0, len(data), max(1, len(data) // 20))
        return data.subset(sorted({*with_classes[:20], *evenly}))

    def classes(self, usual: Sequence[str] | None = None) -> list[str]:
        """The classes to score: those asked for, else the `usual` ones that exist, else all."""
        data = self.split("trainval")
        known = [name for name in usual or () if name in data.classes]
        default = data.classes[:2] if self.quick else known or data.classes
        return data.only(self.chosen or default).classes

    def describe(self, train: str, test: str) -> str:
        """What a result was trained and scored on."""
        sizes = (f"{self._split_name(s)} ({len(self.split(s)):,} images)" for s in (train, test))
        caveat = "A quick run, not to be quoted: " if self.quick else ""
        return f"{caveat}{' to '.join(sizes)}."

    def remember(
        self, key: object, splits: Sequence[str], compute: Callable[[], dict[str, Any]]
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
        entry_name = Bundle({"key": key}).fingerprint()
        return cache.get_or_make(entry_name, lambda: Bundle(compute())).settings

    def table(
        self,
        name: str,
        title: str,
        header: Sequence[str],
        rows: Sequence[Sequence[object]],
        note: str,
    ) -> None:
        """Print a Markdown table, and save it as `name`.md."""

        lines = [
            "| " + " | ".join(map(_cell, row)) + " |"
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
