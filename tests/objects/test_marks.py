"""Marks on objects and pictures that meet, repeat, or come from another index."""

import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import brgpu
from tests.helpers import write_video


def boxes(index, concept):
    return [(hit.key, hit.box) for hit in index.search(concept, 900, objects=True)]


def test_a_wrong_box_never_stands_for_its_right_picture(index):
    concept = index.learn("dog")
    item = index.search(concept, 1)[0].id
    likeliest = index.refine(concept, right=item).regions.boxes[0]
    size = torch.tensor(Image.open(index.objects(item)[0]).size * 2)
    box = min(index.objects(item), key=lambda hit: torch.tensor(hit.box).dist(likeliest * size))
    for refined in (
        index.refine(index.refine(concept, right=item), wrong=box),
        index.refine(index.refine(concept, wrong=box), right=item),
        index.refine(concept, right=item, wrong=box),
    ):
        assert "1 right, 1 wrong" in repr(refined)
        taught = refined.regions
        assert not any(torch.equal(likeliest, one) for one in taught.boxes[taught.right])


def test_a_right_object_speaks_for_its_picture_in_any_order(index):
    concept = index.learn("dog")
    box = index.objects(0)[5]
    for refined in (
        index.refine(index.refine(concept, right=0), right=box),
        index.refine(index.refine(concept, right=box), right=0),
        index.relearn(index.refine(concept, right=box), index),
    ):
        assert refined.regions.boxed.tolist() == [True]


def test_an_object_that_is_taken_back_takes_its_picture_along(index):
    concept = index.learn("dog")
    box, other = index.objects(0)[[0, 5]]

    def after(*steps):
        refined = concept
        for step in steps:
            refined = index.refine(refined, right=step)
        return index.refine(refined, wrong=box)

    assert index.search(after(box), objects=True) == index.search(after(), objects=True)
    assert "0 right, 1 wrong" in repr(index.refine(concept, right=box, wrong=box))
    for steps in ((box, other), (0, box), (box, 0), ([0, box],)):
        assert "1 right, 1 wrong" in repr(after(*steps))


def test_a_wrong_object_stays_wrong_when_its_double_is_marked(index, tmp_path):
    dog, bus = (
        np.array(Image.open(index.search(name, 1)[0]).resize((320, 240))) for name in ("dog", "bus")
    )
    write_video(tmp_path / "clip.mp4", ([bus] * 36 + [dog] * 36) * 2)  # each dog is coded alike
    own = brgpu.Index.build(tmp_path, tmp_path / ".index", encoder=index.encoder)
    concept = index.learn("dog")
    first, second = own.search(concept, 2, objects=True)
    assert first.box == second.box and first.key != second.key
    for hit in (first, second, second):
        concept = own.refine(concept, wrong=hit)
    assert "2 wrong" in repr(concept)
    assert first.box not in [box for _, box in boxes(own, concept)]
    assert (first.key, first.box) in boxes(own, own.refine(concept, right=first))


def test_objects_of_another_index_keep_their_places(index, labelled, tmp_path):
    other = brgpu.Index.build(labelled.images[-2:], tmp_path / "other", encoder=index.encoder)
    concept = index.learn("dog")
    right, wrong = index.search(concept, 2, objects=True)
    refined = other.refine(concept, [right, index.objects(right)[9]], wrong)
    assert "1 right, 1 wrong" in repr(refined) and not len(refined.negatives)
    assert (wrong.key, wrong.box) not in boxes(index, refined)
    assert right.id not in index.suggest(refined, 900).ids


def test_a_box_that_is_no_region_still_marks_its_picture(index):
    concept = index.learn("dog")
    best = index.search(concept, 1, objects=True)[0]
    refined = index.refine(concept, right=replace(best, box=(3.0, 3.0, 20.0, 90.0)))
    torch.testing.assert_close(refined.positives, index.vectors(best.id))
    assert refined.regions.boxed.tolist() == [True]


def test_a_wrong_object_that_cannot_be_relearned_is_counted(index, labelled, tmp_path, caplog):
    other = brgpu.Index.build(labelled.images[-2:], tmp_path / "other", encoder=index.encoder)
    other.relearn(index.refine(index.learn("dog"), wrong=index.objects(0)[0]), index)
    assert "has 1 examples that are not in the index" in caplog.text


def test_an_empty_index_has_no_objects(index, labelled, tmp_path):
    photo = shutil.copy(labelled.images[0], tmp_path / "a.jpg")
    brgpu.Index.build(tmp_path, tmp_path / ".index", encoder=index.encoder)
    photo.unlink()
    empty = brgpu.Index.build(tmp_path, tmp_path / ".index", encoder=index.encoder, prune=True)
    assert empty.search(empty.learn("dog", pool=index), objects=True) == []


def test_a_pickle_refuses_an_index_that_took_its_place(tmp_path):
    pickled = pickle.dumps(brgpu.Index.from_vectors(torch.eye(3), tmp_path / "index"))
    assert len(pickle.loads(pickled)) == 3
    shutil.rmtree(tmp_path / "index")
    brgpu.Index.from_vectors(torch.eye(4), tmp_path / "index")
    with pytest.raises(brgpu.BrgpuError, match="was replaced"):
        len(pickle.loads(pickled))
