"""Regions, which are boxes with vectors, and how a query scores them.

A region's *features* are its vector and three *traits*: its hubness (see `Nouns`), the logarithm of
its objectness, and that of its share of the picture's area. Every score is linear in the features.
The constants were chosen on COCO photos that the proposer was not trained on, and on VOC 2007 val.
"""

from typing import Literal, NamedTuple

from torch import Tensor

#: How much an index keeps of a picture: one vector; regions too; or more regions, from tiles.
Detail = Literal["low", "normal", "high"]
#: The regions of a picture, at each detail.
REGION_COUNTS: dict[str, int] = {"low": 0, "normal": 32, "high": 64}

TRAITS = 3
#: The standard deviation of regions' inner products with a centred text vector.
SCORE_SPREAD = 0.016
#: Of two objects in a picture whose IoU is higher, the weaker is not reported.
SAME_OBJECT = 0.4

# The traits' weights, for a score in standard deviations. A box must fit its object, so objectness
# counts for much. A picture need only show it, and small things get too little objectness.
_HUBNESS = -0.5 / SCORE_SPREAD
OBJECT_TRAITS = (_HUBNESS, 1.1, 0.0)
PICTURE_TRAITS = (_HUBNESS, 0.3, -0.15)


class Regions(NamedTuple):
    """Any number of regions. A picture with fewer than its detail allows repeats its first.

    Attributes:
        features: (..., D + 3) float32.
        boxes: (..., 4) xyxy, as shares of the picture's width and height.
    """

    features: Tensor
    boxes: Tensor

    @property
    def vectors(self) -> Tensor:
        """(..., D), of about unit length."""
        return self.features[..., :-TRAITS]

    @property
    def traits(self) -> Tensor:
        """(..., 3)."""
        return self.features[..., -TRAITS:]
