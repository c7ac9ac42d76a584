"""The stretch of time that `taken=` names.

Dates are compared as a clock and a calendar on the spot would show them. Most cameras record no
time zone, so none is ever applied.
"""

import re
from contextlib import suppress
from datetime import date
from numbers import Integral
from typing import NamedTuple

import numpy as np

from brgpu.errors import BrgpuError

_DATE = re.compile(
    r"""(\d{4}) (?:[-/:](\d\d?) (?:[-/:](\d\d?)
    (?:[T ](\d\d?) (?::(\d\d) (?::(\d\d) (?:\.\d+)? )?)? (?:Z|[-+]\d\d(?::?\d\d)?)? )?)?)?""",
    re.VERBOSE | re.ASCII,
)
_BEFORE_PARTS = ("", "-", "-", "T", ":", ":")  # in ISO 8601
_FORMS = '"2019", "2019-06", "2019-06-30" or "2019-06-30 18:45"'


class Period(NamedTuple):
    """The seconds from `start` up to, but without, `stop`."""

    start: np.datetime64
    stop: np.datetime64


_ALWAYS = Period(np.datetime64("0000-01-01", "s"), np.datetime64("10000-01-01", "s"))


def parse_period(taken: object) -> Period:
    """Read the value of `taken=`.

    Args:
        taken: A year, month, day, hour, minute or second: as text, a `date`, a `datetime`, a
            `numpy.datetime64` or, for a year, a number. Or the first and the last of a range, of
            which either may be None.

    Returns:
        From the start of the first to the end of the last.

    >>> [str(moment) for moment in parse_period(("2019-06", "2019-09"))]
    ['2019-06-01T00:00:00', '2019-10-01T00:00:00']
    """
    if not isinstance(taken, tuple | list):
        return _whole(taken)
    if len(taken) != 2:
        raise BrgpuError(f"taken= takes one date, or the first and the last, not {taken!r}.")
    first, last = (_ALWAYS if end is None else _whole(end) for end in taken)
    if first.start >= last.stop:
        raise BrgpuError(f"The dates taken run backwards: {taken[0]} is later than {taken[1]}.")
    return Period(first.start, last.stop)


def _whole(value: object) -> Period:
    """All of the year, month, day, hour, minute or second that a value names."""
    is_date = isinstance(value, str | date | np.datetime64 | Integral)
    if not (is_date and (found := _DATE.fullmatch(str(value).strip()))):
        raise BrgpuError(f"A date taken is written as {_FORMS}, not as {value!r}.")
    parts = zip(_BEFORE_PARTS, found.groups(), strict=True)
    text = "".join(before + part.zfill(2) for before, part in parts if part)
    with suppress(ValueError):
        start = np.datetime64(text)  # its unit is that of the last part
        return Period(start.astype("M8[s]"), (start + 1).astype("M8[s]"))
    raise BrgpuError(f"There is no such date as {value}; write the year, the month, then the day.")
