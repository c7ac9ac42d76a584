"""Grouping copies without comparing every pair.

Each item has 192 *signs*, most of which its copies share. `link` sorts the items many times, each
time by other signs, and compares neighbours. What it links can be long chains, as in a time lapse,
so `choose_leaders` then splits them into groups in which every item is a copy of the first.

Items are numbered from 0. An item may have a *moment*: a number that says when it was taken, or
`NO_MOMENT`. Items of two moments are not copies.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from brgpu.progress import progress

Numbers = NDArray[np.int64]
Distances = NDArray[np.float32]
#: (n, 3): 192 bits for each item.
Signs = NDArray[np.uint64]

#: The number that NumPy stores for "not a time".
NO_MOMENT = np.iinfo(np.int64).min
#: How many signs may differ between copies. Unrelated photos differ in 96, and pages of text in 80.
MOST_SIGNS = 44

_SORTS = 64
_NEIGHBOURS = 3  # on each side, among which an item's candidates are sought after each sort
# The frames of a fixed camera are all candidates for each other. To stay linear, each of the two
# steps may compare this many pairs in vain for each item, and this many more in all.
_SPARE_EACH = 1
_SPARE_SHARED = 1_000_000
_NO_CANDIDATE = np.iinfo(np.int64).max


class Comparison(NamedTuple):
    """How n items are compared.

    Attributes:
        views: One or more sets of their signs. Copies must be near in at least one.
        distance: From two arrays of items to how far apart each pair is. It is infinite for those
            that are not copies.
        moments: (n,).
        cost: About how many pairs of pictures `distance` looks at for one pair of items.
    """

    views: Sequence[Signs]
    distance: Callable[[Numbers, Numbers], Distances]
    moments: Numbers
    cost: int = 1

    @property
    def spare_pairs(self) -> int:
        """How many pairs a step may compare in vain."""
        return _SPARE_EACH * len(self.moments) + _SPARE_SHARED // self.cost


class _Pairs(NamedTuple):
    """Pairs of items, and the number of signs in which each pair differs."""

    a: Numbers
    b: Numbers
    differing: NDArray[np.uint8]


def differing_signs(a: Signs, b: Signs) -> NDArray[np.uint8]:
    """The Hamming distances between (..., 3) signs."""
    counts = np.bitwise_count(a ^ b)
    return counts[..., 0] + counts[..., 1] + counts[..., 2]


def are_two_moments(a: Numbers, b: Numbers) -> NDArray[np.bool_]:
    """Whether both moments of each pair are known, and differ."""
    return (a != b) & (a != NO_MOMENT) & (b != NO_MOMENT)


def _sorted_by_signs(signs: Signs, generator: np.random.Generator) -> Numbers:
    """The items in the order of some of their signs, drawn at random.

    Each bit of a sort key comes from one of the three words, after turning each by a random amount.
    The lowest bits hold the item's number, as sorting values is far quicker than `argsort`.
    """
    number_bits = np.uint64(2 ** len(signs).bit_length() - 1)
    source = generator.integers(3, size=64)
    keys = np.arange(len(signs), dtype=np.uint64)
    for word, bits in enumerate(signs.T):
        turn = int(generator.integers(1, 64))
        mask = np.packbits(source == word).view(np.uint64)[0] & ~number_bits
        keys |= (bits << turn | bits >> (64 - turn)) & mask
    keys.sort()
    return (keys & number_bits).view(np.int64)


def _neighbours(order: Numbers, signs: Signs, moments: Numbers) -> Iterator[_Pairs]:
    """The pairs that are near in `order`, and that neither their signs nor moments rule out."""
    signs = signs.take(order, axis=0)
    moments = moments[order]
    for gap in range(1, _NEIGHBOURS + 1):
        differing = differing_signs(signs[:-gap], signs[gap:])
        are_apart = are_two_moments(moments[:-gap], moments[gap:])
        places = np.flatnonzero((differing <= MOST_SIGNS) & ~are_apart)
        yield _Pairs(order[places], order[places + gap], differing[places])


class _Candidates:
    """For each item, the most similar one that it has been offered, and not yet compared with."""

    def __init__(self, count: int, spare_pairs: int) -> None:
        self._count = count
        self._best = np.full(count, _NO_CANDIDATE)  # differing signs * count + the other item
        slots = min(2 * spare_pairs, count**2) | 1
        self._compared = np.full(slots, -1)  # a hash table of pairs, which forgets on a collision

    def __len__(self) -> int:
        return int(np.count_nonzero(self._best != _NO_CANDIDATE))

    def _codes(self, a: Numbers, b: Numbers) -> Numbers:
        return np.minimum(a, b) * self._count + np.maximum(a, b)

    def offer(self, pairs: _Pairs, groups: Numbers) -> None:
        """Consider those of some pairs that are not in one group already."""
        codes = self._codes(pairs.a, pairs.b)
        is_new = self._compared[codes % len(self._compared)] != codes
        places = np.flatnonzero(is_new & (groups[pairs.a] != groups[pairs.b]))
        a = pairs.a[places]
        b = pairs.b[places]
        ranks = pairs.differing[places].astype(np.int64) * self._count
        np.minimum.at(self._best, a, ranks + b)
        np.minimum.at(self._best, b, ranks + a)

    def take(self) -> tuple[Numbers, Numbers]:
        """Give up the pairs to compare, each once."""
        items = np.flatnonzero(self._best != _NO_CANDIDATE)
        codes = np.sort(self._codes(items, self._best[items] % self._count))
        codes = codes[np.diff(codes, prepend=-1) > 0]
        self._best[items] = _NO_CANDIDATE
        self._compared[codes % len(self._compared)] = codes
        return np.divmod(codes, self._count)


def _join(groups: Numbers, a: Numbers, b: Numbers) -> None:
    """Merge the group of each `a[i]` with that of `b[i]`. A group is named by its lowest member."""
    while (groups[a] != groups[b]).any():
        ends = np.stack([groups[a], groups[b]])
        np.minimum.at(groups, ends.max(0), ends.min(0))
        while (groups != groups[groups]).any():
            groups[:] = groups[groups]


def link(comparison: Comparison) -> Numbers:
    """Group items with their copies, and with the copies of those, in O(n log n) time.

    After each sort, every item is compared with its most similar new candidate. When too many of
    those prove not to be copies, candidates are gathered over several sorts first. So among very
    many items this can miss a copy that is heavily edited, or has thousands of lookalikes.

    Returns:
        (n,) the lowest number in each item's group. The same input always gives the same groups.
    """
    moments = comparison.moments
    groups = np.arange(len(moments))
    if len(groups) < 2:
        return groups
    candidates = _Candidates(len(groups), comparison.spare_pairs)
    generator = np.random.default_rng(0)
    failures = 0
    for sort in progress(range(1, _SORTS + 1), "Looking for copies"):
        signs = comparison.views[sort % len(comparison.views)]
        order = _sorted_by_signs(signs, generator)
        if sort == 1:  # copies that kept their date meet here, however many lookalikes they have
            order = order[moments[order].argsort(kind="stable")]
        for pairs in _neighbours(order, signs, moments):
            candidates.offer(pairs, groups)
        affordable = comparison.spare_pairs * sort // _SORTS - failures
        if sort == _SORTS or len(candidates) <= affordable:
            a, b = candidates.take()
            are_copies = np.isfinite(comparison.distance(a, b))
            failures += int(np.count_nonzero(~are_copies))
            _join(groups, a[are_copies], b[are_copies])
    return groups


def choose_leaders(comparison: Comparison, linked: Numbers, items: Numbers) -> Numbers:
    """Split linked groups, so that every item is a copy of its group's lowest, which leads it.

    In each round, the lowest item of each linked group that has no leader yet becomes one. It takes
    the higher items that are its copies, unless they are as near to the leader that they have. No
    group gets two moments. What is left of a chain when the spare pairs run out stays ungrouped.

    Args:
        comparison: As for `link`.
        linked: (n,) from `link`.
        items: Those that take part, in rising order.

    Returns:
        (n,) each item's leader. One that is in no group leads itself.
    """
    count = len(linked)
    leaders = np.arange(count)
    nearest = np.full(count, np.inf, np.float32)
    pairs_left = len(items) + comparison.spare_pairs
    while len(items) and pairs_left > 0:
        _, chains = np.unique(linked[items], return_inverse=True)
        is_unled = np.isinf(nearest[items])
        new_leaders = np.full(len(items), count)  # of each chain
        np.minimum.at(new_leaders, chains[is_unled], items[is_unled])
        follows = items > new_leaders[chains]
        offered = new_leaders[chains[follows]]
        items = items[follows]
        pairs_left -= len(items)
        distances = comparison.distance(offered, items)
        taken = np.flatnonzero(distances < nearest[items])
        taken = taken[distances[taken].argsort(kind="stable")]
        taken = taken[_share_a_moment(offered[taken], items[taken], comparison.moments)]
        leaders[items[taken]] = offered[taken]
        nearest[items[taken]] = distances[taken]
    return leaders


def _share_a_moment(leaders: Numbers, items: Numbers, moments: Numbers) -> NDArray[np.bool_]:
    """Which items fit their leader's moment or, if it has none, the first among its items."""
    _, groups = np.unique(leaders, return_inverse=True)
    known = np.where(moments[leaders] == NO_MOMENT, moments[items], moments[leaders])
    dated = np.flatnonzero(known != NO_MOMENT)
    dated_groups, firsts = np.unique(groups[dated], return_index=True)
    of_group = np.full(len(items), NO_MOMENT)
    of_group[dated_groups] = known[dated[firsts]]
    return ~are_two_moments(of_group[groups], moments[items])
