"""Opening PNG files, whatever metadata they hold.

Pillow refuses a PNG with a text or profile of over 1 MB, or with a bad checksum in a comment, and
it decodes every pixel to reach metadata that follows them. So it is given only the chunks that
make the image, and the metadata is read here.
"""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from brgpu.images.pillow import PngImagePlugin

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_IMAGE_HEADERS = (b"IHDR", b"PLTE", b"tRNS", b"acTL", b"fcTL")
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_METADATA = (b"iCCP", b"cICP", b"sRGB", b"gAMA", b"cHRM", b"eXIf", *_TEXTS)
_KEYWORDS = ("comment", "Creation Time", "Raw profile type exif", "XML:com.adobe.xmp")
_MOST_BYTES = 2**25  # of one chunk's metadata, so that a small file cannot fill the memory


class _Chunk(NamedTuple):
    kind: bytes
    start: int  # the offset of its length field
    end: int  # the offset just past its checksum


class _Spliced(io.RawIOBase):
    """Reads as `head`, followed by `file` from `start` to `end`."""

    def __init__(self, head: bytes, file: IO[bytes], start: int, end: int) -> None:
        self._head = head
        self._file = file
        self._shift = start - len(head)
        self._length = end - self._shift
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._length if size < 0 else min(self._position + size, self._length)
        data = self._head[self._position : end]
        left = end - self._position - len(data)
        if left > 0:
            self._file.seek(self._position + len(data) + self._shift)
            data += self._file.read(left)
        self._position += len(data)
        return data


def _chunks(file: IO[bytes]) -> Iterator[_Chunk]:
    start = file.seek(len(SIGNATURE))
    while len(header := file.read(8)) == 8:
        kind = header[4:]
        if kind == b"IEND" or not kind.isalpha():
            return
        end = start + 12 + int.from_bytes(header[:4])
        yield _Chunk(kind, start, end)
        start = file.seek(end)


def _read(file: IO[bytes], start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(min(end - start, _MOST_BYTES))


def _inflate(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, _MOST_BYTES)


def _text(kind: bytes, body: bytes) -> dict[str, object]:
    name, _, value = body.partition(b"\0")
    keyword = name.decode("latin-1")
    if keyword not in _KEYWORDS:
        return {}
    if kind == b"zTXt":
        value = _inflate(value[1:])
    elif kind == b"iTXt":
        _language, _translation, text = value[2:].split(b"\0", 2)
        is_compressed = value[0]
        value = _inflate(text) if is_compressed else text
    return {"xmp": value} if keyword.endswith("xmp") else {keyword: value.decode("latin-1")}


def _metadata(kind: bytes, body: bytes) -> dict[str, object]:
    """What a chunk adds to `Image.info`, under Pillow's names."""
    match kind:
        case b"iCCP":
            return {"icc_profile": _inflate(body.partition(b"\0")[2][1:])}
        case b"cICP":
            return {"cicp": struct.unpack_from("BB", body)}
        case b"sRGB":
            return {"srgb": 0}
        case b"gAMA":
            return {"gamma": int.from_bytes(body) / 1e5}
        case b"cHRM":
            return {"chromaticity": tuple(value / 1e5 for value in struct.unpack(">8I", body))}
        case b"eXIf":
            return {"exif": body}
    return _text(kind, body)


def open_png(file: IO[bytes]) -> PngImagePlugin.PngImageFile:
    """The first image of a PNG file, with all its metadata read and no pixel decoded yet."""
    head = SIGNATURE
    pixels: list[_Chunk] = []
    info: dict[str, object] = {}
    for chunk in _chunks(file):
        if chunk.kind == b"IDAT":
            pixels.append(chunk)
        elif chunk.kind in _IMAGE_HEADERS and not pixels:
            head += _read(file, chunk.start, chunk.end)
        elif chunk.kind in _METADATA:
            with suppress(zlib.error, struct.error, ValueError):  # viewers ignore a broken one
                info |= _metadata(chunk.kind, _read(file, chunk.start + 8, chunk.end - 4))
    if not pixels:
        raise OSError("image file is truncated before its pixels")
    spliced = _Spliced(head, file, pixels[0].start, pixels[-1].end)
    image = PngImagePlugin.PngImageFile(spliced)  # type: ignore[arg-type]
    image.info.update(info.items())
    return image
