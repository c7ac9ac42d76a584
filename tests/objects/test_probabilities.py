"""Probabilities from words, on real photos."""

import os

import pytest
import torch

import brgpu
from brgpu.experiments.calibration import INDEXES
from brgpu.retrieval.answers.prior import load_models, words_kind


def showing(labelled, name):
    pairs = zip(labelled.images, labelled.labels, strict=True)
    return {os.fspath(image) for image, names in pairs if name in names}


def paths(hits):
    return {hit.path for hit in hits}


@pytest.mark.parametrize("name", ["dog", "cat", "bus", "person"])
def test_words_match_their_photos(index, labelled, name):
    truth = showing(labelled, name)
    found = paths(index.matches(name))
    assert 2 * len(found & truth) / (len(found) + len(truth)) >= 0.7
    count = index.count(name)
    assert count.low <= len(truth) <= count.high


@pytest.mark.parametrize(("encoder", "detail"), INDEXES)
def test_each_shipped_model_is_found(labelled, encoder, detail, tmp_path):
    index = brgpu.Index.build(labelled.images[:1], tmp_path, encoder=encoder, detail=detail)
    assert words_kind(index.encoder_identity, index.snapshot()) in load_models()


def test_a_collection_of_one_subject_matches_only_that(index, labelled, tmp_path):
    cats = brgpu.Index.build(sorted(showing(labelled, "cat")), tmp_path, encoder=index.encoder)
    assert len(cats.matches("cat")) >= 4
    for searched in (index, cats):
        assert not any(map(searched.matches, ["walrus", "accordion", "asdfgh qwerty"]))


def test_objects_have_probabilities_and_a_right_one_is_certain(index):
    concept = index.learn("bus")
    objects = index.search(concept, 200, objects=True)
    assert objects[0].probability > 0.5 > objects[20].probability
    assert index.matches(concept, 0.3, objects=True) == objects[objects.probabilities >= 0.3]
    marked = index.matches(index.refine(concept, right=objects[-1]), 1, objects=True)
    assert [(hit.id, hit.box) for hit in marked] == [(objects[-1].id, objects[-1].box)]


def test_without_takes_words_and_pictures(index, labelled):
    dogs = showing(labelled, "dog")
    assert paths(index.search("a pet", 8)) & dogs
    for without in ("dog", index.search("dog", 3)):
        for objects in (False, True):
            hits = index.search(index.learn("a pet", without=without), 3, objects=objects)
            assert paths(hits) <= showing(labelled, "cat") - dogs


def test_the_weight_of_examples_goes_from_the_words_to_them(index, labelled):
    bus, *_ = index.search("bus")
    words, none, whole = (
        index.search(concept, 3)
        for concept in (
            index.learn("cat"),
            index.learn("cat", bus, example_weight=0),
            index.learn("cat", bus, example_weight=1),
        )
    )
    torch.testing.assert_close(none.scores, words.scores)
    assert paths(whole) <= showing(labelled, "bus")


def test_examples_overrule_a_name_that_means_nothing(index, labelled):
    buses = index.search("bus", 2)
    found = paths(index.matches(index.learn("zorblat", buses, example_weight=0.9), 0.2))
    assert paths(buses) < found
    unnamed = index.count(index.learn(None, buses)).estimate
    assert index.count(index.learn("zorblat", buses)).estimate >= unnamed - 1
