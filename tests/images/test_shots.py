"""Each picture of a slideshow is one shot, and moving footage is left whole."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from brgpu.images.video import sample_frames
from tests.helpers import encode_video, write_video

av = pytest.importorskip("av")

SIZE = (128, 72)
COUNT = 12


@cache
def photo(seed, size=SIZE):
    """A picture with both large and small shapes."""
    random = np.random.default_rng(seed)
    grids = (random.integers(0, 256, (size[1] // n, size[0] // n, 3), np.uint8) for n in (24, 6))
    coarse, fine = (np.asarray(Image.fromarray(grid).resize(size)) for grid in grids)
    return 0.6 * coarse + 0.4 * fine


def with_inset(seed):
    picture = photo(99).copy()
    picture[16:56, 40:96] = photo(seed)[:40, :56]
    return picture


def between_bars(seed):
    return np.pad(photo(seed)[:, :48], ((0, 0), (40, 40), (0, 0)))


def zoomed(picture, share):
    x, y = (side * share / 2 for side in SIZE)
    box = (x, y, SIZE[0] - x, SIZE[1] - y)
    return np.asarray(Image.fromarray(picture.astype(np.uint8)).resize(SIZE, box=box)) * 1.0


PICTURES = {"plain": photo, "dark": lambda seed: photo(seed) / 5, "bars": between_bars}
PICTURES["similar"] = with_inset
TRANSITIONS = {
    "fade": lambda a, b, done: a + done * (b - a),
    "eased": lambda a, b, done: a + done**2 * (3 - 2 * done) * (b - a),
    "through black": lambda a, b, done: a * max(1 - 2 * done, 0) + b * max(2 * done - 1, 0),
    "wipe": lambda a, b, done: np.where(np.arange(128)[:, None] < 128 * done, b, a),
    "push": lambda a, b, done: np.hstack([a, b])[:, round(128 * done) :][:, :128],
}


def write(path, frames, rate=25):
    frames = (frame.astype(np.uint8) for frame in frames)
    return encode_video(path, frames, "libx264", {"preset": "veryfast", "crf": "18"}, rate=rate)


def pictures_by_shot(path, pictures):
    """For each shot, which pictures its frames show. None of them may be a mix of two."""
    shots = {}
    for frame in sample_frames(path):
        errors = np.abs(np.stack(pictures) - np.asarray(frame.image)).mean(axis=(1, 2, 3))
        assert errors.min() < 0.5 * np.sort(errors)[1]
        assert frame.shot.start <= frame.time <= frame.shot.end
        shots.setdefault(frame.shot.start, set()).add(int(errors.argmin()))
    return list(shots.values())


ONE_EACH = [{number} for number in range(COUNT)]


@pytest.mark.parametrize("frames_each", [9, 25, 60])
@pytest.mark.parametrize("kind", PICTURES)
def test_slides_at_a_constant_rate(tmp_path, kind, frames_each):
    pictures = [PICTURES[kind](seed) for seed in range(COUNT)]
    path = write(tmp_path / "a.mp4", (p for p in pictures for _ in range(frames_each)))
    assert pictures_by_shot(path, pictures) == ONE_EACH


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize(
    ("kind", "seconds"),
    [("plain", [3]), ("plain", [0.2]), ("plain", [0.3, 5, 1]), ("bars", [1]), ("similar", [2, 3])],
)
def test_slides_of_one_frame_each(tmp_path, name, kind, seconds):
    pictures = [PICTURES[kind](seed).astype(np.uint8) for seed in range(COUNT)]
    path = write_video(tmp_path / name, pictures, np.cumsum(np.resize(seconds, COUNT)).tolist())
    assert pictures_by_shot(path, [1.0 * picture for picture in pictures]) == ONE_EACH


def test_a_slide_that_follows_another_frame_closely(tmp_path):
    pictures = [photo(seed) for seed in range(COUNT)]
    frames = [picture.astype(np.uint8) for picture in pictures for _ in range(2)]
    times = [time for n in range(COUNT) for time in (n, n + 0.96)]
    assert pictures_by_shot(write_video(tmp_path / "a.mp4", frames, times), pictures) == ONE_EACH


def test_similar_frames_a_second_apart_are_all_sampled(tmp_path):
    pictures = [with_inset(seed) for seed in range(COUNT)]
    shots = pictures_by_shot(write(tmp_path / "a.mp4", pictures, rate=1), pictures)
    assert set().union(*shots) == set(range(COUNT))


@pytest.mark.parametrize(("still", "changing"), [(15, 8), (12, 25), (60, 12)])
@pytest.mark.parametrize("kind", TRANSITIONS)
def test_slides_with_transitions(tmp_path, kind, still, changing):
    pictures = [photo(seed) for seed in range(COUNT)]
    frames = [pictures[0]] * still
    for old, new in pairwise(pictures):
        frames += [TRANSITIONS[kind](old, new, n / changing) for n in range(changing)]
        frames += [new] * still
    assert pictures_by_shot(write(tmp_path / "a.mp4", frames), pictures) == ONE_EACH


def test_slides_that_zoom_as_they_fade(tmp_path):
    frames = []
    for seed in range(COUNT):
        slide = [zoomed(photo(seed), n / 1500) for n in range(60)]
        for n in range(15 if frames else 0):
            frames[n - 15] = TRANSITIONS["fade"](frames[n - 15], slide.pop(0), n / 15)
        frames += slide
    middles = [zoomed(photo(seed), 0.02) for seed in range(COUNT)]
    assert pictures_by_shot(write(tmp_path / "a.mp4", frames), middles) == ONE_EACH


def test_a_short_shot_between_two_slides_is_no_transition(tmp_path):
    moving = [zoomed(photo(1), n / 300) for n in range(12)]
    path = write(tmp_path / "a.mp4", [photo(0)] * 25 + moving + [photo(2)] * 25)
    assert pictures_by_shot(path, [photo(0), moving[6], photo(2)]) == ONE_EACH[:3]


@pytest.mark.parametrize(("rate", "repeats"), [(25, 1), (5, 1), (25, 5), (2, 1)])
@pytest.mark.parametrize("kind", ["pan", "walker"])
def test_moving_footage_is_one_shot(tmp_path, kind, rate, repeats):
    frames = []
    for number in range(10 * rate):
        x = round(5 * (number - number % repeats) / rate)
        frame = photo(0, (256, 72))[:, x if kind == "pan" else 0 :][:, :128].copy()
        frame[30:60, x : x + 10] = 20
        frames.append(frame)
    sampled = list(sample_frames(write(tmp_path / "a.mp4", frames, rate)))
    assert {frame.shot.start for frame in sampled} == {0}
    assert [frame.time for frame in sampled] == pytest.approx([1, 3, 5, 7, 9], abs=0.15)
