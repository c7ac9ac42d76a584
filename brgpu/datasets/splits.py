"""Recognising the training, validation and test parts of a dataset by their names."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "dev": "val",
    "eval": "val",
    "evaluation": "val",
    "heldout": "test",
    "holdout": "test",
    "test": "test",
    "testdev": "test",
    "tests": "test",
    "testing": "test",
    "trainval": "trainval",
}
#: Words that say what kind of file a folder holds, and not which part of the dataset.
KIND_WORDS = frozenset(
    "ann anno annos annot annotation annotations annots anns autosplit coco data dataset files "
    "image images img imgs instances jpeg jpegimages jpg json label labels list obj png set split "
    "txt voc xml xmls yolo zip".split()
)
_JOINED = re.compile(f"(voc)?({'|'.join(_SPLIT_WORDS)})(set|data|images|labels)?")


def words_of(name: str) -> list[str]:
    """Return a name's words and numbers, in lower case.

    >>> words_of("TrainImages_2017"), words_of("VOCtest")
    (['train', 'images', '2017'], ['voc', 'test'])
    """
    words = []
    for word in re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        joined = _JOINED.fullmatch(word)
        words += [part for part in joined.groups() if part] if joined else [word]
    return words


def split_in(name: str) -> str | None:
    """Return the split that a name mentions: "train", "val", "test" or "trainval".

    >>> split_in("Validation"), split_in("fruit_train2017"), split_in("trains")
    ('val', 'train', None)
    """
    words = words_of(name)
    if "test" in words and "dev" in words:  # COCO's and VisDrone's test-dev
        words.remove("dev")
    splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    if splits == {"train", "val"}:
        return "trainval"
    return splits.pop() if len(splits) == 1 else None


def subject_of(name: str) -> tuple[str, ...]:
    """Return the words of a name that tell neither a split nor a kind of file."""
    return tuple(w for w in words_of(name) if w not in _SPLIT_WORDS and w not in KIND_WORDS)


def split_names(names: Iterable[str]) -> dict[str, str]:
    """Map those of the names that are splits' to the splits.

    "crash test" is no split, but "fruit_test" is one if there is also a "fruit_train".
    """
    by_subject: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        if split := split_in(name):
            subject = tuple(word for word in subject_of(name) if not word.isdecimal())
            by_subject[subject][name] = split
    return {
        name: split
        for subject, splits in by_subject.items()
        if not subject or len(set(splits.values())) > 1
        for name, split in splits.items()
    }


def folder_splits(folders: Collection[Path], root: Path) -> dict[str, set[Path]]:
    """Group a dataset's folders by split. The result is empty if they are not laid out as splits.

    A folder's split is named by the outermost part of its path that the others do not share. But
    `train/test` is no training folder: there, "train" is a vehicle or the name of an archive.
    """
    if not folders:
        return {}
    shared = Path(os.path.commonpath([*folders]))
    paths = {folder: folder.relative_to(shared).parts for folder in folders}
    named = split_names({part for parts in paths.values() for part in parts})
    if not named:
        lone = split_names(shared.relative_to(root).parts)
        return {split: set(folders) for split in list(lone.values())[-1:]}
    groups = defaultdict(set)
    for folder, parts in sorted(paths.items()):
        splits = [named[part] for part in parts if part in named]
        groups[min(splits, key=lambda split: split == "train", default="")].add(folder)
    if rest := groups.pop("", None):
        if groups.keys() == {"train"}:  # as when there is a folder for each vehicle
            return {}
        groups.setdefault("train", rest)
    return dict(groups)


def find_split(wanted: str, names: Collection[str]) -> str | None:
    """Return which of a dataset's split names `wanted` means, as "val" means "valid"."""
    if wanted in names:
        return wanted
    if same := [name for name in names if name.lower() == wanted.lower()]:
        return same[0]
    if (split := _SPLIT_WORDS.get(wanted.lower())) is None:
        return None
    fitting = [name for name in names if split_in(name) == split]
    return min(fitting, key=lambda name: len(subject_of(name)), default=None)
