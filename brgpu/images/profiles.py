"""The colour space that a file declares, and the conversion from it to sRGB."""

import hashlib
import io
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms

from brgpu.images.icc import LEVELS, SRGB, SRGB_CURVE, Primaries, is_srgb, rgb_profile
from brgpu.images.light import HLG, PQ, Floats, compress_highlights, to_light
from brgpu.images.metadata import exif_value

_ADOBE_RGB = Primaries((0.64, 0.33), (0.21, 0.71), (0.15, 0.06))
_P3 = Primaries((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
# CICP are the numbers by which videos and newer stills name a colour space (ITU-T H.273).
# These are from its table 2. The codes that are not here are shown as sRGB.
_CICP_PRIMARIES = {
    9: Primaries((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    11: _P3._replace(white=(0.314, 0.351)),
    12: _P3,
}
# H.273, table 3: linear light, and cinema. Television's curves are shown as sRGB, as in videos.
_CICP_GAMMAS = {8: 1.0, 17: 2.6}
_NEAR_SRGB = 0.025  # in x or y; the primaries of PAL and NTSC television are this near
_UNCALIBRATED = 0xFFFF
_COLOUR_MODEL = slice(16, 20)  # the field of an ICC header that holds a key of `_MODES`
_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_CACHED = 16


@dataclass(frozen=True)
class Profile:
    """A colour space other than sRGB.

    Attributes:
        name: It depends only on what the file declares, since it is part of a picture's digest.
        icc: An ICC profile of the space.
    """

    name: bytes
    icc: bytes


def _cicp_curve(transfer: int) -> Floats:
    if transfer in (PQ, HLG):
        return compress_highlights(to_light(LEVELS, transfer))
    return LEVELS ** _CICP_GAMMAS[transfer] if transfer in _CICP_GAMMAS else SRGB_CURVE


def _unless_srgb(name: bytes, icc: bytes) -> Profile | None:
    return None if is_srgb(icc) else Profile(name, icc)


@lru_cache(_CACHED)
def _from_icc(icc: bytes) -> Profile | None:
    # The header is left out of the name: it holds dates, and the program that embedded it.
    return _unless_srgb(hashlib.sha256(icc[128:]).digest(), icc)


@lru_cache(_CACHED)
def _from_cicp(primaries: int, transfer: int) -> Profile | None:
    icc = rgb_profile(_CICP_PRIMARIES.get(primaries, SRGB), _cicp_curve(transfer))
    return _unless_srgb(b"cicp %d %d" % (primaries, transfer), icc)


@lru_cache(_CACHED)
def _from_png_chunks(gamma: float, chromaticity: tuple[float, ...]) -> Profile | None:
    """The colour space in a PNG's `gAMA` and `cHRM` chunks, if its primaries are not sRGB's.

    A gamma alone says little: programs write it from habit, and FFmpeg gives the frames that it
    extracts a camera's gamma, which no player applies.
    """
    white, red, green, blue = zip(chromaticity[::2], chromaticity[1::2], strict=True)
    primaries = Primaries(red, green, blue, white)
    if np.abs(np.subtract(primaries, SRGB)).max() < _NEAR_SRGB:
        return None
    with (
        suppress(np.linalg.LinAlgError, FloatingPointError),
        np.errstate(divide="raise", invalid="raise"),
    ):
        name = repr((gamma, chromaticity)).encode()
        return _unless_srgb(name, rgb_profile(primaries, LEVELS ** (1 / gamma)))
    return None


@lru_cache(1)
def _adobe_rgb() -> Profile:
    return Profile(b"Adobe RGB", rgb_profile(_ADOBE_RGB, LEVELS ** (563 / 256)))


def _exif_says_adobe_rgb(image: Image.Image) -> bool:
    """Cameras embed no profile for Adobe RGB, but set these two tags (DCF 2.0)."""
    return (
        exif_value(image, ExifTags.Base.ColorSpace, ExifTags.IFD.Exif) == _UNCALIBRATED
        and exif_value(image, ExifTags.Interop.InteropIndex, ExifTags.IFD.Interop) == "R03"
    )


def _fits(icc: bytes, mode: str) -> bool:
    """Whether a profile suits an image's channels, which a conversion may have changed."""
    profile_mode = _MODES.get(icc[_COLOUR_MODEL])
    if mode == "CMYK":
        return profile_mode == "CMYK"
    return profile_mode == "RGB" or (profile_mode == "L" and Image.getmodebase(mode) == "L")


def profile_of(image: Image.Image) -> Profile | None:
    """The colour space that an image declares. None stands for sRGB, or no usable declaration."""
    info = image.info
    icc = info.get("icc_profile")
    if image.mode == "LAB":  # Pillow converts it by itself
        return None
    if "cicp" in info and (image.format == "PNG" or not icc):  # PNG alone ranks it above a profile
        return _from_cicp(*info["cicp"])
    if isinstance(icc, bytes) and _fits(icc, image.mode):
        return _from_icc(icc)
    if nclx := info.get("nclx_profile"):  # from a HEIC file that the caller opened
        return _from_cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    if "chromaticity" in info and "srgb" not in info and 0.1 <= info.get("gamma", 0) <= 1:
        return _from_png_chunks(info["gamma"], info["chromaticity"])
    return _adobe_rgb() if image.mode == "RGB" and _exif_says_adobe_rgb(image) else None


@lru_cache(_CACHED)
def _transform(profile: Profile) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile.icc),
            ImageCms.createProfile("sRGB"),
            _MODES[profile.icc[_COLOUR_MODEL]],
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # threads share the transform
        )
    except ImageCms.PyCMSError:  # viewers ignore a broken profile too
        return None


def to_srgb(image: Image.Image, profile: Profile | None) -> Image.Image:
    """Convert an opaque 8-bit image from the colour space `profile` to RGB in sRGB."""
    transform = _transform(profile) if profile else None
    mode = transform.input_mode if transform else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    return transform.apply(image) if transform else image
