"""What a detector returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL.Image import Image
from torch import Tensor

from brgpu.datasets.dataset import Dataset
from brgpu.images.decode import Size
from brgpu.images.load import Source
from brgpu.metrics.boxes import Ranked, class_precisions, rank_detections
from brgpu.metrics.coco import coco_precisions
from brgpu.metrics.precision import precision_recall
from brgpu.pictures.boxes import draw_boxes
from brgpu.pictures.plots import line_plot


@dataclass
class Detections:
    """What was found in one image, best first. In a notebook it shows as the picture."""

    boxes: Tensor  #: (n, 4) float32 xyxy, upright original pixels, from 0; on the CPU
    scores: Tensor  #: (n,)
    labels: list[str]
    calls: int  #: sets scored, over all classes
    found_after: Tensor  #: (n,) sets that a box's own search had scored when it was found
    image: Source | None = field(default=None, repr=False)
    path: str | None = None
    size: Size = (0, 0)  #: the upright original's width and height
    time: float | None = None  #: in a video, when the frame is shown, in seconds
    unfinished: float = -math.inf  #: the best score among the sets that the budget left unsplit

    def __len__(self) -> int:
        return len(self.labels)

    def above(self, threshold: float) -> "Detections":
        """Only the boxes that score at least `threshold`."""
        n = int((self.scores >= threshold).sum())
        cut: dict[str, Any] = {
            k: getattr(self, k)[:n] for k in ("boxes", "scores", "labels", "found_after")
        }
        return replace(self, **cut)

    def record(self) -> dict[str, Any]:
        """As a JSON-ready row."""
        found = {
            "boxes": self.boxes.tolist(),
            "scores": self.scores.tolist(),
            "labels": self.labels,
        }
        return {"path": self.path, "time": self.time, **found, "calls": self.calls}

    def draw(self) -> Image:
        """The image with its boxes, as a PIL image."""
        assert self.image is not None
        return draw_boxes(self.image, self.boxes, self.labels, self.scores)

    def _repr_jpeg_(self) -> bytes | None:
        return self.draw()._repr_jpeg_()


@dataclass
class Evaluation:
    """Average precision from 0 to 1."""

    metric: str
    map: float
    ap: dict[str, float]
    calls_per_image: float
    #: By class: every detection, best first, judged at an IoU of 0.5.
    ranked: dict[str, Ranked] = field(default_factory=dict, repr=False, compare=False)

    def record(self) -> dict[str, Any]:
        """As JSON-ready values, with each class's number of boxes and its recall."""
        return {name: value for name, value in vars(self).items() if name != "ranked"} | {
            "boxes": {name: r.positives for name, r in self.ranked.items()},
            "recall": {
                name: float(r.correct.sum() / r.positives) for name, r in self.ranked.items()
            },
        }

    def plot(self) -> Image:
        """Each class's precision against its recall."""
        curves: dict[str, Any] = {
            f"{name} {self.ap[name]:.2f}": precision_recall(r.correct, r.positives)[::-1]
            for name, r in self.ranked.items()
        }
        title = f"mAP ({self.metric}) {self.map:.3f}; curves at an IoU of 0.5"
        return line_plot(title, curves, "recall", "precision", style="-")


def score_detections(
    found: Sequence[Detections], data: Dataset, classes: Sequence[str], metric: str
) -> Evaluation:
    """Evaluate one `Detections` for each image of `data`."""
    ranked, calls = rank_detections(found, data, classes), sum(f.calls for f in found) / len(found)
    coco = metric == "coco"
    ap = coco_precisions(found, data, classes) if coco else class_precisions(ranked, metric)
    return Evaluation(metric, sum(ap.values()) / len(ap), ap, calls, ranked)
