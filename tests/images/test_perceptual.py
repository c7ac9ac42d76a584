"""The perceptual hash finds copies, and only copies."""

import hashlib
import itertools

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from brgpu.experiments.edits import EDITS, recompressed
from brgpu.images.perceptual import HASH_BYTES, are_copies, copy_groups, perceptual_hash
from tests.images import lookalikes


def hashes(images):
    return [perceptual_hash(image) for image in images]


def squashed(images):
    return hashes(image.resize((224, 224)) for image in images)


@pytest.fixture(scope="module")
def photos():
    data = pytest.importorskip("skimage.data")
    return [Image.fromarray(load()) for load in (data.astronaut, data.chelsea, data.coffee)]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_photo_is_a_copy_of_its_original_alone(photos, edit):
    copies = squashed(map(EDITS[edit], photos))
    assert are_copies(hashes(photos), copies).tolist() == np.eye(3, dtype=bool).tolist()
    assert copy_groups(hashes(photos) + copies) == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize(
    "draw",
    [
        lookalikes.slide,
        lambda seed: lookalikes.slide(seed, lines=1),
        lookalikes.page,
        lookalikes.screenshot,
    ],
    ids=["slides", "slides of one line", "pages", "screenshots"],
)
def test_pictures_on_one_template_are_not_copies(draw):
    pictures = [draw(seed) for seed in range(8)]
    halves = map(EDITS["half size"], pictures)
    assert copy_groups(squashed(pictures) + hashes(halves)) == 2 * list(range(8))


def test_the_title_of_an_empty_slide_is_not_taken_for_a_caption():
    values = squashed(lookalikes.slide(seed, lines=0) for seed in range(20))
    # Two titles of the same length can be alike at the resolution of the hash.
    assert np.triu(are_copies(values, values), 1).sum() <= 4  # of 190 pairs


def test_flat_pictures_are_copies_only_in_one_colour():
    colours = itertools.product((0, 20, 128, 255), repeat=3)
    pictures = [Image.new("RGB", (90, 60), colour) for colour in colours]
    assert copy_groups(hashes(pictures)) == list(range(64))
    saved = [recompressed(picture, quality=75) for picture in pictures]
    assert (are_copies(hashes(pictures), squashed(saved)) == np.eye(64)).all()


def test_products_on_white_differ_by_shape_or_by_colour(photos):
    recoloured = Image.merge("RGB", photos[2].split()[::-1])
    products = [*photos, recoloured, ImageEnhance.Color(photos[2]).enhance(0)]
    assert copy_groups(squashed(map(lookalikes.on_white, products))) == list(range(5))


def test_a_fixed_camera_frame_with_an_animal_is_no_copy_of_one_without(photos):
    scene = ImageEnhance.Brightness(photos[1]).enhance(1.3)
    empty = [lookalikes.camera_frame(scene, seed) for seed in range(2)]
    visited = [lookalikes.camera_frame(scene, seed, animal=0.08) for seed in range(6)]
    assert copy_groups(squashed(empty + visited)) == [0, 0, 1, 2, 3, 4, 5, 6]


def test_the_hash_is_what_indexes_have_stored():
    y, x = np.mgrid[:120, :160]
    pixels = np.stack([x * y // 40, x * x // 50 + y, 3 * x + y * y // 30], -1) % 256
    value = perceptual_hash(Image.fromarray(pixels.astype(np.uint8)))
    assert len(value) == HASH_BYTES
    assert hashlib.sha256(value).hexdigest()[:16] == "9aae4af2a7cc4375"


def test_no_pictures_and_the_smallest():
    dot, strip = hashes([Image.new("RGB", (1, 1), "red"), Image.new("RGB", (500, 1), "blue")])
    assert are_copies([], [dot]).shape == (0, 1)
    assert are_copies([dot], []).shape == (1, 0)
    assert copy_groups([]) == []
    assert copy_groups([strip, dot, strip]) == [0, 1, 0]


def test_groups_are_found_among_many_other_pictures(photos):
    others = [np.random.default_rng(seed).bytes(HASH_BYTES) for seed in range(20_000)]
    copies = hashes(edit(photos[0]) for edit in EDITS.values())
    groups = copy_groups(hashes(photos[:1]) + others + copies)
    assert groups == [*range(20_001), *[0] * len(copies)]
    assert are_copies(others[:100] + copies, others + copies)[100:, 20_000:].diagonal().all()


def test_real_photos_of_one_subject(data):
    numbers = range(1, 201)
    paths = [next((data / "raccoon/images").glob(f"raccoon-{n}.*")) for n in numbers]
    values = squashed(Image.open(path).convert("RGB") for path in paths)
    found = are_copies(values, values)
    assert (found == found.T).all()
    pairs = {(a + 1, b + 1) for a, b in np.argwhere(np.triu(found, 1)).tolist()}
    identical = {(11, 116), (52, 74), (65, 98), (83, 120)}
    assert pairs == identical | {(21, 45), (50, 52), (50, 74)}
