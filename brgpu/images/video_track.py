"""The video track of a file: its decoded frames and their times, from the start or from midway."""

import io
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from brgpu.errors import BrgpuError, ImageError
from brgpu.images.file_types import IMAGE_SUFFIXES
from brgpu.images.pillow import check_size
from brgpu.images.video_clock import JOIN_SECONDS, ShowingOrder, is_one_recording
from brgpu.images.walk import stat_file

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

# FFmpeg's readers, by what they know of time. Playlists and other formats that refer to further
# files are not among them, and so are never opened.
_SEEKABLE = frozenset("asf avi dv flv ivf matroska mov mxf nut ogg rm wtv yuv4mpegpipe".split())
_JOINABLE = frozenset({"mpeg", "mpegts"})  # recorders and `cat` join these, and the clock restarts
_UNTIMED = frozenset("av1 h263 h264 hevc jpeg_pipe m4v mjpeg mpegvideo mpjpeg obu vc1".split())
_CCTV = frozenset({"dhav", "hxvs", "ifv"})
_FORMATS = ",".join(sorted(_SEEKABLE | _JOINABLE | _UNTIMED | _CCTV))
# These say when a packet is decoded, but not when its frame is shown.
_DECODING_ORDER = frozenset({"asf", "avi", "mxf"}) | _UNTIMED | _CCTV

_DURATION_TAG = re.compile(r"(\d+):(\d+):(\d+\.?\d*)")  # Matroska's; a tag may hold any bytes
_TRAILER = 64  # bytes after the last frame that are no loss, such as the boundary of a MIME stream
_PLACEHOLDER = 19  # bytes at most of the packet that DivX leaves for a frame it has packed
_MOST_PACKETS = 1000  # of one group of pictures that wait undecoded


class TimedFrame(NamedTuple):
    """A decoded frame, and the second at which a player shows it."""

    time: float
    frame: "VideoFrame"


def _has_shuffled_stamps(format_name: str, stream: "VideoStream") -> bool:
    """Whether FFmpeg may give a frame the timestamp of one of its neighbours."""
    codec = stream.codec_context
    if format_name == "mpeg":  # one timestamp serves all the frames that begin in a pack
        return True
    if codec.name == "mpeg4":  # DivX and Xvid pack two frames into one packet
        return codec.has_b_frames
    return codec.name in ("h264", "hevc") and format_name in _DECODING_ORDER


class Track:
    """The video track of an open file. It can be read once.

    Attributes:
        container: PyAV's open file.
        stream: PyAV's video stream in it.
        zero: The timestamp, in seconds, that a player shows as 0:00.
        faults: What damage has been met so far.
    """

    def __init__(self, path: str, container: "InputContainer", stream: "VideoStream") -> None:
        self.container = container
        self.stream = stream
        self.zero = (container.start_time or 0) / 1e6
        self.faults: list[str] = []
        self._path = path
        self._format = container.format.name.partition(",")[0]
        self._tick = float(stream.time_base or 1)  # seconds
        self._period = 1 / float(stream.guessed_rate or 25)
        self._last_time = 0.0
        self._needs_sorting = _has_shuffled_stamps(self._format, stream)

    def stored_packets(self) -> Iterator["Packet[VideoStream]"]:
        """The packets as they are in the file, as far as it can be read."""
        import av

        end = 0
        try:
            for packet in self.container.demux(self.stream):
                if packet.size:
                    end = (packet.pos or 0) + packet.size
                    yield packet
        except av.FFmpegError:
            if (self.container.size or 0) - end > _TRAILER:
                self.faults.append(f"cut short at {self._last_time:.1f} s")

    def stored_stamp(self, packet: "Packet[VideoStream]") -> int | None:
        """The timestamp that the file itself gives a packet."""
        if self._format in _UNTIMED:
            return None
        return packet.dts if self._format in _DECODING_ORDER else packet.pts

    def declared_end(self) -> float:
        """The second at which the file says that the track ends, or 0 if it does not say."""
        stream = self.stream
        if self._format in _UNTIMED | _CCTV:  # FFmpeg guesses
            return 0.0
        if stream.duration:
            return (stream.duration + (stream.start_time or 0)) * self._tick - self.zero
        if tag := _DURATION_TAG.fullmatch(stream.metadata.get("DURATION", "")):
            hours, minutes, seconds = map(float, tag.groups())
            return 3600 * hours + 60 * minutes + seconds - self.zero
        is_alone = len(self.container.streams) == 1
        return (self.container.duration or 0) / 1e6 - self.zero if is_alone else 0.0

    def frames(self) -> Iterator[TimedFrame]:
        """Every frame in the order shown, going on past damage, which is noted in `faults`."""
        return self._decode(self._packets(), midway=False)

    def frames_near(self, time: float, lead: float) -> Iterator[TimedFrame]:
        """The same frames, from a key frame at least `lead` seconds before `time` if all goes well.

        A seek can land late, so the first frame may be after `time`.
        """
        import av

        if self.stream.codec_context.pix_fmt == "pal8":  # any earlier packet may hold the palette
            return self.frames()
        stamp = round((time - lead + self.zero) / self._tick)
        is_joinable = self._format in _JOINABLE
        if self._format in _SEEKABLE or (is_joinable and is_one_recording(stat_file(self._path))):
            try:
                self.container.seek(stamp, stream=self.stream)
                key = next(self.stored_packets(), None) if self._needs_sorting else None
                if key:  # go back one more group of pictures, since the first can lose frames
                    self.container.seek((key.dts or key.pts or 0) - 1, stream=self.stream)
            except av.FFmpegError:
                return iter(())
        return self._decode(self._skip_to(stamp, self._packets()), midway=True)

    def _packets(self) -> Iterator["Packet[VideoStream]"]:
        """The packets, stamped by one clock that runs on through joined recordings."""
        period = max(1, round(self._period / self._tick))
        shift = 0
        previous = None  # when the last packet was decoded
        end = round(self.zero / self._tick)  # when the frames so far have all been shown
        is_mpeg4 = self.stream.codec_context.name == "mpeg4"
        for packet in self.stored_packets():
            if is_mpeg4 and packet.size <= _PLACEHOLDER:
                packet.is_keyframe = False
            if self._format in _UNTIMED and (self._needs_sorting or packet.pts is None):
                packet.pts = packet.dts = end
            elif self._needs_sorting and packet.pts is None:
                packet.pts = packet.dts
            if packet.pts is not None:
                decoded = packet.pts if packet.dts is None else packet.dts
                if previous is not None and decoded < previous - JOIN_SECONDS / self._tick:
                    shift = end - packet.pts
                previous = None if packet.dts is None else decoded
                packet.pts += shift
                packet.dts = decoded + shift
                end = max(end, packet.pts + period)
            yield packet

    def _skip_to(
        self, stamp: int, packets: Iterator["Packet[VideoStream]"]
    ) -> Iterator["Packet[VideoStream]"]:
        """Leave out the groups of pictures that the frame at `stamp` does not need."""
        groups: deque[list[Packet[VideoStream]]] = deque(maxlen=2 if self._needs_sorting else 1)
        for packet in packets:
            is_start = packet.is_keyframe and packet.pts is not None
            if is_start and (not groups or (packet.pts or 0) <= stamp):
                groups.append([])
            if groups:
                groups[-1].append(packet)
            if groups and ((packet.dts or 0) > stamp or len(groups[-1]) > _MOST_PACKETS):
                break
        return chain(*groups, packets)

    def _decode(
        self, packets: Iterable["Packet[VideoStream]"], *, midway: bool
    ) -> Iterator[TimedFrame]:
        last = None
        for stamp, frame in self._stamped_frames(packets, midway):
            if stamp is not None:
                time = stamp * self._tick - self.zero
            elif last is not None:
                time = last + self._period
            elif midway:
                continue
            else:
                time = 0.0
            if last is not None and last - JOIN_SECONDS < time < last + 2e-4:
                continue  # a time names one frame
            last = time
            self._last_time = time
            yield TimedFrame(round(time, 6), frame)

    def _stamped_frames(
        self, packets: Iterable["Packet[VideoStream]"], midway: bool
    ) -> Iterator[tuple[int | None, "VideoFrame"]]:
        """Frames and their timestamps. From `midway`, only those that a whole reading gives too."""
        import av

        order = ShowingOrder()
        first = None
        for packet in chain(packets, [None]):  # None empties the decoder
            if packet is not None and packet.pts is not None:
                first = packet.pts if first is None else first
                if self._needs_sorting and not packet.is_discard:
                    order.expect(packet.pts, packet.is_keyframe)
            try:
                frames = self.stream.decode(packet)
            except av.FFmpegError:
                self.faults.append(f"damaged at {self._last_time:.1f} s")
                continue
            for frame in frames:
                stamp = frame.pts
                is_reliable = stamp is None or first is None or stamp >= first
                if self._needs_sorting:
                    stamp = None if stamp is None else order.next_stamp(stamp)
                    is_reliable = order.groups > 1
                if is_reliable or not midway:
                    yield stamp, frame


def _open_file(path: str) -> BinaryIO:
    file = io.FileIO(path)
    if os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES:
        file.name = ""  # FFmpeg would believe the name
    return io.BufferedReader(file)


@contextmanager
def open_track(path: str) -> Iterator[Track]:
    """A file's first video track. Whatever fails within the block becomes an `ImageError`."""
    try:
        import av
    except ImportError as error:
        raise ImageError(path, "no decoder for video; install the package 'av'") from error
    options = {"format_whitelist": _FORMATS}
    try:
        with _open_file(path) as file, av.open(file, "r", options=options) as container:
            cover = av.stream.Disposition.attached_pic
            stream = next((s for s in container.streams.video if not s.disposition & cover), None)
            if stream is None:
                raise BrgpuError("no video track")
            if stream.codec_context is None:
                raise BrgpuError("no decoder for its video format")
            check_size(stream.codec_context.width * stream.codec_context.height)
            stream.codec_context.thread_type = "AUTO"
            yield Track(os.fspath(path), container, stream)
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        may_pass = isinstance(error, OSError) and not isinstance(error, av.FFmpegError)
        raise ImageError(path, reason, may_pass) from error
