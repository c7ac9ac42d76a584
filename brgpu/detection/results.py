"""What a detector returns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, SupportsIndex

import torch
from PIL.Image import Image
from torch import Tensor

from brgpu.datasets.dataset import Dataset
from brgpu.errors import BrgpuError
from brgpu.images.decode import Size
from brgpu.images.load import ImageLike
from brgpu.indexing import Rows, select_rows
from brgpu.metrics.boxes import Ranked, class_precisions, rank_detections
from brgpu.metrics.coco import coco_precisions
from brgpu.metrics.precision import precision_recall
from brgpu.pictures.boxes import draw_boxes
from brgpu.pictures.plots import line_plot


@dataclass
class Detections:
    """What was found in one image, best first. In a notebook it shows as the picture.

    A number, a slice, a list of numbers or a mask gives the same record with only those boxes, and
    iterating gives one for each box. Two are equal if their `record`s are.

    Attributes:
        boxes: (n, 4) float32 x0, y0, x1, y1 in upright original pixels, from 0; on the CPU.
        scores: (n,) float32.
        labels: The n class names.
        calls: The number of sets that were scored, over all classes.
        found_after: (n,) the sets that a box's own search had scored when it was found.
        image, path: What was searched, and its file if it has one.
        size: The upright original's width and height.
        time: In a video, when the frame is shown, in seconds.
        unfinished: The best score among the sets that the budget left unsplit.

    >>> boxes = torch.tensor([[0.0, 0, 8, 8], [4, 4, 9, 9]])
    >>> scores = torch.tensor([0.9, 0.2])
    >>> found = Detections(boxes, scores, ["cat", "dog"], 12, torch.tensor([4, 8]))
    >>> found[found.scores > 0.5].labels, [one.labels for one in found], found[:1] == found[0]
    (['cat'], [['cat'], ['dog']], True)
    """

    boxes: Tensor
    scores: Tensor
    labels: list[str]
    calls: int
    found_after: Tensor
    image: ImageLike | None = field(default=None, repr=False)
    path: str | None = None
    size: Size = (0, 0)
    time: float | None = None
    unfinished: float = -math.inf

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, key: SupportsIndex | Rows) -> "Detections":
        """Return the record with only the boxes that `key` chooses, in its order."""
        rows = select_rows(key, len(self))
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=[self.labels[row] for row in rows],
            found_after=self.found_after[rows],
        )

    def __iter__(self) -> Iterator["Detections"]:
        return (self[row] for row in range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Detections):
            return NotImplemented
        return self.record() == other.record()

    def above(self, threshold: float) -> "Detections":
        """Return the record with only the better boxes, in the same order.

        Args:
            threshold: The least score to keep.
        """
        return self[self.scores >= threshold]

    def to(self, device: torch.device | str) -> "Detections":
        """Return the record with its tensors on a device.

        Args:
            device: As `Tensor.to` takes it.
        """
        return replace(
            self,
            boxes=self.boxes.to(device),
            scores=self.scores.to(device),
            found_after=self.found_after.to(device),
        )

    def record(self) -> dict[str, Any]:
        """Return its path, time, boxes, scores, labels and calls as JSON-ready values."""
        found = {
            "boxes": self.boxes.tolist(),
            "scores": self.scores.tolist(),
            "labels": self.labels,
        }
        return {"path": self.path, "time": self.time, **found, "calls": self.calls}

    def draw(self) -> Image:
        """Return the image with its boxes drawn on it, as a PIL image."""
        if self.image is None:
            raise BrgpuError("These detections have no image to draw on; set their .image first.")
        return draw_boxes(self.image, self.boxes.cpu(), self.labels, self.scores.cpu())

    def _repr_jpeg_(self) -> bytes | None:
        return None if self.image is None else self.draw()._repr_jpeg_()


@dataclass
class Evaluation:
    """How well a detector did on a dataset.

    Attributes:
        metric: "voc07", "voc10" or "coco".
        map: The mean of `ap`.
        ap: Each class's average precision, from 0 to 1.
        calls_per_image: The mean number of sets that were scored.
        ranked: By class, every detection, best first, right or wrong at an IoU of 0.5.
        images: The number of images that were measured on.
        left_out: The number of further images that were left out, as training images.
    """

    metric: str
    map: float
    ap: dict[str, float]
    calls_per_image: float
    ranked: dict[str, Ranked] = field(default_factory=dict, repr=False, compare=False)
    images: int = 0
    left_out: int = 0

    def record(self) -> dict[str, Any]:
        """Return it as JSON-ready values, with each class's number of "boxes" and its "recall"."""
        record = {name: value for name, value in vars(self).items() if name != "ranked"}
        record["boxes"] = {name: ranked.positives for name, ranked in self.ranked.items()}
        record["recall"] = {
            name: float(ranked.correct.sum() / ranked.positives)
            for name, ranked in self.ranked.items()
        }
        return record

    def plot(self) -> Image:
        """Return a PIL image of each class's precision against its recall."""
        curves: dict[str, Any] = {}
        for name, ranked in self.ranked.items():
            precision, recall = precision_recall(ranked.correct, ranked.positives)
            curves[f"{name} {self.ap[name]:.2f}"] = (recall, precision)
        title = f"mAP ({self.metric}) {self.map:.3f}; curves at an IoU of 0.5"
        return line_plot(title, curves, "recall", "precision", style="-")


def score_detections(
    found: Sequence[Detections], data: Dataset, classes: Sequence[str], metric: str
) -> Evaluation:
    """Evaluate one `Detections` for each image of `data`."""
    ranked = rank_detections(found, data, classes)
    if metric == "coco":
        ap = coco_precisions(found, data, classes)
    else:
        ap = class_precisions(ranked, metric)
    calls_per_image = sum(one.calls for one in found) / len(found)
    return Evaluation(metric, sum(ap.values()) / len(ap), ap, calls_per_image, ranked, len(found))
