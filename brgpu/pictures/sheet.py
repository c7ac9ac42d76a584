"""A grid of thumbnails with captions."""

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw

from brgpu.errors import ImageError
from brgpu.images.load import ImageLike, in_background, load_image, longest_side
from brgpu.pictures.font import font, one_line

_GAP, _CAPTION = 8, 20


def contact_sheet(
    images: Sequence[ImageLike | None],
    captions: Sequence[str],
    *,
    side: int = 200,
    columns: int | None = None,
) -> Image.Image:
    """Row by row. An image that is absent or cannot be read leaves its tile blank."""
    columns = columns or max(1, min(len(images), max(5, math.isqrt(len(images)))))
    rows = max(1, math.ceil(len(images) / columns))
    sheet = Image.new(
        "RGB", (columns * (side + _GAP) + _GAP, rows * (side + _GAP + _CAPTION) + _GAP), "white"
    )
    draw, face, fit = ImageDraw.Draw(sheet), font(12), longest_side(side, enlarge=True)
    photos = in_background(lambda image: None if image is None else load_image(image, fit), images)
    for i, (photo, caption) in enumerate(zip(photos, captions, strict=True)):
        x, y = _GAP + i % columns * (side + _GAP), _GAP + i // columns * (side + _GAP + _CAPTION)
        draw.rectangle((x, y, x + side - 1, y + side - 1), fill="#f1f1f3")
        if photo is not None and not isinstance(photo, ImageError):
            tile = photo.to_pil()
            sheet.paste(tile, (x + (side - tile.width) // 2, y + (side - tile.height) // 2))
        text = one_line(caption)[:60]
        while draw.textlength(text, face) > side:
            text = text[:-2] + "…"
        draw.text((x, y + side + 3), text, "#222222", face)
    return sheet
