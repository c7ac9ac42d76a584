"""What a detector remembers of its training images, so that it is never measured on them.

An image is recognised in one of two ways:

- Exactly, by a digest of its coded picture, of its pixels, or of the pixels that an export of it
  has. Names, tags, containers and boxes do not count.
- As a copy that another program has scaled or compressed, by an 8 x 8 grey thumbnail together with
  its boxes. Frames of a fixed camera can agree in both too, so such a match must be one to one, and
  a frame that is read from a video is only ever matched exactly.
"""

import io
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from brgpu.datasets.dataset import Dataset
from brgpu.datasets.entry import Entry
from brgpu.datasets.export import reads_alike_everywhere
from brgpu.errors import BrgpuError, ImageError
from brgpu.images.decode import opened
from brgpu.images.identity import identify, pixel_digest
from brgpu.images.load import (
    ImageLike,
    Photo,
    in_background,
    is_path,
    is_still_file,
    load_image,
    longest_side,
)
from brgpu.progress import progress
from brgpu.storage.bundle import Bundle
from brgpu.storage.cache import file_digest

T = TypeVar("T")
U = TypeVar("U")

_SIDE = 8  # of a thumbnail: too coarse to show what a private photo holds
_TOLERANCE = 2.0  # grey levels: its rounding, and what scaling and JPEG at quality 60 do to a cell
_PREVIEW = longest_side(512)
_ROUGH = 16.0  # the tolerance for a preview that a JPEG decoder scaled
_DIGEST_BYTES = 16

log = logging.getLogger("brgpu")


def _is_frame(image: ImageLike) -> bool:
    return is_path(image) and not is_still_file(image)


def _is_resaved(image: ImageLike) -> bool:
    """Tell whether an export may compress the image anew."""
    if not is_still_file(image):
        return _is_frame(image)
    path = os.fspath(image)
    with opened(path) as stored:
        return stored.format != "PNG" and not reads_alike_everywhere(stored, path)


class _Digests(NamedTuple):
    """The digests of an image's coded picture, of its upright pixels, and of its export's."""

    coded: bytes
    pixels: bytes
    exported: bytes

    @classmethod
    def of(cls, image: ImageLike, upright: Image.Image) -> "_Digests":
        pixels = pixel_digest(upright)
        coded = identify(os.fspath(image)).digest if is_still_file(image) else pixels
        if not _is_resaved(image):
            return cls(coded, pixels, exported=pixels)
        export = io.BytesIO()
        upright.save(export, "JPEG", quality=95)
        return cls(coded, pixels, exported=pixel_digest(Image.open(export)))


def _thumbnail(upright: Image.Image) -> NDArray[np.float32]:
    smooth = Image.Resampling.BILINEAR  # a box filter's cells would depend on the image's size
    grey = upright.convert("L").resize((128, 128), smooth).convert("F")
    return np.array(grey.resize((_SIDE, _SIDE), smooth)).ravel()


def _each(work: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    for result in progress(in_background(work, items), "Identifying images", len(items)):
        if isinstance(result, ImageError):
            raise result
        yield result


@dataclass(frozen=True)
class _Record:
    """One training image."""

    digests: _Digests
    thumbnail: NDArray[np.uint8]
    size: list[int]
    boxes: Tensor

    @classmethod
    def of(cls, entry: Entry) -> "_Record":
        upright = load_image(entry.image).to_pil()
        thumbnail = _thumbnail(upright).round().astype(np.uint8)
        return cls(_Digests.of(entry.image, upright), thumbnail, list(entry.size), entry.boxes)

    def has_boxes_of(self, entry: Entry) -> bool:
        """Tell whether both have the same boxes, as far as rounding allows, and have any."""
        if len(self.boxes) != len(entry.boxes) or not len(self.boxes):
            return False
        size = torch.tensor(self.size).tile(2)
        other_size = torch.tensor(entry.size).tile(2)
        smaller = torch.minimum(size, other_size)
        pixels_apart = torch.cdist(
            self.boxes * (smaller / size), entry.boxes * (smaller / other_size), p=torch.inf
        )
        near = pixels_apart <= (0.5 if torch.equal(size, other_size) else 1.0)
        return bool(near.any(0).all() and near.any(1).all())


@dataclass(frozen=True)
class _Match:
    """What one image has in common with the training images."""

    exact: bool
    digest: bytes = b""
    similar: list[int] = field(default_factory=list)  # records that it may be a copy of


@dataclass(frozen=True)
class SeenImages:
    """Labelled images, remembered in about 180 bytes each.

    Attributes:
        records: One for each distinct image.
        sampled_files: All that a detector of brgpu 0.2 holds: for up to 200 of its files, the size
            and the first 12 digits of the SHA-256.
    """

    records: list[_Record] = field(default_factory=list, repr=False)
    sampled_files: frozenset[tuple[int, str]] = field(default=frozenset(), repr=False)

    @classmethod
    def of(cls, data: Dataset) -> "SeenImages":
        """Read and remember every labelled image of `data`."""
        return cls() | cls(list(_each(_Record.of, data.entries)))

    def __or__(self, other: "SeenImages") -> "SeenImages":
        by_pixels = {record.digests.pixels: record for record in self.records + other.records}
        return SeenImages(list(by_pixels.values()), self.sampled_files | other.sampled_files)

    @property
    def is_sample(self) -> bool:
        """Whether there may be more images than it knows. A sample has over 100 files."""
        return len(self.sampled_files) > 100

    @cached_property
    def _known(self) -> set[bytes]:
        return {digest for record in self.records for digest in record.digests}

    @cached_property
    def _thumbnails(self) -> NDArray[np.uint8]:
        return np.array([r.thumbnail for r in self.records], np.uint8).reshape(-1, _SIDE**2)

    @cached_property
    def _sampled_sizes(self) -> set[int]:
        return {size for size, _ in self.sampled_files}

    def _is_sampled(self, image: ImageLike) -> bool:
        if not self.sampled_files or not is_still_file(image):
            return False
        size = os.path.getsize(image)
        return size in self._sampled_sizes and (size, file_digest(image)[:12]) in self.sampled_files

    def _alike(self, upright: Image.Image, tolerance: float) -> list[int]:
        """Return the records whose thumbnail is the image's, within `tolerance` in every cell."""
        rows = np.arange(len(self.records))
        for cell, value in enumerate(_thumbnail(upright)):
            rows = rows[abs(self._thumbnails[rows, cell] - value) <= tolerance]
            if not len(rows):
                break
        return rows.tolist()

    def _compare(self, image: ImageLike, preview: Photo | None = None) -> _Match:
        preview = preview or load_image(image, _PREVIEW)
        if not self._alike(preview.to_pil(), _ROUGH):  # which spares most images a full decoding
            return _Match(exact=False)
        upright = load_image(image).to_pil()
        digests = _Digests.of(image, upright)
        similar = [] if _is_frame(image) else self._alike(upright, _TOLERANCE)
        return _Match(not self._known.isdisjoint(digests), digests.pixels, similar)

    def holds(self, image: ImageLike, preview: Photo | None = None) -> bool:
        """Tell whether `image` is exactly one of them. A bad file raises `ImageError`.

        `preview` is the image at any size, if it has been loaded already.
        """
        return self._compare(image, preview).exact

    def _match(self, entry: Entry) -> _Match:
        sampled = self._is_sampled(entry.image)
        if sampled or not self.records:
            return _Match(exact=sampled)
        match = self._compare(entry.image)
        similar = [row for row in match.similar if self.records[row].has_boxes_of(entry)]
        return replace(match, similar=similar)

    def recognise(self, data: Dataset, classes: Sequence[str]) -> list[bool]:
        """Tell which images of `data` are among them. They have only the boxes of `classes`."""
        entries = [entry.keep([name in classes for name in entry.names]) for entry in data.entries]
        matches = list(_each(self._match, entries))
        # A copy counts only if it fits one record, and no other image fits that record.
        inexact = {match.digest: match for match in matches if not match.exact}
        claims = Counter(row for match in inexact.values() for row in match.similar)
        return [m.exact or (len(m.similar) == 1 and claims[m.similar[0]] == 1) for m in matches]

    def leave_out(self, data: Dataset, classes: Sequence[str], advice: str) -> Dataset:
        """Return `data` without these images. If too little is left, the error gives `advice`."""
        seen = self.recognise(data, classes)
        if not any(seen):
            return data
        rest = data.subset(row for row, flag in enumerate(seen) if not flag)
        if not len(rest):
            raise BrgpuError(f"All {len(data)} images to measure on are training images. {advice}")
        if not any(rest.counts().get(name) for name in classes):
            raise BrgpuError(
                f"Of the {len(data)} images to measure on, {sum(seen)} are training images, and "
                f"the others have no box. {advice}"
            )
        log.warning(
            "Left out %d of %d images to measure on: they are training images.",
            sum(seen),
            len(data),
        )
        if self.is_sample:
            log.warning("This older detector knows only a sample of those; train it again.")
        return rest

    def bundle(self) -> Bundle:
        """Return its records. The detector stores the sampled files."""
        digests = b"".join(digest for record in self.records for digest in record.digests)
        tensors = {
            "digests": torch.tensor(np.frombuffer(digests, np.uint8)),
            "thumbnails": torch.from_numpy(self._thumbnails),
            "sizes": torch.tensor([record.size for record in self.records], dtype=torch.int32),
            "counts": torch.tensor([len(r.boxes) for r in self.records], dtype=torch.int32),
            "boxes": torch.cat([torch.empty(0, 4), *(record.boxes for record in self.records)]),
        }
        return Bundle({}, tensors)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> "SeenImages":
        """Restore it."""
        tensors = bundle.to(torch.device("cpu")).tensors
        if not len(tensors["counts"]):
            return cls()
        digests = tensors["digests"].numpy().view(f"V{_DIGEST_BYTES}").reshape(-1, 3).tolist()
        records = map(
            _Record,
            map(_Digests._make, digests),
            tensors["thumbnails"].numpy(),
            tensors["sizes"].tolist(),
            tensors["boxes"].split(tensors["counts"].tolist()),
        )
        return cls(list(records))
