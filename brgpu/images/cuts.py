"""Where one shot of a video ends and the next begins, found from thumbnails of its frames.

Footage is cut where it changes by much more than its motion did. That misses most changes of a
slideshow. So once a burst is over, which is a run of frames that each differ from the one before,
the pictures on either side of it are compared too.
"""

import statistics
from collections import deque
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: A frame shrunk to `THUMBNAIL_SIZE`: (18, 32, 3), from 0 to 255.
Thumbnail = NDArray[np.int16]
THUMBNAIL_SIZE = (32, 18)
#: Seconds that the slowest cross-fade takes, and so how late a cut can be found.
LONGEST_FADE = 3.2
#: Seconds on the screen that make a single frame a still picture.
STILL_FRAME = 0.15

# A change is the mean absolute difference of two thumbnails, in grey levels.
_CUT = 18.0  # the change that is a cut in any footage,
_OVER_MOTION = 2.5  # if it is also this many times that of the motion round it
_VISIBLE = 2.5  # a change that is more than noise or a running clock
_STILL = 0.35  # the most that compression changes a still picture
_BLANK = 3.0  # the standard deviation under which a frame shows nothing
_FADED = 0.35  # the share of its contrast under which a picture has faded out
_UNEXPLAINED = 0.2  # the share of a transition's change that its two ends need not account for

# Any visible jump is a cut after a picture has been still for this many seconds:
_REPEATED = 0.3  # over several frames,
_HELD = 1.15  # or as one frame; CCTV goes down to one frame a second
_LONGEST_PUSH = 1.1  # seconds; slower motion from one still picture to another is worth sampling

# Values of `_edge_distance`, which is about 0.65 for unrelated photos.
_SAME_EDGES = 0.08  # only the light has changed
_OTHER_EDGES = 0.25
_UNRELATED_EDGES = 0.45


class Cut(NamedTuple):
    """A change of shot. What is shown between its two times, in seconds, belongs to neither."""

    last_of_old: float
    first_of_new: float


class _SmallFrame(NamedTuple):
    """A frame as the cut finder keeps it.

    Attributes:
        time: The second at which it is shown.
        thumbnail: Its pixels.
        change: Its mean absolute difference from the frame before, in grey levels.
        still_since: The second since which the picture has not changed.
    """

    time: float
    thumbnail: Thumbnail
    change: float
    still_since: float


def _change(a: Thumbnail, b: Thumbnail) -> float:
    return float(np.abs(a - b).mean())


def _edges(thumbnail: Thumbnail) -> NDArray[np.float64]:
    """(17, 31, 6) gradients, scaled to a usual contrast.

    They are clipped, so that a border which slides share counts for little.
    """
    corner = thumbnail[:-1, :-1]
    steps = np.dstack([thumbnail[1:, :-1] - corner, thumbnail[:-1, 1:] - corner])
    return np.clip(steps / (np.abs(steps).mean() + 0.5), -2, 2)


def _edge_distance(a: Thumbnail, b: Thumbnail, reach: int = 0) -> float:
    """How far two frames' edges differ, from 0 to 1, whatever their brightness.

    The frames are shifted against each other by up to `reach` pixels, and the best fit counts.
    """
    height, width = (side - 1 - 2 * reach for side in a.shape[:2])
    middle = _edges(a)[reach : reach + height, reach : reach + width]
    whole = _edges(b)
    noise = 0.1 * middle.size  # keeps nearly blank frames from differing by their rounding
    shifts = product(range(2 * reach + 1), repeat=2)
    return min(
        float(np.abs(middle - part).sum() / (np.abs(middle).sum() + np.abs(part).sum() + noise))
        for part in (whole[y : y + height, x : x + width] for y, x in shifts)
    )


def _are_unrelated(a: Thumbnail, b: Thumbnail) -> bool:
    """Whether two frames differ by more than things or the camera moving."""
    if min(_contrast(a), _contrast(b)) < _BLANK:
        return False
    return all(_edge_distance(a, b, reach) > _UNRELATED_EDGES for reach in (0, 3))


def _contrast(thumbnail: Thumbnail) -> float:
    return float(thumbnail.std(axis=(0, 1)).max())


def _is_mix(old: Thumbnail, between: list[Thumbnail], new: Thumbnail) -> bool:
    """Whether the frames between are made of the two ends, as in a fade or a wipe."""
    ends = np.stack([old.ravel(), new.ravel(), np.ones(old.size)], axis=1)  # (pixels, 3)
    frames = np.stack([thumbnail.ravel() for thumbnail in between], axis=1)  # (pixels, frames)
    from_fade = np.abs(frames - ends @ np.linalg.lstsq(ends, frames)[0])
    from_wipe = np.minimum(np.abs(frames - ends[:, :1]), np.abs(frames - ends[:, 1:2]))
    unexplained = np.minimum(from_fade.mean(axis=0), from_wipe.mean(axis=0))
    return bool(unexplained.max() < _UNEXPLAINED * _change(old, new))


def _is_next_slide(old: _SmallFrame, jump: _SmallFrame, new: _SmallFrame) -> bool:
    """Whether a single jump leads to another picture."""
    change = _change(old.thumbnail, new.thumbnail)
    if change < _STILL:
        return False
    least_seconds = _REPEATED if old.time > old.still_since else _HELD
    if jump.time - old.still_since >= least_seconds and new.change < _STILL:
        return change > _VISIBLE or _edge_distance(old.thumbnail, new.thumbnail) > _OTHER_EDGES
    return _are_unrelated(old.thumbnail, new.thumbnail)


def _is_transition(old: _SmallFrame, burst: list[_SmallFrame], new: _SmallFrame) -> bool:
    """Whether a burst of several frames shows nothing but the way from one picture to another."""
    seconds = burst[-1].time - burst[0].time
    if seconds > LONGEST_FADE or min(_contrast(old.thumbnail), _contrast(new.thumbnail)) < _BLANK:
        return False
    between = [frame.thumbnail for frame in burst[:-1]]
    if max(old.change, new.change) >= _STILL:  # slow motion looks like a mix too
        is_other = not _has_faded(old, new) and _are_unrelated(old.thumbnail, new.thumbnail)
        return is_other and _is_mix(old.thumbnail, between, new.thumbnail)
    if _change(old.thumbnail, new.thumbnail) <= _VISIBLE:
        return False
    if _is_mix(old.thumbnail, between, new.thumbnail):
        if burst[0].time - old.still_since < _REPEATED:  # motion in jerks has such pauses
            return _are_unrelated(old.thumbnail, new.thumbnail)
        return _edge_distance(old.thumbnail, new.thumbnail) > _SAME_EDGES
    changes = [frame.change for frame in burst]
    is_steady = len(burst) > 2 and max(changes) < 2 * statistics.median(changes)
    return is_steady and seconds <= _LONGEST_PUSH and _are_unrelated(old.thumbnail, new.thumbnail)


class CutFinder:
    """Finds the cuts in a video, given about twelve of its frames a second, in order."""

    def __init__(self) -> None:
        self._motion: deque[float] = deque([0.0], maxlen=5)
        self._frames: deque[_SmallFrame] = deque(maxlen=48)  # more than the longest fade has

    def add_frame(self, time: float, thumbnail: Thumbnail, seconds: float) -> Cut | None:
        """Take the frame that is shown from `time` for `seconds`.

        Returns:
            A cut at this frame or up to `LONGEST_FADE` before it, if one has become plain. It
            replaces any cuts that were given for the time after its `last_of_old`.
        """
        cut = self._compare(time, thumbnail)
        if seconds >= STILL_FRAME:  # at a constant rate, this frame would come again
            self._frames.append(self._frames[-1]._replace(change=0.0))
            cut = self._cut_in_last_burst() or cut
        return cut

    @property
    def has_changed(self) -> bool:
        """Whether the latest frame differs visibly from the one before."""
        return self._motion[-1] > _VISIBLE

    def _compare(self, time: float, thumbnail: Thumbnail) -> Cut | None:
        """Keep a frame, and find a cut at it or in the burst that it ends."""
        if not self._frames:
            self._frames.append(_SmallFrame(time, thumbnail, change=0.0, still_since=time))
            return None
        previous = self._frames[-1]
        change = _change(previous.thumbnail, thumbnail)
        is_cut = change > max(_CUT, _OVER_MOTION * statistics.median(self._motion))
        self._motion.append(change)
        still_since = previous.still_since if change < _STILL else time
        self._frames.append(_SmallFrame(time, thumbnail, change, still_since))
        cut = Cut(previous.time, time) if is_cut else self._cut_in_last_burst()
        if cut and change < _STILL:  # quick slides are not motion
            self._motion.extend([0.0] * 5)
        return cut

    def _cut_in_last_burst(self) -> Cut | None:
        """The cut in a burst of change that ended just before the latest frame, if there is one."""
        frames = list(self._frames)
        peak = len(frames) - 2
        while peak > 1 and frames[peak - 1].change > frames[peak].change:
            peak -= 1
        # A burst stands out from stillness, or from the slow zoom that slideshows add.
        for threshold in (_STILL, max(frames[peak].change / _OVER_MOTION, _STILL / 3)):
            has_ended = frames[-1].change < threshold <= frames[-2].change
            cut = _cut_in_burst(frames, threshold) if has_ended else None
            if cut:
                while self._frames[0] is not frames[-2]:  # no later cut reaches back past this
                    self._frames.popleft()
                return cut
        return None


def _has_faded(frame: _SmallFrame, beside: _SmallFrame) -> bool:
    """Whether a frame has lost most of the contrast that another has."""
    return _contrast(frame.thumbnail) < _FADED * _contrast(beside.thumbnail)


def _is_dip(frame: _SmallFrame, new: _SmallFrame) -> bool:
    """Whether a frame is in the black or white middle of a fade, where little changes."""
    is_brief = frame.time - frame.still_since < _REPEATED / 2
    return is_brief and _has_faded(frame, new)


def _cut_in_burst(frames: list[_SmallFrame], threshold: float) -> Cut | None:
    """The cut, if any, in the frames before the last that each changed by `threshold` or more."""
    *earlier, jump, new = frames
    burst = [jump]
    while len(earlier) > 1:
        is_in_fade = len(burst) > 1 and _is_dip(earlier[-1], new)
        if earlier[-1].change < threshold and not is_in_fade:
            break
        burst.insert(0, earlier.pop())
    if not earlier:
        return None
    old = earlier.pop()
    if new.change >= _STILL and _has_faded(new, old):  # the fade goes on
        return None
    if len(burst) == 1:
        return Cut(old.time, jump.time) if _is_next_slide(old, jump, new) else None
    # The first step of a transition is often a small one.
    if earlier and _STILL <= old.change < burst[0].change:
        old = earlier.pop()
    return Cut(old.time, jump.time) if _is_transition(old, burst, new) else None
