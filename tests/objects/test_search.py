"""An index with regions, on real photos."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import brgpu
from benchmarks.regions import collages
from brgpu.app.cli import main
from brgpu.detection.objects import words
from brgpu.detection.objects.nouns import load_nouns
from brgpu.detection.objects.regions import SCORE_SPREAD
from brgpu.retrieval.store.regions import load_code
from tests.helpers import write_video


def overlap(hit, data, name):
    """The IoU of a hit's box with the nearest true box of a class."""
    entry = data.entries[data.images.index(hit.path)]
    truth = entry.boxes[[label == name for label in entry.names]]
    return max(torchvision.ops.box_iou(torch.tensor([hit.box]), truth)[0].tolist(), default=0)


def named(hits):
    return [(hit.id, hit.region) for hit in hits]


def test_it_is_the_default_and_is_small(index):
    info = index.info()
    assert (info["detail"], info["model"]) == ("normal", "google/siglip2-base-patch16-224")
    assert sum(path.stat().st_size for path in index.path.glob("*.bin")) < 9000 * len(index)


@pytest.mark.parametrize("name", ["dog", "cat", "bus"])
def test_a_word_gives_its_pictures_and_boxes(index, labelled, name):
    for objects in (False, True):
        hits = index.search(name, 3, objects=objects)
        assert [overlap(hit, labelled, name) > 0.5 for hit in hits] == [True] * 3
        assert {hit.region is not None for hit in hits} == {objects}


def test_scores_and_order_are_those_of_plain_arithmetic(index):
    concept = index.learn("bottle")
    rows = torch.arange(len(index))
    regions = load_code(index.device).decode(index.snapshot().regions.codes(rows))
    weights = concept.region_weights
    whole = index.vectors(rows).double() @ concept.weights.double() + concept.bias
    best = (regions.features.double() @ weights.of_picture.double()).amax(1) + weights.picture_bias
    expected = (0.4 * whole + 0.6 * best).sort(descending=True)
    hits = index.search(concept)
    assert hits.ids.tolist() == expected.indices.tolist()
    torch.testing.assert_close(hits.scores, expected.values, atol=1e-4, rtol=0)

    scores = regions.features @ weights.of_object + weights.object_bias
    pictures = rows.repeat_interleave(32)
    kept = torchvision.ops.batched_nms(regions.boxes.flatten(0, 1), scores.flatten(), pictures, 0.4)
    assert named(index.search(concept, 40, objects=True)) == [
        divmod(i, 32) for i in kept[:40].tolist()
    ]


def test_objects_come_in_pages_and_obey_filters(index):
    concept = index.learn("person")
    first = index.search(concept, 7, objects=True)
    second = index.search(concept, 30, objects=True, after=first[-1])
    assert first + second == index.search(concept, 37, objects=True)
    assert set(index.search(concept, 500, objects=True, within=[2, 5]).ids.tolist()) == {2, 5}
    assert index.search(concept, objects=True, media="video") == []
    assert index.suggest(concept, objects=True, media="video") == []


def test_a_wrong_object_goes_but_its_picture_stays(index):
    concept = index.learn("dog")
    best = index.search(concept, 1, objects=True)[0]
    refined = index.refine(concept, wrong=best)
    assert named([best])[0] not in named(index.search(refined, 900, objects=True))
    (picture,) = index.search(refined, within=[best.id])
    assert picture.box != best.box
    again = index.refine(refined, right=best)
    assert named([best])[0] in named(index.search(again, 5, objects=True))
    assert "1 right, 0 wrong" in repr(again)
    assert best.id not in index.suggest(again, 900, objects=True).ids


def test_a_wrong_picture_takes_its_objects_and_their_marks_along(index):
    concept = index.learn("dog")
    best = index.search(concept, 1, objects=True)[0]
    refined = index.refine(index.refine(concept, right=best), wrong=best.id)
    assert best.id not in index.search(refined, 900, objects=True).ids
    assert refined.regions.right.tolist() == [False] == refined.regions.boxed.tolist()
    assert index.refine(concept, right=best, wrong=best).regions.right.tolist() == [False]


@pytest.mark.parametrize("objects", [False, True])
def test_marks_narrow_a_vague_word(index, labelled, objects):
    marks = {name: index.search(name, 2, objects=objects) for name in ("cat", "dog")}
    marked = (marks["cat"] + marks["dog"]).ids.tolist()
    rest = [item for item in range(len(index)) if item not in marked]
    for wanted, other in (("cat", "dog"), ("dog", "cat")):
        concept = index.refine(index.learn("a pet"), marks[wanted], marks[other])
        hits = index.search(concept, 2, objects=True, within=rest)
        assert all(overlap(hit, labelled, wanted) > 0.5 for hit in hits)


def test_a_crop_or_a_picture_is_enough(index, labelled, data):
    train = brgpu.Dataset.open(data / "voc-mini", "train")
    entry = next(entry for entry in train.entries if entry.names == ["bus"])
    for example in (brgpu.Crop(entry.image, entry.boxes[0].tolist()), Path(entry.image)):
        hits = index.search(example, 2, objects=True)
        assert all(overlap(hit, labelled, "bus") > 0.5 for hit in hits)


def test_a_concept_is_saved_whole_and_serves_any_detail(index, labelled, tmp_path):
    objects = index.search("cat", 6, objects=True)
    concept = index.refine(index.learn("cat"), objects[:2], [objects[5], 19 % len(index)])
    concept.save(tmp_path / "cat")
    loaded = brgpu.Concept.load(tmp_path / "cat")
    assert index.search(index.refine(loaded), objects=True) == index.search(concept, objects=True)
    low = brgpu.Index.build(labelled.images[3:9], tmp_path / "low", detail="low")
    assert low.search(loaded)[0].box is None
    back = low.refine(loaded, wrong=objects[4])
    assert back.region_weights is None
    assert overlap(index.search(back, objects=True)[0], labelled, "cat") > 0.5
    with pytest.raises(brgpu.BrgpuError, match="has the detail low"):
        brgpu.Index.build(labelled.images[:4], tmp_path / "low", detail="normal")


def test_regions_follow_their_pictures_through_copies_and_prunes(index, labelled, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for name, row in zip("abc", (0, 6, 11), strict=True):
        shutil.copy(labelled.images[row], photos / f"{name}.jpg")
    own = brgpu.Index.build(photos, tmp_path / "index", encoder=index.encoder)
    boxes = [hit.box for hit in own.objects(2)]
    shutil.copy(photos / "c.jpg", photos / "d.jpg")
    (photos / "a.jpg").unlink()
    own = brgpu.Index.build(photos, tmp_path / "index", prune=True)
    assert [hit.box for hit in own.objects(2)] == boxes == [hit.box for hit in own.objects(3)]

    (shard,) = own.path.glob("regions*.bin")
    content = bytearray(shard.read_bytes())
    content[9000] ^= 1
    shard.write_bytes(content)
    with pytest.raises(brgpu.BrgpuError, match="damaged"):
        brgpu.Index.open(own.path).search(index.learn("cat"))


def test_boxes_are_upright_and_odd_pictures_do_no_harm(index, labelled, tmp_path):
    dog = index.search("dog", 1)[0]
    image = Image.open(dog)
    exif = Image.Exif()
    exif[0x112] = 6
    large = image.resize((4 * image.width, 4 * image.height))
    large.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.jpg", exif=exif, quality=95)
    write_video(tmp_path / "clip.mp4", [np.array(image)[: image.height // 2 * 2]] * 3)
    Image.new("RGB", (1, 1)).save(tmp_path / "dot.png")
    Image.new("RGB", (3000, 2), "white").save(tmp_path / "line.png")
    concept = index.learn("dog")
    for detail in ("normal", "high"):
        own = brgpu.Index.build(
            tmp_path, tmp_path / f".{detail}", encoder=index.encoder, detail=detail
        )
        hits = own.search(concept)
        assert hits.scores.isfinite().all() and len(hits) == 4
        for hit in hits[:2]:
            scale = 1 if hit.time is not None else 4
            box = tuple(value / scale for value in hit.box)
            assert overlap(replace(dog, box=box), labelled, "dog") > 0.5
        own.search(concept, 300, objects=True)[-60:].sheet()


def test_tiles_find_a_small_thing(index, labelled, tmp_path):
    cat = index.search("cat", 1)[0]
    scene = Image.open(index.search("bus", 1)[0]).resize((1600, 1200))
    scene.paste(Image.open(cat).crop(cat.box).resize((110, 110)), (1300, 1000))
    scene.save(tmp_path / "scene.png")
    own = brgpu.Index.build(tmp_path / "scene.png", tmp_path / "index", detail="high")
    box = own.search(index.learn("cat"), 1)[0].box
    truth = torch.tensor([[1300, 1000, 1410, 1110]])
    assert torchvision.ops.box_iou(torch.tensor([box]), truth) > 0.5


def test_the_cascade_covers_regions(index, tmp_path, device):
    collages(index, 24_000, tmp_path / "large")
    large = brgpu.Index.open(tmp_path / "large", device=device)
    halves = brgpu.Index.open(tmp_path / "large", device=[device, device])
    assert large.info()["cascade"]
    for word in ("bus", "bottle"):
        concept = large.learn(word)
        for options in ({}, {"objects": True}, {"objects": True, "within": range(0, 24_000, 2)}):
            best = set(large.search(concept, 50, exact=True, **options))
            for searched in (large, halves):
                assert len(best & set(searched.search(concept, 50, **options))) >= 48


def test_boxes_reach_tables_sheets_and_datasets(index, tmp_path):
    cats, dogs = (index.search(name, 4, objects=True) for name in ("cat", "dog"))
    cats.export(tmp_path / "a.csv")
    with open(tmp_path / "a.csv") as file:
        row = next(csv.DictReader(file))
    assert tuple(float(row[side]) for side in ("x0", "y0", "x1", "y1")) == cats[0].box
    plain = brgpu.Hits(replace(hit, box=None) for hit in cats)
    yellow = [(np.asarray(h.sheet()) == (255, 230, 0)).all(2).sum() for h in (cats, plain)]
    assert yellow[0] > 1000 > yellow[1]

    data = brgpu.Dataset.from_hits({"cat": cats + cats[:1], "dog": dogs, "pet": dogs[0]})
    assert data.counts() == {"cat": 4, "dog": 4, "pet": 1}
    assert len(data) == len(set((cats + dogs).ids.tolist()))
    data.export(tmp_path / "coco")
    np.testing.assert_allclose(
        brgpu.Dataset.open(tmp_path / "coco").boxes[0][0], cats[0].box, atol=0.1
    )


def test_the_command_line_lists_and_marks_objects(index, capsys):
    def search(*options, status=0):
        with pytest.raises(SystemExit, match=f"^{status}$"):
            main(["search", str(index.path), "dog", *options])
        return capsys.readouterr().out

    best = index.search("dog", 1, objects=True)[0]
    _, name, path, *box = search("--objects", "-k", "1").strip().split("\t")
    assert (name, path, tuple(map(float, box))) == (f"{best.id}:{best.region}", best.path, best.box)
    found = json.loads(search("--objects", "--wrong", name, "--json"))
    assert list(best.box) not in [row["box"] for row in found]
    assert len(search("-k", "1").split("\t")) == 3
    search("--right", "0:99", status=1)
    search("--right", "0:x", status=2)


def test_a_detector_from_words(labelled, tmp_path):
    detector = brgpu.Detector.from_words(["cat", "dog", "bus"], detail="normal", device="cpu")
    assert detector.evaluate(labelled).map > 0.7
    detector.save(tmp_path / "words.brdet")
    loaded = brgpu.Detector.load(tmp_path / "words.brdet", device="cpu")
    image = labelled.images[labelled.labels.index(["cat"])]
    (found,) = loaded.detect(image)
    assert found.labels == ["cat"] and [found] == detector.detect(image)
    (output,) = loaded.as_module()([torchvision.transforms.functional.to_tensor(Image.open(image))])
    assert output["labels"].tolist() == [1]


def test_a_detector_from_words_judges_each_of_many_classes_alone(labelled):
    detector = brgpu.Detector.from_words("cat", detail="normal", device="cpu")
    nouns = load_nouns(detector.device).centred
    traits = detector.ranking.weights[:, -3:].expand(len(nouns), -1)
    weights = torch.cat([nouns / SCORE_SPREAD, traits], 1)
    names = [str(number) for number in range(len(nouns))]
    many = brgpu.Detector(names, detector.features, replace(detector.ranking, weights=weights))
    ((regions,),) = many.features.cached(labelled.images[:1])
    chances = (regions[:, :-4] @ weights.T + words._BIAS).sigmoid()
    places, classes = (chances >= 0.1).nonzero().unbind(1)
    kept = torchvision.ops.batched_nms(regions[places, -4:], chances[places, classes], classes, 0.4)
    (found,) = many.detect(labelled.images[0], threshold=0.1)
    assert found.labels == [names[number] for number in classes[kept]]
