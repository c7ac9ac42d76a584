"""Boxes drawn on a photo."""

import zlib
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from brgpu.images.load import ImageLike, load_image, longest_side
from brgpu.pictures.font import font, one_line


def draw_boxes(
    image: ImageLike,
    boxes: Tensor,
    labels: Sequence[str],
    scores: Tensor | None = None,
    *,
    side: int = 2000,
) -> Image.Image:
    """The upright image, at most `side` pixels long, with (n, 4) xyxy `boxes` in original pixels.

    The first box is drawn on top, and a class has the same colour in every picture.
    """
    photo = load_image(image, longest_side(side))
    picture = photo.to_pil()
    draw, unit = ImageDraw.Draw(picture), max(1, max(picture.size) / 500)
    scaled = boxes.cpu() * (torch.tensor(picture.size) / torch.tensor(photo.size)).tile(2)
    names, rows = [one_line(label) for label in labels], list(enumerate(scaled.tolist()))[::-1]
    colours = [f"hsl({zlib.crc32(name.encode()) % 360}, 95%, 65%)" for name in names]
    for i, box in rows:
        draw.rectangle(box, outline=colours[i], width=round(2.5 * unit))
    for i, (x0, y0, _, _) in rows:  # after the lines, so that none crosses a label
        name, colour = names[i], colours[i]
        text = name if scores is None else f"{name} {scores[i]:.2f}"
        if text:
            face = font(round(13 * unit))
            width, height = draw.textlength(text, face) + 6 * unit, 17 * unit
            x, y = max(0, min(x0, picture.width - width)), max(0, y0 - height)
            draw.rectangle((x, y, x + width, y + height), fill=colour)
            draw.text((x + 3 * unit, y + height / 2), text, "black", face, anchor="lm")
    return picture
