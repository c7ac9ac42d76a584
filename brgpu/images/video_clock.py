"""Timestamps that cannot be taken as they stand: clocks that restart, and frames out of order."""

import heapq
import re
from collections import deque
from functools import lru_cache
from itertools import pairwise

from brgpu.images.walk import File

#: Seconds that a clock must go back by for a new recording to have begun.
JOIN_SECONDS = 1.0

# The header of a video packet in an MPEG program or transport stream, up to its timestamp.
_PES_HEADER = re.compile(rb"\0\0\x01[\xe0-\xef]..[\x80-\x8f][\x80-\xff].(.{5})", re.DOTALL)
_PES_CLOCK = 90_000  # ticks a second
_PROBE = 2**17  # bytes


def _pes_seconds(stamp: bytes) -> float:
    bits = int.from_bytes(stamp)  # 33 bits in three parts, each followed by a marker bit
    ticks = (bits >> 33 & 7) << 30 | (bits >> 17 & 0x7FFF) << 15 | bits >> 1 & 0x7FFF
    return ticks / _PES_CLOCK


@lru_cache(maxsize=1024)
def is_one_recording(file: File) -> bool:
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
    return bool(drops) and max(drops) < JOIN_SECONDS / 2  # reordered frames make small ones


class ShowingOrder:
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

    def next_stamp(self, packet_stamp: int) -> int:
        """Return the timestamp for the frame that has come out, given that of its packet."""
        while self._keys and self._keys[0] <= packet_stamp:
            key = self._keys.popleft()
            self.groups += 1
            while self._unused and self._unused[0] < key:  # packets that gave no frame
                heapq.heappop(self._unused)
        return heapq.heappop(self._unused) if self._unused else packet_stamp
