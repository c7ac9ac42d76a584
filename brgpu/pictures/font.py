"""The font of captions."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import ImageFont


@cache
def font(size: int) -> ImageFont.FreeTypeFont:
    """Load matplotlib's DejaVu Sans, which has the accents that Pillow's own font lacks."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def one_line(text: str) -> str:
    """Replace line breaks, control characters and undecodable bytes by '?'."""
    return "".join(c if c.isprintable() else "?" for c in text)
