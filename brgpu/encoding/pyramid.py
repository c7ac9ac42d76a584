"""The eight regions of VISOR section 2.1: the whole image, three stripes and four quadrants.

Their borders cut an image into 4 x 2 cells. Each descriptor is counted once, in its cell, and the
regions are sums of cells.
"""

import torch.nn.functional as F
from torch import Tensor

CELLS = 8
REGIONS = 8

_ROW_CUTS = (1 / 3, 1 / 2, 2 / 3)
_COLUMN_CUTS = (1 / 2,)
_WHOLE_IMAGE_WEIGHT = 4.4  # times any other region's weight; chosen within VOC 2007 trainval
_CELLS_OF_REGION = [range(8), (0, 1), range(2, 6), (6, 7), (0, 2), (1, 3), (4, 6), (5, 7)]


def split_cells(grid: Tensor, rows: Tensor, columns: Tensor) -> list[Tensor]:
    """Cut a (B, rows, columns, ...) grid into its cells, row by row.

    `rows` and `columns` give the grid's centres, as fractions of the image's height and width.
    """

    def cuts(centres: Tensor, at: tuple[float, ...]) -> list[int]:
        return [int((centres < cut).sum()) for cut in at]

    bands = grid.tensor_split(cuts(rows, _ROW_CUTS), 1)
    across = cuts(columns, _COLUMN_CUTS)
    return [cell for band in bands for cell in band.tensor_split(across, 2)]


def pool_regions(cells: Tensor) -> Tensor:
    """(B, 8 cells, ...) sums -> (B, 8 regions, ...)."""
    member = cells.new_tensor(
        [[cell in region for cell in range(CELLS)] for region in _CELLS_OF_REGION]
    )
    return (member @ cells.flatten(2)).view(cells.shape)


def hellinger(regions: Tensor) -> Tensor:
    """(B, R, ...) -> (B, D): signed square roots, with unit length in each region and in all."""
    roots = regions.flatten(2).abs().sqrt_().copysign_(regions.flatten(2))
    return F.normalize(F.normalize(roots, dim=2).flatten(1), dim=1)


def balance(vectors: Tensor, parts: int) -> Tensor:
    """Give all `parts` of each region of (B, D) vectors one length, and the whole image more.

    A texture that fills much of a picture then cannot drown the rest.
    """
    by_part = F.normalize(vectors.view(len(vectors), REGIONS, parts, -1), dim=3)
    regions = F.normalize(by_part.flatten(2), dim=2)
    regions[:, 0] *= _WHOLE_IMAGE_WEIGHT**0.5
    return F.normalize(regions.flatten(1), dim=1)
