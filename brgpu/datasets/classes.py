"""Class names: their order, and telling when two spellings name one class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import SupportsInt

from brgpu.errors import BrgpuError

_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_ACCENTS = re.compile("[\u0300-\u036f]")
_LONE_LETTER = re.compile(r"(?<![^\W\d_])[^\W\d_](?![^\W\d_])")


def tidy(name: str) -> str:
    r"""Return a name with plain single spaces, no invisible marks, and accents in one form.

    >>> tidy(" cream\u00a0 cheese\u200b")
    'cream cheese'
    """
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", name).split()))


def class_name(value: object, where: str) -> str:
    """Return the tidy name that a value in an annotation file stands for."""
    name = tidy(str(value)) if isinstance(value, str | int) else ""
    if not name:
        raise BrgpuError(f"{where}: a class has no name.")
    return name.encode(errors="replace").decode()


def _without_case(name: str) -> str:
    return tidy(name).lower()


def _without_accents(name: str) -> str:
    return _ACCENTS.sub("", unicodedata.normalize("NFKD", _without_case(name)))


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def merge_spellings(counts: Counter[str]) -> dict[str, str]:
    """Map the rarer spellings of a dataset's classes to the commonest, where only case differs.

    A dataset that tells single letters apart by their case does so on purpose, and is left alone.

    >>> merge_spellings(Counter({"Cat": 1, "cat": 5, "dog": 2}))
    {'Cat': 'cat'}
    >>> merge_spellings(Counter({"A": 1, "a": 5}))
    {}
    """
    merged: dict[str, str] = {}
    for spellings in _grouped(counts, _without_case).values():
        if len(spellings) > 1 and _differ_in_lone_letters(spellings):
            return {}
        commonest = max(spellings, key=lambda name: (counts[name], name))
        merged |= {name: commonest for name in spellings if name != commonest}
    return merged


def _differ_in_lone_letters(spellings: list[str]) -> bool:
    """Tell "letter a" and "letter A" from "T-shirt" and "t-shirt", which are one word."""
    words = [re.sub("[-']", "", name) for name in spellings]
    letters = {tuple(_LONE_LETTER.findall(name)) for name in words}
    the_rest = {_LONE_LETTER.sub("", name) for name in words}
    return len(letters) > 1 and len(the_rest) == 1


def match_names(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Pair `names` with the `known` classes, one to one, and leave out those without a partner.

    Equal names pair first, then those that differ in spaces, in case, and in accents. A pair is
    made only where there is no other choice, so classes that either side tells apart stay apart.

    >>> match_names(["Cafe", "a", "A"], ["café", "a"])
    {'a': 'a', 'Cafe': 'café'}
    """
    unpaired = list(dict.fromkeys(names))
    free = list(dict.fromkeys(known))
    pairs: dict[str, str] = {}
    for key in (str, tidy, _without_case, _without_accents):
        partners = _grouped(free, key)
        for spelling, group in _grouped(unpaired, key).items():
            if len(group) == len(partners[spelling]) == 1:
                pairs[group[0]] = partners[spelling][0]
        taken = set(pairs.values())
        unpaired = [name for name in unpaired if name not in pairs]
        free = [name for name in free if name not in taken]
    return pairs


def sorted_classes(names: Iterable[str]) -> list[str]:
    """Return each name once, sorted: as numbers, if they all are."""
    unique = set(names)
    return sorted(unique, key=int if all(map(str.isdecimal, unique)) else None)


def known_name(name: str, classes: Sequence[str], where: str | None = None) -> str:
    """Return the one of `classes` that `name` spells, or raise an error that starts at `where`."""
    if name in classes:
        return name
    if matched := match_names([str(name)], classes):
        return matched[str(name)]
    opening = f"{where}: unknown" if where else "Unknown"
    raise BrgpuError(f"{opening} class '{name}'; the dataset has {', '.join(classes)}.")


def label_name(label: str | SupportsInt, classes: Sequence[str] | None, where: str) -> str:
    """Return the class that a name, or a place in `classes` from 0, stands for."""
    if not isinstance(label, str):
        number = int(label)
        label = classes[number] if classes and 0 <= number < len(classes) else str(number)
    return class_name(label, where) if classes is None else str(known_name(label, classes, where))
