"""The coded image inside a JPEG file (ITU-T T.81, annex B), apart from its metadata."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from brgpu.images.pillow import JpegImagePlugin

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
_PROGRESSIVE = (0xC2, 0xCA)
_END = bytes([0xFF, _END_OF_IMAGE])
# Arbitrary data after each restart marker, since a decoder may be waiting for any of them.
_NOISE = b"".join(bytes(range(97, 255, 3)) + bytes([0xFF, 0xD0 + n]) for n in range(8))
_LEAST_SHARE = 0.95
# Fields of `Scan.frame` and `Scan.header`.
_FRAME_COMPONENTS = slice(7, None, 3)
_FRAME_SAMPLING = slice(8, None, 3)  # the low four bits are a component's vertical factor
_SCAN_COMPONENTS = slice(1, -3, 2)
_SCAN_FREQUENCIES = slice(-3, -1)  # the first and the last


@dataclass(frozen=True)
class Scan:
    """One pass over the image, with all that is needed to decode it.

    Attributes:
        frame: The frame's marker, followed by its header.
        tables: The tables in force, in an order that does not depend on the file's.
        header: The scan's header.
        data: The entropy-coded data.
        end: The offset in the file just past the data.
    """

    frame: bytes
    tables: bytes
    header: bytes
    data: memoryview
    end: int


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
            if content[end - 1] == 0xFF:  # padding before the marker
                end = position + len(content[position:end].rstrip(b"\xff"))
            in_force = b"".join(tables[slot] for slot in sorted(tables))
            scans.append(Scan(frame, in_force, body, memoryview(content)[position:end], end))
            position = end
    return CodedImage(scans, ended=False)


def _missing_coefficients(scans: list[Scan], frame: bytes) -> set[tuple[int, int]]:
    """The (component, frequency) pairs of which no scan has given even the first bits."""
    missing = set(product(frame[_FRAME_COMPONENTS], range(64)))
    for scan in scans:
        first, last = scan.header[_SCAN_FREQUENCIES] if frame[0] in _PROGRESSIVE else (0, 63)
        missing -= set(product(scan.header[_SCAN_COMPONENTS], range(first, last + 1)))
    return missing


def _block_means(content: bytes) -> NDArray[np.uint8]:
    """Decode at an eighth of the size, where each pixel is the mean of one block."""
    with JpegImagePlugin.JpegImageFile(io.BytesIO(content)) as image:
        image.draft(None, (1, 1))
        return np.atleast_3d(np.asarray(image))


def _share_held(content: bytes, scans: list[Scan]) -> float:
    """The share of the picture that a file without an end marker holds.

    A progressive file holds it all once every frequency has been sent, as later scans only add
    precision. Otherwise the data ends at the first block that changes when noise follows it.
    """
    if not scans:
        return 0
    frame = scans[0].frame
    if _missing_coefficients(scans, frame):
        return 0
    if not _missing_coefficients(scans[:-1], frame):
        return 1
    changed = (_block_means(content + _END) != _block_means(content + _NOISE + _END)).any(2)
    if not changed.any():
        return 1
    height, width = changed.shape
    # Rows of blocks are coded this many at once.
    step = max(sampling & 15 for sampling in frame[_FRAME_SAMPLING])
    top = int(changed.any(1).argmax()) // step * step
    left = int(changed[top : top + step].any(0).argmax())
    return (top + min(step, height - top) * left / width) / height


def with_end(content: bytes) -> bytes:
    """A JPEG file's bytes, with the end marker added if it is missing.

    Raises:
        OSError: The file holds under 95% of its picture.
    """
    if content.endswith(_END) or read_coded_image(content).ended:
        return content
    content = content.rstrip(b"\0\xff")  # an interrupted copy may be filled up with either
    scans = read_coded_image(content).scans
    content = content[: scans[-1].end] if scans else content
    share = _share_held(content, scans)
    if share < _LEAST_SHARE:
        held = f": it holds {int(share * 100)}% of its rows" if share else ""
        raise OSError(f"image file is truncated{held}")
    return content + _END
