"""Leaving out the copies of better hits."""

from collections.abc import Callable, Sequence

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray

from brgpu.images.grouping import Numbers
from brgpu.images.perceptual import have_similar_signs
from brgpu.images.video import SAMPLING_STEP
from brgpu.kernels.inner import inner
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.items import Items
from brgpu.retrieval.search.copies import (
    BARE_COSINE,
    SAME_LENGTH,
    Pictures,
    Videos,
    read_missing_hashes,
)
from brgpu.retrieval.search.duplicates import duplicate_groups
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store.catalogue import Table

#: From n and m hits to (n, m) flags that say which are alike.
Alike = Callable[[Sequence[Hit], Sequence[Hit]], NDArray[np.bool_]]

#: From this many hits on, comparing all pairs takes longer than grouping them.
MANY = 4096

_BLOCK = 256


def fold(hits: Sequence[Hit], alike: Alike, marked: Sequence[Hit]) -> list[Hit]:
    """The hits that are like neither a better one that was kept, nor one of the `marked`."""
    kept = list(marked)
    for first in range(0, len(hits), _BLOCK):
        block = hits[first : first + _BLOCK]
        is_new = alike(block, kept).sum(1) == 0
        within = alike(block, block)
        for i, hit in enumerate(block):
            if is_new[i]:
                kept.append(hit)
                is_new[i + 1 :] &= ~within[i, i + 1 :]
    return kept[len(marked) :]


def fold_by_groups(
    hits: Sequence[Hit], alike: Alike, marked: Sequence[Hit], snapshot: Snapshot
) -> list[Hit]:
    """`fold` for `fold=True` and many hits: it compares only within the groups of copies."""
    photos = [hit for hit in (*marked, *hits) if hit.time is None]
    groups = duplicate_groups(snapshot, snapshot.items.rows([hit.id for hit in photos]).unique())
    group_of = {hit.id: group[0].id for group in groups for hit in group}
    firsts: dict[int, Hit] = {}
    for hit in photos:
        firsts.setdefault(group_of.get(hit.id, hit.id), hit)
    frames = fold([hit for hit in hits if hit.time is not None], alike, marked)
    kept = {*firsts.values(), *frames}
    return [hit for hit in hits if hit in kept]


def comparison(snapshot: Snapshot, choice: bool | float) -> Alike:
    """The test that `fold=` asks for: True is that of `copies.py`, and a number is a cosine."""
    if choice is not True:
        return _by_cosine(snapshot, choice)
    if not snapshot.store.meta["has_encoder"]:
        return _by_cosine(snapshot, BARE_COSINE)
    return _Copies(snapshot.items)


def _by_cosine(snapshot: Snapshot, least: float) -> Alike:
    def alike(a: Sequence[Hit], b: Sequence[Hit]) -> NDArray[np.bool_]:
        x, y = (F.normalize(snapshot.vectors([hit.id for hit in hits]), dim=1) for hits in (a, b))
        return (inner(x, y) >= least).cpu().numpy()

    return alike


class _Copies:
    """Says which hits are copies: as pictures, or as one moment in two copies of a video."""

    def __init__(self, items: Items) -> None:
        self._items = items
        self._tables: dict[range, Table] = {}
        self._hashed: set[range] = set()

    def _read(self, ranges: Sequence[range]) -> Table:
        """The pictures in these ranges of ids, one range after another, as they are stored."""
        with self._items.catalogue() as source:
            new = set(ranges) - self._tables.keys()
            self._tables |= {ids: source.picture_table(ids) for ids in new}
        return _joined([self._tables[ids] for ids in ranges])

    def _read_hashed(self, ranges: Sequence[range]) -> Table:
        """The same, with any missing hashes made from the files, once."""
        if new := sorted(set(ranges) - self._hashed, key=lambda ids: ids.start):
            table = self._read(new)
            read_missing_hashes(table, self._items)
            ends = np.cumsum([len(ids) for ids in new])
            self._tables |= zip(new, np.split(table, ends[:-1]), strict=True)
            self._hashed.update(new)
        return _joined([self._tables[ids] for ids in ranges])

    def __call__(self, a: Sequence[Hit], b: Sequence[Hit]) -> NDArray[np.bool_]:
        if not (a and b):
            return np.zeros((len(a), len(b)), bool)
        table = self._read_hashed([range(hit.id, hit.id + 1) for hit in (*a, *b)])
        pictures = Pictures(table)
        signs = pictures.hashes.signs
        _, contents = np.unique(table["key"], return_inverse=True)
        same_content = contents[: len(a), None] == contents[len(a) :]
        is_similar = have_similar_signs(signs[: len(a)], signs[len(a) :])
        rows, columns = np.nonzero(same_content | is_similar)
        copies = np.zeros((len(a), len(b)), bool)
        copies[rows, columns] = np.isfinite(pictures.distance(rows, len(a) + columns))

        times = table["time"]
        if np.isnan(times[: len(a)]).all():
            return copies
        same_time = np.abs(times[: len(a), None] - times[len(a) :]) <= SAMPLING_STEP / 2
        rows, columns = np.nonzero(same_time & ~same_content & ~copies)
        copies[rows, columns] = self._in_copies_of_a_video(table, rows, len(a) + columns)
        return copies

    def _in_copies_of_a_video(self, frames: Table, a: Numbers, b: Numbers) -> NDArray[np.bool_]:
        """Whether the video of each frame `a[i]` was converted to or from that of `b[i]`."""
        are_copies = np.zeros(len(a), bool)
        if not len(a):
            return are_copies
        videos = [range(first, first + n) for first, n in frames[["first", "count"]].tolist()]
        lengths = self._read([ids[-1:] for ids in videos])["stop"]
        compared = np.flatnonzero(np.abs(lengths[a] - lengths[b]) <= SAME_LENGTH)
        if len(compared):
            ends = np.concatenate([a[compared], b[compared]])
            _, one_each, numbers = np.unique(
                frames["first"][ends], return_index=True, return_inverse=True
            )
            whole = Videos(self._read_hashed([videos[frame] for frame in ends[one_each]]))
            are_copies[compared] = np.isfinite(whole.distance(*np.split(numbers, 2)))
        return are_copies


def _joined(tables: Sequence[Table]) -> Table:
    """`np.concatenate`, which would spend most of its time on comparing the tables' columns."""
    return np.frombuffer(bytearray().join(table.tobytes() for table in tables), tables[0].dtype)
