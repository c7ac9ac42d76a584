"""Folders for libraries that must write somewhere, on machines without a writable home."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path


def is_writable(folder: str | os.PathLike[str]) -> bool:
    """Whether files can be made in `folder`, which is itself made if need be."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


@cache
def temporary_folder() -> Path:
    """A private folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="brgpu-")
    owner = os.getpid()

    def remove() -> None:
        if os.getpid() == owner:  # a forked child leaves it to its parent
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return Path(folder)
