"""What counts as a copy, for `fold=True` and for `Index.duplicates` alike.

Each class takes rows of `Catalogue.picture_table`, and numbers its items from 0 in their order.
"""

import logging
import os

import numpy as np
import torch
from numpy.typing import NDArray

from brgpu.errors import ImageError
from brgpu.images.grouping import (
    NO_MOMENT,
    Comparison,
    Distances,
    Numbers,
    are_two_moments,
    differing_signs,
)
from brgpu.images.identity import load_identified
from brgpu.images.load import in_background, load_image, longest_side
from brgpu.images.perceptual import Hashes, may_be_trimmed, perceptual_hash
from brgpu.progress import progress
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.items import Items
from brgpu.retrieval.store.catalogue import Table

#: Bare vectors have no pixels to compare, so they are copies from this cosine up.
BARE_COSINE = 0.98
#: Seconds by which the lengths of a video's copies may differ.
SAME_LENGTH = 0.5

_PROBES = 12  # frames of each kind by which a video is compared with another
_MOST_UNMATCHED = 2  # of those
_SIGN_NOISE = 8  # signs in which the frames of a still view differ
_MOVING = 3  # a video that shows this many things in turn is more than a still view

log = logging.getLogger("brgpu")


class Pictures:
    """Compares photos and video frames.

    Two are copies if they have one key, or if their hashes differ only by a light edit that their
    sizes allow. But those that were taken apart never are, however alike a burst or a fixed camera
    made them: two frames of one video, and pictures with two dates.
    """

    def __init__(self, table: Table) -> None:
        self.hashes = Hashes(table["hash"].tobytes())
        self._table = table
        self._sizes = np.stack([table["width"], table["height"]], 1).astype(np.int64)
        self._moments = table["taken"].astype(np.int64)

    def distance(self, a: Numbers, b: Numbers) -> Distances:
        """How far each picture `a[i]` is from `b[i]`: infinite if they are not copies."""
        table = self._table
        same_content = table["key"][a] == table["key"][b]
        are_apart = same_content | are_two_moments(self._moments[a], self._moments[b])
        distances = np.full(len(a), np.inf, np.float32)
        distances[same_content & (self._places(a) == self._places(b))] = 0
        compared = np.flatnonzero(table["hashed"][a] & table["hashed"][b] & ~are_apart)
        a = a[compared]
        b = b[compared]
        trimmed = may_be_trimmed(self._sizes[a], self._sizes[b])
        distances[compared] = self.hashes.distance(a, b, trimmed)
        return distances

    def _places(self, pictures: Numbers) -> Numbers:
        """The numbers of pictures within their files."""
        return self._table["id"][pictures] - self._table["first"][pictures]

    @property
    def comparison(self) -> Comparison:
        """All that grouping them needs."""
        return Comparison([self.hashes.signs], self.distance, self._moments)


class Videos:
    """Compares whole videos.

    Two are copies if they are equally long, and show the same at the same times. That is tested on
    frames at even steps, and also on frames at which something changes, so that one visitor tells
    a fixed camera's clip from an empty one. Their dates count only where the view is still, because
    programs that convert a video often give it a new date.

    Args:
        frames: All those of each video in turn.
    """

    def __init__(self, frames: Table) -> None:
        is_first = frames["id"] == frames["first"]
        self._frames = frames
        self._hashes = Hashes(frames["hash"].tobytes())
        self._firsts = np.flatnonzero(is_first)
        self._lasts = self._firsts + frames["count"][self._firsts] - 1
        self._lengths = frames["stop"][self._lasts]
        # One clock, on which each video begins well after the one before it has ended.
        self._period = 4 * float(np.abs(frames["time"]).max(initial=0) + SAME_LENGTH)
        clock = frames["time"] + self._period * (is_first.cumsum() - 1)
        self._midpoints = (clock[:-1] + clock[1:]) / 2
        self._motion = self._measure_motion()

        steps = (np.arange(_PROBES) + 0.5) / _PROBES
        videos = np.arange(len(self._firsts))
        self._even = self._nearest(videos[:, None], self._lengths[:, None] * steps)
        changes = self._find_changes()
        bounds = changes.searchsorted(np.append(self._firsts, len(frames)))
        change_counts = np.diff(bounds)
        self._changes = changes[bounds[:-1, None] + (change_counts[:, None] * steps).astype(int)]

        dates = frames["taken"][self._firsts].astype(np.int64)
        self._moments = np.where(change_counts < _MOVING, dates, NO_MOMENT)

    def _measure_motion(self) -> Numbers:
        """The signs in which each frame differs from the more similar of its neighbours, if any."""
        signs = self._hashes.signs
        from_previous = differing_signs(signs, np.roll(signs, 1, axis=0)).astype(np.int64)
        to_next = np.roll(from_previous, -1)
        from_previous[self._firsts] = to_next[self._firsts]
        to_next[self._lasts] = from_previous[self._lasts]
        motion = np.minimum(from_previous, to_next)
        motion[self._firsts[self._firsts == self._lasts]] = 0
        return motion

    def _find_changes(self) -> Numbers:
        """The first frame of each video, and the frames that are no copy of the one before."""
        frames = np.arange(len(self._frames))
        is_change = np.isinf(self._hashes.distance(frames - 1, frames))
        is_change[self._firsts] = True
        return frames[is_change]

    def _nearest(self, videos: Numbers, times: NDArray[np.float64]) -> Numbers:
        """The frame of each video that is nearest to each time."""
        frames = self._midpoints.searchsorted(times + self._period * videos)
        return frames.clip(self._firsts[videos], self._lasts[videos])

    def _show_the_same(self, ours: Numbers, theirs: Numbers) -> NDArray[np.bool_]:
        """Compare frames that may have been sampled an instant apart.

        That looks like a trim, whatever their sizes. Where things move fast, it is enough that
        theirs is far more like ours than the frames before and after ours are.
        """
        signs = self._hashes.signs
        differing = differing_signs(signs[ours], signs[theirs]).astype(np.int64)
        is_match = 2 * differing + _SIGN_NOISE <= self._motion[ours]
        is_match[~is_match] = np.isfinite(self._hashes.distance(ours[~is_match], theirs[~is_match]))
        return is_match & self._frames["hashed"][ours] & self._frames["hashed"][theirs]

    def _unmatched(self, a: Numbers, b: Numbers) -> Numbers:
        """How many probes of one kind, at most, each video `a[i]` has that `b[i]` does not show."""
        probes = np.stack([self._even[a], self._changes[a]], 1)  # (n, 2, _PROBES)
        others = self._nearest(b[:, None, None], self._frames["time"][probes])
        pairs, places = np.unique(probes * len(self._frames) + others, return_inverse=True)
        is_match = self._show_the_same(*np.divmod(pairs, len(self._frames)))
        return (~is_match[places.reshape(probes.shape)]).sum(2).max(1)

    def distance(self, a: Numbers, b: Numbers) -> Distances:
        """How far each video `a[i]` is from `b[i]`: infinite if they are not copies."""
        same_length = np.abs(self._lengths[a] - self._lengths[b]) <= SAME_LENGTH
        are_apart = are_two_moments(self._moments[a], self._moments[b])
        compared = np.flatnonzero(same_length & ~are_apart)
        a = a[compared]
        b = b[compared]
        unmatched = np.maximum(self._unmatched(a, b), self._unmatched(b, a))
        distances = np.full(len(same_length), np.inf, np.float32)
        distances[compared] = np.where(unmatched <= _MOST_UNMATCHED, unmatched, np.inf)
        return distances

    @property
    def comparison(self) -> Comparison:
        """All that grouping them needs."""
        views = [self._hashes.signs[frames] for frames in self._even.T]
        return Comparison(views, self.distance, self._moments, cost=4 * _PROBES)


def _read_picture(hit: Hit) -> dict[str, object]:
    """The columns that format versions 1 and 2 lack."""
    fit = longest_side(224)
    if hit.time is None:
        photo, identity = load_identified(os.fspath(hit), fit)
        date = {"taken": identity.taken}
    else:
        photo = load_image(hit, fit)
        date = {}
    width, height = photo.size
    described = {"width": width, "height": height, "hash": perceptual_hash(photo.to_pil())}
    return described | date | {"hashed": True}


def read_missing_hashes(table: Table, items: Items) -> None:
    """Complete the rows that an earlier format stored without a hash, by reading their files."""
    lacking = np.flatnonzero(~table["hashed"])
    if not len(lacking):
        return
    hits = items.hits(items.store.rows(torch.from_numpy(table["id"][lacking])), dead=True)
    results = progress(in_background(_read_picture, hits), "Reading pictures", len(hits))
    errors = []
    for row, result in zip(lacking, results, strict=True):
        if isinstance(result, ImageError):
            errors.append(result)
            continue
        for column, value in result.items():
            table[column][row] = value
    if errors:
        log.warning(
            "An earlier release indexed %d pictures that cannot be read now, so only their exact "
            "copies are known. %s",
            len(errors),
            errors[0],
        )
