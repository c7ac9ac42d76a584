"""Names for files that are made from other files."""

import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

_LONGEST = 200  # bytes, which leaves room for a number and a suffix within a disk's 255
# A dot would hide the file. Line breaks and undecodable bytes would spoil a list of names.
_UNSAFE = re.compile(r"^\.|[\x00-\x1f\x85\u2028\u2029\\\ufffd-\uffff]")
# Readers of lists strip their lines, and take a leading # for a comment.
_UNLISTABLE = re.compile(r"^[#\s]|\s$")


class Names:
    """Gives each image a stem of its own, even on a disk that ignores case and accents' forms.

    Args:
        listable: Whether each name must also survive as a line in a dataset's list of images.
    """

    def __init__(self, *, listable: bool = False) -> None:
        self._listable = listable
        self._used: Counter[str] = Counter()  # for each name, the last number added to it

    def of(self, image: object) -> str:
        """Return its file's stem, with the time of a video frame, and a number if that is taken."""
        stem = Path(image).stem if isinstance(image, str | os.PathLike) else "image"
        stem = os.fsencode(stem)[:_LONGEST].decode(errors="replace")
        stem = unicodedata.normalize("NFC", _UNSAFE.sub("_", stem))
        if self._listable:
            stem = _UNLISTABLE.sub("_", stem)
        time = getattr(image, "time", None)
        if time is not None:
            stem += f"_{time:.2f}s"
        if stem.lower() == "classes":  # YOLO's own file
            stem += "_"
        name = stem
        while name.lower() in self._used:
            self._used[stem.lower()] += 1
            name = f"{stem}-{self._used[stem.lower()]}"
        self._used[name.lower()] = 1
        return name
