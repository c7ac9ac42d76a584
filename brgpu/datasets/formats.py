"""Telling the formats apart, and choosing among a dataset's splits."""

import os
from dataclasses import dataclass
from pathlib import Path

from brgpu.datasets.coco import coco_splits, read_coco
from brgpu.datasets.entry import Entry
from brgpu.datasets.voc import is_voc, read_voc, voc_splits
from brgpu.datasets.yolo import read_yolo, yolo_splits
from brgpu.errors import BrgpuError, MissingError
from brgpu.storage.atomic import PathLike

_YAML = (".yaml", ".yml")


@dataclass(frozen=True)
class Annotations:
    """A dataset on the disk."""

    kind: str  #: "voc", "coco" or "yolo"
    path: Path

    @classmethod
    def find(cls, given: PathLike) -> "Annotations":
        """A file goes by its suffix, and a folder by what it holds."""
        if not (path := Path(given)).exists():
            raise MissingError(f"There is no dataset at {os.fspath(given)}.")
        if path.is_file():
            if path.suffix.lower() not in (".json", *_YAML):
                raise BrgpuError(f"{path} is no VOC folder, COCO .json file or YOLO .yaml file.")
            return cls("coco" if path.suffix.lower() == ".json" else "yolo", path)
        if not is_voc(path):
            configs = [p for p in path.glob("[!.]*") if p.suffix.lower() in _YAML]
            if len(configs := [p for p in configs if p.stem == "data"] or configs) == 1:
                return cls("yolo", configs[0])
            if (path / "classes.txt").exists():
                return cls("yolo", path / "classes.txt")
            if coco_splits(path):
                return cls("coco", path)
            raise BrgpuError(f"There are no VOC, COCO or YOLO annotation files in {path}.")
        return cls("voc", path)

    def splits(self) -> list[str]:
        """Their names; none if the dataset is one whole."""
        if self.kind == "coco":
            return (
                names if self.path.is_dir() and len(names := [*coco_splits(self.path)]) > 1 else []
            )
        return yolo_splits(self.path) if self.kind == "yolo" else list(voc_splits(self.path))

    def usual_split(self, training: bool) -> str | None:
        """Never a pair that overlaps: VOC's val is trained on only if there is a test list."""
        if not (splits := self.splits()):
            return None
        usual = ["train"] if training else ["val", "test"]
        if self.kind == "voc" and "test" in splits:
            usual = ["trainval", "train"] if training else ["test"]
        # COCO's own are called train2017 and so on.
        named = {
            name.rstrip("0123456789") if self.kind == "coco" else name: name for name in splits
        }
        if (split := next((named[name] for name in usual if name in named), None)) is None:
            raise BrgpuError(f"{self.path} has no split '{usual[0]}'; choose one with --split.")
        return split

    def read(
        self, split: str | None, frame: str | None
    ) -> tuple[list[Entry], list[str] | None, dict[str, int | str], list[str]]:
        """The entries, the classes if they are declared, and any ids of theirs."""
        if self.kind == "voc":
            return read_voc(self.path, split, frame), None, {}, []
        if self.kind == "yolo":
            entries, classes, unlabelled = read_yolo(self.path, split, frame)
            return entries, classes, {}, unlabelled
        files = coco_splits(self.path) if self.path.is_dir() else {"": self.path}
        if split is not None and (split := {"valid": "val"}.get(split, split)) not in files:
            known = ", ".join(files) or "none: a COCO file is one split"
            raise BrgpuError(f"{self.path} has no split '{split}'; it has {known}.")
        parts = [read_coco(file, frame) for name, file in files.items() if split in (None, name)]
        ids = {name: key for _, own in parts for name, key in own.items()}
        return [entry for entries, _ in parts for entry in entries], list(ids), ids, []
