"""Declared colour spaces are converted to sRGB. The oracle is each space's published matrix."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from brgpu.images import icc
from brgpu.images.identity import identify, pixel_digest
from brgpu.images.load import longest_side
from tests.images.files import cat, chunk, encoded, exif_of, pixels, with_chunks, written


def srgb_light(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def srgb_bytes(light):
    light = np.clip(light, 0, 1)
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


# The primaries, the tone curve, and the matrix to linear sRGB.
SPACES = {
    "P3": (
        icc.Primaries((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
        srgb_light,
        [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
    ),
    "Adobe": (
        icc.Primaries((0.64, 0.33), (0.21, 0.71), (0.15, 0.06)),
        lambda values: values**2.2,
        [[1.3984, -0.3984, 0], [0, 1, 0], [0, -0.0429, 1.0429]],
    ),
    "ProPhoto": (
        icc.Primaries((0.7347, 0.2653), (0.1596, 0.8404), (0.0366, 0.0001), (0.3457, 0.3585)),
        lambda values: values**1.8,
        [[2.0341, -0.7274, -0.3067], [-0.2288, 1.2317, -0.0029], [-0.0086, -0.1533, 1.1619]],
    ),
}


def profile(space):
    primaries, curve, _ = SPACES[space]
    return icc.rgb_profile(primaries, curve(icc.LEVELS))


def shown(stored, space):
    _, curve, matrix = SPACES[space]
    return srgb_bytes(curve(np.asarray(stored) / 255) @ np.transpose(matrix))


def assert_converted(source, untagged, space):
    assert np.abs(pixels(source) - shown(pixels(untagged), space)).mean() < 0.7
    assert np.abs(pixels(source) - pixels(untagged)).mean() > 2


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_embedded_profiles(tmp_path, kind, space):
    path = written(tmp_path, encoded(cat(), kind, icc_profile=profile(space)))
    untagged = written(tmp_path, encoded(cat(), kind))
    assert_converted(path, untagged, space)
    small = longest_side(24)
    assert np.abs(pixels(path, small) - shown(pixels(untagged, small), space)).mean() < 0.7


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_pil_image_brings_its_profile(mode):
    image = cat().convert(mode)
    image.info["icc_profile"] = profile("ProPhoto")
    assert_converted(image, cat().convert(mode), "ProPhoto")


@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 65535), (np.float32, 1)])
def test_deep_tiffs(tmp_path, dtype, white):
    values = (np.asarray(cat()) / 255 * white).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", iccprofile=profile("ProPhoto"))
    assert_converted(tmp_path / "a.tif", cat(), "ProPhoto")


def test_profiles_in_bmp_and_jpeg_2000(tmp_path):
    data = profile("ProPhoto")
    bmp = encoded(cat(), "BMP")
    header = struct.pack("<I36s16x4s52xII4x", 124, bmp[18:54], b"DEBM", len(bmp) + 70, len(data))
    bmp = bmp[:10] + struct.pack("<I", 138) + header + bmp[54:] + data
    assert_converted(written(tmp_path, bmp), cat(), "ProPhoto")
    jp2 = encoded(cat(), "JPEG2000")
    start = jp2.index(b"jp2h") - 4
    size = int.from_bytes(jp2[start : start + 4])
    body = jp2[start + 4 : start + size] + struct.pack(">I4sB2x", len(data) + 11, b"colr", 2) + data
    jp2 = jp2[:start] + (len(body) + 4).to_bytes(4) + body + jp2[start + size :]
    assert_converted(written(tmp_path, jp2), cat(), "ProPhoto")


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_nclx(tmp_path, kind):
    content = encoded(cat(), kind, color_primaries=1, transfer_characteristics=13)
    at = content.index(b"nclx") + 4
    p3 = content[:at] + struct.pack(">HH", 12, 13) + content[at + 4 :]
    assert_converted(written(tmp_path, p3), written(tmp_path, content), "P3")


def test_the_colour_chunks_of_png(tmp_path):
    def tagged(*chunks):
        return written(tmp_path, with_chunks(encoded(cat(), "PNG"), *chunks))

    large = chunk(b"iCCP", b"a\0\0" + zlib.compress(profile("ProPhoto") + bytes(2**21)))
    assert_converted(tagged(large), cat(), "ProPhoto")
    assert_converted(tagged(chunk(b"cICP", bytes([12, 13, 0, 1])), large), cat(), "P3")
    gamma = chunk(b"gAMA", (45455).to_bytes(4))
    adobe = chunk(
        b"cHRM", struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)
    )
    assert_converted(tagged(gamma, adobe), cat(), "Adobe")
    for path in (tagged(gamma), tagged(gamma, chunk(b"cHRM", bytes(32)))):
        assert np.array_equal(pixels(path), cat())


@pytest.mark.parametrize(
    ("gamma", "primaries"),
    [
        (100_000, None),
        (50_994, (64000, 33000, 30000, 60000, 15000, 6000)),  # FFmpeg's frames of HD video,
        (50_994, (63000, 34000, 31000, 59500, 15500, 7000)),  # of NTSC,
        (35_714, (64000, 33000, 29000, 60000, 15000, 6000)),  # and of PAL
    ],
)
def test_a_png_s_gamma_changes_neither_pixels_nor_digest(tmp_path, gamma, primaries):
    chunks = [chunk(b"gAMA", gamma.to_bytes(4))]
    if primaries:
        chunks.append(chunk(b"cHRM", struct.pack(">8I", 31270, 32900, *primaries)))
    path = written(tmp_path, with_chunks(encoded(cat(), "PNG"), *chunks))
    assert np.array_equal(pixels(path), cat())
    assert identify(path).digest == pixel_digest(cat())


def test_a_pal_frame_is_shown_as_its_video(tmp_path):
    content = with_chunks(encoded(cat(), "PNG"), chunk(b"cICP", bytes([5, 5, 0, 1])))
    assert np.array_equal(pixels(written(tmp_path, content)), cat())


def test_a_grey_profile_does_not_drain_a_palette(tmp_path):
    linear = icc.rgb_profile(icc.SRGB, icc.LEVELS)
    grey = linear.replace(b"mntrRGB ", b"mntrGRAY").replace(b"rTRC", b"kTRC")
    image = cat().quantize(16)
    path = written(tmp_path, encoded(image, "PNG", icc_profile=grey))
    assert np.array_equal(pixels(path), image.convert("RGB"))


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_grey_is_mid_grey(tmp_path, transfer):
    """ITU-R BT.2408 puts an 18% grey card at 38% of the signal, which is 26 of 203 cd/m²."""
    ramp = Image.fromarray(np.uint8([[0, round(0.38 * 255), 255]])).convert("RGB")
    content = with_chunks(encoded(ramp, "PNG"), chunk(b"cICP", bytes([9, transfer, 0, 1])))
    expected = [0, srgb_bytes(26 / 203), 255]
    assert pixels(written(tmp_path, content))[0, :, 1] == pytest.approx(expected, abs=2)


def test_a_camera_s_adobe_rgb_has_no_profile(tmp_path):
    tags = exif_of(detail={0xA001: 0xFFFF, 0xA005: {1: "R03"}})
    path = written(tmp_path, encoded(cat(), "JPEG", exif=tags))
    assert_converted(path, written(tmp_path, encoded(cat(), "JPEG")), "Adobe")


def one_tag_profile(kind, name, body):
    header = profile("P3")[:12] + kind + profile("P3")[24:128]
    content = header + struct.pack(">I4sII", 1, name, 144, len(body)) + body
    return len(content).to_bytes(4) + content[4:]


@pytest.mark.parametrize("mode", ["L", "LA"])
def test_a_grey_profile(tmp_path, mode):
    linear = one_tag_profile(b"mntrGRAYXYZ ", b"kTRC", b"curv" + bytes(8))
    path = written(tmp_path, encoded(cat().convert(mode), "PNG", icc_profile=linear))
    assert np.abs(pixels(path) - srgb_bytes(pixels(cat().convert("L")) / 255)).mean() < 1


def test_a_cmyk_profile(tmp_path):
    """This press prints full cyan as a grey of lightness 50, which is sRGB's 119."""
    corners = np.full((2, 2, 2, 2, 3), 128, np.uint8)  # Lab at none and all of each ink
    corners[0, 0, 0, 0, 0] = 255
    corners[:, :, :, 1, 0] = 0
    identity = np.eye(3, dtype=int).ravel() * 65536
    ramp = bytes(range(256))
    header = struct.pack(">4s4x3Bx9i", b"mft1", 4, 3, 2, *identity)
    table = header + ramp * 4 + corners.tobytes() + ramp * 3
    press = one_tag_profile(b"prtrCMYKLab ", b"A2B0", table)
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    for kind in ("TIFF", "JPEG"):
        path = written(tmp_path, encoded(cyan, kind, icc_profile=press))
        assert np.abs(pixels(path) - 119).max() <= 2


def test_srgb_broken_and_unfitting_profiles_change_nothing(tmp_path):
    for data in (
        icc.rgb_profile(icc.SRGB, icc.LEVELS**2.2),
        b"junk",
        profile("P3")[:200],
        one_tag_profile(b"mntrGRAYXYZ ", b"kTRC", b"curv" + bytes(8)),
    ):
        assert np.array_equal(
            pixels(written(tmp_path, encoded(cat(), "PNG", icc_profile=data))), cat()
        )
