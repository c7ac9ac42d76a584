"""Choosing the frames that stand for a video: one from every few seconds of each shot."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from brgpu.images.cuts import LONGEST_FADE, STILL_FRAME, THUMBNAIL_SIZE, Cut, CutFinder
from brgpu.images.video_display import new_converter, to_rgb_frame
from brgpu.images.video_track import TimedFrame

#: Seconds between the frames taken from one shot.
SAMPLING_STEP = 2.0

_LOOK_EVERY = 0.08  # seconds between the frames that are compared
_LONG_FRAME = 0.9  # seconds on the screen; such a frame may be a slide, however like the last it is
_UNSETTLED = LONGEST_FADE + 0.3  # seconds for which a cut can still withdraw a chosen frame


@dataclass
class Shot:
    """From one cut to the next, in seconds. `end` grows while the shot is being read."""

    start: float
    end: float


@dataclass
class _Draft:
    """A shot, and the frames chosen from it that have not been given out."""

    shot: Shot
    spare: TimedFrame | None  # its first frame, until another is sure to stand for the shot
    chosen: deque[TimedFrame] = field(default_factory=deque)


class _Chooser:
    """Takes the frame in the middle of each step of a shot, or the last one before the middle."""

    def __init__(self, first: TimedFrame) -> None:
        self._drafts: deque[_Draft] = deque()
        self._begin(first.time, first)

    def _begin(self, start: float, current: TimedFrame) -> None:
        self._drafts.append(_Draft(Shot(start, start), current, deque([current])))
        self._step_start = start

    def cut(self, cut: Cut, current: TimedFrame) -> None:
        """End the shot, withdraw what was chosen from the transition, and begin another."""
        while len(self._drafts) > 1 and self._drafts[-1].shot.start > cut.last_of_old:
            self._drafts.pop()
        old = self._drafts[-1]
        old.shot.end = cut.first_of_new
        while old.chosen and old.chosen[-1].time > cut.last_of_old:
            old.chosen.pop()
        if old.spare and not old.chosen:
            old.chosen.append(old.spare)
        self._begin(cut.first_of_new, current)

    def offer(self, current: TimedFrame, *, was_compared: bool, is_needed: bool) -> None:
        """Consider a frame. One that was compared with those before is known to be of the shot."""
        draft = self._drafts[-1]
        elapsed = current.time - self._step_start
        is_chosen = bool(draft.chosen) and draft.chosen[-1] is current
        if (is_needed or not 0 <= elapsed < SAMPLING_STEP) and not is_chosen:
            self._step_start = current.time
            draft.chosen.append(current)
        elif was_compared and elapsed <= SAMPLING_STEP / 2:
            draft.chosen[-1] = current
        frame = current.frame
        draft.shot.end = current.time + (frame.duration or 0) * float(frame.time_base or 0)

    def release(self, before: float) -> Iterator[tuple[TimedFrame, Shot]]:
        """Give out the chosen frames that are earlier than `before`."""
        while True:
            draft = self._drafts[0]
            while draft.chosen and draft.chosen[0].time < before:
                draft.spare = None
                yield draft.chosen.popleft(), draft.shot
            if len(self._drafts) == 1 or draft.shot.end >= before:
                return
            self._drafts.popleft()


def _with_durations(frames: Iterable[TimedFrame]) -> Iterator[tuple[TimedFrame, float]]:
    """Each frame, and its seconds on the screen. The last gets those of the one before."""
    previous = None
    seconds = 0.0
    for current in frames:
        if previous:
            seconds = current.time - previous.time
            yield previous, seconds
        previous = current
    if previous:
        yield previous, seconds


def choose_frames(frames: Iterable[TimedFrame]) -> Iterator[tuple[TimedFrame, Shot]]:
    """At least one frame of each shot, and one for each `SAMPLING_STEP` of it, with its shot."""
    converter = new_converter()
    finder = CutFinder()
    chooser = None
    last_look = -np.inf
    for current, seconds in _with_durations(frames):
        chooser = chooser or _Chooser(current)
        is_due = not 0 <= current.time - last_look < _LOOK_EVERY or seconds >= STILL_FRAME
        if is_due:
            last_look = current.time
            small = to_rgb_frame(current.frame, THUMBNAIL_SIZE, converter, "AREA")
            if cut := finder.see(current.time, small.to_ndarray().astype(np.int16), seconds):
                chooser.cut(cut, current)
        is_needed = seconds >= _LONG_FRAME and finder.has_changed
        chooser.offer(current, was_compared=is_due, is_needed=is_needed)
        yield from chooser.release(current.time - _UNSETTLED)
    if chooser:
        yield from chooser.release(np.inf)
