"""A perceptual hash, which tells the copies of a picture from pictures that only look like it.

A hash has three parts: the colour of each quarter of the picture, the brightness of 8 x 8 cells,
and the signs of 192 cosine coefficients, which record finer detail. The signs find candidates
quickly. To be copies, two pictures must then differ only as an edit would make them differ: by a
tone curve, by a slight trim, and by one mark at the edge. The less of an edit there is, the more
exactly they must agree. That keeps apart the slides of one template and the frames of a fixed
camera, which line up perfectly and differ in one place.

Indexes store hashes, so `perceptual_hash` must never change. The comparison may. Its constants
were chosen on edited copies of VOC 2007 train, and on drawn slides, pages and camera frames.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from brgpu.images.grouping import (
    MOST_SIGNS,
    NO_MOMENT,
    Comparison,
    Distances,
    Numbers,
    Signs,
    differing_signs,
    link,
)

_SIDE = 32  # pixels of the thumbnail that a hash is made from
_GRID = 8  # cells along a side
_BITS = 192
_HASH = np.dtype([("colour", "i1", 8), ("cells", "u1", _GRID**2), ("signs", "u8", _BITS // 64)])
#: The length of every hash.
HASH_BYTES = _HASH.itemsize

_LUMA = np.array([0.299, 0.587, 0.114])
_CENTRES = (np.arange(_SIDE) + 0.5) / _SIDE
# The window fades out the edges, where captions go and where a trim moves things most.
_COSINES = np.cos(np.pi * np.arange(3, 17)[:, None] * _CENTRES) * np.sin(np.pi * _CENTRES) / _SIDE
_FAINT = 0.02  # grey levels; a smaller coefficient counts as negative, so blank areas are stable

# Limits below `MOST_SIGNS` on the signs that may differ between copies:
_MOST_SIGNS_ALIGNED = 24  # if neither seems trimmed
_MOST_SIGNS_UNTRIMMED = 20  # if their sizes show that neither is
_MOST_SIGNS_MARKED = 14  # if one has a caption or a watermark
_ROUNDING = 0.5  # grey levels: the most that rounding adds to the median difference between cells
_MOST_SHIFTED = 50  # grey levels by which a trim may change a cell; one of 2% seldom reaches 40
_NOISE = 3  # grey levels by which a cell differs between the frames of a still view
_MOST_TRIM = 0.1  # the share of a side that a trim may take, as far as sizes can tell
_BLOCK = 2048  # pairs that are compared at a time, which then stay in the processor's cache


def _mark_places() -> NDArray[np.bool_]:
    """(6, 64): the cells that one caption or watermark may cover."""
    places = np.zeros((6, _GRID, _GRID), bool)
    top_or_left = slice(None, 2)
    bottom_or_right = slice(-2, None)
    places[0, 0] = True  # the top row
    places[1, -1] = True  # the bottom row
    for place, corner in enumerate(product((top_or_left, bottom_or_right), repeat=2), 2):
        places[place][corner] = True
    return places.reshape(6, -1)


_MARK_PLACES = _mark_places()
_UNMARKED = ~_MARK_PLACES.any(0)


def perceptual_hash(image: Image.Image) -> bytes:
    """Describe an upright RGB picture of any size and proportions in `HASH_BYTES` bytes."""
    thumbnail = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=3.0)
    pixels = np.asarray(thumbnail, np.float64)
    grey = pixels @ _LUMA
    tint = pixels[..., ::2] - grey[..., None]  # red and blue, less the brightness
    half = _SIDE // 2
    cell = _SIDE // _GRID
    colour = tint.reshape(2, half, 2, half, 2).mean((1, 3)) / 2
    cells = grey.reshape(_GRID, cell, _GRID, cell).mean((1, 3))
    detail = _COSINES @ (grey - grey.mean()) @ _COSINES.T
    return (
        colour.round().astype(np.int8).tobytes()
        + cells.round().astype(np.uint8).tobytes()
        + np.packbits(detail.ravel()[:_BITS] > _FAINT).tobytes()
    )


def _parse(hashes: Sequence[bytes]) -> NDArray[np.void]:
    return np.frombuffer(b"".join(hashes), _HASH).reshape(len(hashes))


def unchanged_share(a: bytes, b: bytes) -> float:
    """The share of two pictures' area, from 0 to 1, in which they are equally bright."""
    before, after = _parse([a, b])["cells"].astype(np.int16)
    return float((np.abs(after - before) <= _NOISE).mean())


def _tone_change(cells: NDArray[np.float32], change: NDArray[np.float32]) -> NDArray[np.float32]:
    """The part of the (n, 64) `change` to `cells` that a quadratic tone curve accounts for.

    The fit minimises absolute errors, by reweighting, so that a change in one place cannot bend it.
    """
    level = cells - cells.mean(1, keepdims=True)
    terms = np.stack([np.full_like(level, 100), level, level**2 / 255], 1)
    ridge = 10 * np.eye(3, dtype=np.float32)  # a flat picture does not determine a curve
    toned = np.zeros_like(change)
    for _ in range(4):
        weighted = terms * (_UNMARKED / np.maximum(1, np.abs(change - toned)))[:, None]
        amounts = np.linalg.solve(weighted @ terms.mT + ridge, weighted @ change[..., None])
        toned = (amounts.mT @ terms)[:, 0]
    return toned


def _edit_distance(
    a: NDArray[np.void], b: NDArray[np.void], trimmed: NDArray[np.bool_]
) -> Distances:
    """How far apart each of n pairs of hashes is: infinite, unless a light edit accounts for it.

    All amounts are in grey levels, from 0 to 255.
    """
    change = a["cells"].astype(np.float32) - b["cells"]
    cells = b["cells"] + change / 2
    toned = _tone_change(cells, change)
    errors = np.abs(change - toned)
    contrast = cells.std(1)
    tone = np.sqrt(np.square(toned[:, _UNMARKED]).mean(1))
    # A trim disturbs most cells, whereas an animal or another line of text disturbs a few.
    trim = np.maximum(0, np.median(errors[:, _UNMARKED], axis=1) - _ROUNDING)
    differing = differing_signs(a["signs"], b["signs"])
    is_light = (tone <= 4 + 1.5 * contrast) & (trim <= 0.5 + 0.2 * contrast)
    same_detail = differing <= _MOST_SIGNS_ALIGNED + 20 * trim
    # A camera that moved between two shots looks like a trim, but leaves the size as it was.
    is_aligned = (trim <= 0.3 + 0.15 * tone) & (differing <= _MOST_SIGNS_UNTRIMMED)
    same_detail &= is_aligned | trimmed

    colours = np.stack([a["colour"], b["colour"]]).astype(np.float32)
    saturation = np.minimum(np.abs(colours).max((0, 2)), contrast)  # none for a flat picture
    same_colour = np.ptp(colours, axis=0).max(1) <= 3 + 0.15 * (tone + saturation) + trim

    clipping = tone[:, None] * np.square(cells / 128 - 1)  # at black and white, a curve fits badly
    shifted = np.minimum(40 * trim, _MOST_SHIFTED)
    allowed = (2.3 + 0.2 * tone + shifted)[:, None] + clipping
    unexplained = (errors > allowed) & (np.abs(change) > allowed)
    in_one_place = ~(unexplained[:, None] & ~_MARK_PLACES).any(2).all(1)
    # Where the middle is blank, writing at the edge is the picture's content, and not a mark.
    has_middle = cells.reshape(-1, _GRID, _GRID)[:, 2:-2, 2:-2].std((1, 2)) > 2
    only_marked = in_one_place & has_middle & (differing <= _MOST_SIGNS_MARKED)
    is_edit = is_light & same_detail & same_colour & (only_marked | ~unexplained.any(1))
    return np.where(is_edit, differing + np.abs(change).mean(1), np.float32(np.inf))


def may_be_trimmed(a: Numbers, b: Numbers) -> NDArray[np.bool_]:
    """Whether the sizes of two pictures suggest that one is the other, less a little at its edges.

    It then has nearly the same size, or nearly the same proportions. One that has the very same
    size, or the same proportions at quite another size, is taken to show all of the other.

    Args:
        a, b: (n, 2) widths and heights in pixels.

    >>> sizes = np.array([[500, 375], [490, 368], [250, 188], [250, 182], [375, 500]])
    >>> may_be_trimmed(sizes[[0] * 5], sizes).tolist()
    [False, True, False, True, False]
    """
    sides = np.maximum(1, np.stack([a, b]))
    ratios = np.abs(np.log(sides[0] / sides[1]))
    rounding = 1.5 / sides.min((0, 2))  # what whole pixels can do to a ratio
    stretch = np.abs(np.log(sides[0, :, 0] * sides[1, :, 1] / (sides[0, :, 1] * sides[1, :, 0])))
    near_size = (ratios.max(1) > rounding) & (ratios.max(1) <= _MOST_TRIM)
    near_shape = (stretch > rounding) & (stretch <= _MOST_TRIM)
    return near_size | near_shape


class Hashes:
    """The hashes of n pictures, to be compared in bulk.

    Args:
        joined: Results of `perceptual_hash`, one after another.

    Attributes:
        signs: (n, 3), for `link`.
    """

    def __init__(self, joined: bytes) -> None:
        self._parts = np.frombuffer(joined, _HASH)
        self.signs: Signs = np.ascontiguousarray(self._parts["signs"])

    def distance(
        self, a: Numbers, b: Numbers, trimmed: NDArray[np.bool_] | bool = True
    ) -> Distances:
        """Compare each picture `a[i]` with `b[i]`.

        Args:
            a, b: (m,) places among the hashes. Swapping them changes nothing.
            trimmed: Whether either of a pair may be trimmed.

        Returns:
            (m,) from 0 for equal hashes, and infinite for pictures that are not copies.
        """
        trimmed = np.broadcast_to(trimmed, len(a))
        distances = np.full(len(a), np.inf, np.float32)
        differing = differing_signs(self.signs.take(a, axis=0), self.signs.take(b, axis=0))
        near = np.flatnonzero(differing <= MOST_SIGNS)
        for start in range(0, len(near), _BLOCK):
            block = near[start : start + _BLOCK]
            first = self._parts.take(a[block])
            second = self._parts.take(b[block])
            distances[block] = _edit_distance(first, second, trimmed[block])
        return distances


def are_copies(a: Sequence[bytes], b: Sequence[bytes]) -> NDArray[np.bool_]:
    """Which pictures are copies of which: resized, recompressed or lightly edited.

    Args:
        a, b: Results of `perceptual_hash`. Either may be empty.

    Returns:
        (len(a), len(b)) bool. Swapping the arguments transposes it.
    """
    hashes = Hashes(b"".join([*a, *b]))
    rows, columns = have_similar_signs(hashes.signs[: len(a)], hashes.signs[len(a) :]).nonzero()
    copies = np.zeros((len(a), len(b)), bool)
    copies[rows, columns] = np.isfinite(hashes.distance(rows, len(a) + columns))
    return copies


def have_similar_signs(a: Signs, b: Signs) -> NDArray[np.bool_]:
    """(len(a), len(b)): which pairs are worth a closer comparison."""
    is_similar = np.empty((len(a), len(b)), bool)
    step = max(1, 64 * _BLOCK // max(1, len(b)))
    for start in range(0, len(a), step):
        block = slice(start, start + step)
        is_similar[block] = differing_signs(a[block, None], b) <= MOST_SIGNS
    return is_similar


def copy_groups(hashes: Sequence[bytes]) -> list[int]:
    """Group pictures with their copies, and with the copies of those, as `link` does.

    Args:
        hashes: Results of `perceptual_hash`.

    Returns:
        A group number for each hash. Groups are numbered from 0, in order of first appearance.
    """
    row_of = {value: row for row, value in enumerate(sorted(set(hashes)))}
    distinct = Hashes(b"".join(row_of))
    undated = np.full(len(row_of), NO_MOMENT)
    groups = link(Comparison([distinct.signs], distinct.distance, undated))
    numbers: dict[int, int] = {}
    return [numbers.setdefault(groups[row_of[value]], len(numbers)) for value in hashes]
