"""Any decoded pixels to 8-bit RGB."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageCms


def to_bytes(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Scale deep or floating-point samples to uint8, without clipping.

    White is the top of the smallest usual range that holds the data, so 12-bit data in a 16-bit
    file is not black. Data in no usual range is stretched from its least to its greatest value.
    """
    if values.dtype == np.uint8:
        return values
    floating = values.dtype.kind == "f"
    samples = values.astype(np.float32)
    finite = np.isfinite(samples)
    low, high = samples.min(where=finite, initial=0), samples.max(where=finite, initial=0)
    whites = [] if floating else [255, 1023, 4095, 16383, 65535]
    whites = [1] if high <= 1 else [255] if floating and high > 64 else whites
    white = next((w for w in whites if low == 0 and high <= w), high)
    np.nan_to_num(samples, copy=False, nan=low, posinf=white, neginf=low)
    samples -= low
    samples *= 255 / max(white - low, 1e-30)
    return np.rint(samples, out=samples).astype(np.uint8)


def from_array(values: np.ndarray[Any, Any]) -> Image.Image:
    """(H, W) or (H, W, 1 to 4) samples of any type, as an 8-bit image."""
    if values.ndim == 3 and values.shape[2] in (2, 4):  # alpha has a range of its own
        return Image.fromarray(np.dstack([to_bytes(values[..., :-1]), to_bytes(values[..., -1])]))
    return Image.fromarray(to_bytes(values[..., 0] if values.shape[2:] == (1,) else values))


def to_rgb(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it on a white page."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        clear = image.info.get("transparency")
        image = Image.fromarray(np.where(values == clear, np.uint8(255), to_bytes(values)))
    if image.has_transparency_data:
        over = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(over, mask=over)
    if image.mode == "CMYK" and (inks := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # a broken profile leaves the plain formula
            screen = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(inks), screen, outputMode="RGB")
                or image
            )
    return image if image.mode == "RGB" else image.convert("RGB")
