"""Grouping copies, and filtering by date and by path, in catalogues of made-up photos."""

from functools import partial

import numpy as np
import torch

import brgpu
from benchmarks.harness import Row
from brgpu.images.perceptual import HASH_BYTES
from brgpu.retrieval.store import catalogue
from brgpu.retrieval.store import folder as store
from brgpu.retrieval.store.records import Picture, Record

_CELLS = slice(8, 72)  # of a hash's bytes
_SIGNS = slice(72, HASH_BYTES)
_DIM = 8


def _altered(hashes, signs, rng):
    """Hashes with up to that many signs flipped, and some cells a grey level brighter."""
    hashes = hashes.copy()
    rows = np.arange(len(hashes))
    counts = rng.integers(0, signs + 1, len(hashes))
    for flip in range(signs):
        bits = rng.integers(0, 192, len(hashes))
        hashes[rows, _SIGNS.start + bits // 8] ^= ((flip < counts) << bits % 8).astype(np.uint8)
    hashes[:, _CELLS] += rng.random((len(hashes), 64), np.float32) < 0.2
    return hashes


def _lookalikes(hashes, rng):
    """Other photos of the same views: something else stands in the middle of each."""
    hashes = _altered(hashes, 40, rng)
    cells = hashes[:, _CELLS].reshape(-1, 8, 8)
    cells[:, 3:5, 2:6] = rng.integers(20, 230, (len(hashes), 2, 4))
    return hashes


def _hashes(count, one_view):
    """Of `count` photos. The last tenth are copies of the first tenth, in order.

    The second tenth look like the first. With `one_view` all look alike, as from a fixed camera.
    """
    rng = np.random.default_rng(0)
    tenth = count // 10
    hashes = rng.integers(0, 256, (count, HASH_BYTES), np.uint8)
    hashes[:, _CELLS] = rng.integers(20, 230, (count, 64), np.uint8)
    hashes[tenth : 2 * tenth] = _lookalikes(hashes[:tenth], rng)
    if one_view:
        hashes = _lookalikes(hashes[[0] * count], rng)
    hashes[-tenth:] = _altered(hashes[:tenth], 6, rng)  # as 99% of half-size copies of VOC's photos
    return hashes


def _path(number):
    return f"/photos/archive/{number // 200:04}/IMG_{number:07}.jpg"


def _index(folder, hashes):
    """An index of files that do not exist. The middle half of them have dates."""
    count = len(hashes)
    rng = np.random.default_rng(0)
    dates = np.datetime64("2015-01-01", "s") + rng.integers(0, 10 * 365 * 86_400, count)
    taken = np.full(count, None)
    taken[count // 4 : -count // 4] = dates.astype(str)[count // 4 : -count // 4].tolist()
    keys = rng.integers(0, 256, (count, 16), np.uint8)
    store.create(folder, _DIM, None)
    with store.writing(folder) as writer:
        writer.meta["has_encoder"] = True
        writer.catalogue.put(
            Record(n, 1, _path(n).encode(), 10**6, 0, keys[n].tobytes(), False, n, taken[n])
            for n in range(count)
        )
        writer.catalogue.put_pictures(
            Picture(n, width=4000, height=3000, hash=hashes[n].tobytes()) for n in range(count)
        )
        writer.vectors.append(torch.randn(count, _DIM))
        writer.commit()
    return folder


def _multi_hash(hashes):
    """The pairs with similar signs: only the first step of the job, and from memory."""
    import faiss

    signs = np.ascontiguousarray(hashes[:, _SIGNS])
    index = faiss.IndexBinaryMultiHash(192, 8, 24)
    index.add(signs)
    return index.range_search(signs, 45)


def _read_catalogue(folder, count):
    with catalogue.transaction(folder) as source:
        return source.picture_table(range(count))


def _grouping(folder, count, device, kind, peer_name, peer):
    tenth = count // 10

    def accuracy(groups, _):
        pairs = [[hit.id for hit in group] for group in groups]
        found = sum(pair == [pair[0], pair[0] + count - tenth] for pair in pairs)
        return f"{found / tenth:.2%} of the copies, and {len(pairs) - found} other groups"

    return Row(
        f"`duplicates` among {count:,} photos{kind}",
        lambda: brgpu.Index.open(folder, device=device).duplicates(),
        peer_name,
        peer,
        accuracy,
        (count, "photos"),
    )


def _filtering(folder, count, device):
    """Each filter's first use, on an index that has just been opened, and a later one."""
    weights = torch.ones(_DIM)
    paths = [_path(number) for number in range(0, count, 10)]
    filters = {
        "a summer's dates": {"taken": ("2019-06", "2019-09")},
        f"{len(paths):,} paths": {"within": paths},
        f"{len(paths):,} file names": {"within": [path.rpartition("/")[2] for path in paths]},
    }
    index = brgpu.Index.open(folder, device=device)
    for name, given in filters.items():
        yield Row(
            f"a first search of {count:,} photos by {name}",
            lambda given=given: brgpu.Index.open(folder, device=device).search(weights, **given),
            "a further one",
            lambda given=given: index.search(weights, **given),
        )


def duplicates(device, work):
    """Not run by default: it takes minutes."""
    for count in (100_000, 1_000_000):
        hashes = _hashes(count, one_view=False)
        folder = _index(work / str(count), hashes)
        peer_name = "faiss `IndexBinaryMultiHash`, candidates alone"
        yield _grouping(folder, count, device, "", peer_name, partial(_multi_hash, hashes))
    yield from _filtering(folder, count, device)
    folder = _index(work / "view", _hashes(count, one_view=True))
    reading = partial(_read_catalogue, folder, count)
    yield _grouping(folder, count, device, " of one view", "reading the catalogue alone", reading)
