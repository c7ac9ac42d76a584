"""Frames of videos, sampled by shot and time, as a player shows them."""

import hashlib
import math
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from brgpu.errors import BrgpuError, ImageError
from brgpu.images.decode import check_size

#: Seconds between the frames taken from one shot.
SAMPLING_STEP = 2.0

# Containers only: playlists and other formats that refer to further files are never opened.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg,mxf,dv"
# The local times that cameras write come before the container's own, which should be UTC.
_DATE_TAGS = ("com.apple.quicktime.creationdate", "date", "creation_time")
_LOOK_EVERY = 0.08  # seconds between the frames that are compared
_CUT, _OVER_MOTION = (
    18.0,
    2.5,
)  # a cut changes grey levels by this much, and by more than motion did


@dataclass
class Shot:
    """From one cut to the next, in seconds. `end` grows while the shot is being read."""

    start: float
    end: float


@dataclass
class Frame:
    """A picture, and when a player shows it."""

    image: Image.Image
    time: float
    shot: Shot


@contextmanager
def _opened(path: str) -> Iterator[tuple[Any, Any, float]]:
    """The container, its video stream, and the timestamp that a player shows as 0:00."""
    try:
        import av
    except ImportError as error:
        raise ImageError(path, "no decoder for video; install the package 'av'") from error
    try:
        with (
            open(path, "rb") as file,
            av.open(
                file, "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="replace"
            ) as container,
        ):
            cover = av.stream.Disposition.attached_pic
            streams = [s for s in container.streams.video if not s.disposition & cover]
            if not streams:
                raise BrgpuError("no video track")
            if streams[0].codec_context is None:
                raise BrgpuError("no decoder for its video format")
            check_size(streams[0].width * streams[0].height)
            streams[0].thread_type = "AUTO"
            yield container, streams[0], (container.start_time or 0) / av.time_base
    except (av.FFmpegError, OSError, ValueError) as error:
        passing = isinstance(error, OSError) and not isinstance(error, av.FFmpegError)
        raise ImageError(path, getattr(error, "strerror", None) or str(error), passing) from error


def _timed(
    container: Any, stream: Any, zero: float, faults: list[str]
) -> Iterator[tuple[float, Any]]:
    """Frames with their times, going on past damage, which is noted in `faults`."""
    import av

    last, period = None, 1 / float(stream.guessed_rate or 25)
    try:
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                faults.append(f"damaged at {last or 0:.1f} s")
                continue
            for frame in frames:
                expected = 0.0 if last is None else last + period
                time = expected if frame.time is None else frame.time - zero
                if last is not None and time < last - 1:  # recordings joined end to end
                    zero, time = zero + time - expected, expected
                yield round(last := time, 6), frame
    except av.FFmpegError:
        faults.append(f"cut short at {last or 0:.1f} s")


def _as_shown(frame: Any, stream: Any) -> Image.Image:
    import av

    width = max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
    # Not PyAV's shared converter, which hangs in a forked process, such as a DataLoader's worker.
    rgb = av.video.reformatter.VideoReformatter().reformat(frame, width, frame.height, "rgb24")
    image: Image.Image = rgb.to_image()
    return image.rotate(frame.rotation, expand=True)


def _declared_end(container: Any, stream: Any, zero: float) -> float:
    if stream.duration:
        return float((stream.duration + (stream.start_time or 0)) * stream.time_base) - zero
    if tag := stream.metadata.get("DURATION"):  # Matroska's, as H:MM:SS
        return (
            float(sum(float(part) * 60**i for i, part in enumerate(reversed(tag.split(":")))))
            - zero
        )
    return (container.duration or 0) / 1e6 - zero if len(container.streams) == 1 else 0.0


def sample_frames(path: str) -> Iterator[Frame]:
    """One frame from each `SAMPLING_STEP` of each shot, holding only a few in memory.

    A damaged video raises `ImageError` after all that can be read of it.
    """
    with _opened(path) as (container, stream, zero):
        import av

        shrink = av.video.reformatter.VideoReformatter()
        shot, held, seen = None, None, None
        looked = window = 0.0
        motion: deque[float] = deque([0.0], maxlen=5)
        faults: list[str] = []
        for time, frame in _timed(container, stream, zero, faults):
            cut = shot is None
            if cut or time - looked >= _LOOK_EVERY:
                small = (
                    shrink.reformat(frame, 32, 18, "rgb24", interpolation="AREA")
                    .to_ndarray()
                    .astype(np.int16)
                )
                if seen is not None:
                    change = float(np.abs(small - seen).mean())
                    cut = change > max(_CUT, _OVER_MOTION * float(np.median(motion)))
                    motion.append(change)
                seen, looked = small, time
            if shot is None or cut or time - window >= SAMPLING_STEP:
                if held and shot:
                    yield Frame(_as_shown(held[1], stream), held[0], shot)
                shot, window = Shot(time, time) if cut or shot is None else shot, time
                held = time, frame
            elif looked == time and time - window <= SAMPLING_STEP / 2:  # known to be of this shot
                held = time, frame
            shot.end = time + float((frame.duration or 0) * frame.time_base)
        if not (held and shot):
            raise BrgpuError("no frames")
        yield Frame(_as_shown(held[1], stream), held[0], shot)
        if shot.end < _declared_end(container, stream, zero) - 1:
            faults.append(f"cut short at {shot.end:.1f} s")
        if faults:
            raise BrgpuError(f"{faults[-1]}; what can be read is kept")


def frame_at(path: str, time: float) -> Image.Image:
    """The frame that is on the screen at `time` seconds."""
    # Seeking may land after the key frame, or go astray in joined recordings: then read through.
    for back in (0, 10, None):
        with _opened(path) as (container, stream, zero):
            if back is not None:
                container.seek(int((max(time - back, -1) + zero) / stream.time_base), stream=stream)
            shown, shown_at = None, 0.0
            for at, frame in _timed(container, stream, zero, []):
                if at <= time + 1e-4:
                    shown, shown_at = frame, at
                if at > time - 1e-4:
                    break
            if shown is not None and (back is None or shown_at > time - 1e-4):
                return _as_shown(shown, stream)
    raise ImageError(path, f"no frame at {time:.2f} s")


def _display_facts(frame: Any, stream: Any) -> bytes:
    """The size, orientation and dynamic range at which a frame is shown."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
    mirrored = a * d < b * c
    degrees = round(math.degrees(math.atan2(c, d))) % 360
    width = max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
    transfer = frame.color_trc if frame.color_trc in (16, 18) else 0
    return struct.pack("<5q", width, frame.height, degrees, mirrored, transfer)


def stream_digest(path: str) -> bytes:
    """16 bytes that name what a video shows: its packets, their times, and how it is displayed.

    Tags, dates, sound and the order of the file's parts do not count. Only the first frame is
    decoded. Of a damaged file, the part that can be read counts. Indexes store this as a key, so
    it must never change.

    Raises:
        ImageError: If the file has no frame that can be read.
    """
    digest = hashlib.sha256()
    with _opened(path) as (container, stream, zero):
        first = next(_timed(container, stream, zero, []), None)
        if first is None:
            raise BrgpuError("no frames")
        digest.update(_display_facts(first[1], stream))
    with _opened(path) as (container, stream, zero):
        import av

        start = None
        with suppress(av.FFmpegError):
            for packet in container.demux(stream):
                if not packet.size:
                    continue
                stamp = packet.dts if container.format.name == "avi" else packet.pts
                if start is None and stamp is not None:
                    start = stamp
                    # Coarsely, since containers round the delay of a track each in its own way.
                    digest.update(struct.pack("<q", round(10 * (start * stream.time_base - zero))))
                seconds = Fraction(0) if stamp is None else (stamp - start) * stream.time_base
                milliseconds = math.floor(1000 * seconds + Fraction(1, 2))
                digest.update(struct.pack("<2q", milliseconds, packet.size))
                digest.update(packet)
    return digest.digest()[:16]


def date_taken(path: str) -> str | None:
    """When a video was recorded, as "YYYY-MM-DDTHH:MM:SS", or None if it does not say.

    This is the local time if the camera wrote one, and else the container's time as it stands.
    """
    with suppress(ImageError, BrgpuError), _opened(path) as (container, stream, _):
        tags = {key.lower(): text for key, text in (stream.metadata | container.metadata).items()}
        for text in (tags.get(name, "") for name in _DATE_TAGS):
            with suppress(ValueError):
                date = datetime.fromisoformat(text[:19])
                if len(text) >= 19 and date.year > 1970:  # unset clocks count from 1904 or 1970
                    return date.isoformat()
    return None
