"""From what `detect` is given to feature maps, in order."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from brgpu.detection.features import Features
from brgpu.detection.results import Detections
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import extract_stream
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike, is_whole_video, pictures

log = logging.getLogger("brgpu")


@dataclass(frozen=True)
class Input:
    """An image or a video, and whether it is skipped if it cannot be read."""

    source: ImageLike | ImageError
    skippable: bool

    def is_video(self) -> bool:
        """Whether it is a whole video, and so much work."""
        try:
            return is_whole_video(self.source)
        except ImageError:  # a hit whose file has changed; reading it will say so
            return False


@dataclass(frozen=True)
class Picture:
    """An image or a video frame, ready to be searched.

    Attributes:
        number: Its input's place among all inputs.
        source: The input, or the moment in it.
        size: The upright original's width and height.
        map: Its features.
    """

    number: int
    source: ImageLike
    size: Size
    map: Tensor


@dataclass(frozen=True)
class Skipped:
    """An input that cannot be read or, without an `error`, one of brgpu's own drawings."""

    number: int
    error: ImageError | None


def read_pictures(
    inputs: Iterable[tuple[int, Input]], features: Features
) -> Iterator[Picture | Skipped]:
    """Decode and describe numbered inputs. One that is not skippable raises its `ImageError`."""
    waiting: deque[tuple[int, Input]] = deque()

    def to_load() -> Iterator[ImageLike | ImageError]:
        for number, item in inputs:
            try:
                for picture in pictures(item.source, item.skippable, features.fit_size):
                    waiting.append((number, Input(picture.source, picture.skippable)))
                    yield picture.image
            except ImageError as error:
                waiting.append((number, item))
                yield error

    for result in extract_stream(features.extract, to_load(), features.fit_size, features.device):
        number, item = waiting.popleft()
        if isinstance(result, ImageError):
            if not item.skippable:
                raise result
            yield Skipped(number, result)
            continue
        photo, maps = result
        assert not isinstance(item.source, ImageError)
        if item.skippable and photo.drawn:
            yield Skipped(number, None)
        else:
            yield Picture(number, item.source, photo.size, maps[0])


def without_skipped(results: Iterable[Detections | Skipped]) -> Iterator[Detections]:
    """Give notice of each unreadable input. It is an error if all inputs were skipped."""
    reason = None
    any_read = False
    for result in results:
        if isinstance(result, Detections):
            any_read = True
            yield result
        elif result.error:
            log.warning("Skipped %s", result.error)
            reason = f"the last was {result.error}"
        else:
            reason = reason or "they are brgpu's own drawings"
    if reason and not any_read:
        raise BrgpuError(f"Every image was skipped; {reason.rstrip('.')}.")
