"""What the writers of all formats have in common."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from brgpu.datasets.entry import CategoryIds, Entry

#: The text of each file, by its path within the export.
Texts = dict[str, str]


class Exported(NamedTuple):
    """An entry whose image has been saved."""

    entry: Entry
    file: str  #: the image's name in the folder of images
    split: str  #: "train" or "val"

    @property
    def stem(self) -> str:
        """The name that its label file shares."""
        return Path(self.file).stem


#: Gives an export's annotation files, from its images and each class's id, in the classes' order.
Writer = Callable[[Sequence[Exported], CategoryIds], Texts]


def rounded(value: float) -> int | float:
    """Round away float32's noise, so that 25.0000019 is written as 25."""
    value = round(value, 3)
    return int(value) if value.is_integer() else value


def by_split(items: Sequence[Exported]) -> dict[str, list[Exported]]:
    """Return the items of "train" and of "val", either of which may have none."""
    return {split: [item for item in items if item.split == split] for split in ("train", "val")}


def as_text(lines: Iterable[str]) -> str:
    """Return the text of a file with these lines."""
    return "".join(f"{line}\n" for line in lines)
