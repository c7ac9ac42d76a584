"""The colour space that a file declares, and the conversion from it to sRGB."""

import hashlib
import io
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms

from brgpu.images.icc import LEVELS, SRGB, SRGB_CURVE, Floats, Primaries, is_srgb, rgb_profile
from brgpu.images.metadata import exif_value

_ADOBE_RGB = Primaries((0.64, 0.33), (0.21, 0.71), (0.15, 0.06))
_P3 = Primaries((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
# ITU-T H.273, table 2. The codes that are not here are shown as sRGB.
_CICP_PRIMARIES = {
    9: Primaries((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    11: _P3._replace(white=(0.314, 0.351)),
    12: _P3,
}
_PQ = 16
_HLG = 18
_CICP_GAMMAS = {5: 2.8, 8: 1.0, 17: 2.6}  # H.273, table 3
_PAPER_WHITE = 203  # cd/m² of a white page in HDR (ITU-R BT.2408)
_KNEE = 0.6  # of paper white; brighter light is compressed into what is left
_UNCALIBRATED = 0xFFFF
_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_CACHED = 16


@dataclass(frozen=True)
class Profile:
    """A colour space other than sRGB."""

    name: bytes  #: from what the file declares alone, since it is part of a picture's digest
    icc: bytes


def _hdr_nits(transfer: int) -> Floats:
    """The light of each level of grey on a reference display (ITU-R BT.2100, tables 4 and 5)."""
    if transfer == _PQ:
        root = LEVELS ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        return 10_000 * ratio ** (1 / 0.1593017578125)
    bright = (np.exp((LEVELS - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return 1000 * np.where(LEVELS <= 0.5, LEVELS**2 / 3, bright) ** 1.2


def _cicp_curve(transfer: int) -> Floats:
    if transfer in (_PQ, _HLG):
        light = _hdr_nits(transfer) / _PAPER_WHITE
        return np.minimum(light, _KNEE) + (1 - _KNEE) * np.tanh(
            np.maximum(light - _KNEE, 0) / (1 - _KNEE)
        )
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
    primaries = SRGB
    if chromaticity:
        white, red, green, blue = zip(chromaticity[::2], chromaticity[1::2], strict=True)
        primaries = Primaries(red, green, blue, white)
    with suppress(np.linalg.LinAlgError, FloatingPointError), np.errstate(invalid="raise"):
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


def profile_of(image: Image.Image) -> Profile | None:
    """The colour space that an image declares. None stands for sRGB, or no usable declaration."""
    info = image.info
    icc = info.get("icc_profile")
    fits = ("CMYK",) if image.mode == "CMYK" else ("RGB", "L")
    if image.mode == "LAB":  # Pillow converts it by itself
        return None
    if "cicp" in info and (image.format == "PNG" or not icc):  # PNG alone ranks it above a profile
        return _from_cicp(*info["cicp"])
    if isinstance(icc, bytes) and _MODES.get(icc[16:20]) in fits:
        if _MODES[icc[16:20]] == "L" and image.mode.startswith("RGB"):
            return None  # left over from a grey original
        return _from_icc(icc)
    if nclx := info.get("nclx_profile"):  # from a HEIC file that the caller opened
        return _from_cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    if image.format == "PNG" and "srgb" not in info and 0.1 <= info.get("gamma", 0) <= 1:
        return _from_png_chunks(info["gamma"], info.get("chromaticity", ()))
    return _adobe_rgb() if image.mode == "RGB" and _exif_says_adobe_rgb(image) else None


@lru_cache(_CACHED)
def _transform(profile: Profile) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile.icc),
            ImageCms.createProfile("sRGB"),
            _MODES[profile.icc[16:20]],
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # threads share the transform
        )
    except ImageCms.PyCMSError:  # viewers ignore a broken profile too
        return None


def to_srgb(image: Image.Image, profile: Profile | None) -> Image.Image:
    """An opaque 8-bit image in the colour space `profile`, as RGB in sRGB."""
    transform = _transform(profile) if profile else None
    mode = transform.input_mode if transform else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    return transform.apply(image) if transform else image
