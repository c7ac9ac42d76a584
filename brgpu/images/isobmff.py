"""The boxes of HEIC, AVIF and JPEG 2000 files (ISO/IEC 14496-12, 23008-12 and 15444-1)."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple


class Box(NamedTuple):
    """A box's four-letter type, and its content."""

    kind: bytes
    body: bytes


class _Extent(NamedTuple):
    in_meta: bool  # whether the offset counts from the `idat` box, and not the file's start
    offset: int
    length: int


@dataclass(frozen=True)
class Item:
    """An image, a tile, a grid of tiles or a plane of transparency."""

    properties: list[Box]
    data: bytes


class _Fields(io.BytesIO):
    """The fields of a box that starts with a version and flags."""

    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        self.version = self.number(1)
        self.flags = self.number(3)

    def number(self, size: int) -> int:
        """Read the next field, an unsigned number of `size` bytes."""
        data = self.read(size)
        if len(data) < size:
            raise OSError("its header is damaged")
        return int.from_bytes(data)


def _boxes(file: IO[bytes], only: bytes | None = None) -> Iterator[Box]:
    while len(header := file.read(8)) == 8:
        length = int.from_bytes(header[:4]) - 8
        if header[:4] == b"\0\0\0\1":  # the size follows in 64 bits
            length = int.from_bytes(file.read(8)) - 16
        if length < 0:  # it runs to the end of the file, as only coded data does
            return
        if only in (None, header[4:]):
            yield Box(header[4:], file.read(length))
        else:
            file.seek(length, io.SEEK_CUR)


def _children(body: bytes) -> list[Box]:
    return list(_boxes(io.BytesIO(body)))


def _top_box(file: IO[bytes], kind: bytes) -> bytes:
    file.seek(0)
    return next((box.body for box in _boxes(file, kind)), b"")


def colour_info(boxes: list[Box]) -> dict[str, object]:
    """What the `colr` boxes among `boxes` add to `Image.info`."""
    info: dict[str, object] = {}
    for body in (box.body for box in boxes if box.kind == b"colr"):
        if body.startswith(b"nclx"):
            info["cicp"] = (int.from_bytes(body[4:6]), int.from_bytes(body[6:8]))
        elif body.startswith((b"prof", b"rICC")):
            info["icc_profile"] = body[4:]
        elif body.startswith((b"\2", b"\3")):  # JPEG 2000's two methods with a profile
            info["icc_profile"] = body[3:]
    return info


def jp2_header(file: IO[bytes]) -> list[Box]:
    """The boxes that describe a JPEG 2000 image. A bare code stream has none."""
    return _children(_top_box(file, b"jp2h"))


class Heif:
    """The primary image of a HEIC or AVIF file. Thumbnails, depth and gain maps are not in it.

    A file is made of numbered items. Its `meta` box says which is the primary one (`pitm`), and
    gives their properties (`iprp`), their references to each other (`iref`) and where their bytes
    are (`iloc`).
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._meta = dict(_children(_top_box(file, b"meta")[4:]))
        self._properties = self._read_properties() if b"iprp" in self._meta else {}
        self._references = self._read_references() if b"iref" in self._meta else {}
        self._primary = int.from_bytes(self._meta.get(b"pitm", b"")[4:])

    def _read_properties(self) -> dict[int, list[Box]]:
        boxes = _children(self._meta[b"iprp"])
        listed = _children(dict(boxes)[b"ipco"])
        properties = {}
        for fields in (_Fields(box.body) for box in boxes if box.kind == b"ipma"):
            size = 2 if fields.flags & 1 else 1
            flag_bit = 1 << (8 * size - 1)  # marks a property as essential; the rest is its place
            for _ in range(fields.number(4)):
                item = fields.number(4 if fields.version else 2)
                places = [fields.number(size) % flag_bit for _ in range(fields.number(1))]
                properties[item] = [listed[place - 1] for place in places if place]
        return properties

    def _read_references(self) -> dict[tuple[bytes, int], list[int]]:
        fields = _Fields(self._meta[b"iref"])
        size = 4 if fields.version else 2
        references = {}
        for kind, body in _boxes(fields):
            targets = [body[at : at + size] for at in range(size + 2, len(body), size)]
            references[kind, int.from_bytes(body[:size])] = list(map(int.from_bytes, targets))
        return references

    def _read_locations(self) -> dict[int, list[_Extent]]:
        fields = _Fields(self._meta[b"iloc"])
        offset_size, length_size = divmod(fields.number(1), 16)
        base_size, index_size = divmod(fields.number(1), 16)
        id_size = 4 if fields.version == 2 else 2
        locations: dict[int, list[_Extent]] = {}
        for _ in range(fields.number(id_size)):
            extents = locations.setdefault(fields.number(id_size), [])
            in_meta = fields.version > 0 and fields.number(2) & 15 == 1
            fields.number(2)  # the data reference
            base = fields.number(base_size)
            for _ in range(fields.number(2)):
                fields.number(index_size if fields.version else 0)
                offset = base + fields.number(offset_size)
                extents.append(_Extent(in_meta, offset, fields.number(length_size)))
        return locations

    def _with_tiles(self, item: int) -> list[int]:
        """An item and all that it is derived from. A crop of a grid of tiles has three levels."""
        items = [item]
        expanded = set()
        for derived in items:  # grows as it is read
            if derived not in expanded:
                expanded.add(derived)
                items += self._references.get((b"dimg", derived), [])
        return items

    def _is_transparency(self, item: int) -> bool:
        role = dict(self._properties.get(item, [])).get(b"auxC", b"")
        is_alpha = role.rstrip(b"\0").endswith((b":alpha", b":auxid:1"))
        return is_alpha and self._primary in self._references.get((b"auxl", item), [])

    def _read(self, extent: _Extent) -> bytes:
        source = io.BytesIO(self._meta[b"idat"]) if extent.in_meta else self._file
        source.seek(extent.offset)
        data = source.read(extent.length or -1)
        if len(data) < extent.length:
            raise OSError("image file is truncated")
        return data

    def colour_info(self) -> dict[str, object]:
        """The colour space of the primary image, or else of its tiles, for `Image.info`."""
        described = (self._properties.get(item, []) for item in self._with_tiles(self._primary))
        return next(filter(None, map(colour_info, described)), {})

    def items(self) -> list[Item]:
        """The coded parts of the primary image. A file with only a sequence has none."""
        if self._primary not in self._properties:
            return []
        locations = self._read_locations()
        planes = [self._primary, *filter(self._is_transparency, self._properties)]
        return [
            Item(self._properties.get(item, []), b"".join(map(self._read, locations.get(item, []))))
            for plane in planes
            for item in self._with_tiles(plane)
        ]
