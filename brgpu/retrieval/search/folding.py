"""Leaving out the copies of better hits."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray

from brgpu.errors import ImageError
from brgpu.images.load import in_background, load_image, longest_side
from brgpu.images.perceptual import are_copies, perceptual_hash
from brgpu.kernels.inner import inner
from brgpu.retrieval.hits import Hit
from brgpu.retrieval.search.snapshot import Snapshot

#: From n and m hits to (n, m) flags that say which are alike.
Alike = Callable[[Sequence[Hit], Sequence[Hit]], NDArray[np.bool_]]

_BLOCK = 256
_BARE_COSINE = 0.98  # bare vectors have no pixels to compare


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


def comparison(snapshot: Snapshot, choice: bool | float) -> Alike:
    """The test that `fold=` asks for: True compares perceptual hashes, and a number is a cosine."""
    if choice is not True:
        return _by_cosine(snapshot, choice)
    if not snapshot.store.meta["has_encoder"]:
        return _by_cosine(snapshot, _BARE_COSINE)
    return _Copies(snapshot)


def _by_cosine(snapshot: Snapshot, least: float) -> Alike:
    def alike(a: Sequence[Hit], b: Sequence[Hit]) -> NDArray[np.bool_]:
        x, y = (F.normalize(snapshot.vectors([hit.id for hit in hits]), dim=1) for hits in (a, b))
        return (inner(x, y) >= least).cpu().numpy()

    return alike


def _hash_of_file(hit: Hit) -> bytes | None:
    with suppress(ImageError):
        return perceptual_hash(load_image(hit, longest_side(224)).to_pil())
    return None


class _Copies:
    """Says which hits are copies. Where an earlier format stored no hash, the file is read."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._hashes: dict[str, bytes] = {}  # by key; empty for a file that cannot be read

    def _look_up(self, hits: Sequence[Hit]) -> list[bytes]:
        new = {hit.key: hit for hit in hits if hit.key not in self._hashes}
        with self._snapshot.items.catalogue() as source:
            self._hashes |= {key: source.picture(hit.id).hash or b"" for key, hit in new.items()}
        lacking = [hit for key, hit in new.items() if not self._hashes[key]]
        for hit, made in zip(lacking, in_background(_hash_of_file, lacking), strict=True):
            self._hashes[hit.key] = made if isinstance(made, bytes) else b""
        return [self._hashes[hit.key] for hit in hits]

    def __call__(self, a: Sequence[Hit], b: Sequence[Hit]) -> NDArray[np.bool_]:
        hashes_a = self._look_up(a)
        hashes_b = self._look_up(b)
        known = np.ix_([*map(bool, hashes_a)], [*map(bool, hashes_b)])
        copies = np.zeros((len(a), len(b)), bool)
        copies[known] = are_copies([*filter(None, hashes_a)], [*filter(None, hashes_b)])
        for i, j in zip(*copies.nonzero(), strict=True):
            copies[i, j] = not _are_two_moments(a[i], b[j])
        return copies | np.equal.outer(_keys(a), _keys(b))


def _keys(hits: Sequence[Hit]) -> NDArray[np.str_]:
    return np.array([hit.key for hit in hits], str)


def _are_two_moments(a: Hit, b: Hit) -> bool:
    """Whether pictures that look alike were taken apart, as in a burst or by a fixed camera."""
    if a.content == b.content:
        return a.time != b.time
    dates = [hit.origin and hit.origin.record.taken for hit in (a, b)]
    return all(dates) and dates[0] != dates[1]
