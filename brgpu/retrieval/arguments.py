"""The types of `Index`'s arguments, and their checks."""

import os
from collections.abc import Iterable, Sequence
from datetime import date
from numbers import Integral, Number, Real
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.images.file_types import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from brgpu.images.load import ImageLike, ImagesLike, as_list
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.hits import Hit
from brgpu.storage.atomic import PathLike

#: One or many of: images, folders, hits, item ids, and (D,) vectors. An (n, D) matrix is n vectors.
ExamplesLike = ImageLike | int | Iterable[ImageLike | int]
#: A concept, words, pictures to search by, or (D,) weights. A string is always words.
Query = Concept | str | ImagesLike | Sequence[float]
#: One or many hits or item ids.
ItemsLike = Hit | int | Iterable[Hit | int] | Tensor
#: One or many values of `Hit.key`, or hits.
KeysLike = str | Hit | Iterable[str | Hit]
PathsLike = PathLike | Iterable[PathLike]
Matrix = Tensor | NDArray[np.generic] | Sequence[Sequence[float]]
#: A year, month, day or time, or the first and the last of a range, of which either may be None.
Dates = str | date | tuple[str | date | None, str | date | None]
#: One or many of: words, concepts, and pictures. A string is always words.
Unwanted = Concept | str | ImageLike | int | Iterable[Concept | str | ImageLike | int]
Media = Literal["photo", "video"]
Solver = Literal["dual", "sgd"]


class FilterOptions(TypedDict, total=False):
    """The options of `Index.search` that choose part of the collection."""

    folder: PathsLike | None
    media: Media | None
    colour: str | Iterable[str] | None
    taken: Dates | None
    within: ItemsLike | PathsLike | None


class SearchOptions(FilterOptions, total=False):
    """The options of `Index.search`, for the methods that pass them on."""

    objects: bool
    exact: bool
    fold: bool | float
    after: Hit | None


def check_options(given: Iterable[str], kind: type[FilterOptions]) -> None:
    """Refuse an option that a method does not take."""
    if unknown := [name for name in given if name not in kind.__annotations__]:
        known = ", ".join(kind.__annotations__)
        raise BrgpuError(f"There is no option {unknown[0]}= here; choose from {known}.")


def check_share(name: str, value: object) -> float:
    """`value` as a float from 0 to 1, or an error that names the argument."""
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise BrgpuError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def as_id(value: object) -> int | None:
    """`value` as an item's id, if it is a whole number of any kind."""
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None


def check_count(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, or an error that names the argument."""
    if (count := as_id(value)) is None or count < least:
        raise BrgpuError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return count


def absolute_path(name: str, value: object) -> Path:
    """`value` as an absolute path, or an error that names the argument."""
    if not isinstance(value, str | os.PathLike):
        raise BrgpuError(f"{name} must be a path, not {value!r}.")
    return Path(os.path.abspath(value))


def is_weights(query: object) -> bool:
    """Whether a query is given as numbers, and not as pictures."""
    if isinstance(query, Tensor | np.ndarray):
        return query.ndim < 3
    return isinstance(query, list | tuple) and all(isinstance(value, Number) for value in query)


def is_like_a_path(text: str) -> bool:
    """Whether a text was more likely meant as a file's name than as words or a key."""
    names_media = os.path.splitext(text)[1].lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES
    folder, separator, _ = text.rpartition(os.sep)
    names_folder = bool(separator) and os.path.isdir(folder)
    return names_media or names_folder or text.startswith(("./", "../", "/", "~/"))


def check_text(text: object) -> None:
    """Refuse an empty text, and an example or its path in the place of words."""
    if text is None:
        return
    if not isinstance(text, str) or is_like_a_path(text.strip()):
        named = f"'{text}'" if isinstance(text, str) else f"A {type(text).__name__}"
        raise BrgpuError(
            f"{named} is no text to search for; give examples as --like or positives=."
        )
    if not text.strip():
        raise BrgpuError("The text is empty.")


def as_keys(given: KeysLike) -> list[str]:
    """Keys as a list of strings."""
    keys = [key.key if isinstance(key, Hit) else key for key in as_list(given)]
    for key in keys:
        if not isinstance(key, str) or is_like_a_path(key):
            raise BrgpuError(
                f"{key!r} is no Hit.key. To get the items under a path, search with folder=."
            )
    return keys
