import os
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import brgpu
from brgpu.metrics.boxes import class_precisions, rank_detections
from brgpu.metrics.precision import average_precision

BLANK = torch.zeros(1, 400, 400)


def detections(rows):
    """From (label, score, x0, y0, x1, y1)."""
    numbers = torch.tensor([row[1:] for row in rows], dtype=torch.float64).view(-1, 5)
    return SimpleNamespace(
        labels=[row[0] for row in rows], scores=numbers[:, 0], boxes=numbers[:, 1:]
    )


@given(st.lists(st.booleans(), max_size=30), st.integers(0, 5))
def test_against_the_definitions(correct, missed):
    total = max(1, sum(correct) + missed)
    points = [(sum(correct[:n]) / total, sum(correct[:n]) / n) for n in range(1, len(correct) + 1)]

    def best(level):
        return max((p for r, p in points if r >= level), default=0)

    assert average_precision(np.array(correct), total) == pytest.approx(
        sum(best(i * 0.1) for i in range(11)) / 11
    )
    assert average_precision(np.array(correct), total, "voc10") == pytest.approx(
        sum(best(i / total) for i in range(1, total + 1)) / total
    )


def test_repeats_are_wrong_difficult_objects_neutral_and_absent_classes_left_out():
    a, b = (0, 0, 10, 10), (50, 50, 90, 90)
    data = brgpu.Dataset(
        [BLANK, BLANK],
        [[a, b], []],
        [["cat", "cat"], []],
        ignore=[[False, True], []],
        classes=["dog", "cat"],
    )
    found = [
        detections(
            [("cat", 9, *b), ("cat", 8, *b), ("cat", 5, *a), ("cat", 4, *a), ("dog", 9, *a)]
        ),
        detections([("cat", 6, *a)]),
    ]
    ranked = rank_detections(found, data, ["cat", "dog"])
    assert ranked["cat"].correct.tolist() == [False, True, False]
    assert class_precisions(ranked, "voc10") == {"cat": 0.5}


def test_the_published_worked_example(data):
    def read(kind):
        for path in sorted((data / "ap-check/padilla" / kind).iterdir()):
            rows = (
                [float(v) for v in line.split()[1:]]
                for line in path.read_text().splitlines()
                if line.strip()
            )
            yield [("person", *score, x, y, x + w + 1, y + h + 1) for *score, x, y, w, h in rows]

    truth = list(read("groundtruths"))
    dataset = brgpu.Dataset(
        [BLANK] * 7, [[r[1:] for r in own] for own in truth], [[r[0] for r in own] for own in truth]
    )
    ranked = rank_detections(map(detections, read("detections")), dataset, ["person"], overlap=0.3)
    assert [
        round(class_precisions(ranked, metric)["person"], 4) for metric in ("voc07", "voc10")
    ] == [0.2684, 0.2457]


@pytest.mark.skipif(
    "BRGPU_TEST_VOC" not in os.environ, reason="needs all of VOC 2007: set BRGPU_TEST_VOC"
)
def test_the_published_yolo_results(data):
    folder, rows = data / "ap-check/voc2007-yolov2", defaultdict(list)
    for path in (folder / "results").iterdir():
        for image, score, x0, y0, x1, y1 in map(str.split, path.read_text().splitlines()):
            rows[image].append(
                (
                    path.stem.split("_")[-1],
                    float(score),
                    float(x0) - 1,
                    float(y0) - 1,
                    float(x1),
                    float(y1),
                )
            )
    test = brgpu.Dataset.open(os.environ["BRGPU_TEST_VOC"], "test")
    found = (detections(rows[os.path.basename(image)[:-4]]) for image in test.images)
    ours = class_precisions(rank_detections(found, test, test.classes), "voc07")
    published = {
        name: float(ap)
        for name, ap in map(str.split, (folder / "published_ap.tsv").read_text().splitlines()[1:])
    }
    assert ours | {"mean": np.mean(list(ours.values()))} == pytest.approx(published, abs=5e-5)
