"""The files that the paths of `within=` name."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from brgpu.errors import BrgpuError

_SEPARATOR = os.fsencode(os.sep)

log = logging.getLogger("brgpu")


class _Found(NamedTuple):
    """Places among the index's paths, and the given paths that lead to none."""

    places: list[int]
    lacking: list[bytes]


def find_paths(given: Sequence[bytes], held: Sequence[bytes]) -> list[int]:
    """Match paths with those of an index. A notice says how many it lacks.

    A path is taken as it is written, then from the working folder, then with the links among its
    folders followed. If no relative path is found in those ways, they are taken as the ends of
    paths, so that a table of bare file names works.

    Args:
        given: One or more paths or names.
        held: Those of the index's visible files or named vectors.

    Returns:
        Places in `held`, some perhaps more than once.

    Raises:
        BrgpuError: None is found.
    """
    wanted = list(dict.fromkeys(given))
    here = os.getcwdb()
    real_folder = cache(os.path.realpath)

    def absolute(path: bytes) -> bytes:
        return os.path.normpath(os.path.join(here, path))

    def real(path: bytes) -> bytes:
        folder, name = os.path.split(path)
        return path if b"\0" in path else os.path.join(real_folder(folder), name)

    places = []
    lacking = wanted
    for spell in (bytes, absolute, real):
        if lacking:
            found, lacking = _find_spelt(lacking, held, spell)
            places += found
    relative = [path for path in lacking if not os.path.isabs(path)]
    if relative and len(relative) == len(wanted) - sum(map(os.path.isabs, wanted)):
        found, unmatched = _find_endings(relative, held)
        places += found
        lacking = [*filter(os.path.isabs, lacking), *unmatched]
    if not places:
        raise BrgpuError(_why_none(wanted, held))
    if lacking:
        log.warning(
            "The index lacks %d of the %d paths to search within, such as %s.",
            len(lacking),
            len(wanted),
            os.fsdecode(lacking[0]),
        )
    return places


def _find_spelt(
    paths: Sequence[bytes], held: Sequence[bytes], spell: Callable[[bytes], bytes]
) -> _Found:
    """Look paths up in one spelling."""
    spelt = [spell(path) for path in paths]
    wanted = set(spelt)
    places = [place for place, path in enumerate(held) if path in wanted]
    found = {held[place] for place in places}
    lacking = [path for path, spelling in zip(paths, spelt, strict=True) if spelling not in found]
    return _Found(places, lacking)


def _find_endings(paths: Sequence[bytes], held: Sequence[bytes]) -> _Found:
    """Look for the paths that end with these, in whole names."""
    wanted = {os.path.normpath(path) for path in paths}
    names = {os.path.basename(ending) for ending in wanted}
    depths = {ending.count(_SEPARATOR) + 1 for ending in wanted}
    places = []
    found = set()
    for place, path in enumerate(held):
        if path.rpartition(_SEPARATOR)[2] in names:
            parts = path.split(_SEPARATOR)
            if endings := wanted.intersection(_SEPARATOR.join(parts[-depth:]) for depth in depths):
                places.append(place)
                found |= endings
    return _Found(places, [path for path in paths if os.path.normpath(path) not in found])


def _why_none(wanted: Sequence[bytes], held: Sequence[bytes]) -> str:
    example = os.fsdecode(wanted[0])
    if not held:
        return f"The index holds no file and no named vector, so it lacks {example}; give ids."
    if os.path.isdir(example):
        return f"{example} is a folder. within= takes files; give folders as folder=."
    problem = f"The index holds none of the {len(wanted)} paths to search within, such as {example}"
    if len(wanted) == 1:
        problem = f"The index does not hold {example}"
    name = _SEPARATOR + os.path.basename(wanted[0])
    if namesake := next((path for path in held if path.endswith(name)), None):
        return f"{problem}. It has that name in another folder: {os.fsdecode(namesake)}."
    return f"{problem}. Its own paths are like {os.fsdecode(held[0])}."
