"""A grid of thumbnails with captions."""

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw

from brgpu.images.load import ImageLike, Photo, in_background, load_image, longest_side
from brgpu.pictures.font import font, one_line

_GAP = 8  # pixels between tiles
_CAPTION_HEIGHT = 20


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
    *,
    side: int = 200,
    columns: int | None = None,
) -> Image.Image:
    """Lay out thumbnails in a grid, row by row.

    Args:
        images: One for each tile. None, or a file that cannot be read, leaves its tile blank.
        captions: The line to write under each tile.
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
    fit = longest_side(side, enlarge=True)
    photos = in_background(lambda image: None if image is None else load_image(image, fit), images)
    for place, (photo, caption) in enumerate(zip(photos, captions, strict=True)):
        row, column = divmod(place, columns)
        x = _GAP + column * cell_width
        y = _GAP + row * cell_height
        draw.rectangle((x, y, x + side - 1, y + side - 1), fill="#f1f1f3")
        if isinstance(photo, Photo):
            tile = photo.to_pil()
            sheet.paste(tile, (x + (side - tile.width) // 2, y + (side - tile.height) // 2))
        _draw_caption(draw, caption, x, y + side + 3, side)
    return sheet
