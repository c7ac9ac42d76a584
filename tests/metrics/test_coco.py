import numpy as np
import pytest
import torch

import brgpu
from brgpu.datasets.entry import Entry
from brgpu.detection.results import score_detections


def boxes(count):
    corners = torch.randint(30, (count, 2)).float()
    return torch.cat([corners, corners + torch.randint(8, 30, (count, 2))], 1)


def found(places, scores, labels):
    return brgpu.Detections(
        torch.as_tensor(places).float(), torch.as_tensor(scores), labels, 0, None
    )


@pytest.mark.parametrize("seed", range(4))
def test_coco_ap_equals_pycocotools(seed, tmp_path):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    torch.manual_seed(seed)
    entries, detections, results = [], [], []
    for i in range(12):
        truth, crowd = boxes(i), (torch.rand(i) < 0.2).tolist()
        names = ["ab"[n] for n in torch.randint(2, (i,))]
        entries.append(Entry(torch.zeros(3, 64, 64), (64, 64), truth, names, crowd, crowd=crowd))
        near = (truth + torch.randint(-2, 3, (2, i, 4))).flatten(0, 1)
        extra = 250 if i == 5 else 4  # past the limit of 100
        places, labels = torch.cat([near, boxes(extra)]), 2 * names + ["a", "c"] * (extra // 2)
        detections.append(
            found(places, torch.randint(20, (len(places),)) / 20, labels)
        )  # with ties
        for (x0, y0, x1, y1), score, name in zip(
            places.tolist(), detections[-1].scores.tolist(), labels, strict=True
        ):
            ids = {"image_id": i + 1, "category_id": "abc".index(name) + 1}
            results.append(ids | {"bbox": [x0, y0, x1 - x0, y1 - y0], "score": score})
    data = brgpu.Dataset.from_entries(entries, list("abc"))
    data.export(tmp_path / "set")
    truth = coco.COCO(tmp_path / "set/annotations.json")
    theirs = cocoeval.COCOeval(truth, truth.loadRes(results), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    expected = np.mean(theirs.eval["precision"][:, :, :2, 0, 2], (0, 1))
    ours = score_detections(detections, data, list("abc"), "coco")
    assert ours.ap == pytest.approx(dict(zip("ab", expected, strict=True)), abs=1e-9)


@pytest.mark.parametrize("metric", ["voc07", "voc10", "coco"])
def test_a_box_in_a_crowd_is_neither_right_nor_wrong(metric):
    truth, flags = torch.tensor([[0, 0, 50, 50], [0, 0, 10, 10.0]]), [True, False]
    data = brgpu.Dataset.from_entries([Entry("a", (99, 99), truth, ["a", "a"], flags, crowd=flags)])
    for other, ap in (([30, 30, 35, 35], 1), ([60, 60, 65, 65], 0.5)):
        detections = [found([other, [0, 0, 10, 10]], [0.9, 0.8], ["a", "a"])]
        assert score_detections(detections, data, ["a"], metric).map == pytest.approx(ap)
