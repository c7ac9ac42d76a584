"""Taking the concepts among the web page's files over into an upgraded index."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from brgpu.errors import BrgpuError
from brgpu.retrieval.concept import Concept
from brgpu.storage.bundle import kind_of

log = logging.getLogger("brgpu")


def relearn_page(folder: Path, relearn: Callable[..., Concept]) -> None:
    """Replace each concept in the page's folder by `relearn(concept, images=its examples)`.

    In every version of the notes, a class's files start with its id, and an example's ends with
    a number.
    """
    files = sorted(folder.glob("*/*-*"))
    for path in (path for path in files if kind_of(path) == "concept"):
        concept, _, _ = path.name.partition("-")
        examples = [file for file in files if re.fullmatch(rf"{concept}-\d+", file.name)]
        try:
            relearn(Concept.load(path), images=examples).save(path)
        except BrgpuError as error:
            log.warning("A meaning that was chosen on the page is dropped. %s", error)
            path.unlink()
