"""The light edits after which a picture should still be found as a copy."""

import io
from collections.abc import Callable

from PIL import Image, ImageDraw, ImageEnhance, ImageFont


def recompressed(image: Image.Image, kind: str = "JPEG", quality: int = 30) -> Image.Image:
    """Save a picture with loss, and load it again."""
    stream = io.BytesIO()
    image.save(stream, kind, quality=quality)
    return Image.open(stream).convert("RGB")


def scaled(image: Image.Image, factor: float) -> Image.Image:
    """Resize a picture by a factor."""
    return image.resize((round(image.width * factor), round(image.height * factor)))


def trimmed(
    image: Image.Image, left: float, top: float, right: float, bottom: float
) -> Image.Image:
    """Cut these shares of its width and height off a picture."""
    width, height = image.size
    return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))


def watermarked(image: Image.Image) -> Image.Image:
    """Write a name in the lower right corner."""
    image = image.copy()
    corner = (0.97 * image.width, 0.97 * image.height)
    font = ImageFont.load_default(image.height / 18)
    ImageDraw.Draw(image).text(corner, "(c) A. Person", "white", font, anchor="rd")
    return image


def captioned(image: Image.Image) -> Image.Image:
    """Cover the bottom with a black band and a line of text."""
    image = image.copy()
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0.92 * image.height, *image.size), "black")
    font = ImageFont.load_default(image.height / 20)
    draw.text((10, 0.93 * image.height), "The last day of the holidays", "white", font)
    return image


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "half size": lambda image: recompressed(scaled(image, 0.5), quality=75),
    "quarter size": lambda image: recompressed(scaled(image, 0.25), quality=75),
    "poor thumbnail": lambda image: recompressed(scaled(image, 160 / max(image.size))),
    "JPEG 30": recompressed,
    "WebP": lambda image: recompressed(image, "WEBP", 50),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "more contrast": lambda image: ImageEnhance.Contrast(image).enhance(1.2),
    "gamma": lambda image: image.point(lambda value: round(255 * (value / 255) ** 0.8)),
    "watermark": watermarked,
    "caption": captioned,
    "trimmed all round": lambda image: trimmed(image, 0.02, 0.02, 0.02, 0.02),
    "trimmed at a corner": lambda image: trimmed(image, 0.02, 0.01, 0, 0),
}
