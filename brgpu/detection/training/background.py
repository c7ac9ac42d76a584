"""The unlabelled photos that training takes as negatives."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from brgpu.detection.seen import SeenImages
from brgpu.detection.settings import BACKGROUND
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import Keyed, map_in_threads
from brgpu.images.decode import Fit
from brgpu.images.load import ImageLike, ImagesLike, InputImage, Photo, expand, load_image


class Background:
    """The photos that the user gave, and the training set's images without a label file."""

    def __init__(self, given: ImagesLike | None, unlabelled: Sequence[ImageLike]) -> None:
        images: Iterable[InputImage] = expand(given)
        if isinstance(given, Iterator):  # such as a torch dataset's images, too many to hold
            rng = random.Random(0)
            images = heapq.nsmallest(BACKGROUND, images, key=lambda _: rng.random())
        self._pool = list(images)
        self._any_given = bool(self._pool)
        self._pool += [InputImage(image, in_folder=True) for image in unlabelled]

    def __len__(self) -> int:
        """How many photos are drawn."""
        return min(BACKGROUND, len(self._pool))

    def draw(
        self, seed: int, fit: Fit, labelled: SeenImages
    ) -> Iterator[Keyed[ImageLike, ImageLike]]:
        """Yield random photos, each loaded at the size that `fit` gives and keyed by its source.

        Those that are among the `labelled` images are left out, and so are those that cannot be
        read. But a file that was named must be readable, and so must some photo.
        """

        def load_unless_labelled(source: ImageLike) -> Photo | None:
            photo = load_image(source, fit)
            return None if labelled.holds(source, preview=photo) else photo

        drawn = random.Random(seed).sample(self._pool, len(self))
        keyed = (Keyed[InputImage, ImageLike](image, image.source) for image in drawn)
        errors = []
        for image, photo in map_in_threads(load_unless_labelled, keyed):
            if isinstance(photo, ImageError):
                if not image.in_folder and isinstance(image.source, str | Path):
                    raise photo
                errors.append(photo)
            elif photo is not None:
                assert not isinstance(image.source, ImageError)
                yield Keyed(image.source, photo)
        if self._any_given and len(errors) == len(drawn):
            raise BrgpuError(f"No background photo can be read; the first was {errors[0]}")
