"""The text of `Hit.key`.

A photo's is its content's key, as 32 hexadecimal digits. A frame adds `@` and its millisecond or,
if format version 1 or 2 indexed it, `+` and its number. A bare vector's is its id and a checksum.
"""

import re
import zlib
from typing import NamedTuple

from torch import Tensor

from brgpu.retrieval.store.records import Picture, Record

_OF_PICTURE = re.compile(r"([0-9a-f]{32})(?:@(-?[0-9]{1,12})|\+([0-9]{1,9}))?")
_OF_VECTOR = re.compile(r"([0-9]{1,18})(-[0-9a-f]{8})?")


class PictureKey(NamedTuple):
    """The parts of a picture's key. A photo has neither a millisecond nor a number."""

    content: bytes
    millisecond: int | None = None
    number: int | None = None

    @classmethod
    def of(cls, record: Record, picture: Picture) -> "PictureKey":
        """That of one picture in a file."""
        assert record.key
        if picture.time is None:
            return cls(record.key)
        if picture.hash is None:
            return cls(record.key, number=picture.id - record.first)
        return cls(record.key, millisecond=round(1000 * picture.time))

    @classmethod
    def parse(cls, text: str) -> "PictureKey | None":
        """The inverse of `str`, or None if the text is no such key."""
        if not (match := _OF_PICTURE.fullmatch(text)):
            return None
        millisecond, number = (None if part is None else int(part) for part in match.groups()[1:])
        return cls(bytes.fromhex(match[1]), millisecond, number)

    def __str__(self) -> str:
        if self.millisecond is not None:
            return f"{self.content.hex()}@{self.millisecond}"
        if self.number is not None:
            return f"{self.content.hex()}+{self.number}"
        return self.content.hex()


def vector_key(item: int, stored_row: Tensor) -> str:
    """The key of a bare vector, from the uint8 row that holds it."""
    return f"{item}-{zlib.crc32(stored_row.numpy().data):08x}"


def vector_id(key: str) -> int | None:
    """The id in a bare vector's key. Before format version 3 that was all of the key."""
    match = _OF_VECTOR.fullmatch(key)
    return int(match[1]) if match else None
