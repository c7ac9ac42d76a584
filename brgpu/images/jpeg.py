"""The coded image inside a JPEG file (ITU-T T.81, annex B), apart from its metadata."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_HUFFMAN_TABLES = 0xC4
_END_OF_IMAGE = 0xD9
_START_OF_SCAN = 0xDA
_QUANTISATION_TABLES = 0xDB
_RESTART_INTERVAL = 0xDD
_FRAMES = frozenset(range(0xC0, 0xD0)) - {_HUFFMAN_TABLES, 0xC8, 0xCC}
# Within a scan, FF 00 is a data byte, FF D0 to FF D7 are restarts, and FF FF is padding.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_IS_MARKER = np.array([bool(_MARKER.match(bytes([0xFF, code]))) for code in range(256)])
_BLOCK = 2**18  # bytes searched at a time, which stay in the processor's cache


@dataclass(frozen=True)
class Scan:
    """One pass over the image, with all that is needed to decode it."""

    frame: bytes  #: the frame's type, then its header
    tables: bytes  #: the tables in force, in an order that does not depend on the file's
    header: bytes
    data: memoryview


@dataclass(frozen=True)
class CodedImage:
    """The scans of a file's first image, and whether its end marker follows them."""

    scans: list[Scan]
    ended: bool


def _scan_end(content: bytes, start: int) -> int:
    """Where the next marker is, or the file's length. This is `_MARKER.search`, but faster."""
    values = np.frombuffer(content, np.uint8)
    for first in range(start, len(values), _BLOCK):
        block = values[first : first + _BLOCK + 1]
        escapes = np.flatnonzero(block[:-1] == 0xFF)
        markers = escapes[_IS_MARKER[block[escapes + 1]]]
        if len(markers):
            return first + int(markers[0])
    return len(content)


def _split_tables(marker: int, body: bytes) -> Iterator[tuple[tuple[int, int], bytes]]:
    """Each table of a segment, under its slot. Programs group the same tables differently."""
    while body:
        if marker == _HUFFMAN_TABLES:
            slot = body[0]
            length = 17 + sum(body[1:17])
        else:
            slot = body[0] & 15
            length = 129 if body[0] >> 4 else 65
        yield (marker, slot), body[:length]
        body = body[length:]


def read_coded_image(content: bytes) -> CodedImage:
    """Find the scans in a JPEG file's bytes, without decoding them."""
    scans: list[Scan] = []
    tables: dict[tuple[int, int], bytes] = {}
    frame = b""
    position = 2
    while found := _MARKER.search(content, position):
        marker = found[0][1]
        if marker == _END_OF_IMAGE:
            return CodedImage(scans, ended=True)
        start = found.end()
        position = start + int.from_bytes(content[start : start + 2])
        if position > len(content):
            break
        body = content[start + 2 : position]
        if marker in _FRAMES:
            frame = bytes([marker]) + body
        elif marker in (_HUFFMAN_TABLES, _QUANTISATION_TABLES):
            tables.update(_split_tables(marker, body))
        elif marker == _RESTART_INTERVAL:
            tables[marker, 0] = body if any(body) else b""
        elif marker == _START_OF_SCAN:
            end = _scan_end(content, position)
            while end > position and content[end - 1] == 0xFF:
                end -= 1
            in_force = b"".join(tables[slot] for slot in sorted(tables))
            scans.append(Scan(frame, in_force, body, memoryview(content)[position:end]))
            position = end
    return CodedImage(scans, ended=False)
