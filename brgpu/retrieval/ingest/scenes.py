"""Undoing the cuts that a visitor makes in the view of a fixed camera.

Something that appears from one frame to the next looks like a cut to a similar slide. What tells
them apart comes later: most of the view stays as it was, and then all of it returns.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from brgpu.images.perceptual import are_copies, unchanged_share
from brgpu.retrieval.store.records import Picture

_BACKDROP = 0.5  # the share of the view that a visitor leaves as it was
_LONGEST_VISIT = 900  # frames, which is half an hour


def join_visits(frames: Sequence[Picture]) -> list[Picture]:
    """The frames of one video, with each visit in the same shot as the view before and after it."""
    hashes = [frame.hash or b"" for frame in frames]
    cuts = [i for i in range(1, len(frames)) if frames[i].start != frames[i - 1].start]
    hard = [i for i in cuts if unchanged_share(hashes[i - 1], hashes[i]) < _BACKDROP]
    starts = [0]
    returned = 0  # the frame at which the view last came back
    for cut in cuts:
        if cut <= returned:
            continue
        next_hard = bisect_left(hard, cut)
        end = hard[next_hard] if next_hard < len(hard) else len(frames)
        later = hashes[cut + 1 : min(end, cut + _LONGEST_VISIT)]
        returns = are_copies([hashes[cut - 1]], later)[0]
        if returns.any():
            returned = cut + 1 + int(returns.argmax())
        else:
            starts.append(cut)
    joined = []
    for first, end in pairwise([*starts, len(frames)]):
        start, stop = frames[first].start, frames[end - 1].stop
        joined += [frame._replace(start=start, stop=stop) for frame in frames[first:end]]
    return joined
