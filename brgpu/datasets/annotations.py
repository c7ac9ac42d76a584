"""What the readers of all formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from brgpu.datasets.boxes import Frame
from brgpu.datasets.entry import CategoryIds, Entry
from brgpu.datasets.splits import find_split
from brgpu.errors import BrgpuError


@dataclass
class Reading:
    """What annotation files hold.

    Attributes:
        entries: Each labelled image. `Dataset` checks and clips the boxes.
        classes: The classes in order, if the format declares them.
        category_ids: The id of each class, if the format has ids.
        unlabelled: The images without a label file.
        unlisted: Whether those images only lie among the others, and so are no part of the set to
            evaluate on.
    """

    entries: list[Entry]
    classes: list[str] | None = None
    category_ids: CategoryIds = field(default_factory=dict)
    unlabelled: list[str] = field(default_factory=list)
    unlisted: bool = False


class Annotations(ABC):
    """The reader of one dataset on the disk. Each format has a subclass, in `formats.FORMATS`.

    Attributes:
        path: The dataset's folder, or the file that describes it.
        suffixes: Those of the files that can be given in place of a folder.
        in_pixels: Whether the format gives boxes in pixels, and not as shares of the image.
    """

    suffixes: tuple[str, ...] = ()
    in_pixels = True

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @abstractmethod
    def in_folder(cls, folder: Path) -> Self | None:
        """Return a reader if the folder has files of this format. It should parse none of them."""

    @abstractmethod
    def count_described(self, image_stems: Set[str]) -> int:
        """Return about how many images the files describe, to tell a dataset from a stray file.

        Args:
            image_stems: The `stem_of` each image in the folder.
        """

    @property
    @abstractmethod
    def splits(self) -> list[str]:
        """The names of the splits that are there; none if the dataset is one whole."""

    @abstractmethod
    def read(self, split: str | None, frame: Frame | None) -> Reading:
        """Read one split, under any of its usual names, or with None every image."""

    def preferred_splits(self, training: bool) -> list[str]:
        """Return the splits to try for a purpose. Those of the two purposes never overlap."""
        if training:
            return ["train"] if find_split("val", self.splits) else ["train", "trainval"]
        return ["val", "test"]

    def usual_split(self, training: bool) -> str | None:
        """Return the split to train or to evaluate on, or None if the dataset is one whole."""
        if len(self.splits) < 2:
            return next(iter(self.splits), None)
        preferred = self.preferred_splits(training)
        for name in preferred:
            if split := find_split(name, self.splits):
                return split
        raise BrgpuError(
            f"{self.path} has no split '{preferred[0]}'; choose one of {', '.join(self.splits)} "
            "with --split."
        )

    def split_named(self, wanted: str) -> str:
        """Return the dataset's own name for a split."""
        if split := find_split(wanted, self.splits):
            return split
        known = ", ".join(self.splits) or "none"
        raise BrgpuError(f"{self.path} has no split '{wanted}'; it has {known}.")
