"""A folder of PASCAL VOC annotations: one XML file an image, split by lists or by folders."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

from brgpu.datasets.annotations import Annotations, Reading
from brgpu.datasets.boxes import Frame
from brgpu.datasets.classes import tidy
from brgpu.datasets.entry import CategoryIds, Entry
from brgpu.datasets.files import (
    folded,
    have_same_bytes,
    is_hidden,
    photos_among,
    read_lines,
    visible,
)
from brgpu.datasets.pairing import FileT, FileTable, Pairing, place_of, stem_of
from brgpu.datasets.splits import find_split, folder_splits, split_names
from brgpu.datasets.voc_xml import parse_xml, printable, read_entry, write_entry
from brgpu.datasets.writers import Exported, Texts, as_text, by_split
from brgpu.errors import BrgpuError
from brgpu.images.walk import walk_files
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike
from brgpu.storage.folders import EXPORT_LIST

_MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")
_CLASS_LIST = re.compile(r".+_(train|val|trainval|test)")


def _walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder of a dataset with its file names, passing over exports inside it."""
    seen: set[str] = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or (seen and EXPORT_LIST in files):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(Path(parent, name)))
        yield Path(parent), sorted(name for name in files if not name.startswith("."))


def _scope(listing: Path) -> Path:
    """Return the folder whose images a list names."""
    sets = (folder for folder in listing.parents[:2] if folder.name.lower() == "imagesets")
    return next(sets, listing).parent


def _within(scope: str, files: list[FileT]) -> list[FileT]:
    return [file for file in files if os.fspath(file).startswith(scope)]


class VocFolder(Annotations):
    """The XML files under a folder."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.files: list[Path] = []
        self.devkit_lists: list[Path] = []  #: those in `ImageSets/Main`, or in `ImageSets`
        for folder, names in _walk(path):
            for name in names:
                if name.lower().endswith(".xml") and not name.endswith(".aux.xml"):  # GDAL's
                    self.files.append(folder / name)
            if folder.as_posix().lower().endswith(("imagesets/main", "imagesets")):
                self.devkit_lists += [folder / name for name in names if name.endswith(".txt")]

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        found = cls(folder)
        return found if found.files else None

    def count_described(self, image_stems: Set[str]) -> int:
        return sum(stem_of(file.name) in image_stems for file in self.files)

    @cached_property
    def images(self) -> list[str]:
        """Every image in the folder, other than the devkit's masks."""
        images = walk_files(self.path)
        return [p for p in images if os.path.basename(os.path.dirname(p)) not in _MASK_FOLDERS]

    @cached_property
    def _pairing(self) -> Pairing:
        return Pairing(self.path, self.images, self.files)

    @cached_property
    def _lists(self) -> dict[str, list[Path]]:
        """Each split's lists of images. Lists by class stand in for a split that has no other."""
        files = self.devkit_lists
        if not files:
            beside = {file.stem: file for file in visible(self.path, "*.txt")}
            described = {file.stem for file in self.files}  # a YOLO label file is no list
            files = [beside[stem] for stem in split_names(beside.keys() - described)]
        plain = defaultdict(list)
        by_class = defaultdict(list)
        # train_val.txt is a list by class only where "train" is a class.
        has_trains = any(file.stem == "train_train" for file in files)
        for file in files:
            match = _CLASS_LIST.fullmatch(file.stem)
            if match and (has_trains or file.stem != "train_val"):
                by_class[match[1]].append(file)
            elif read_lines(file):
                plain[file.stem].append(file)
        stand_ins = {name: found for name, found in by_class.items() if not find_split(name, plain)}
        return dict(sorted((plain | stand_ins).items()))

    @cached_property
    def _folders(self) -> dict[str, set[Path]]:
        """Each split's folders of XML files or, if those are all in one, of images."""
        if by_annotation := folder_splits({file.parent for file in self.files}, self.path):
            return by_annotation
        by_stem = self._pairing.images.by_stem
        described = (by_stem.get(stem, ()) for stem in self._pairing.annotations.by_stem)
        folders = {os.path.dirname(image) for images in described for image in images}
        return folder_splits(set(map(Path, folders)), self.path)

    @property
    def splits(self) -> list[str]:
        return list(self._lists or self._folders)

    def preferred_splits(self, training: bool) -> list[str]:
        """With a test split, follow the VOC challenge, which trains on `trainval`."""
        if find_split("test", self.splits):
            return ["trainval", "train"] if training else ["test"]
        return super().preferred_splits(training)

    def read(self, split: str | None, frame: Frame | None) -> Reading:
        if split is not None and self._lists:
            files, unlabelled = self._listed(self._lists_of(split))
            return Reading(self._entries(files, frame), unlabelled=unlabelled)
        files = sorted(self.files, key=lambda file: file.stem)
        if split is not None:
            folders = {folder for name in self._parts(split) for folder in self._folders[name]}
            files = [file for file in files if self._lies_in(file, folders)]
        entries = self._entries(files, frame)
        return Reading(entries, unlabelled=self._unlabelled_beside(entries), unlisted=True)

    def _parts(self, split: str) -> list[str]:
        """Return the dataset's splits that make up the wanted one."""
        if split == "trainval" and not find_split(split, self.splits):
            return [self.split_named("train"), self.split_named("val")]
        return [self.split_named(split)]

    def _lists_of(self, split: str) -> list[Path]:
        named = [file for file in self.devkit_lists if file.stem == split]
        if named and split not in self._lists:  # one class's list, such as cat_train
            return named
        return [file for name in self._parts(split) for file in self._lists[name]]

    def _lies_in(self, annotation: Path, folders: set[Path]) -> bool:
        """Tell whether an annotation is in a split: by its own folder, or else its image's."""
        if annotation.parent in folders:
            return True
        if any(annotation.parent in group for group in self._folders.values()):
            return False
        image = self._pairing.image_of(annotation)
        return image is not None and Path(image).parent in folders

    def _listed(self, lists: list[Path]) -> tuple[list[Path], list[str]]:
        """Return the annotations that the lists name, and the listed images that have none."""
        files: list[Path] = []
        unlabelled: list[str] = []
        for listing in lists:
            scope = os.path.join(_scope(listing), "")
            for line in read_lines(listing):
                if found := self._named(line.text, self._pairing.annotations, scope):
                    files += found
                elif images := self._named(line.text, self._pairing.images, scope):
                    unlabelled += photos_among(images)
                else:
                    raise BrgpuError(f"{line.where}: there is no XML file or image {line.text}.")
        if not files:
            raise BrgpuError(f"{lists[0]}: none of its images has an XML file.")
        return list(dict.fromkeys(files)), list(dict.fromkeys(unlabelled))

    def _named(self, line: str, table: FileTable[FileT], scope: str) -> list[FileT]:
        """Return the files that a list's line names by stem or path, maybe before more columns."""
        for name in dict.fromkeys([line, line.rsplit(None, 1)[0], line.split()[0]]):
            folder, _, last = name.replace("\\", "/").rpartition("/")
            stem = folded(last) if folded(last) in table.by_stem else stem_of(last)
            files = table.by_stem.get(stem, [])
            if len(files) > 1:  # thousands of videos may all number their frames alike
                place = place_of(Path(scope).relative_to(self.path)) | place_of(Path(folder))
                files = _within(scope, table.by_place.get((place, stem), [])) or files
            files = _within(scope, files)
            if len(files) > 1 or (files and folder):
                files = self._nearest(PurePosixPath(folder, last), files, scope)
            if files:
                return files
        return []

    def _nearest(self, written: PurePosixPath, files: list[FileT], scope: str) -> list[FileT]:
        """Choose among files of one stem by the folders and the case that a list gives."""
        wanted = place_of(written.parent)
        outer = place_of(Path(scope).relative_to(self.path))
        places = {file: self._pairing.place(file) - outer for file in files}
        files = [file for file in files if places[file] <= wanted or wanted <= places[file]]

        def distance(file: FileT) -> tuple[int, bool]:
            return len(places[file] ^ wanted), not written.name.startswith(Path(file).stem)

        least = min(map(distance, files), default=None)
        return [file for file in files if distance(file) == least]

    def _entries(self, files: list[Path], frame: Frame | None) -> list[Entry]:
        entries: dict[str, Entry] = {}
        strays: list[BrgpuError] = []
        for file in progress(files, "Reading annotations"):
            root = parse_xml(file)
            image = self._pairing.image_of(file)
            if root.tag != "annotation":
                strays.append(BrgpuError(f"{file} is no VOC annotation: its root is <{root.tag}>."))
                if image is not None:
                    raise strays[-1]
            elif image is None:
                raise BrgpuError(f"{file}: there is no image named {file.stem} that goes with it.")
            elif image not in entries:
                entries[image] = read_entry(file, root, image, frame)
            elif not have_same_bytes([entries[image].where, str(file)]):
                raise BrgpuError(f"Both {entries[image].where} and {file} describe {image}.")
        if strays and not entries:
            raise strays[0]
        return list(entries.values())

    def _unlabelled_beside(self, entries: list[Entry]) -> list[str]:
        """Return the images that lie among the annotated ones, but have no XML file."""
        annotated = {os.path.splitext(str(entry.image))[0] for entry in entries}
        folders = set(map(os.path.dirname, annotated))
        return photos_among(
            image
            for image in self.images
            if os.path.dirname(image) in folders and os.path.splitext(image)[0] not in annotated
        )


def voc_splits(path: PathLike) -> list[str]:
    """Return the names of a VOC folder's splits."""
    return VocFolder(Path(os.path.abspath(path))).splits


def write_voc(items: Sequence[Exported], ids: CategoryIds) -> Texts:
    """Give the devkit's files, and CVAT's list of classes. An ignored box becomes difficult."""
    texts = {f"Annotations/{item.stem}.xml": write_entry(item.entry, item.file) for item in items}
    for split, part in by_split(items).items():
        if part:
            texts[f"ImageSets/Main/{split}.txt"] = as_text(sorted(item.stem for item in part))
    names = [printable(tidy(name)) for name in ids]
    if any(":" in name or name.startswith("#") for name in names):  # a label map cannot hold these
        return texts | {"dataset_meta.json": json.dumps({"labels": names})}
    return texts | {"labelmap.txt": as_text([f"{name}:::" for name in names])}
