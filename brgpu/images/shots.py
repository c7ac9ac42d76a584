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

_COMPARE_EVERY = 0.08  # seconds between the frames that are compared
_LONG_FRAME = 0.9  # seconds on the screen; such a frame may be a slide, however like the last it is
_UNSETTLED = LONGEST_FADE + 0.3  # seconds for which a cut can still withdraw a chosen frame


@dataclass
class Shot:
    """A stretch of video from one cut to the next.

    Attributes:
        start: The second at which it begins.
        end: The second at which it ends. This grows while the shot is being read.
    """

    start: float
    end: float


@dataclass
class _PendingShot:
    """A shot, and the frames chosen from it that have not been given out."""

    shot: Shot
    fallback: TimedFrame | None  # its first frame, until another is sure to stand for the shot
    chosen: deque[TimedFrame] = field(default_factory=deque)


class _FrameChooser:
    """Takes the frame in the middle of each step of a shot, or the last one before the middle."""

    def __init__(self, first: TimedFrame) -> None:
        self._pending: deque[_PendingShot] = deque()
        self._begin(first.time, first)

    def _begin(self, start: float, current: TimedFrame) -> None:
        self._pending.append(_PendingShot(Shot(start, start), current, deque([current])))
        self._step_start = start

    def cut(self, cut: Cut, current: TimedFrame) -> None:
        """End the shot, withdraw what was chosen from the transition, and begin another."""
        while len(self._pending) > 1 and self._pending[-1].shot.start > cut.last_of_old:
            self._pending.pop()
        old = self._pending[-1]
        old.shot.end = cut.first_of_new
        while old.chosen and old.chosen[-1].time > cut.last_of_old:
            old.chosen.pop()
        if old.fallback and not old.chosen:
            old.chosen.append(old.fallback)
        self._begin(cut.first_of_new, current)

    def offer(self, current: TimedFrame, *, was_compared: bool, is_needed: bool) -> None:
        """Consider a frame for the current step, or begin the next step with it.

        Args:
            current: The frame.
            was_compared: Whether the cut finder has seen it, so that it is known to be of the shot.
            is_needed: Whether it must be chosen, as it may be a slide of its own.
        """
        pending = self._pending[-1]
        elapsed = current.time - self._step_start
        is_chosen = bool(pending.chosen) and pending.chosen[-1] is current
        if (is_needed or not 0 <= elapsed < SAMPLING_STEP) and not is_chosen:
            self._step_start = current.time
            pending.chosen.append(current)
        elif was_compared and elapsed <= SAMPLING_STEP / 2:
            pending.chosen[-1] = current
        frame = current.frame
        pending.shot.end = current.time + (frame.duration or 0) * float(frame.time_base or 0)

    def release(self, before: float) -> Iterator[tuple[TimedFrame, Shot]]:
        """Give out the chosen frames that are earlier than `before`."""
        while True:
            pending = self._pending[0]
            while pending.chosen and pending.chosen[0].time < before:
                pending.fallback = None
                yield pending.chosen.popleft(), pending.shot
            if len(self._pending) == 1 or pending.shot.end >= before:
                return
            self._pending.popleft()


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
    """Yield one frame for each `SAMPLING_STEP` of each shot, and at least one, with its shot."""
    converter = new_converter()
    finder = CutFinder()
    chooser = None
    last_compared = -np.inf
    for current, seconds in _with_durations(frames):
        if chooser is None:
            chooser = _FrameChooser(current)
        is_due = not 0 <= current.time - last_compared < _COMPARE_EVERY or seconds >= STILL_FRAME
        if is_due:
            last_compared = current.time
            small = to_rgb_frame(current.frame, THUMBNAIL_SIZE, converter, "AREA")
            cut = finder.add_frame(current.time, small.to_ndarray().astype(np.int16), seconds)
            if cut:
                chooser.cut(cut, current)
        is_needed = seconds >= _LONG_FRAME and finder.has_changed
        chooser.offer(current, was_compared=is_due, is_needed=is_needed)
        yield from chooser.release(current.time - _UNSETTLED)
    if chooser:
        yield from chooser.release(np.inf)
