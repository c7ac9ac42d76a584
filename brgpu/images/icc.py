"""Writing simple ICC profiles, and recognising sRGB among those that files carry (ICC.1:2010)."""

import struct
from typing import NamedTuple

import numpy as np

from brgpu.images.light import Floats, to_light


class Primaries(NamedTuple):
    """The CIE (x, y) chromaticities of an RGB space."""

    red: tuple[float, float]
    green: tuple[float, float]
    blue: tuple[float, float]
    white: tuple[float, float] = (0.3127, 0.3290)  # D65


SRGB = Primaries((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
#: The 256 values of a byte, from 0 to 1. A tone curve is the linear light at each.
LEVELS = np.linspace(0, 1, 256)
SRGB_CURVE = to_light(LEVELS)
_D50 = np.array([0.9642, 1.0, 0.8249])
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_COLOURANTS = (b"rXYZ", b"gXYZ", b"bXYZ")
_CURVES = (b"rTRC", b"gTRC", b"bTRC")
# Makers' sRGB profiles differ by 0.002 in a colourant, and gamma 2.2 is within 0.009 of the curve.
_SRGB_TOLERANCE = 0.01


def _colourants(primaries: Primaries) -> Floats:
    """(3, 3): the XYZ of red, green and blue in rows, adapted to the D50 white of profiles."""
    xyz = np.array([(x, y, 1 - x - y) for x, y in primaries])
    white = xyz[3] / xyz[3, 1]
    to_xyz = xyz[:3].T * np.linalg.solve(xyz[:3].T, white)
    gains = (_BRADFORD @ _D50) / (_BRADFORD @ white)
    return np.linalg.solve(_BRADFORD, gains[:, None] * _BRADFORD @ to_xyz).T


def _fixed_point(values: Floats) -> bytes:
    return np.rint(values * 65536).astype(">i4").tobytes()


def rgb_profile(primaries: Primaries, curve: Floats) -> bytes:
    """A display profile with these primaries, and a (256,) tone curve from 0 to 1."""
    table = np.rint(curve * 65535).astype(">u2").tobytes()
    tags = dict.fromkeys(_CURVES, struct.pack(">4s4xI", b"curv", len(curve)) + table)
    for name, xyz in zip((b"wtpt", *_COLOURANTS), (_D50, *_colourants(primaries)), strict=True):
        tags[name] = b"XYZ \0\0\0\0" + _fixed_point(xyz)
    directory = struct.pack(">I", len(tags))
    offset = 132 + 12 * len(tags)
    for name, body in tags.items():
        directory += struct.pack(">4sII", name, offset, len(body))
        offset += len(body)
    header = struct.pack(">I4xI12s12x4s28x", offset, 0x02400000, b"mntrRGB XYZ ", b"acsp")
    return (header + _fixed_point(_D50)).ljust(128, b"\0") + directory + b"".join(tags.values())


def _read_curve(tag: bytes) -> Floats:
    """(256,): the light at each of `LEVELS`, from a table, a gamma or a parametric curve."""
    if tag.startswith(b"curv"):
        table = np.frombuffer(tag, ">u2", int.from_bytes(tag[8:12]), 12)
        if len(table) < 2:
            return LEVELS ** (table[0] / 256 if len(table) else 1)
        return np.interp(LEVELS, np.linspace(0, 1, len(table)), table / 65535)
    gamma, *parameters = np.frombuffer(tag, ">i4", (len(tag) - 12) // 4, 12) / 65536
    if not parameters:
        return np.asarray(LEVELS**gamma)
    a, b, c, d = parameters  # section 10.18, function 3; the rest are not sRGB's
    return np.where(d <= LEVELS, np.abs(a * LEVELS + b) ** gamma, c * LEVELS)


def is_srgb(profile: bytes) -> bool:
    """Whether a profile describes sRGB, or its greys, whoever made it and whatever it is named."""
    try:
        entries = profile[132 : 132 + 12 * int.from_bytes(profile[128:132])]
        tags = {
            name: memoryview(profile)[offset : offset + size]
            for name, offset, size in struct.iter_unpack(">4sII", entries)
        }
        is_grey = profile[16:20] == b"GRAY"
        curve_names = [b"kTRC"] if is_grey else _CURVES
        errors = [_read_curve(bytes(tags[name])) - SRGB_CURVE for name in curve_names]
        if not is_grey:
            colourants = [np.frombuffer(tags[name], ">i4", 3, 8) / 65536 for name in _COLOURANTS]
            errors.append(colourants - _colourants(SRGB))
    except (KeyError, ValueError, struct.error):
        return False
    return all(np.abs(error).max() < _SRGB_TOLERANCE for error in errors)
