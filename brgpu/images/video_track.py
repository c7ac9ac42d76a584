"""The video track of a file: its decoded frames and their times, from the start or from midway."""

import heapq
import io
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, pairwise
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from brgpu.errors import BrgpuError, ImageError
from brgpu.images.decode import check_size
from brgpu.images.file_types import IMAGE_SUFFIXES
from brgpu.images.walk import File, stat_file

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

_JOIN = 1.0  # seconds that a clock must go back by for a new recording to have begun
_TRAILER = 64  # bytes after the last frame that are no loss, such as the boundary of a MIME stream
_PLACEHOLDER = 19  # bytes at most of the packet that DivX leaves for a frame it has packed
_MOST_PACKETS = 1000  # of one group of pictures that wait undecoded
# The header of a video packet in an MPEG program or transport stream, up to its timestamp.
_PES_HEADER = re.compile(rb"\0\0\x01[\xe0-\xef]..[\x80-\x8f][\x80-\xff].(.{5})", re.DOTALL)
_PES_CLOCK = 90_000  # ticks a second
_PROBE = 2**17  # bytes


class TimedFrame(NamedTuple):
    """A decoded frame, and the second at which a player shows it."""

    time: float
    frame: "VideoFrame"


def _pes_seconds(stamp: bytes) -> float:
    bits = int.from_bytes(stamp)  # 33 bits in three parts, each followed by a marker bit
    ticks = (bits >> 33 & 7) << 30 | (bits >> 17 & 0x7FFF) << 15 | bits >> 1 & 0x7FFF
    return ticks / _PES_CLOCK


@lru_cache(maxsize=1024)
def _is_one_recording(file: File) -> bool:
    """Whether the clock of an MPEG stream only rises, as a search for a time assumes.

    It is read at even steps, and at doubling ones, which find a short first recording.
    """
    starts = {*range(0, file.size, max(file.size // 32, _PROBE)), max(file.size - _PROBE, 0)}
    starts.update(_PROBE << power for power in range((file.size // _PROBE).bit_length()))
    stamps: dict[int, float] = {}
    with open(file.path, "rb") as content:
        for start in starts:
            content.seek(start)
            for header in _PES_HEADER.finditer(content.read(_PROBE)):
                stamps[start + header.start()] = _pes_seconds(header[1])
    clock = [stamps[position] for position in sorted(stamps)]
    drops = [earlier - later for earlier, later in pairwise(clock)]
    return bool(drops) and max(drops) < _JOIN / 2  # reordered frames make small ones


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
        if tag := stream.metadata.get("DURATION"):  # Matroska's, as H:MM:SS
            parts = reversed(tag.split(":"))
            return float(sum(float(part) * 60**i for i, part in enumerate(parts))) - self.zero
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
        if self._format in _SEEKABLE or (is_joinable and _is_one_recording(stat_file(self._path))):
            try:
                self.container.seek(stamp, stream=self.stream)
                if self._needs_sorting and (key := next(self.stored_packets(), None)):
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
                if previous is not None and decoded < previous - _JOIN / self._tick:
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
            if last is not None and last - _JOIN < time < last + 2e-4:
                continue  # a time names one frame
            self._last_time = last = time
            yield TimedFrame(round(time, 6), frame)

    def _stamped_frames(
        self, packets: Iterable["Packet[VideoStream]"], midway: bool
    ) -> Iterator[tuple[int | None, "VideoFrame"]]:
        """Frames and their timestamps. From `midway`, only those that a whole reading gives too."""
        import av

        order = _ShowingOrder()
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
                is_sound = stamp is None or first is None or stamp >= first
                if self._needs_sorting:
                    stamp = None if stamp is None else order.next_stamp(stamp)
                    is_sound = order.groups > 1
                if is_sound or not midway:
                    yield stamp, frame


class _ShowingOrder:
    """Deals timestamps that came in decoding order to the frames in the order they are shown.

    Attributes:
        groups: How many groups of pictures have begun. Decoding that starts midway can lose
            frames of its first group, whose other frames then get early timestamps.
    """

    def __init__(self) -> None:
        self.groups = 0
        self._unused: list[int] = []  # a heap
        self._keys: deque[int] = deque()

    def expect(self, stamp: int, is_keyframe: bool) -> None:
        """Note a packet that goes into the decoder."""
        heapq.heappush(self._unused, stamp)
        if is_keyframe:
            self._keys.append(stamp)

    def next_stamp(self, own: int) -> int:
        """The timestamp for the frame that has come out, whose packet had the timestamp `own`."""
        while self._keys and self._keys[0] <= own:
            key = self._keys.popleft()
            self.groups += 1
            while self._unused and self._unused[0] < key:  # packets that gave no frame
                heapq.heappop(self._unused)
        return heapq.heappop(self._unused) if self._unused else own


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
        with (
            _open_file(path) as file,
            av.open(file, "r", options=options, metadata_errors="replace") as container,
        ):
            cover = av.stream.Disposition.attached_pic
            stream = next((s for s in container.streams.video if not s.disposition & cover), None)
            if stream is None:
                raise BrgpuError("no video track")
            if stream.codec_context is None:
                raise BrgpuError("no decoder for its video format")
            check_size(stream.width * stream.height)
            stream.thread_type = "AUTO"
            yield Track(os.fspath(path), container, stream)
    except (av.FFmpegError, OSError, ValueError) as error:
        passing = isinstance(error, OSError) and not isinstance(error, av.FFmpegError)
        raise ImageError(path, getattr(error, "strerror", None) or str(error), passing) from error
