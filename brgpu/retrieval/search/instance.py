"""Instance search (VISOR section 7): geometric verification of a shortlist, with kornia."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from brgpu.errors import ImageError
from brgpu.features.sift import to_grey
from brgpu.images.load import ImageLike, in_background, load_image, longest_side
from brgpu.progress import progress
from brgpu.retrieval.hits import Hit, Hits

#: Unrelated photos rarely reach this many matches that fit one homography.
ENOUGH_INLIERS = 15

_FIT = longest_side(512, least=48)
_KEYPOINTS = 1000
_RATIO = 0.85  # the most that a match's distance may be of the second best's
_PIXELS = 4.0  # how far from where the homography puts it an inlier may lie


class _Keypoints(NamedTuple):
    """(n, 2) positions in pixels, and (n, 128) SIFT descriptors."""

    positions: Tensor
    descriptors: Tensor


def _inliers(a: _Keypoints, b: _Keypoints) -> int:
    """The number of matches between two images that one homography explains."""
    from kornia.feature import match_smnn
    from kornia.geometry import RANSAC

    _, pairs = match_smnn(a.descriptors, b.descriptors, _RATIO)
    if len(pairs) < ENOUGH_INLIERS:
        return 0
    ransac = RANSAC("homography", _PIXELS, batch_size=1024, max_iter=4, seed=0)
    _, is_inlier = ransac(a.positions[pairs[:, 0]], b.positions[pairs[:, 1]])
    return int(is_inlier.sum())


@torch.no_grad()
def _keypoints(images: Sequence[ImageLike], device: torch.device) -> Iterator[_Keypoints | None]:
    """Each image's keypoints, or None for one that cannot be read."""
    from kornia.feature import SIFTFeature

    with torch.random.fork_rng([]):  # its layers draw weights that it then overwrites
        sift = SIFTFeature(_KEYPOINTS, device=device).eval()
    for photo in in_background(lambda image: load_image(image, _FIT), images):
        if isinstance(photo, ImageError):
            yield None
            continue
        frames, responses, descriptors = sift(to_grey(photo.pixels[None].to(device) / 255))
        is_real = responses[0] > 0  # the rest is padding
        yield _Keypoints(frames[0, is_real, :, 2], descriptors[0, is_real])


def rerank_by_geometry(
    hits: Hits, examples: Sequence[ImageLike], shortlist: int, device: torch.device
) -> Hits:
    """Count the inliers of the first `shortlist` hits, and put first those that have enough."""
    known = [keypoints for keypoints in _keypoints(examples, device) if keypoints]
    candidates = hits[:shortlist]
    found = progress(_keypoints(candidates, device), "Verifying", len(candidates))
    counted = []
    for hit, keypoints in zip(candidates, found, strict=True):
        counts = [_inliers(example, keypoints) for example in known] if keypoints else []
        counted.append(replace(hit, inliers=max(counts, default=0)))

    def verified_inliers(hit: Hit) -> int:
        return hit.inliers if hit.inliers and hit.inliers >= ENOUGH_INLIERS else 0

    return Hits(sorted([*counted, *hits[shortlist:]], key=verified_inliers, reverse=True))
