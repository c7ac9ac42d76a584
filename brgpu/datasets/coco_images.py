"""Finding the images that a COCO file names."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from brgpu.datasets.files import existing, have_same_bytes
from brgpu.datasets.splits import KIND_WORDS, split_in, split_names
from brgpu.errors import BrgpuError

_IMAGE_FOLDERS = ("", "images", "data", "JPEGImages", "imgs", "img")


def _with_images(folders: Iterable[Path]) -> list[Path]:
    """Return those of the folders, and of the usual folders of images in them, that exist."""
    found = (existing(folder / inner) for folder in folders for inner in _IMAGE_FOLDERS)
    return list(dict.fromkeys(folder for folder in found if folder and folder.is_dir()))


def _named_for(split: str | None, parents: Iterable[Path]) -> list[Path]:
    """Return the folders in `parents` that have one of the usual names of a split."""
    folders = []
    for parent in parents if split else ():
        try:
            names = [entry.name for entry in os.scandir(parent) if entry.is_dir()]
        except OSError:
            continue
        folders += [parent / name for name, meant in split_names(names).items() if meant == split]
    return sorted(folders)


class ImageFinder:
    """Looks in the folders where tools put the images of one annotation file.

    The folders have ranks: those named in the file's name, those named for its split, those beside
    it, and those further up. Splits often number their images alike, so an image that is missing
    from one rank is never taken from another.

    Args:
        path: The annotation file.
        loose: Whether even relative paths may be another machine's, as Label Studio's are.
    """

    def __init__(self, path: Path, *, loose: bool = False) -> None:
        here = path.parent
        self._loose = loose
        self._folder_name = here.name
        bases = [here, here.parent] if here.name.lower().startswith("annot") else [here]
        near = _with_images(bases)
        words = [w for w in re.split("[_.-]", path.stem) if w and w.lower() not in KIND_WORDS]
        words.append(path.stem.removeprefix("instances_"))
        above = list(filter(None, [existing(here.parent / "images")]))
        split = split_in(path.stem) or split_in(here.name)
        named = _with_images(folder / word for folder in near for word in words)
        self._ranks = [
            [folder for folder in named if folder not in near],
            _with_images(_named_for(split, near)),
            near,
            _with_images(_named_for(split, above)),
            above,
        ]
        self._rank_of_folder: dict[str, int] = {}

    def find(self, name: str, where: str) -> str:
        """Return the path of an image. Of another machine's path, the ends are tried."""
        name = name.replace("\\", "/")
        parts = name.split("/")
        if self._loose or os.path.isabs(name) or re.match(r"[A-Za-z]+:/|\.\./", name):
            ends = ["/".join(parts[first:]) for first in range(len(parts))]
        else:  # train/boxes.json may name train/0.jpg
            ends = list(dict.fromkeys([name, name.removeprefix(f"{self._folder_name}/")]))
        for as_written in (True, False):  # a search in other spellings is slow, so it comes last
            for end in ends:
                for rank, folders in enumerate(self._ranks):
                    if files := _files_named(end, folders, as_written):
                        self._check(name, files, rank, where)
                        return files[0]
        raise BrgpuError(f"{where}: there is no image {name} beside it.")

    def _check(self, name: str, files: list[str], rank: int, where: str) -> None:
        if not have_same_bytes(files):
            raise BrgpuError(f"{where}: {name} could be {files[0]} or {files[-1]}.")
        if self._rank_of_folder.setdefault(os.path.dirname(name), rank) != rank:
            raise BrgpuError(
                f"{where}: {files[0]} is not in the folder of the images before it, so one of "
                "them may be another set's image of the same name."
            )


def _files_named(name: str, folders: list[Path], as_written: bool) -> list[str]:
    paths = (folder / name if as_written else existing(folder / name) for folder in folders)
    return list(dict.fromkeys(str(path) for path in paths if path and os.path.isfile(path)))
