"""The right result for each kind of video."""

import tracemalloc

import numpy as np
import pytest

from brgpu.errors import ImageError
from brgpu.images.video import frame_at, sample_frames
from tests.helpers import write_video

av = pytest.importorskip("av")


def flat(level):
    return np.full((48, 64, 3), level, np.uint8)


def level(image):
    return np.asarray(image).mean()


def test_frames_are_sampled_by_shot_and_time(tmp_path):
    path = write_video(tmp_path / "a.mp4", [flat(30)] * 50 + [flat(200)] * 3 + [flat(100)] * 15)
    frames = list(sample_frames(path))
    assert [round(f.shot.start, 1) for f in frames] == [0, 0, 0, 5, 5.3]
    assert [level(f.image) for f in frames] == pytest.approx([30, 30, 30, 200, 100], abs=4)
    assert all(f.shot.start <= f.time <= f.shot.end for f in frames)


def test_rotation_and_wide_pixels(tmp_path):
    picture = flat(0)
    picture[:, 32:] = 255  # turned counter-clockwise, the white half is on top
    path = write_video(tmp_path / "a.mp4", [picture] * 3, rotation=90, pixel_aspect=2)
    (frame,) = sample_frames(path)
    for image in (frame.image, frame_at(path, frame.time)):
        assert image.size == (48, 128)
        assert np.asarray(image)[:60].min() > 200 > 50 > np.asarray(image)[68:].max()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_rate_and_late_start(tmp_path, name):
    times = np.cumsum(np.resize([0.04, 0.5, 0.12], 40)).round(3)
    path = write_video(tmp_path / name, [flat(20 + 5 * i) for i in range(40)], (7 + times).tolist())
    frames = list(sample_frames(path))
    assert len(frames) >= 4
    for frame in frames:
        (number,) = np.flatnonzero(abs(times - times[0] - frame.time) < 0.002)
        assert level(frame.image) == pytest.approx(20 + 5 * number, abs=3)
        assert np.array_equal(frame_at(path, frame.time), frame.image)


def test_a_clip_shorter_than_the_step_gives_one_frame(tmp_path):
    assert [f.time for f in sample_frames(write_video(tmp_path / "a.mp4", [flat(9)]))] == [0]


def test_a_video_cut_short_gives_its_good_part(tmp_path):
    noise = np.random.default_rng(0).integers(100, 110, (100, 48, 64, 3), np.uint8)
    path, times = write_video(tmp_path / "a.mkv", noise), []
    whole = (tmp_path / "a.mkv").read_bytes()
    (tmp_path / "a.mkv").write_bytes(whole[: len(whole) * 6 // 10])
    with pytest.raises(ImageError, match="cut short"):
        times.extend(frame.time for frame in sample_frames(path))
    assert 2 <= len(times) <= 4


def test_a_damaged_packet_and_an_odd_tag_lose_nothing_else(tmp_path):
    path, times = write_video(tmp_path / "a.mp4", [flat(99)] * 80), []
    with av.open(path) as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux()][24]
    content = bytearray((tmp_path / "a.mp4").read_bytes().replace(b"Lavf", b"caf\xe9"))
    content[start : start + size] = bytes(size)
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(ImageError, match="damaged at 2"):
        times.extend(frame.time for frame in sample_frames(path))
    assert times[-1] > 6


def test_recordings_joined_end_to_end(tmp_path):
    for name, grey in (("a.mts", 40), ("b.mts", 200)):
        write_video(tmp_path / name, [flat(grey)] * 40)
    (path := tmp_path / "both.mts").write_bytes(
        b"".join((tmp_path / n).read_bytes() for n in ("a.mts", "b.mts"))
    )
    last = list(sample_frames(str(path)))[-1]
    assert last.time > 6
    assert level(frame_at(str(path), last.time)) == pytest.approx(200, abs=4)


def test_sound_alone_garbage_and_playlists_are_refused(tmp_path):
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    write_video(tmp_path / "real.mp4", [flat(9)])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    (tmp_path / "empty.mp4").touch()
    for name, reason in (("sound", "no video track"), ("list", "Invalid"), ("empty", "")):
        with pytest.raises(ImageError, match=f"{name}.mp4: {reason}"):
            list(sample_frames(str(tmp_path / f"{name}.mp4")))


def test_a_long_video_holds_only_a_few_frames(tmp_path):
    path = write_video(tmp_path / "a.mkv", [flat(99)] * 1800, [4.0 * i for i in range(1800)])
    tracemalloc.start()
    count = sum(1 for _ in sample_frames(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1800
    assert peak < 50 * flat(0).nbytes


def test_the_shots_of_a_real_film(data):
    frames = list(sample_frames(str(data / "video/big_buck_bunny_0_30.webm")))
    assert len({frame.shot.start for frame in frames}) == 4
    assert frames[-1].shot.end == pytest.approx(30, abs=0.1)
    seconds = [1, 3, 5, 7, 9, 11, 12.84, 14.84, 16.59, 18.67, 20.67, 22.67, 24, 26, 28, 29.92]
    assert [frame.time for frame in frames] == pytest.approx(seconds, abs=0.01)
