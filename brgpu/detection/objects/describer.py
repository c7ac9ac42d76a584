"""From pixels to a picture's vector and its regions, in one forward pass for each view.

A *view* is the whole picture or a tile. A region's vector is the mean of the last tokens that its
box covers, passed through the layers that follow the attention in SigLIP's pooling head.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from brgpu.boxes import box_area, box_ioa
from brgpu.detection.objects import tiles
from brgpu.detection.objects.nouns import load_nouns
from brgpu.detection.objects.proposer import LAYERS, WEIGHTS, Proposals, Proposer
from brgpu.detection.objects.regions import REGION_COUNTS, SCORE_SPREAD, Regions
from brgpu.features.pretrained import Model
from brgpu.images.load import Crop, image_size, load_image
from brgpu.images.raster import BilinearSize, Size
from brgpu.indexing import take
from brgpu.storage.bundle import Bundle

_CANDIDATES = 96  # proposals that are described, before some are chosen
_FROM_TILE = 32  # proposals
_WHOLE_SHARE = 0.3  # of a tile's, in the vector of a box that both see
_OBJECTNESS = 0.6  # the weight of its logarithm, in choosing regions
_SHARPNESS = 2.0  # of the contest among regions for each noun
_SURROUNDINGS = 3.0  # a given box is described in a window of this many times its sides
_LEAST_LOG = -12.0  # of an objectness or an area


class Described(NamedTuple):
    """B pictures' (B, D) vectors of unit length, and their (B, K) regions, likeliest first."""

    vectors: Tensor
    regions: Regions


@cache
def load_proposer(device: torch.device) -> Proposer:
    """Return the shipped proposer."""
    return Proposer.from_bundle(Bundle.load(WEIGHTS, "proposer").to(device))


def coverage(boxes: Tensor, side: int) -> Tensor:
    """Return the (..., side²) shares of (..., 4) boxes that lie in each cell of a square grid."""
    edges = torch.linspace(0, 1, side + 1, device=boxes.device)
    low, high = boxes[..., None].chunk(2, -2)
    lengths = torch.minimum(edges[1:], high) - torch.maximum(edges[:-1], low)
    across, down = lengths.clamp(min=0).unbind(-2)
    areas = (down[..., :, None] * across[..., None, :]).flatten(-2)
    return F.normalize(areas, p=1, dim=-1)


def _box_means(tokens: Tensor, boxes: Tensor) -> Tensor:
    """(B, H, H, D) tokens and (B, K, 4) boxes -> (B, K, D)."""
    return coverage(boxes, tokens.shape[1]) @ tokens.flatten(1, 2)


class Describer:
    """Finds and describes the regions of pictures.

    Args:
        model: One for which `has_regions` holds.
        detail: "normal" or "high".
    """

    def __init__(self, model: Model, detail: str) -> None:
        self.model = model
        self.detail = detail
        self.device = model.device

    def fit_size(self, size: Size) -> Size:
        """Return the width and height at which a picture of this size is loaded."""
        wanted = tiles.tiled_size(size) if self.detail == "high" else (tiles.TILE, tiles.TILE)
        return BilinearSize(*wanted)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Described:
        """Describe (B, 3, H, W) uint8 images of a size that `fit_size` chose."""
        with torch.autocast(self.device.type, enabled=False):
            look = self._look_at_tiles if self.detail == "high" else self._look
            pooled, proposals, means = look(images)
            regions = self._chosen(self._regions(means, proposals), proposals.logits.isfinite())
        return Described(F.normalize(pooled, dim=1), regions)

    def _view(self, images: Tensor, count: int) -> tuple[Tensor, Proposals, Tensor]:
        """Return the images' pooled vectors, `count` proposals, and last tokens."""
        output = self.model.vision.forward(images, LAYERS)
        proposals = load_proposer(self.device).propose(output.hidden, count)
        return output.pooled, proposals, output.tokens

    def _look(self, images: Tensor) -> tuple[Tensor, Proposals, Tensor]:
        """Return the images' pooled vectors, their proposals, and the mean token of each."""
        pooled, proposals, tokens = self._view(images, _CANDIDATES)
        return pooled, proposals, _box_means(tokens, proposals.boxes)

    def _look_at_tiles(self, images: Tensor) -> tuple[Tensor, Proposals, Tensor]:
        """`_look`, with the tiles too. A box's mean comes mostly from those that hold all of it."""
        side = tiles.TILE
        height, width = images.shape[2:]
        shrunk = F.interpolate(images.float(), (side, side), mode="bilinear", antialias=True)
        pooled, whole, whole_tokens = self._view(shrunk, REGION_COUNTS["high"])
        corners = tiles.tile_corners((width, height))
        views = [
            self._view(images[..., y : y + side, x : x + side], _FROM_TILE) for x, y in corners
        ]
        windows = pooled.new_tensor([(x, y, x + side, y + side) for x, y in corners])
        windows /= pooled.new_tensor([width, height]).tile(2)
        proposals = tiles.merge(whole, [found for _, found, _ in views], windows, _CANDIDATES)

        shares = box_ioa(proposals.boxes, windows) ** 4
        sums = _WHOLE_SHARE * _box_means(whole_tokens, proposals.boxes)
        for (_, _, tokens), window, share in zip(views, windows, shares.unbind(2), strict=True):
            sums += share[..., None] * _box_means(tokens, tiles.to_window(proposals.boxes, window))
        return pooled, proposals, sums / (_WHOLE_SHARE + shares.sum(2, keepdim=True))

    def _regions(self, means: Tensor, proposals: Proposals) -> Regions:
        projected = self.model.vision.project(means.flatten(0, 1)).unflatten(0, means.shape[:2])
        vectors = F.normalize(projected, dim=2)
        traits = [
            load_nouns(self.device).hubness(vectors),
            F.logsigmoid(proposals.logits).clamp(min=_LEAST_LOG),
            box_area(proposals.boxes).log().clamp(min=_LEAST_LOG),
        ]
        return Regions(torch.cat([vectors, torch.stack(traits, 2)], 2), proposals.boxes)

    def _chosen(self, candidates: Regions, is_real: Tensor) -> Regions:
        """Keep the regions that would be their picture's best for some noun, or nearly so.

        So the twelfth face in a crowd gives way to the only lamp.
        """
        _, log_objectness, _ = candidates.traits.unbind(2)
        scores = candidates.vectors @ load_nouns(self.device).centred.T / SCORE_SPREAD
        scores += _OBJECTNESS * log_objectness[..., None]
        scores.masked_fill_(~is_real[..., None], -math.inf)
        wins = (_SHARPNESS * scores).log_softmax(1)
        worth = (wins + scores.amax(1, keepdim=True)).logsumexp(2)
        worth[:, 0] = math.inf  # the likeliest object, which padding repeats
        places = worth.topk(REGION_COUNTS[self.detail]).indices.sort(1).values
        places *= take(is_real, places)
        return Regions(take(candidates.features, places), take(candidates.boxes, places))

    @torch.no_grad()
    def describe_crop(self, crop: Crop) -> Regions:
        """Return the (1, 1) region of a box that a person gave, seen with its surroundings."""
        size = torch.tensor(image_size(crop.image), dtype=torch.float32).tile(2)
        box = torch.tensor([float(value) for value in crop.box]).round().clamp(0 * size, size)
        margin = (_SURROUNDINGS - 1) / 2 * (box[2:] - box[:2])
        window = (box + torch.cat([-margin, margin])).clamp(0 * size, size)
        side = BilinearSize(tiles.TILE, tiles.TILE)
        pixels = load_image(Crop(crop.image, window.tolist()), lambda _: side).pixels
        with torch.autocast(self.device.type, enabled=False):
            tokens = self.model.vision.tokens(pixels[None].to(self.device)).float()
            means = _box_means(tokens, tiles.to_window(box, window)[None, None].to(self.device))
            boxes = (box / size)[None, None].to(self.device)
            return self._regions(means, Proposals(boxes, torch.zeros_like(boxes[..., 0])))
