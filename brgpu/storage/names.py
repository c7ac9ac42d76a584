"""Names for files that are made from other files."""

import os
import re
import unicodedata
from collections import Counter
from pathlib import Path


class Names:
    """Gives each image a stem of its own, even on a disk that ignores case and accents' forms."""

    def __init__(self) -> None:
        self._used: Counter[str] = Counter()

    def of(self, image: object) -> str:
        """Its file's stem, with the time of a video frame, and a number if that is taken."""
        stem = Path(image).stem if isinstance(image, str | os.PathLike) else "image"
        stem = os.fsencode(stem)[:200].decode(errors="replace")
        stem = unicodedata.normalize("NFC", re.sub(r"^\.|[\x00-\x1f\\\ufffd-\uffff]", "_", stem))
        if (time := getattr(image, "time", None)) is not None:
            stem += f"_{time:.2f}s"
        name = stem = stem + "_" if stem.lower() == "classes" else stem  # YOLO's own file
        while name.lower() in self._used:
            self._used[stem.lower()] += 1
            name = f"{stem}-{self._used[stem.lower()]}"
        self._used[name.lower()] = 1
        return name
