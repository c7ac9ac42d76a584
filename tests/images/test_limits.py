"""Input past a limit is refused in little memory; damaged input never gives a traceback."""

import io
import struct
import sys
import threading
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import brgpu
from brgpu.images import decode
from brgpu.images.load import in_background, load_image, longest_side
from brgpu.images.video import sample_frames
from tests.helpers import python, write_video

CAPPED = """
import re, resource, sys
import brgpu
from brgpu.images.load import load_image, longest_side

open_dataset = brgpu.Dataset.open
used = 1024 * int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    try:
        (load_image if path.endswith((".png", ".gif", ".webp")) else open_dataset)(path)
    except brgpu.BrgpuError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_refusals_fit_under_a_cap(tmp_path):
    Image.new("L", (1, 1)).save(buffer := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + buffer.getvalue()[24:29]
    canvas = struct.pack("<HH", 60_000, 60_000)
    cleared_frame = b"!\xf9\4\x08\0\0\0\0," + bytes(4) + canvas + b"\0\2\0;"
    files = {
        "huge.gif": b"GIF89a" + canvas + bytes(3) + cleared_frame,
        "huge.webp": b"RIFF\x16\0\0\0WEBPVP8X\n" + bytes(7) + (59_999).to_bytes(3, "little") * 2,
        "huge.png": buffer.getvalue()[:12]
        + header
        + struct.pack(">I", zlib.crc32(header))
        + buffer.getvalue()[33:],
        "deep.json": b"[" * 10**7,
        "deep.yaml": b"a: " + b"[" * 3000,
        "deep/a.xml": b"<a>" * 10**6,
        "bomb/a.xml": b'<!DOCTYPE a [<!ENTITY x "y"><!ENTITY z "&x;&x;">]><a>&z;</a>',
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    lines = python(
        "-c", CAPPED, *(tmp_path / name.partition("/")[0] for name in files)
    ).splitlines()
    reasons = [*["3,600 megapixels is over"] * 3, *["limit of 100"] * 3, "entities"]
    for line, reason in zip(lines, reasons, strict=True):
        assert reason in line


def test_huge_images_are_decoded_one_at_a_time(tmp_path, monkeypatch):
    Image.new("RGB", (40, 40)).save(tmp_path / "a.png")
    meeting, to_srgb, met = threading.Barrier(2), decode.to_srgb, []

    def waiting(image, profile):
        with suppress(threading.BrokenBarrierError):
            met.append(meeting.wait(0.5))
        return to_srgb(image, profile)

    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    monkeypatch.setattr(decode, "to_srgb", waiting)
    for huge, together in ((2000, 2), (1000, 0)):
        monkeypatch.setattr(decode, "_HUGE", huge)
        met.clear()
        assert len(list(in_background(load_image, [tmp_path / "a.png"] * 2))) == 2
        assert len(met) == together


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "gif", "mp4", "mkv"])
@given(st.floats(0, 1), st.integers(0, 30), st.binary(max_size=4))
def test_any_edit_gives_a_picture_or_a_clear_error(tmp_path_factory, suffix, place, length, insert):
    path = tmp_path_factory.mktemp("edited") / f"a.{suffix}"
    pixels = np.random.default_rng(0).integers(0, 255, (16, 16, 3), np.uint8)
    film = suffix[0] == "m"
    write_video(path, [pixels] * 3) if film else Image.fromarray(pixels).save(path)
    at = int(place * len(content := path.read_bytes()))
    path.write_bytes(content[:at] + insert + content[at + length :])
    with suppress(brgpu.BrgpuError):
        for source in [frame.image for frame in sample_frames(str(path))] if film else [path]:
            assert load_image(source, longest_side(64)).pixels.shape[0] == 3


SHRUNK = """
import re, resource, sys
from brgpu.errors import ImageError
from brgpu.images.identity import load_identified
from brgpu.images.load import longest_side

used = 1024 * int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_AS, (used + 220 * 10**6,) * 2)
for path in sys.argv[1:]:
    try:
        print(load_identified(path, longest_side(64))[0].pixels.unique().tolist())
    except ImageError as error:
        print(error.reason)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_a_large_image_is_held_in_memory_only_once(tmp_path):
    """36 megapixels of RGBA take 144 MB of the 220 MB that there are."""
    Image.new("RGBA", (6000, 6000), (0, 0, 0, 55)).save(tmp_path / "a.png", compress_level=1)
    Image.new("I;16", (6000, 6000), 257 * 100).save(tmp_path / "b.png", compress_level=1)
    Image.new("1", (20_000, 15_000)).save(tmp_path / "c.png", compress_level=1)
    lines = python("-c", SHRUNK, *sorted(tmp_path.iterdir())).splitlines()
    assert lines == ["[200]", "[100]", "not enough memory for 300 megapixels"]
