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

_SIDE = 32  # pixels of the thumbnail that a hash is made from
_GRID = 8  # cells along a side
_BITS = 192
_HASH = np.dtype([("colour", "i1", 8), ("cells", "u1", _GRID**2), ("signs", "u1", _BITS // 8)])
#: The length of every hash.
HASH_BYTES = _HASH.itemsize

_LUMA = np.array([0.299, 0.587, 0.114])
_CENTRES = (np.arange(_SIDE) + 0.5) / _SIDE
# The window fades out the edges, where captions go and where a trim moves things most.
_COSINES = np.cos(np.pi * np.arange(3, 17)[:, None] * _CENTRES) * np.sin(np.pi * _CENTRES) / _SIDE
_FAINT = 0.02  # grey levels; a smaller coefficient counts as negative, so blank areas are stable

# How many signs may differ between copies. Unrelated photos differ in 96, and pages of text in 80.
_MOST_SIGNS = 44
_MOST_SIGNS_ALIGNED = 24  # if neither is trimmed
_MOST_SIGNS_MARKED = 14  # if one has a caption or a watermark
_ROUNDING = 0.5  # grey levels: the most that rounding adds to the median difference between cells
_NOISE = 3  # grey levels by which a cell differs between the frames of a still view
_SORTS = 64
_NEIGHBOURS = 3  # that each hash is compared with after each sort
# The frames of a fixed camera are all candidates for each other, so `copy_groups` gives up on a
# hash that has had its share of this many comparisons in vain.
_MOST_FAILURES = 1_000_000
_BLOCK = 16_384  # pairs that are compared at a time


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


def _hamming_distance(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The Hamming distances between (..., 24) packed signs."""
    counts = np.bitwise_count(a.view(np.uint64) ^ b.view(np.uint64))
    return counts[..., 0] + counts[..., 1] + counts[..., 2]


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


def _differ_by_an_edit(a: NDArray[np.void], b: NDArray[np.void]) -> NDArray[np.bool_]:
    """Whether a light edit accounts for the difference within each of n pairs of hashes.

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
    differing_signs = _hamming_distance(a["signs"], b["signs"])
    is_light = (tone <= 4 + 1.5 * contrast) & (trim <= 0.5 + 0.2 * contrast)
    same_detail = differing_signs <= _MOST_SIGNS_ALIGNED + 20 * trim

    colours = np.stack([a["colour"], b["colour"]]).astype(np.float32)
    saturation = np.minimum(np.abs(colours).max((0, 2)), contrast)  # none for a flat picture
    same_colour = np.ptp(colours, axis=0).max(1) <= 3 + 0.15 * (tone + saturation) + trim

    clipping = tone[:, None] * np.square(cells / 128 - 1)  # at black and white, a curve fits badly
    allowed = (2.3 + 0.2 * tone + 40 * trim)[:, None] + clipping
    unexplained = (errors > allowed) & (np.abs(change) > allowed)
    in_one_place = ~(unexplained[:, None] & ~_MARK_PLACES).any(2).all(1)
    # Where the middle is blank, writing at the edge is the picture's content, and not a mark.
    has_middle = cells.reshape(-1, _GRID, _GRID)[:, 2:-2, 2:-2].std((1, 2)) > 2
    only_marked = in_one_place & has_middle & (differing_signs <= _MOST_SIGNS_MARKED)
    return is_light & same_detail & same_colour & (only_marked | ~unexplained.any(1))


def _compare_pairs(
    a: NDArray[np.void], b: NDArray[np.void], rows: NDArray[np.intp], columns: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Whether each `a[rows[i]]` is a copy of `b[columns[i]]`."""
    copies = np.empty(len(rows), bool)
    for start in range(0, len(rows), _BLOCK):
        block = slice(start, start + _BLOCK)
        copies[block] = _differ_by_an_edit(a[rows[block]], b[columns[block]])
    return copies


def are_copies(a: Sequence[bytes], b: Sequence[bytes]) -> NDArray[np.bool_]:
    """Which pictures are copies of which: resized, recompressed or lightly edited.

    Args:
        a, b: Results of `perceptual_hash`. Either may be empty.

    Returns:
        (len(a), len(b)) bool. Swapping the arguments transposes it.
    """
    first = _parse(a)
    second = _parse(b)
    copies = np.zeros((len(a), len(b)), bool)
    step = max(1, 64 * _BLOCK // max(1, len(b)))
    for start in range(0, len(a), step):
        differing_signs = _hamming_distance(
            first["signs"][start : start + step, None], second["signs"]
        )
        rows, columns = np.nonzero(differing_signs <= _MOST_SIGNS)
        rows += start
        copies[rows, columns] = _compare_pairs(first, second, rows, columns)
    return copies


def _join(groups: NDArray[np.intp], a: NDArray[np.intp], b: NDArray[np.intp]) -> None:
    """Merge the group of each `a[i]` with that of `b[i]`. A group is named by its lowest member."""
    while (groups[a] != groups[b]).any():
        ends = np.stack([groups[a], groups[b]])
        np.minimum.at(groups, ends.max(0), ends.min(0))
        while (groups != groups[groups]).any():
            groups[:] = groups[groups]


def copy_groups(hashes: Sequence[bytes]) -> list[int]:
    """Group pictures with their copies, and with the copies of those, in O(n log n) time.

    The hashes are sorted many times, each time by other signs, and neighbours are compared. Among
    very many pictures this can miss a copy that `are_copies` would find, if it is heavily edited
    or has thousands of lookalikes.

    Args:
        hashes: Results of `perceptual_hash`.

    Returns:
        A group number for each hash. Groups are numbered from 0, in order of first appearance.
    """
    row_of = {value: row for row, value in enumerate(sorted(set(hashes)))}
    parsed = _parse(list(row_of))
    signs = np.ascontiguousarray(parsed["signs"])
    bits = np.unpackbits(signs, axis=1)
    groups = np.arange(len(parsed))
    tries_left = np.full(len(parsed), max(8, _MOST_FAILURES // max(1, len(parsed))))
    generator = np.random.default_rng(0)
    for _ in range(_SORTS):
        # Sort by 64 of the signs, drawn at random, which brings similar hashes together.
        chosen = bits.take(generator.permutation(_BITS)[:64], axis=1)
        order = np.packbits(chosen, axis=1).view(">u8")[:, 0].argsort(kind="stable")
        ordered = signs[order]
        for gap in range(1, _NEIGHBOURS + 1):
            a = order[:-gap]
            b = order[gap:]
            is_candidate = _hamming_distance(ordered[:-gap], ordered[gap:]) <= _MOST_SIGNS
            is_candidate &= groups[a] != groups[b]
            is_candidate &= tries_left[a] > 0
            a = a[is_candidate]
            b = b[is_candidate]
            copies = _compare_pairs(parsed, parsed, a, b)
            tries_left[a[~copies]] -= 1
            _join(groups, a[copies], b[copies])
    numbers: dict[int, int] = {}
    return [numbers.setdefault(groups[row_of[value]], len(numbers)) for value in hashes]
