"""Finding the image that an annotation file describes, in any layout of folders.

Files pair by their stems. Since cameras repeat those, the folders must agree too. A folder's
*place* is its path without the parts that only tell the kind of file: `JPEGImages/cam1`,
`Annotations/cam1` and `cam1/xml` are all the place `cam1`.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Generic, NamedTuple, TypeVar

from brgpu.datasets.files import folded, only_image, photos_among
from brgpu.datasets.splits import split_in, subject_of
from brgpu.images.walk import IMAGE_SUFFIXES

Place = frozenset[tuple[str, ...]]
FileT = TypeVar("FileT", str, Path)


def stem_of(name: str) -> str:
    """Return what the files of one image share: `A.JPG`, `a.xml` and `a.jpg.xml` all give "a"."""
    name = folded(name).removesuffix(".xml")
    stem, suffix = os.path.splitext(name)
    return stem if suffix in IMAGE_SUFFIXES else name


def place_of(folder: PurePath) -> Place:
    """Return the place of a folder, given by its path within the dataset."""
    parts = ((split_in(part) or "", *subject_of(part)) for part in folder.parts)
    return frozenset(part for part in parts if any(part))


def _hold_different_pictures(first: PurePath, second: PurePath) -> bool:
    """Tell whether the names of two folders show that they hold different pictures."""
    shared = len(Path(os.path.commonpath([first, second])).parts)
    tails = [folder.parts[shared:] for folder in (first, second)]
    splits = [{split_in(part) for part in tail} - {None} for tail in tails]
    if all(splits) and splits[0] != splits[1]:
        return True
    if not any(place_of(PurePath(*tail[:1])) for tail in tails):  # Annotations/x and Images/y
        return True
    # Names that differ only in a number or a letter, as cam1 and cam2 do, are of a series.
    unnumbered = {re.sub(r"\d+|(?<=[a-z_ -])[A-Z]\b", "", "/".join(tail)) for tail in tails}
    return len(unnumbered) == 1


class _Closeness(NamedTuple):
    """How well an image fits an annotation. Earlier fields count for more."""

    same_folder: bool
    shared_folder_names: int
    same_spelling: bool


class FileTable(Generic[FileT]):
    """Files of one kind, by their stem and by their place and stem."""

    def __init__(self) -> None:
        self.by_stem: dict[str, list[FileT]] = {}
        self.by_place: dict[tuple[Place, str], list[FileT]] = {}

    def add(self, file: FileT, place: Place, stem: str) -> None:
        """Enter a file."""
        self.by_stem.setdefault(stem, []).append(file)
        self.by_place.setdefault((place, stem), []).append(file)


class Pairing:
    """The images and annotation files under one folder."""

    def __init__(self, root: Path, images: Iterable[str], annotations: Iterable[Path]) -> None:
        self._root = root
        self._folders: dict[str, PurePath] = {}
        self._places: dict[PurePath, Place] = {}
        self.images = FileTable[str]()
        self.annotations = FileTable[Path]()
        self._paired_places: set[Place] = set()  # where an annotation has its image
        self._side_by_side: set[PurePath] = set()  # folders that hold both files of a pair
        for image in images:
            stem = folded(os.path.splitext(os.path.basename(image))[0])
            self.images.add(image, self.place(image), stem)
        for annotation in annotations:
            place = self.place(annotation)
            stem = self._stem(annotation)
            self.annotations.add(annotation, place, stem)
            for image in self.images.by_place.get((place, stem), ()):
                self._paired_places.add(place)
                if os.path.dirname(image) == os.path.dirname(annotation):
                    self._side_by_side.add(self.folder(image))

    def _stem(self, annotation: Path) -> str:
        whole = folded(annotation.stem)
        return whole if whole in self.images.by_stem else stem_of(annotation.name)

    def folder(self, file: str | Path) -> PurePath:
        """Return a file's folder, relative to the root."""
        if (parent := os.path.dirname(file)) not in self._folders:
            self._folders[parent] = PurePath(parent).relative_to(self._root)
        return self._folders[parent]

    def place(self, file: str | Path) -> Place:
        """Return the place of a file's folder."""
        if (folder := self.folder(file)) not in self._places:
            self._places[folder] = place_of(folder)
        return self._places[folder]

    def _could_describe(self, annotation: Path, image: str, stem: str) -> bool:
        """Tell whether an annotation with no image in its own place may describe this one."""
        here = self.place(annotation)
        there = self.place(image)
        if (there, stem) in self.annotations.by_place:
            return False
        if here < there or there < here:
            return self.folder(annotation) not in self._side_by_side
        if self._paired_places & {here, there}:
            return False
        return not _hold_different_pictures(self.folder(annotation), self.folder(image))

    def image_of(self, annotation: Path) -> str | None:
        """Return the image that an annotation describes, or None if it is not there."""
        stem = self._stem(annotation)
        images = self.images.by_place.get((self.place(annotation), stem)) or [
            image
            for image in self.images.by_stem.get(stem, ())
            if self._could_describe(annotation, image, stem)
        ]
        if len(images) < 2:
            return next(iter(images), None)

        photos = photos_among(images) or images
        closeness = {image: self._closeness(annotation, image) for image in photos}
        best = max(closeness.values())
        return only_image(annotation, [image for image in photos if closeness[image] == best])

    def _closeness(self, annotation: Path, image: str) -> _Closeness:
        here = self.folder(annotation)
        there = self.folder(image)
        shared = set(here.parts) & set(there.parts)
        return _Closeness(here == there, len(shared), Path(image).stem == annotation.stem)
