"""A grid of thumbnails with captions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from PIL import Image, ImageDraw

from brgpu.images.load import ImageLike, in_background, load_image, longest_side
from brgpu.images.raster import Region, Size
from brgpu.pictures.font import font, one_line

_GAP = 8  # pixels between tiles
_CAPTION_HEIGHT = 20
_SURROUNDINGS = 2.5  # a close-up shows this many times the box's longer side,
_LEAST_VIEW = 0.25  # and at least this share of the picture's


class Highlight(NamedTuple):
    """A box to draw, xyxy in upright pixels, and whether to show only its surroundings."""

    box: Sequence[float]
    close_up: bool = False


def _surroundings(box: Sequence[float], size: Size) -> Region:
    """Return a window round a box, which is square where the picture leaves room for that."""
    x0, y0, x1, y1 = box
    side = max(_SURROUNDINGS * max(x1 - x0, y1 - y0), _LEAST_VIEW * max(size))
    width, height = (min(side, length) for length in size)
    left = min(max(0, (x0 + x1 - width) / 2), size[0] - width)
    top = min(max(0, (y0 + y1 - height) / 2), size[1] - height)
    return left, top, left + width, top + height


def _tile(side: int, shown: tuple[ImageLike | None, Highlight | None]) -> Image.Image | None:
    """Return a thumbnail whose longer side is `side` pixels."""
    image, highlight = shown
    if image is None:
        return None
    fit = longest_side(side, enlarge=True)
    if highlight is None:
        return load_image(image, fit).to_pil()
    photo = load_image(
        image, longest_side(round(side / _LEAST_VIEW)) if highlight.close_up else fit
    )
    window = _surroundings(highlight.box, photo.size) if highlight.close_up else (0, 0, *photo.size)
    left, top, right, bottom = window
    picture = photo.to_pil()
    across, down = picture.width / photo.size[0], picture.height / photo.size[1]
    scale = side / max(right - left, bottom - top)
    size = max(1, round(scale * (right - left))), max(1, round(scale * (bottom - top)))
    region = (
        across * left,
        down * top,
        min(across * right, picture.width),
        min(down * bottom, picture.height),
    )
    tile = picture.resize(size, box=region)
    x0, y0, x1, y1 = highlight.box
    corners = [scale * value for value in (x0 - left, y0 - top, x1 - left, y1 - top)]
    draw = ImageDraw.Draw(tile)
    draw.rectangle(corners, outline="black", width=3)  # so that it shows on any colour
    draw.rectangle(corners, outline="#ffe600", width=2)
    return tile


def _draw_caption(draw: ImageDraw.ImageDraw, caption: str, x: int, y: int, width: int) -> None:
    """Write a caption on one line, shortened to `width` pixels."""
    face = font(12)
    text = one_line(caption)[:60]
    while draw.textlength(text, face) > width:
        text = text[:-2] + "…"
    draw.text((x, y), text, "#222222", face)


def contact_sheet(
    images: Sequence[ImageLike | None],
    captions: Sequence[str],
    highlights: Sequence[Highlight | None] | None = None,
    *,
    side: int = 200,
    columns: int | None = None,
) -> Image.Image:
    """Lay out thumbnails in a grid, row by row.

    Args:
        images: One for each tile. None, or a file that cannot be read, leaves its tile blank.
        captions: The line to write under each tile.
        highlights: The box, if any, to draw on each tile.
        side: The width and height of a tile, in pixels.
        columns: Tiles in a row. By default there are five, or more to keep a large grid square.

    Returns:
        An RGB image.
    """
    columns = columns or max(1, min(len(images), max(5, math.isqrt(len(images)))))
    rows = max(1, math.ceil(len(images) / columns))
    cell_width = side + _GAP
    cell_height = side + _GAP + _CAPTION_HEIGHT
    sheet = Image.new("RGB", (columns * cell_width + _GAP, rows * cell_height + _GAP), "white")
    draw = ImageDraw.Draw(sheet)
    shown = zip(images, highlights or [None] * len(images), strict=True)
    tiles = in_background(partial(_tile, side), shown)
    for place, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        row, column = divmod(place, columns)
        x = _GAP + column * cell_width
        y = _GAP + row * cell_height
        draw.rectangle((x, y, x + side - 1, y + side - 1), fill="#f1f1f3")
        if isinstance(tile, Image.Image):
            sheet.paste(tile, (x + (side - tile.width) // 2, y + (side - tile.height) // 2))
        _draw_caption(draw, caption, x, y + side + 3, side)
    return sheet
