"""Video hits are runs of matching frames, and marks cover them."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data as samples

import brgpu
from brgpu.retrieval.search.runs import Shot
from brgpu.retrieval.store.records import Picture
from tests.helpers import write_fixed_camera

VISITS = [(10, 16), (30, 34), (50, 58)]  # seconds


def spans(hits):
    return sorted(hit.span for hit in hits if hit.time is not None)


def around(visits):
    return [pytest.approx(visit, abs=1.5) for visit in visits]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=30), st.integers(0, 12))
def test_the_peaks_are_the_frames_that_top_their_own_run(scores, least_drop):
    frames = [Picture(7 + i, i + 0.5, 0.0, float(len(scores))) for i in range(len(scores))]
    shot = Shot(frames, scores, 5, least_drop)
    expected = {}
    for i, score in enumerate(scores):
        floor = score - max((score - min(scores)) / 2, (score - 5) / 4, least_drop)
        first = last = i
        while first > 0 and scores[first - 1] >= floor:
            first -= 1
        while last < len(scores) - 1 and scores[last + 1] >= floor:
            last += 1
        if max(range(first, last + 1), key=scores.__getitem__) == i:
            expected[7 + i] = (first, last + 1)
    peaks = {shot.peak(frame.id) for frame in frames}
    assert {peak: shot.span(peak, lambda _: False) for peak in peaks} == expected


@pytest.fixture
def camera(build, photos):
    """An index with the video, and the concept of its visitor."""
    write_fixed_camera(photos / "camera.mp4", VISITS, 64)
    index = build()
    assert len({hit.span for hit in index.items() if hit.time is not None}) == 1  # one shot
    frames = {round(hit.time): hit for hit in index.items() if hit.time is not None}
    return index, index.learn(positives=index.vectors(frames[13]))


def test_each_visit_to_a_fixed_camera_is_one_hit(camera):
    index, concept = camera
    hits = index.search(concept, 99, media="video")
    assert spans(hits) == around(VISITS)
    assert index.search(concept, 99, media="video", fold=True) == hits
    assert all(hit.span[0] <= hit.time <= hit.span[1] for hit in hits)
    pages = index.search(concept, 1, media="video")
    while page := index.search(concept, 1, media="video", after=pages[-1]):
        pages += page
    assert pages == hits


@pytest.mark.parametrize("given_as", ["hit", "id", "key"])
def test_a_wrong_mark_covers_the_span_and_no_more(given_as, camera, tmp_path):
    index, concept = camera
    last = max(index.search(concept, media="video"), key=lambda hit: hit.time)
    mark = {"hit": last, "id": last.id, "key": index.find(last.key)}[given_as]
    index.refine(concept, wrong=mark).save(tmp_path / "concept")
    marked = brgpu.Concept.load(tmp_path / "concept")
    inside = [hit for hit in index.items() if hit.time and last.span[0] <= hit.time < last.span[1]]
    assert len(inside) == 4
    assert not index.search(marked, within=inside) and not index.suggest(marked, within=inside)
    best = index.search(marked, 2, media="video")
    assert sorted(hit.time for hit in best) == [pytest.approx(13, abs=3), pytest.approx(32, abs=2)]
    other_frame = next(hit for hit in inside if hit.id != last.id)
    again = index.refine(marked, right=other_frame)
    assert (len(again.negatives), len(index.search(again, within=inside))) == (0, 1)


def test_suggest_passes_over_a_span_that_was_marked_right(camera):
    index, concept = camera
    marked = index.refine(concept, right=index.search(concept, media="video"))
    times = [hit.time for hit in index.suggest(marked, 99, media="video")]
    assert not [time for time in times for start, end in VISITS if start + 1 < time < end - 1]


def test_words_find_each_visit(data, tmp_path):
    write_fixed_camera(tmp_path / "camera.mp4", VISITS, 64)
    Image.fromarray(samples.rocket()).save(tmp_path / "rocket.jpg")
    index = brgpu.Index.build(tmp_path, tmp_path / "index")
    hits = index.search("a cat")
    assert spans(hits) == around(VISITS)
    assert Path(hits[-1]).name == "rocket.jpg"


@pytest.mark.parametrize("given_as", ["suggestions", "ids"])
def test_marking_the_empty_scene_wrong_spares_the_visits(given_as, camera):
    index, concept = camera
    visits = index.search(concept, media="video")
    if given_as == "suggestions":
        concept = index.refine(concept, right=visits)
        empty = index.suggest(concept, 99, media="video")
    else:
        empty = [hit.id for hit in index.items() if hit.time and round(hit.time) in (3, 23, 43)]
    assert len(empty) > 1
    marked = index.refine(concept, wrong=empty)
    assert len(marked.positives) == len(concept.positives)
    assert spans(index.search(marked, 3, media="video")) == around(VISITS)
