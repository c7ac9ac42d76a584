"""Pictures and boxes from words, marks and examples, at each detail of an index.

The measures, for a class:
    pictures: AP of the photos, of which one is right if it shows the class.
    small: The same, without the right photos in which it covers 1% or more.
    boxes: AP of the objects over the whole set, at an IoU of 0.5.
"""

import random
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from brgpu.boxes import box_area, box_iou
from brgpu.datasets.dataset import Dataset
from brgpu.detection.results import Detections
from brgpu.experiments.categories import class_signs
from brgpu.experiments.study import Study, percent
from brgpu.experiments.views import UNTAUGHT
from brgpu.experiments.words import SPELT
from brgpu.images.load import Crop
from brgpu.metrics.boxes import Ranked, rank_detections
from brgpu.metrics.precision import average_precision
from brgpu.progress import progress
from brgpu.retrieval.concept import Concept
from brgpu.retrieval.hits import Hit, Hits
from brgpu.retrieval.index import Index
from brgpu.retrieval.ingest.building import DEFAULT_ENCODER

_LEAST_PHOTOS = 5  # of a class, for it to be scored
_SMALL = 0.01  # of a photo's area
_MARKS = 20
_OBJECTS_A_PHOTO = 4  # on average, in the ranking that is scored


class Labelled:
    """An index of a dataset's photos, kept beside the study's folder for other runs to share."""

    def __init__(
        self, data: Dataset, name: str, detail: str, study: Study, encoder: str = DEFAULT_ENCODER
    ) -> None:
        self.data = data
        paths = [str(Path(str(image)).absolute()) for image in data.images]
        self._rows = {path: row for row, path in enumerate(paths)}
        kind = detail if encoder == DEFAULT_ENCODER else encoder
        folder = study.out.with_name("indexes") / f"{name}-{kind}-{len(data)}.brgpu"
        self.index = Index.build(paths, folder, encoder=encoder, detail=detail, device=study.device)  # type: ignore[arg-type]

    def row(self, hit: Hit) -> int:
        """The place of a hit's photo in the dataset."""
        return self._rows[str(hit.path)]

    def largest(self, name: str) -> np.ndarray:
        """The (N,) share of each photo that its largest object of a class covers, or 0."""
        shares = np.zeros(len(self.data))
        for row, entry in enumerate(self.data.entries):
            areas = box_area(entry.boxes)[[label == name for label in entry.names]]
            shares[row] = max(areas.tolist(), default=0) / (entry.size[0] * entry.size[1])
        return shares

    def ranking(self, concept: Concept) -> list[int]:
        """Every photo's row, best first."""
        return [self.row(hit) for hit in self.index.search(concept, len(self.data), exact=True)]

    def matched(self, objects: Sequence[Hit], name: str, rows: Sequence[int]) -> Ranked | None:
        """Match objects to a class's true boxes in these photos, if they have any."""
        data = self.data.subset(rows)
        if not data.counts().get(name):
            return None
        by_row: dict[int, list[Hit]] = {row: [] for row in rows}
        for hit in objects:
            by_row.get(self.row(hit), []).append(hit)
        return rank_detections((_detections(hits, name) for hits in by_row.values()), data, [name])[
            name
        ]

    def is_right(self, hit: Hit, name: str) -> bool:
        """Whether a hit's box fits one of a class's objects."""
        entry = self.data.entries[self.row(hit)]
        truth = entry.boxes[[label == name for label in entry.names]].view(-1, 4)
        return bool((box_iou(torch.tensor([hit.box]), truth) >= 0.5).any())

    def box_ap(self, concept: Concept, name: str, without: Collection[int] = ()) -> float:
        """AP of a concept's objects, in all photos but some. It is NaN if those show none."""
        objects = self.index.search(concept, _OBJECTS_A_PHOTO * len(self.data), objects=True)
        ranked = self.matched(objects, name, [r for r in range(len(self.data)) if r not in without])
        return average_precision(ranked.correct, ranked.positives, "voc10") if ranked else np.nan


def _detections(objects: Sequence[Hit], name: str) -> Detections:
    boxes = torch.tensor([hit.box for hit in objects]).view(-1, 4)
    scores = torch.tensor([hit.score for hit in objects])
    return Detections(boxes, scores, [name] * len(objects), 0, scores.long())


def ranking_ap(right: np.ndarray, metric: str = "voc10") -> float:
    """The AP of a ranking of all photos, given whether each is right."""
    return average_precision(right, int(right.sum()), metric)


def _mean(values: Collection[float]) -> float | None:
    known = [value for value in values if not np.isnan(value)]
    return percent(known) if known else None


def scored_classes(data: Dataset, study: Study) -> list[str]:
    """Those that enough photos show or, in a quick run, the commonest two."""
    photos = {name: sum(name in labels for labels in data.labels) for name in data.classes}
    if study.quick:
        return sorted(photos, key=lambda name: -photos[name])[:2]
    return [name for name in study.chosen or data.classes if photos.get(name, 0) >= _LEAST_PHOTOS]


def _from_words(photos: Labelled, classes: Sequence[str]) -> list[float | None]:
    """Pictures, small, boxes, and boxes of the untaught classes."""
    pictures, small, boxes = [], [], {}
    for name in progress(classes, "Classes"):
        concept = photos.index.learn(SPELT.get(name, name))
        largest = photos.largest(name)[photos.ranking(concept)]
        if not largest.all():  # a class that every photo shows tells nothing
            pictures.append(ranking_ap(largest > 0))
        if ((largest > 0) & (largest < _SMALL)).sum() >= _LEAST_PHOTOS:
            small.append(ranking_ap(largest[largest < _SMALL] > 0))
        if photos.index.detail != "low":
            boxes[name] = photos.box_ap(concept, name)
    untaught = [boxes[name] for name in UNTAUGHT & boxes.keys()]
    return [_mean(values) for values in (pictures, small, boxes.values(), untaught)]


def _with_marks(photos: Labelled, name: str, choose: Callable[..., Hits]) -> tuple[float, float]:
    """AP of boxes in the unmarked photos, before and after the marks."""
    concept = photos.index.learn(name)
    marked = choose(concept, _MARKS, objects=True)
    right = np.array([photos.is_right(hit, name) for hit in marked])
    refined = photos.index.refine(concept, marked[right], marked[~right])
    without = set(map(photos.row, marked))
    return photos.box_ap(concept, name, without), photos.box_ap(refined, name, without)


def _crops(data: Dataset, name: str, count: int) -> list[Crop]:
    """Some true boxes of a class, of any size, and the same ones each time."""
    crops = [
        Crop(entry.image, box)
        for entry in data.entries
        for box, label in zip(entry.boxes.tolist(), entry.names, strict=True)
        if label == name and min(box[2] - box[0], box[3] - box[1]) >= 2
    ]
    return random.Random(name).sample(crops, min(count, len(crops)))


def _taught(photos: Labelled, classes: Sequence[str], dev: Dataset) -> list[list[object]]:
    """Rows of what was taught, and AP of boxes from words alone and with it."""
    index = photos.index
    rows: list[list[object]] = []
    for label, choose in (("best objects", index.search), ("suggested objects", index.suggest)):
        pairs = [_with_marks(photos, name, choose) for name in progress(classes, "Marking")]
        rows.append([f"{_MARKS} marks on the {label}", *map(_mean, zip(*pairs, strict=True))])
    words = _mean([photos.box_ap(index.learn(name), name) for name in classes])
    for count in (1, 5):
        concepts = (index.learn(name, _crops(dev, name, count)) for name in classes)
        scores = list(map(photos.box_ap, progress(concepts, "Examples", len(classes)), classes))
        rows.append([f"boxed examples: {count}", words, _mean(scores)])
    return rows


def _on_voc(study: Study) -> list[list[object]]:
    """Rows of a query and its 11-point mAP of pictures. Difficult objects count as neither."""
    classes = study.classes()
    train, test = (
        Labelled(study.split(s), f"voc-{s}", "normal", study) for s in ("trainval", "test")
    )
    train_signs, test_signs = (class_signs(part.data, classes) for part in (train, test))
    table: dict[str, list[float]] = {}
    for column, name in enumerate(progress(classes, "VOC")):
        words = SPELT.get(name, name)
        right, wrong = (
            [train.data.images[row] for row in (train_signs[:, column] == sign).nonzero()[:, 0]]
            for sign in (1, -1)
        )
        ten = random.Random(name).sample(right, min(10, len(right)))
        learners = {
            "words": partial(test.index.learn, words),
            "10 examples": partial(test.index.learn, None, ten),
            "words and 10 examples": partial(test.index.learn, words, ten),
            "all of trainval": partial(train.index.learn, None, right, wrong),
        }
        for label, learn in learners.items():
            signs = test_signs[test.ranking(learn()), column].numpy()
            table.setdefault(label, []).append(ranking_ap(signs[signs != 0] > 0, "voc07"))
    return [[label, percent(values)] for label, values in table.items()]


def run(study: Study) -> None:
    """Write the tables of words, of marks and examples, of VOC, and of any other datasets."""
    coco = study.coco("test")
    classes = scored_classes(coco, study)
    caveat = "A quick run, not to be quoted. " if study.quick else ""
    note = f"{caveat}{len(coco):,} COCO photos and {len(classes)} classes; AP on all points."
    header = ["detail", "pictures", "small", "boxes", "boxes, untaught classes"]
    indexes = {name: Labelled(coco, "coco", name, study) for name in ("low", "normal", "high")}
    rows = [
        [name, *_from_words(photos, classes), photos.index.info()["bytes"] / len(coco) / 1000]
        for name, photos in indexes.items()
    ]
    study.table("objects-words", "From words alone", [*header, "kB a photo"], rows, note)
    rows = _taught(indexes["normal"], classes, study.coco("dev"))
    title = "Boxes with marks and examples, at the normal detail"
    study.table("objects-taught", title, ["", "words alone", "with these"], rows, note)
    title = "Pictures of VOC 2007, at the normal detail"
    note = study.describe("trainval", "test")
    study.table("objects-voc", title, ["query", "11-point mAP"], _on_voc(study), note)
    rows = []
    for path in study.others:
        data = Dataset.resolve(path, None, training=False)
        for detail in ("normal", "high"):
            photos = Labelled(data, path.resolve().parent.name + "-" + path.stem, detail, study)
            pictures, _, boxes, _ = _from_words(photos, scored_classes(data, study))
            rows.append([path.name, len(data), detail, pictures, boxes])
    if rows:
        header = ["dataset", "photos", "detail", "pictures", "boxes"]
        study.table("objects-others", "Other datasets, from words", header, rows, caveat)
