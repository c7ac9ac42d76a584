"""Frames of videos, sampled by shot and time, as a player shows them; and what names a video."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction

from PIL import Image

from brgpu.errors import BrgpuError, ImageError
from brgpu.images.shots import SAMPLING_STEP, Shot, choose_frames
from brgpu.images.video_display import as_shown, display_of
from brgpu.images.video_track import TimedFrame, open_track

__all__ = [
    "SAMPLING_STEP",
    "Frame",
    "Shot",
    "date_taken",
    "frame_at",
    "is_mirrored",
    "sample_frames",
    "stream_digest",
]

_SAME_TIME = 1e-4  # seconds; times are rounded when they are stored
# The local times that cameras write come before the container's own, which should be UTC.
_DATE_TAGS = ("com.apple.quicktime.creationdate", "date", "creation_time")
_DATE_LENGTH = len("YYYY-MM-DDTHH:MM:SS")


@dataclass
class Frame:
    """A picture, the second at which a player shows it, and the shot that it belongs to."""

    image: Image.Image
    time: float
    shot: Shot


def sample_frames(path: str) -> Iterator[Frame]:
    """Yield a frame for each `SAMPLING_STEP` of each shot, in order, holding few in memory.

    Raises:
        ImageError: If the video is damaged, after all that can be read of it.
    """
    with open_track(path) as track:
        shot = None
        for chosen, shot in choose_frames(track.frames()):
            yield Frame(as_shown(chosen.frame, track.stream), chosen.time, shot)
        if shot is None:
            raise BrgpuError("no frames")
        if shot.end < track.declared_end() - 1:
            track.faults.append(f"cut short at {shot.end:.1f} s")
        if track.faults:
            raise BrgpuError(f"{track.faults[-1]}; what can be read is kept")


def _on_screen(frames: Iterable[TimedFrame], time: float) -> TimedFrame | None:
    """The last of `frames` that begins by `time`, or else the first."""
    shown = None
    for current in frames:
        if shown is None or current.time <= time + _SAME_TIME:
            shown = current
        if current.time > time - _SAME_TIME:
            break
    return shown


def frame_at(path: str, time: float) -> Image.Image:
    """The frame that is on the screen at `time` seconds: the first before it, the last after it.

    For a time that `sample_frames` gave, this has the very same pixels.

    Raises:
        ImageError: If the file has no frame that can be read.
    """
    for lead in (0, 10):  # a seek can land after the key frame that is needed
        with open_track(path) as track:
            shown = _on_screen(track.frames_near(time, lead), time)
            if shown and shown.time <= time + _SAME_TIME:
                return as_shown(shown.frame, track.stream)
    with open_track(path) as track:
        shown = _on_screen(track.frames(), time)
        if shown:
            return as_shown(shown.frame, track.stream)
    raise ImageError(path, f"no frame at {time:.2f} s")


def _packed(*numbers: int) -> bytes:
    """Eight bytes for each number. The timestamps of a damaged file can need more, and wrap."""
    return b"".join((number % 2**64).to_bytes(8, "little") for number in numbers)


def stream_digest(path: str) -> bytes:
    """Return 16 bytes that name a video's packets, their times, and how it is displayed.

    Tags, dates, sound and the order of the file's parts do not count. Only the first frame is
    decoded. Of a damaged file, the part that can be read counts. Indexes store this as a key, so
    it must never change.

    Raises:
        ImageError: If the file has no frame that can be read.
    """
    digest = hashlib.sha256()
    with open_track(path) as track:
        track.stream.codec_context.thread_type = "SLICE"  # threads for frames would decode many
        first = next(track.frames(), None)
        if first is None:
            raise BrgpuError("no frames")
        digest.update(_packed(*display_of(first.frame, track.stream)))
    with open_track(path) as track:
        start = None
        for packet in track.stored_packets():
            milliseconds = 0
            stamp = track.stored_stamp(packet)
            if stamp is not None:
                seconds = stamp * packet.time_base
                if start is None:
                    start = seconds
                    # Coarsely, since containers round the delay of a track each in its own way.
                    digest.update(_packed(round(10 * (start - track.zero))))
                milliseconds = math.floor(1000 * (seconds - start) + Fraction(1, 2))
            digest.update(_packed(milliseconds, packet.size))
            digest.update(packet)
    return digest.digest()[:16]


def is_mirrored(path: str) -> bool:
    """Whether a player mirrors a video's frames. False if the file cannot be read."""
    with suppress(ImageError), open_track(path) as track:
        for first in track.frames():
            return display_of(first.frame, track.stream).mirrored
    return False


def date_taken(path: str) -> str | None:
    """When a video was recorded, as "YYYY-MM-DDTHH:MM:SS", or None if it does not say.

    This is the local time if the camera wrote one, and else the container's time as it stands.
    """
    with suppress(ImageError), open_track(path) as track:
        metadata = track.stream.metadata | track.container.metadata
        tags = {name.lower(): text for name, text in metadata.items()}
        for text in (tags.get(name, "") for name in _DATE_TAGS):
            with suppress(ValueError):
                date = datetime.fromisoformat(text[:_DATE_LENGTH])
                # Clocks that were never set count from 1904 or 1970.
                if len(text) >= _DATE_LENGTH and date.year > 1970:
                    return date.isoformat()
    return None
