"""From what `detect` is given to its results, in order, with an error in place of a bad file."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from brgpu.detection.features import Features
from brgpu.detection.results import Detections
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import Keyed, extract_keyed, map_in_batches
from brgpu.images.decode import Fit, Size
from brgpu.images.load import ImageLike, is_path, is_whole_video, pictures

log = logging.getLogger("brgpu")


class Input(NamedTuple):
    """An image or a video, and whether it is skipped if it cannot be read."""

    source: ImageLike | ImageError
    skippable: bool

    def is_video(self) -> bool:
        """Tell whether it is a whole video, and so much work."""
        try:
            return is_whole_video(self.source)
        except ImageError:  # a hit whose file has changed; reading it will say so
            return False


class ImageMap(NamedTuple):
    """An image's features, and the width and height of its upright original."""

    map: Tensor
    size: Size


class _Origin(NamedTuple):
    """Where a picture comes from: its input's number, and that image or a moment of that video."""

    number: int
    source: ImageLike | ImageError
    skippable: bool


class _DrawingError(ImageError):
    """A picture is one of brgpu's own drawings, which are skipped without a notice."""


def _pictures(inputs: Iterable[tuple[int, Input]], fit: Fit) -> Iterator[Keyed[_Origin, ImageLike]]:
    """Yield each still image, and the sampled frames of each video."""
    for number, item in inputs:
        try:
            for picture in pictures(item.source, item.skippable, fit):
                yield Keyed(_Origin(number, picture.source, picture.skippable), picture.image)
        except ImageError as error:
            yield Keyed(_Origin(number, item.source, item.skippable), error)


def _maps(
    inputs: Iterable[tuple[int, Input]], features: Features
) -> Iterator[Keyed[_Origin, ImageMap]]:
    """Yield each picture's features. The error of one that is not skippable is raised."""
    fit = features.fit_size
    extracted = extract_keyed(features.describe, _pictures(inputs, fit), fit, features.device)
    for origin, result in extracted:
        if isinstance(result, ImageError):
            if not origin.skippable:
                raise result
            yield Keyed(origin, result)
        elif origin.skippable and result.photo.drawn:
            yield Keyed(origin, _DrawingError(str(result.photo.path), "brgpu drew it"))
        else:
            yield Keyed(origin, ImageMap(result.output[0], result.photo.size))


def detect_each(
    inputs: Iterable[tuple[int, Input]],
    features: Features,
    find: Callable[[list[ImageMap]], list[Detections]],
    batch_size: int,
) -> Iterator[tuple[int, Detections | ImageError]]:
    """Yield what `find` gives for each picture of numbered inputs, after its input's number."""
    for origin, found in map_in_batches(find, _maps(inputs, features), batch_size):
        if isinstance(found, Detections):
            source = origin.source
            assert not isinstance(source, ImageError)
            found = replace(found, image=source)
            if is_path(source):
                found = replace(found, path=os.fspath(source), time=getattr(source, "time", None))
        yield origin.number, found


def without_skipped(results: Iterable[Detections | ImageError]) -> Iterator[Detections]:
    """Give notice of each unreadable input. It is an error if all inputs were skipped."""
    reason = None
    any_read = False
    for result in results:
        if isinstance(result, Detections):
            any_read = True
            yield result
        elif isinstance(result, _DrawingError):
            reason = reason or "they are brgpu's own drawings"
        else:
            log.warning("Skipped %s", result)
            reason = f"the last was {result}"
    if reason and not any_read:
        raise BrgpuError(f"Every image was skipped; {reason.rstrip('.')}.")
