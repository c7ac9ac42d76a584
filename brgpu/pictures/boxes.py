"""Boxes drawn on a photo."""

import zlib
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from brgpu.images.load import ImageLike, load_image, longest_side
from brgpu.pictures.font import font, one_line


def _colour_of(label: str) -> str:
    return f"hsl({zlib.crc32(label.encode()) % 360}, 95%, 65%)"


def _draw_caption(
    picture: Image.Image, text: str, box: Sequence[float], colour: str, scale: float
) -> None:
    """Write `text` above a box's top left corner, moved into the picture if need be."""
    draw = ImageDraw.Draw(picture)
    face = font(round(13 * scale))
    width = draw.textlength(text, face) + 6 * scale
    height = 17 * scale
    left, top, _, _ = box
    x = max(0, min(left, picture.width - width))
    y = max(0, top - height)
    draw.rectangle((x, y, x + width, y + height), fill=colour)
    draw.text((x + 3 * scale, y + height / 2), text, "black", face, anchor="lm")


def draw_boxes(
    image: ImageLike,
    boxes: Tensor,
    labels: Sequence[str],
    scores: Tensor | None = None,
    *,
    side: int = 2000,
) -> Image.Image:
    """Draw labelled boxes on a copy of an image.

    Args:
        image: The photo, which is shown upright.
        boxes: (N, 4) xyxy, in pixels of the upright original. The first is drawn on top.
        labels: N class names. A class has the same colour in every picture.
        scores: (N,) numbers to write after the labels.
        side: The greatest length of the result's longer side, in pixels.

    Returns:
        An RGB image.
    """
    photo = load_image(image, longest_side(side))
    picture = photo.to_pil()
    shrinkage = torch.tensor(picture.size) / torch.tensor(photo.size)
    corners = (boxes.cpu() * shrinkage.tile(2)).tolist()
    names = [one_line(label) for label in labels]
    scale = max(1, max(picture.size) / 500)  # lines and letters grow with the picture
    back_to_front = range(len(corners))[::-1]
    draw = ImageDraw.Draw(picture)
    for i in back_to_front:
        draw.rectangle(corners[i], outline=_colour_of(names[i]), width=round(2.5 * scale))
    for i in back_to_front:  # after the lines, so that none crosses a caption
        text = names[i] if scores is None else f"{names[i]} {scores[i]:.2f}"
        if text:
            _draw_caption(picture, text, corners[i], _colour_of(names[i]), scale)
    return picture
