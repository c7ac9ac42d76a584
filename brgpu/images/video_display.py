"""Decoded video frames as a player shows them on an ordinary screen: shape, turn and colour."""

import math
import struct
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from brgpu.images.light import HLG, PQ, Floats, compress_highlights, to_light

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.video.reformatter import VideoReformatter

# The codes below are those of ITU-T H.273.
_UNSPECIFIED = 2
_KNOWN_MATRICES = frozenset({0, 1, 2, 4, 5, 6, 7, 9})  # from YUV to RGB; FFmpeg refuses the rest
_BT2020 = 9
_DISPLAY_P3 = 12
_TO_BT709 = {  # in linear light
    _BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    _DISPLAY_P3: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
_TABLE_SIDE = 65  # the finest colour table that Pillow takes


class Display(NamedTuple):
    """How a frame is to be shown.

    Attributes:
        width: In square pixels, before any turn.
        height: Likewise.
        degrees: The turn, counter-clockwise, from 0 to 359.
        mirrored: Whether left and right are swapped before the turn.
        hdr: The code of its transfer function if it has a high dynamic range, else 0.
    """

    width: int
    height: int
    degrees: int
    mirrored: bool
    hdr: int


def display_of(frame: "VideoFrame", stream: "VideoStream") -> Display:
    """How the file says that a frame is to be shown."""
    from av.sidedata.sidedata import SideDataContainer

    # Not `frame.side_data`, a reference cycle that would keep the frame's pixels in memory.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    # The stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
    return Display(
        width=max(1, round(frame.width * (stream.sample_aspect_ratio or 1))),
        height=frame.height,
        degrees=round(math.degrees(math.atan2(c, d))) % 360,
        mirrored=a * d < b * c,
        hdr=frame.color_trc if frame.color_trc in (PQ, HLG) else 0,
    )


def _srgb_signal(light: Floats) -> Floats:
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


@cache
def _colour_table(hdr: int, primaries: int) -> ImageFilter.Color3DLUT:
    """From a video's RGB signal to sRGB."""
    steps = np.linspace(0, 1, _TABLE_SIDE)
    blue, green, red = np.meshgrid(steps, steps, steps, indexing="ij")
    light = to_light(np.stack([red, green, blue], axis=-1).reshape(-1, 3), hdr)
    light = np.maximum(light @ np.transpose(_TO_BT709.get(primaries, np.eye(3))), 0)
    light = compress_highlights(light) if hdr else np.minimum(light, 1)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, _srgb_signal(light).astype(np.float32))


def new_converter() -> "VideoReformatter":
    """Make a pixel converter. PyAV's shared one hangs in a forked process, such as a worker."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter()


def to_rgb_frame(
    frame: "VideoFrame", size: tuple[int, int], converter: "VideoReformatter", interpolation: str
) -> "VideoFrame":
    """A frame's signal as 8-bit RGB at (width, height), by the matrix and range that it names."""
    if frame.colorspace not in _KNOWN_MATRICES:
        frame.colorspace = _UNSPECIFIED
    return converter.reformat(frame, *size, "rgb24", interpolation=interpolation)


def as_shown(frame: "VideoFrame", stream: "VideoStream") -> Image.Image:
    """A frame as an upright RGB image with square pixels."""
    display = display_of(frame, stream)
    rgb = to_rgb_frame(frame, (display.width, display.height), new_converter(), "BILINEAR")
    image: Image.Image = rgb.to_image()
    primaries = frame.color_primaries
    if display.hdr and primaries == _UNSPECIFIED:
        primaries = _BT2020
    if display.hdr or primaries in _TO_BT709:
        image = image.filter(_colour_table(display.hdr, primaries))
    if display.mirrored:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.rotate(display.degrees, expand=True) if display.degrees else image
