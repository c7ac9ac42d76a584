"""Listing the groups of copies in a whole collection."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from brgpu.images.grouping import NO_MOMENT, Comparison, Distances, Numbers, choose_leaders, link
from brgpu.kernels.inner import inner
from brgpu.progress import progress
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.items import Items
from brgpu.retrieval.search.copies import (
    BARE_COSINE,
    SAME_LENGTH,
    Pictures,
    Videos,
    read_missing_hashes,
)
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store.catalogue import Table, spread_ranges
from brgpu.retrieval.store.checks import is_gone

_SIGNS = 192
_BLOCK = 2**21  # numbers of vectors that are read at a time


class _Members(NamedTuple):
    """Items' ids, in the order that they have within their groups, and a number for each group."""

    ids: Numbers
    groups: Numbers


def duplicate_groups(snapshot: Snapshot, among: Tensor | None) -> list[Hits]:
    """Group the files, or bare vectors, that are copies of each other.

    Args:
        snapshot: The index.
        among: The rows that take part, in order, or None for all. Hidden ones never do. A video
            takes part as a whole if any of its frames does.

    Returns:
        The groups of two or more, by the id of their first hit. That is the likeliest original, and
        each of the others is a copy of it. A video is one hit: its middle frame, spanning it all.
    """
    cascade = snapshot.cascade
    rows = cascade.visible() if among is None else cascade.shown(among.to(snapshot.device))
    if len(rows) < 2:
        return []
    items = snapshot.items
    ids = items.store.ids.of(rows.cpu()).numpy()
    if items.store.meta["has_encoder"]:
        groups = _groups_of_files(items, ids)
    else:
        comparison = _compare_vectors(snapshot, rows)
        leaders = choose_leaders(comparison, link(comparison), np.arange(len(ids)))
        groups = _as_hits(items, _Members(ids, leaders))
    return sorted(groups, key=lambda group: group[0].id)


def _groups_of_files(items: Items, ids: Numbers) -> list[Hits]:
    with items.catalogue() as source:
        table = source.picture_table(range(items.store.next_id))
    firsts = np.unique(table["first"][np.isin(table["id"], ids)])
    places = table["id"].searchsorted(firsts)
    is_video = ~np.isnan(table["time"][places])
    photos = _photo_members(items, table.take(places[~is_video]))
    videos = _video_members(items, table, places[is_video])
    spanned = [Hits(_spanning_video(hit, table) for hit in g) for g in _as_hits(items, videos)]
    return _as_hits(items, photos) + spanned


def _photo_members(items: Items, photos: Table) -> _Members:
    read_missing_hashes(photos, items)
    photos = photos.take(_originals_first(photos))
    originals, contents = _distinct_contents(photos)
    comparison = Pictures(photos.take(originals)).comparison
    kept, groups = _group_files(items, photos["first"], contents, comparison)
    return _Members(photos["id"][kept], groups)


def _video_members(items: Items, table: Table, places: Numbers) -> _Members:
    """Group the videos whose first frames are at these places in the table."""
    lengths = table["stop"][places + table["count"][places] - 1]
    places = places[_has_a_match(lengths)]
    videos = table.take(places)
    read_missing_hashes(videos, items)  # for their sizes
    order = _originals_first(videos)
    videos = videos.take(order)
    originals, contents = _distinct_contents(videos)
    frames = table.take(spread_ranges(places[order[originals]], videos["count"][originals]))
    read_missing_hashes(frames, items)
    kept, groups = _group_files(items, videos["first"], contents, Videos(frames).comparison)
    return _Members(videos["first"][kept] + videos["count"][kept] // 2, groups)


def _has_a_match(lengths: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Whether another video is as long as each."""
    ordered = np.sort(lengths)
    shorter = ordered.searchsorted(lengths - SAME_LENGTH, "left")
    not_longer = ordered.searchsorted(lengths + SAME_LENGTH, "right")
    return not_longer - shorter > 1


def _spanning_video(hit: Hit, table: Table) -> Hit:
    assert hit.origin
    last = table[table["id"].searchsorted(hit.origin.record.ids[-1])]
    return replace(hit, span=(0.0, float(last["stop"])))


def _originals_first(files: Table) -> Numbers:
    """Order files by more pixels, a date, more bytes, greater age, a shorter path, a lower id."""
    pixels = files["width"].astype(np.int64) * files["height"]
    is_undated = np.isnat(files["taken"])
    return np.lexsort([files["path_length"], files["mtime"], -files["size"], is_undated, -pixels])


def _distinct_contents(files: Table) -> tuple[Numbers, Numbers]:
    """The place of the first file with each key, in order, and each file's number among those."""
    _, firsts, keys = np.unique(files["key"], return_index=True, return_inverse=True)
    originals = np.sort(firsts)
    return originals, originals.searchsorted(firsts)[keys]


def _group_files(
    items: Items, firsts: Numbers, contents: Numbers, comparison: Comparison
) -> tuple[Numbers, Numbers]:
    """Group files by their contents.

    Args:
        items: The index's.
        firsts: The first id of each file, the likeliest originals first.
        contents: Each file's item in `comparison`.

    Returns:
        The places of the files that may be in groups, in the order for those, and their groups.
    """
    linked = link(comparison)
    chains = linked[contents]
    kept = np.flatnonzero(np.bincount(chains)[chains] > 1)
    kept = kept[_are_listed(items, firsts[kept], chains[kept])]
    kept = kept[contents[kept].argsort(kind="stable")]
    leaders = choose_leaders(comparison, linked, np.unique(contents[kept]))
    return kept, leaders[contents[kept]]


def _are_listed(items: Items, firsts: Numbers, chains: Numbers) -> NDArray[np.bool_]:
    """Which files to list. One that is gone must not pass for the original of one that is left.

    Where all the linked files are gone, as with a drive that is not mounted, they all are listed.
    """
    if not len(firsts):
        return np.zeros(0, bool)
    with items.catalogue() as source:
        files = source.paths()
    is_visible = np.isin(firsts, files["first"])  # a later commit may have hidden some
    paths = files["path"][files["first"].searchsorted(firsts[is_visible])]
    is_there = is_visible.copy()
    is_there[is_visible] = [not is_gone(path) for path in progress(paths, "Checking files")]
    return is_there | (is_visible & ~np.isin(chains, chains[is_there]))


def _compare_vectors(snapshot: Snapshot, rows: Tensor) -> Comparison:
    """Bare vectors' signs are the sides of random planes that they are on."""
    vectors = snapshot.store.vectors
    step = max(1, _BLOCK // vectors.dim)
    generator = torch.Generator().manual_seed(0)
    planes = torch.randn(_SIGNS, vectors.dim, generator=generator).to(snapshot.device)
    signs = [
        np.packbits((inner(vectors.read(block), planes) > 0).cpu().numpy(), axis=1)
        for block in progress(rows.split(step), "Reading vectors")
    ]

    def distance(a: Numbers, b: Numbers) -> Distances:
        cosines = np.empty(len(a), np.float32)
        for start in range(0, len(a), step):
            block = slice(start, start + step)
            x, y = (vectors.read(rows[torch.from_numpy(side[block])]) for side in (a, b))
            cosines[block] = F.cosine_similarity(x, y, eps=1e-30).cpu().numpy()
        return np.where(cosines >= BARE_COSINE, 1 - cosines, np.float32(np.inf))

    undated = np.full(len(rows), NO_MOMENT)
    return Comparison([np.concatenate(signs).view(np.uint64)], distance, undated)


def _as_hits(items: Items, members: _Members) -> list[Hits]:
    """The groups of two or more."""
    shared = np.flatnonzero(np.bincount(members.groups)[members.groups] > 1)
    shared = shared[members.groups[shared].argsort(kind="stable")]
    hits = items.hits(items.store.rows(torch.from_numpy(members.ids[shared])), dead=True)
    starts = np.flatnonzero(np.diff(members.groups[shared], prepend=-1)).tolist()
    return [Hits(hits[start:stop]) for start, stop in pairwise([*starts, len(hits)])]
