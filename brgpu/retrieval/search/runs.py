"""Runs of matching frames: each time that the thing appears in a video is one hit.

Along a shot, a query's scores rise and fall. A peak is a visit of its own if, on both sides, the
scores drop well below it before they reach a higher frame. Otherwise it is the shoulder of that
higher peak. The *run* of a frame is the stretch round it in which they do not drop that far.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

import torch

from brgpu.retrieval.hits import Hit
from brgpu.retrieval.search.scorer import Ordering
from brgpu.retrieval.search.snapshot import Snapshot
from brgpu.retrieval.store.records import Picture

# A run ends where the score has dropped by the greatest of three amounts:
_OF_SHOT = 0.5  # this share of the way down to the shot's lowest score,
_OF_COLLECTION = 0.25  # this share of the way down to the collection's median,
_OF_CHANCE = 0.5  # and this many times |w| |x| / sqrt(D), the usual size of <w, x> by chance.

#: From a frame's time to whether a mark covers it.
Covered = Callable[[float], bool]


class Shot:
    """The frames of one shot, grouped by the peak that each belongs to.

    Args:
        frames, scores: In order of time.
        median: That of the collection's scores.
        least_drop: A smaller drop in score is noise.
    """

    def __init__(
        self, frames: Sequence[Picture], scores: Sequence[float], median: float, least_drop: float
    ) -> None:
        self._frames = frames
        self._scores = scores
        self._lowest = min(scores)
        self._median = median
        self._least_drop = least_drop
        self._peaks: dict[int, int] = {}  # from each frame's place in the shot to its peak's
        self._in_visit: set[int] = set()  # the places in the runs of peaks, and not on shoulders
        for place in sorted(range(len(scores)), key=lambda place: -scores[place]):
            if place not in self._peaks:
                self._claim(place)

    def _floor(self, place: int) -> float:
        """The score below which a frame's run ends."""
        score = self._scores[place]
        drops = (_OF_SHOT * (score - self._lowest), _OF_COLLECTION * (score - self._median))
        return score - max(*drops, self._least_drop)

    def _extend(self, place: int, joins: Callable[[int], bool]) -> range:
        """The places round a frame that stay above its floor, for as long as each `joins`."""
        floor = self._floor(place)
        first = last = place
        while first > 0 and self._scores[first - 1] >= floor and joins(first - 1):
            first -= 1
        while last + 1 < len(self._scores) and self._scores[last + 1] >= floor and joins(last + 1):
            last += 1
        return range(first, last + 1)

    def _claim(self, place: int) -> None:
        """Give a peak to the run of the best frame that has none."""
        run = self._extend(place, lambda other: other not in self._peaks)
        neighbours = [other for other in (run.start - 1, run.stop) if other in self._peaks]
        higher = max(neighbours, key=self._scores.__getitem__, default=None)
        self._peaks |= dict.fromkeys(run, place if higher is None else self._peaks[higher])
        if higher is None:
            self._in_visit.update(run)

    def peak(self, item: int) -> int:
        """The id of the peak that a frame belongs to."""
        return self._frames[self._peaks[item - self._frames[0].id]].id

    def leaders(self, allowed: Container[int] | None) -> Iterable[int]:
        """For each peak, the id of the best frame that belongs to it and is `allowed`."""
        best: dict[int, int] = {}
        for place in sorted(self._peaks, key=lambda place: (-self._scores[place], place)):
            if allowed is None or self._frames[place].id in allowed:
                best.setdefault(self._peaks[place], self._frames[place].id)
        return best.values()

    def span(self, item: int, covered: Covered) -> tuple[float, float]:
        """The seconds at which a frame's run starts and ends.

        It stops short of marked frames, and never crosses the border of a visit: a mark on the
        empty scene must not cover what appears in it.
        """
        place = item - self._frames[0].id

        def joins(other: int) -> bool:
            same_visit = self._visit(other) == self._visit(place)
            return same_visit and not covered(self._frames[other].time or 0.0)

        run = self._extend(place, joins)
        return self._boundary(run.start), self._boundary(run.stop)

    def _visit(self, place: int) -> int | None:
        return self._peaks[place] if place in self._in_visit else None

    def _boundary(self, place: int) -> float:
        """The time between a frame and the one before it."""
        if place == 0:
            return self._frames[0].start or 0.0
        if place == len(self._frames):
            return self._frames[-1].stop or 0.0
        return round(sum(frame.time or 0.0 for frame in self._frames[place - 1 : place + 1]) / 2, 6)


class Runs:
    """The runs of one query, found shot by shot as its hits call for them."""

    def __init__(self, snapshot: Snapshot, ordering: Ordering) -> None:
        self._snapshot = snapshot
        self._ordering = ordering
        self._shots: dict[int, Shot] = {}  # by the id of each of their frames

    def _load(self, hits: Sequence[Hit]) -> None:
        """Score the whole shots of these frames."""
        shots: list[list[Picture]] = []
        listed = set(self._shots)
        with self._snapshot.items.catalogue() as source:
            for hit in hits:
                if hit.origin and hit.id not in listed:
                    ids = source.shot(hit.origin.record, source.picture(hit.id))
                    shots.append(source.pictures(ids))
                    listed.update(ids)
        if not shots:
            return
        snapshot = self._snapshot
        weights = self._ordering.guide
        rows = snapshot.items.rows([frame.id for frames in shots for frame in frames])
        scores = self._ordering.score(rows.to(weights.device)).cpu()
        length = torch.linalg.vector_norm(snapshot.vectors([shots[0][0].id]))
        least_drop = _OF_CHANCE * float(weights.norm() * length) / len(weights) ** 0.5
        median = snapshot.median_score(self._ordering.score)
        for frames, shot_scores in zip(shots, scores.split([*map(len, shots)]), strict=True):
            shot = Shot(frames, shot_scores.tolist(), median, least_drop)
            self._shots |= {frame.id: shot for frame in frames}

    def leading(self, hits: Sequence[Hit], among: Callable[[], Container[int]] | None) -> list[Hit]:
        """The photos among some hits, and the frames that would stand for their runs.

        `among` gives the ids that a search may find, if that is not all.
        """
        frames = [hit for hit in hits if hit.time is not None]
        if not frames:
            return list(hits)
        self._load(frames)
        allowed = among() if among else None
        shots = {self._shots[hit.id] for hit in frames}
        leaders = {item for shot in shots for item in shot.leaders(allowed)}
        return [hit for hit in hits if hit.time is None or hit.id in leaders]

    def best_frames(self, hits: Sequence[Hit]) -> list[Hit]:
        """Ranked hits, with only the first of the frames that belong to one peak."""
        if frames := [hit for hit in hits if hit.time is not None]:
            self._load(frames)
        firsts: dict[int, Hit] = {}
        for hit in hits:
            firsts.setdefault(hit.id if hit.time is None else self._shots[hit.id].peak(hit.id), hit)
        return list(firsts.values())

    def spanned(self, hit: Hit, covered: Covered) -> Hit:
        """A hit with, if it is a frame, its run as its span."""
        if hit.time is None:
            return hit
        if hit.id not in self._shots:
            self._load([hit])
        return replace(hit, span=self._shots[hit.id].span(hit.id, covered), is_run=True)
