"""Frames have the orientation and the colours that a player shows."""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from brgpu.images.video import frame_at, sample_frames, stream_digest
from tests.helpers import encode_video, write_video

av = pytest.importorskip("av")

#: The matrix (a, b, c, d) of a track, and what it does to an (H, W, 3) picture.
MATRICES = {
    (1, 0, 0, 1): lambda picture: picture,
    (-1, 0, 0, 1): np.fliplr,
    (1, 0, 0, -1): np.flipud,
    (-1, 0, 0, -1): lambda picture: np.rot90(picture, 2),
    (0, -1, 1, 0): np.rot90,
    (0, 1, -1, 0): lambda picture: np.rot90(picture, -1),
    (0, 1, 1, 0): lambda picture: picture.swapaxes(0, 1),
    (0, -1, -1, 0): lambda picture: np.rot90(picture, 2).swapaxes(0, 1),
}
#: sRGB colours, below the highlights that high dynamic range must compress.
COLOURS = np.array([[190, 60, 40], [60, 170, 80], [50, 70, 200], [128, 128, 128], [200, 160, 130]])
BT709_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
)
#: By H.273's code for a matrix, the shares of red and blue in luma.
LUMA = {1: (0.2126, 0.0722), 3: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}


def with_matrix(folder, matrix):
    picture = np.zeros((48, 64, 3), np.uint8)
    picture[:16, :32] = 255
    path = Path(write_video(folder / f"{matrix}.mp4", [picture] * 3))
    content = bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)
    return str(path), picture


@pytest.mark.parametrize("matrix", MATRICES)
def test_turned_and_mirrored_tracks(tmp_path, matrix):
    path, picture = with_matrix(tmp_path, matrix)
    (frame,) = sample_frames(path)
    for image in (frame.image, frame_at(path, frame.time)):
        assert np.array_equal(np.asarray(image) > 128, MATRICES[matrix](picture) > 128)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
@pytest.mark.parametrize("matrix", MATRICES)
def test_ffmpeg_shows_them_alike(tmp_path, matrix):
    path, _ = with_matrix(tmp_path, matrix)
    command = ["ffmpeg", "-i", path, *"-frames 1 -f rawvideo -pix_fmt rgb24 -".split()]
    shown = np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, np.uint8)
    assert np.array_equal(np.ravel(frame_at(path, 0)) > 128, shown > 128)


def test_each_orientation_has_its_own_digest(tmp_path):
    assert len({stream_digest(with_matrix(tmp_path, matrix)[0]) for matrix in MATRICES}) == 8


def pq(light):
    power = (light * 203 / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(light):
    scene = (light * 203 / 1000) ** (1 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def srgb(light):
    return 1.055 * light ** (1 / 2.4) - 0.055


def shown(path, signal, matrix, *, full=False, **tags):
    """What brgpu makes of (N, 3) RGB signals in [0, 1], stored as stripes of 10-bit YUV."""
    red, blue = LUMA[matrix]
    luma = signal @ [red, 1 - red - blue, blue]
    chroma = (signal[:, [2, 0]] - luma[:, None]) / [2 - 2 * blue, 2 - 2 * red]
    planes = (
        [1023 * luma, *(512 + 1023 * chroma.T)]
        if full
        else [64 + 876 * luma, *(512 + 896 * chroma.T)]
    )
    frame = av.VideoFrame(32 * len(signal), 32, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        row = np.resize(np.repeat(values.round(), 32), plane.line_size // 2)
        plane.update(np.tile(row, 32).astype("<u2").tobytes())
    tags |= {"colorspace": matrix, "color_range": 2 if full else 1}
    encode_video(path, [frame], "ffv1", pix_fmt="yuv444p10le", **tags)
    (sampled,) = sample_frames(str(path))
    assert np.array_equal(frame_at(str(path), sampled.time), sampled.image)
    return np.asarray(sampled.image)[16, 16::32].astype(int)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("matrix", LUMA)
def test_each_matrix_and_range(tmp_path, matrix, full):
    assert shown(tmp_path / "a.mkv", COLOURS / 255, matrix, full=full) == pytest.approx(
        COLOURS, abs=2
    )


@pytest.mark.parametrize(("transfer", "curve"), [(16, pq), (18, hlg), (14, srgb)])
def test_wide_colours_and_high_dynamic_range_look_like_the_plain_copy(tmp_path, transfer, curve):
    light = ((COLOURS / 255 + 0.055) / 1.055) ** 2.4 @ BT709_TO_BT2020.T
    colours = shown(tmp_path / "a.mkv", curve(light), 9, color_trc=transfer, color_primaries=9)
    assert colours == pytest.approx(COLOURS, abs=6)


@pytest.mark.parametrize(("transfer", "curve"), [(16, pq), (18, hlg)])
def test_highlights_are_compressed_and_not_clipped(tmp_path, transfer, curve):
    light = np.outer([0.7, 1, 1.5, 4], np.ones(3))
    greys = shown(tmp_path / "a.mkv", curve(light), 9, color_trc=transfer, color_primaries=9)[:, 1]
    assert greys[1] > 230
    assert np.diff(greys).min() > 2
