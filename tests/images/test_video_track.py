"""Every container and codec is found, timed, and opened again at the very same frame."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from brgpu.errors import ImageError
from brgpu.images.video import date_taken, frame_at, sample_frames, stream_digest
from brgpu.images.video_display import as_shown
from brgpu.images.video_track import open_track
from brgpu.images.walk import is_video, walk
from tests.helpers import encode_video, write_video

av = pytest.importorskip("av")

X264 = "keyint=16:scenecut=0:bframes=3:b-adapt=0"
CODECS = {
    "h264": ("libx264", {"x264-params": X264}),
    "open h264": ("libx264", {"x264-params": X264 + ":open-gop=1"}),
    "refreshing h264": ("libx264", {"x264-params": X264 + ":intra-refresh=1"}),
    "hevc": ("libx265", {"x265-params": "keyint=16:log-level=0", "preset": "ultrafast"}),
    "mpeg2": ("mpeg2video", {"bf": "2", "g": "12"}),
    "mpeg4": ("mpeg4", {"bf": "2", "g": "12"}),
    "mjpeg": ("mjpeg", {"strict": "-1"}),
    "vp9": ("libvpx-vp9", {"g": "16", "deadline": "realtime"}),
    "wmv": ("wmv2", {"g": "12"}),
}
#: A file's suffix, FFmpeg's name for its container, and its codec.
FILES = [
    *((".avi", "avi", codec) for codec in ("h264", "open h264", "mpeg4", "mpeg2", "mjpeg")),
    *((".ts", "mpegts", codec) for codec in ("h264", "open h264", "refreshing h264", "hevc")),
    *((".mp4", "mp4", codec) for codec in ("h264", "open h264", "hevc", "mpeg4")),
    (".m2t", "mpegts", "mpeg2"),
    (".m2ts", "mpegts", "h264"),
    (".tod", "mpegts", "mpeg2"),
    (".MOD", "vob", "mpeg2"),
    (".mpg", "vob", "h264"),
    (".insv", "mp4", "h264"),
    (".LRV", "mp4", "h264"),
    (".qt", "mov", "mjpeg"),
    (".mkv", "matroska", "open h264"),
    (".webm", "webm", "vp9"),
    (".flv", "flv", "h264"),
    (".asf", "asf", "h264"),
    (".wmv", "asf", "wmv"),
    (".mxf", "mxf", "mpeg2"),
    (".264", "h264", "open h264"),
    (".h265", "hevc", "hevc"),
    (".m2v", "mpeg2video", "mpeg2"),
    (".m4v", "m4v", "mpeg4"),
    (".mjpeg", "mjpeg", "mjpeg"),
    (".mjpg", "mpjpeg", "mjpeg"),
]
COUNT = 75  # frames, which last three seconds
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")


def numbered(first=0, count=COUNT):
    """Frames whose top shows their number in binary, over noise that fills whole packets."""
    random = np.random.default_rng(first)
    for number in range(first, first + count):
        frame = random.integers(100, 156, (96, 128, 3), np.uint8)
        frame[:32] = np.repeat(255 * (number >> np.arange(8) & 1), 16)[:, None]
        yield frame


def number_of(image):
    return int((np.asarray(image)[16, 8::16, 1] > 128) @ 2 ** np.arange(8))


def check_frames_open_again(path, count=COUNT, slack=0.002):
    """Every frame comes in order and on time; the sampled ones and a seeded few open again."""
    with open_track(path) as track:
        frames = [(time, as_shown(frame, track.stream)) for time, frame in track.frames()]
    assert [number_of(image) for _, image in frames] == list(range(count))
    times = np.array([time for time, _ in frames])
    assert times - times[0] == pytest.approx(np.arange(count) / 25, abs=slack)
    chosen = [frames[i] for i in np.random.default_rng(0).choice(count, 10, replace=False)]
    for time, image in [*chosen, frames[-1], *((f.time, f.image) for f in sample_frames(path))]:
        assert np.array_equal(frame_at(path, time), image), time
    assert number_of(frame_at(path, times[40] + 0.02)) == 40
    assert number_of(frame_at(path, 0)) == 0


@pytest.mark.parametrize(("suffix", "container", "codec"), FILES)
def test_every_kind_of_video_is_found_and_opens_again(tmp_path, suffix, container, codec):
    path = encode_video(tmp_path / f"a{suffix}", numbered(), *CODECS[codec], container=container)
    check_frames_open_again(path)
    names = [path] if container == "mjpeg" else [path, path + ".jpg", str(tmp_path / "clip")]
    for name in names[1:]:
        os.link(path, name)
        assert stream_digest(name) == stream_digest(path)
    assert [file.path for file in walk([tmp_path], video=True)] == names
    assert all(map(is_video, names))


def test_a_dahua_recording(tmp_path):
    source = encode_video(tmp_path / "a.h264", numbered(), "libx264", {"g": "16", "bf": "0"})
    with av.open(source) as container, open(tmp_path / "a.dav", "wb") as file:
        for number, packet in enumerate(p for p in container.demux() if p.size):
            date = 24 << 26 | 1 << 22 | 1 << 17 | number // 25  # year, month, day and second
            kind = 0xFD if packet.is_keyframe else 0xFC
            size = packet.size + 40
            file.write(
                struct.pack("<4sB3xIIIHBx", b"DHAV", kind, number, size, date, 40 * number, 8)
            )
            file.write(bytes([0x80, 0, 128 // 8, 96 // 8, 0x81, 0, 8, 25]))  # size, codec and rate
            file.write(bytes(packet) + b"dhav" + struct.pack("<I", size))
    path = str(tmp_path / "a.dav")
    frames = list(sample_frames(path))
    assert is_video(path)
    assert number_of(frames[-1].image) >= 50
    for frame in frames:
        assert frame.time == pytest.approx(number_of(frame.image) / 25, abs=0.1)
        assert np.array_equal(frame_at(path, frame.time), frame.image)


@needs_ffmpeg
def test_frames_that_xvid_packs_in_pairs(tmp_path):
    source = encode_video(tmp_path / "a.mkv", numbered(), "ffv1")
    path = str(tmp_path / "a.avi")
    command = ["ffmpeg", "-i", source, "-c:v", "libxvid", "-bf", "2", "-q:v", "4", path]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs ffmpeg with Xvid")
    with av.open(path) as container:  # the encoder may keep its last frames
        count = sum(1 for _ in container.decode())
    check_frames_open_again(path, count)


def test_a_palette_is_not_lost_by_seeking(tmp_path):
    palette = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 4, axis=1)
    frames = (av.VideoFrame.from_ndarray((f[..., 0].copy(), palette), "pal8") for f in numbered())
    check_frames_open_again(encode_video(tmp_path / "a.avi", frames, "rawvideo", pix_fmt="pal8"))


@pytest.mark.parametrize("lengths", [(30, 150), (150, 30), (60, 60, 60)])
@pytest.mark.parametrize(("container", "codec"), [("mpegts", "h264"), ("vob", "mpeg2")])
def test_joined_recordings_whose_clocks_overlap(tmp_path, lengths, container, codec):
    content = b""
    for first, count in zip(np.cumsum([0, *lengths]), lengths, strict=False):
        encode_video(tmp_path / "a", numbered(first, count), *CODECS[codec], container=container)
        content += (tmp_path / "a").read_bytes()
    (tmp_path / "a").write_bytes(content)
    check_frames_open_again(str(tmp_path / "a"), sum(lengths), slack=0.05)


def test_a_transport_stream_that_starts_within_a_packet(tmp_path):
    path = Path(encode_video(tmp_path / "a.ts", numbered(), *CODECS["h264"]))
    (tmp_path / "piece").write_bytes(path.read_bytes()[5001:])
    frames = list(sample_frames(piece := str(tmp_path / "piece")))
    assert is_video(piece)
    assert all(np.array_equal(frame_at(piece, frame.time), frame.image) for frame in frames)


def test_times_in_decoding_order_that_old_indexes_hold_show_their_slide(tmp_path):
    slides = [frame for frame in numbered(count=4) for _ in range(16)]
    path = encode_video(tmp_path / "a.avi", slides, *CODECS["h264"])
    with av.open(path) as container:
        held = [(frame.time, frame.to_image()) for frame in container.decode()]
    assert [time for time, _ in held] != sorted(time for time, _ in held)
    for time, image in held:
        assert number_of(frame_at(path, time)) == number_of(image)


@pytest.mark.parametrize("name", ["list.m3u8", "list.ts", "list.h264"])
def test_playlists_are_not_followed(tmp_path, name):
    encode_video(tmp_path / "real.ts", numbered(count=5), *CODECS["h264"])
    (tmp_path / name).write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n")
    with pytest.raises(ImageError):
        list(sample_frames(str(tmp_path / name)))


def remux(source, target, tags=None, options=None, stretch=1):
    with av.open(source) as old, av.open(str(target), "w", options=options or {}) as new:
        new.metadata.update(tags or {})
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in (packet for packet in old.demux() if packet.size):
            packet.pts *= stretch
            packet.dts *= stretch
            packet.stream = stream
            new.mux(packet)
    return str(target)


def test_the_digest_names_what_is_shown(tmp_path):
    path = encode_video(tmp_path / "a.mp4", numbered(), *CODECS["h264"])
    copies = [
        remux(path, tmp_path / "b.mp4", {"title": "Holiday"}, {"movflags": "faststart"}),
        remux(path, tmp_path / "b.mov", {"creation_time": "2020-01-02T03:04:05Z"}),
    ]
    assert {stream_digest(copy) for copy in copies} == {stream_digest(path)}
    still = list(numbered(count=3))
    others = [
        path,
        remux(path, tmp_path / "slow.mp4", stretch=2),
        write_video(tmp_path / "plain.mp4", still),
        write_video(tmp_path / "turned.mp4", still, rotation=90),
        write_video(tmp_path / "reversed.mp4", still[::-1]),
    ]
    assert len({stream_digest(other) for other in others}) == len(others)


def test_the_digest_never_changes(tmp_path):
    path = tmp_path / "a.y4m"
    path.write_bytes(b"YUV4MPEG2 W4 H2 F25:1 C420\n" + 3 * (b"FRAME\n" + bytes(range(12))))
    assert stream_digest(str(path)).hex() == "b86db790c77088b9b0245b80f0faf686"


def test_the_digest_of_a_damaged_file(tmp_path):
    path = Path(encode_video(tmp_path / "a.mkv", numbered(), *CODECS["h264"]))
    whole = stream_digest(str(path))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert stream_digest(str(path)) != whole
    path.write_bytes(b"no video")
    with pytest.raises(ImageError, match=r"a\.mkv: "):
        stream_digest(str(path))
    assert date_taken(str(path)) is None


@pytest.mark.parametrize(
    ("local", "created", "date"),
    [
        (None, "2020-01-02T03:04:05Z", "2020-01-02T03:04:05"),
        ("2020-01-02T05:04:05+0200", "2020-01-02T03:04:05Z", "2020-01-02T05:04:05"),
        ("0000-00-00T00:00:00+0000", "2020-01-02T03:04:05Z", "2020-01-02T03:04:05"),
        ("1904-01-01T00:00:00+0000", "1970-01-01T00:00:07Z", None),
        (None, None, None),
    ],
)
def test_the_date_taken(tmp_path, local, created, date):
    tags = {"com.apple.quicktime.creationdate": local, "creation_time": created}
    source = write_video(tmp_path / "a.mp4", list(numbered(count=2)))
    tags = {name: text for name, text in tags.items() if text}
    path = remux(source, tmp_path / "b.mov", tags, {"movflags": "use_metadata_tags"})
    assert date_taken(path) == date


def test_the_digest_takes_any_timestamp(tmp_path):
    path = Path(encode_video(tmp_path / "a.ivf", numbered(count=3), *CODECS["vp9"]))
    with av.open(str(path)) as container:
        position = [packet.pos for packet in container.demux()][1]
    content = bytearray(path.read_bytes())
    struct.pack_into("<q", content, position + 4, 2**62)
    path.write_bytes(content)
    assert len(stream_digest(str(path))) == 16


@pytest.mark.parametrize("name", ["b.mov", "b.mkv"])
def test_tags_that_are_not_utf_8(tmp_path, name):
    source = write_video(tmp_path / "a.mp4", list(numbered(count=20)))
    tags = {"title": "caf~~", "caf~~": "1", "date": "2021-01-02~~03:04:05"}
    tags["creation_time"] = "2020-01-02T03:04:05Z"
    options = {"movflags": "use_metadata_tags"} if name == "b.mov" else None
    path = Path(remux(source, tmp_path / name, tags, options))
    digest = stream_digest(str(path))
    times = [frame.time for frame in sample_frames(str(path))]
    content = path.read_bytes().replace(b"caf~~", b"caf\xe9\xff").replace(b"CAF~~", b"CAF\xe9\xff")
    content = content.replace(b"02~~03", b"02\xe9\xff03")
    path.write_bytes(content.replace(b"00:00:02.0", b"00:00:\xe92.0"))  # Matroska's duration
    assert stream_digest(str(path)) == digest
    assert [frame.time for frame in sample_frames(str(path))] == times
    assert date_taken(str(path)) == "2020-01-02T03:04:05"
