"""Geometry and codes, which need no network."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import brgpu
from brgpu.datasets.entry import Entry
from brgpu.detection.objects import nouns, tiles
from brgpu.detection.objects.describer import coverage
from brgpu.detection.objects.proposer import SIDE, Proposals
from brgpu.detection.objects.regions import Regions
from brgpu.experiments.views import UNTAUGHT, View
from brgpu.images.load import load_image
from brgpu.images.raster import BilinearSize
from brgpu.kernels.region_scan import region_scan
from brgpu.retrieval.store.regions import CODE, load_code, rows_of
from brgpu.storage.bundle import Bundle

sides = st.lists(st.integers(0, 70), min_size=2, max_size=2, unique=True).map(sorted)


@given(sides, sides)
def test_coverage_counts_pixels(xs, ys):
    mask = np.zeros((70, 70))
    mask[slice(*ys), slice(*xs)] = 1
    expected = mask.reshape(14, 5, 14, 5).sum((1, 3)).ravel() / mask.sum()
    box = torch.tensor([xs[0], ys[0], xs[1], ys[1]]) / 70
    np.testing.assert_allclose(coverage(box, 14), expected, atol=1e-5)


@given(st.integers(1, 20_000), st.integers(1, 20_000))
def test_six_tiles_cover_any_picture(width, height):
    size = tiles.tiled_size((width, height))
    covered = np.zeros(size, bool)
    corners = tiles.tile_corners(size)
    for x, y in corners:
        covered[x : x + tiles.TILE, y : y + tiles.TILE] = True
    assert len(corners) == 6 and covered.all()
    assert width == height or (size[0] > size[1]) == (width > height)


def test_tiles_give_an_object_once_and_no_part_that_an_edge_cuts():
    def proposals(*boxes):
        return Proposals(torch.tensor([boxes]), torch.zeros(1, len(boxes)))

    windows = torch.tensor([[0, 0, 0.6, 1], [0.4, 0, 1, 1]])
    whole = proposals([0.3, 0.5, 0.8, 0.9])
    left = proposals([0.75, 0.1, 0.9, 0.2], [0.5, 0.5, 1, 0.6], [0, 0, 0.1, 0.1])
    right = proposals([1 / 12, 0.1, 7 / 30, 0.2])
    merged = tiles.merge(whole, [left, right], windows, 5)
    found = sorted(merged.boxes[merged.logits.isfinite()].tolist())
    expected = [[0, 0, 0.06, 0.1], [0.3, 0.5, 0.8, 0.9], [0.45, 0.1, 0.54, 0.2]]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_code_of_stored_regions_never_changes():
    assert Bundle.load(CODE, "region code").fingerprint()[:16] == "9823b996c60a60ca"


def test_a_scan_scores_what_decoding_gives(device):
    code = load_code(device)
    vectors = F.normalize(code.mean + 0.01 * torch.randn(3, 32, 768).to(device), dim=2)
    traits = torch.rand(3, 32, 3) * torch.tensor([0.25, -12, -12])
    regions = Regions(torch.cat([vectors, traits.to(device)], 2), torch.rand(3, 32, 4).to(device))
    decoded = code.decode(code.encode(regions))
    assert (decoded.boxes - regions.boxes).abs().max() < 1e-5
    assert (decoded.traits - regions.traits).abs().max() < 0.024
    assert F.cosine_similarity(decoded.vectors, vectors, dim=2).min() > 0.95
    weights = torch.randn(771).to(device)
    rows = torch.arange(3, device=device)
    scores = region_scan(rows_of(regions, 32).to(device), code.tables(weights), rows)
    expected = decoded.features.double() @ weights.double()
    torch.testing.assert_close(scores.double(), expected, atol=1e-3, rtol=0)


def test_the_nouns_are_those_of_their_file_and_leave_the_untaught_out():
    words = nouns.TEXT.read_text().replace("\n", ", ").strip(", ").split(", ")
    assert len(set(words)) == len(nouns.load_nouns(torch.device("cpu")).centred)
    assert UNTAUGHT.isdisjoint(words)


def test_a_view_moves_its_boxes_and_never_teaches_the_untaught():
    boxes = torch.tensor([[50.0, 0, 75, 50], [60, 20, 90, 40], [0, 0, 55, 50], [0, 0, 9, 9]])
    entry = Entry(
        torch.zeros(3, 100, 200), (200, 100), boxes, ["dog", "cup", "cat", "car"], [0] * 4
    )
    targets = View(entry, (50, 0, 150, 100), True, "").targets()
    assert targets.counted.tolist() == [True, False, False]
    assert (targets.boxes[0] / SIDE).tolist() == [0.75, 0, 1, 0.5]


def test_a_bilinear_size_is_reached_as_pillow_does(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 60, 3), np.uint8))
    for turned, fit in product((False, True), (BilinearSize, lambda *size: size)):
        exif = Image.Exif()
        exif[0x112] = 6 if turned else 1
        image.save(tmp_path / "a.png", exif=exif)
        ours = load_image(tmp_path / "a.png", lambda _, fit=fit: fit(40, 30)).to_pil()
        upright = image.transpose(Image.Transpose.ROTATE_270) if turned else image
        expected = np.asarray(upright.resize((40, 30), Image.Resampling.BILINEAR), int)
        assert (np.abs(np.asarray(ours) - expected).max() <= 1) == (fit is BilinearSize)


def test_what_needs_regions_says_so(scenes, encoder, tmp_path):
    with pytest.raises(brgpu.BrgpuError, match="needs the encoder siglip2, not bow300"):
        brgpu.Index.build(scenes.images[:3], tmp_path / "i", encoder=encoder, detail="normal")
    with pytest.raises(brgpu.BrgpuError, match="Unknown detail 'hi'"):
        brgpu.Index.build(scenes.images[:3], tmp_path / "i", detail="hi")
    index = brgpu.Index.build(scenes.images[:3], tmp_path / "i", encoder=encoder)
    hits = index.search(index.learn(positives=0))
    assert index.detail == "low" and {hit.box for hit in hits} == {None}
    with pytest.raises(brgpu.BrgpuError, match="brgpu upgrade"):
        index.search(hits[0], objects=True)
    with pytest.raises(brgpu.BrgpuError, match="has no box"):
        brgpu.Dataset.from_hits({"cat": hits})
    with pytest.raises(brgpu.BrgpuError, match="from_words"):
        brgpu.Detector.train(scenes, ranker="words")
    with pytest.raises(brgpu.BrgpuError, match="names of one or more classes"):
        brgpu.Detector.from_words(["cat", " "])
