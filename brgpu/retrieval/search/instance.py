"""Instance search (VISOR section 7): geometric verification of a shortlist, with kornia."""

from collections.abc import Sequence

import torch
from torch import Tensor

from brgpu.errors import ImageError
from brgpu.features.sift import to_grey
from brgpu.images.load import ImageLike, Photo, in_background, load_image, longest_side
from brgpu.progress import progress

#: Unrelated photos rarely reach this many matches that fit one homography.
ENOUGH_INLIERS = 15

_FIT = longest_side(512, least=48)
_KEYPOINTS, _RATIO, _PIXELS = 1000, 0.85, 4.0


class Verifier:
    """Counts the keypoint matches with any of the `examples` that one homography explains."""

    def __init__(self, examples: Sequence[ImageLike], device: torch.device) -> None:
        from kornia.feature import SIFTFeature

        with torch.random.fork_rng([]):  # its layers draw weights that it then overwrites
            self._sift = SIFTFeature(_KEYPOINTS, device=device).eval()
        self._device = device
        photos = in_background(lambda example: load_image(example, _FIT), examples)
        self._examples = [self._describe(photo) for photo in photos if isinstance(photo, Photo)]

    @torch.no_grad()
    def _describe(self, photo: Photo) -> tuple[Tensor, Tensor]:
        frames, responses, descriptors = self._sift(
            to_grey(photo.pixels[None].to(self._device) / 255)
        )
        real = responses[0] > 0
        return frames[0, real, :, 2], descriptors[0, real]

    def _inliers(self, a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> int:
        from kornia.feature import match_smnn
        from kornia.geometry import RANSAC

        pairs = match_smnn(a[1], b[1], _RATIO)[1]
        if len(pairs) < ENOUGH_INLIERS:
            return 0
        ransac = RANSAC("homography", _PIXELS, batch_size=1024, max_iter=4, seed=0)
        return int(ransac(a[0][pairs[:, 0]], b[0][pairs[:, 1]])[1].sum())

    def count(self, images: Sequence[ImageLike]) -> list[int]:
        """Each image's inliers; 0 for one that cannot be read."""
        counts = []
        for photo in progress(
            in_background(lambda i: load_image(i, _FIT), images), "Verifying", len(images)
        ):
            found = None if isinstance(photo, ImageError) else self._describe(photo)
            counts.append(
                max((self._inliers(e, found) for e in self._examples if found), default=0)
            )
        return counts
