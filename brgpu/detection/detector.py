"""The detector that users hold."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from brgpu.datasets.dataset import Dataset
from brgpu.detection.pyramid import Pyramid
from brgpu.detection.ranking import Ranker, Ranking, TaskMap
from brgpu.detection.refine import refine
from brgpu.detection.search import Leaves, search
from brgpu.detection.settings import SEARCH_SETTINGS, Settings
from brgpu.detection.words import WordMaps, images_per_batch
from brgpu.devices import Device, choose_device
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import chunks, extract_stream
from brgpu.images.decode import Size
from brgpu.images.load import Source, expand
from brgpu.metrics.boxes import class_precisions, iou, rank_detections
from brgpu.metrics.precision import check_metric
from brgpu.pictures.boxes import draw_boxes
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle

log = logging.getLogger("brgpu")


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

    def __len__(self) -> int:
        return len(self.labels)

    def above(self, threshold: float) -> "Detections":
        """Only the boxes that score at least `threshold`."""
        n = int((self.scores >= threshold).sum())
        cut: dict[str, Any] = {
            k: getattr(self, k)[:n] for k in ("boxes", "scores", "labels", "found_after")
        }
        return replace(self, **cut)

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


def score_detections(
    found: Sequence[Detections], data: Dataset, classes: Sequence[str], metric: str
) -> Evaluation:
    """Evaluate one `Detections` for each image of `data`."""
    ap = class_precisions(rank_detections(found, data, classes), metric)
    return Evaluation(
        metric, sum(ap.values()) / len(ap), ap, sum(f.calls for f in found) / len(found)
    )


class Detector:
    """Finds objects of the classes it was trained on. Make one with `train` or `load`."""

    def __init__(self, classes: Sequence[str], features: WordMaps, ranking: Ranking) -> None:
        self.classes, self.features, self.ranking = list(classes), features, ranking

    @property
    def settings(self) -> Settings:
        """How it was trained, and how it searches."""
        return self.ranking.settings

    @property
    def device(self) -> torch.device:
        """Where it runs."""
        return self.features.words.device

    @classmethod
    def train(
        cls,
        data: Dataset | PathLike,
        *,
        split: str | None = None,
        classes: Sequence[str] | None = None,
        val: Dataset | None = None,
        device: Device = None,
        **options: Any,
    ) -> "Detector":
        """Train on a dataset or its path. `options` are those of `DetectorModule`.

        If `c` is a list, one detector is trained for each value, and the best on `val` is returned.
        """
        from brgpu.detection.training import train

        return train(data, split, classes, val, choose_device(device), options)

    def searching(self, **options: Any) -> "Detector":
        """The same detector with other search settings, such as `max_calls` or `stop`."""
        if fixed := options.keys() - set(SEARCH_SETTINGS):
            raise BrgpuError(
                f"After training, only {', '.join(SEARCH_SETTINGS)} can be set, not {min(fixed)}."
            )
        return Detector(
            self.classes,
            self.features,
            replace(self.ranking, settings=self.settings.changed(**options)),
        )

    def bundle(self) -> Bundle:
        """All that it knows."""
        bundle = Bundle({"classes": self.classes, "settings": asdict(self.settings)})
        bundle.put("features", self.features.bundle())
        bundle.put("ranking", self.ranking.bundle())
        return bundle

    @classmethod
    def from_bundle(
        cls, bundle: Bundle, ranker: Ranker | None = None, task_map: TaskMap | None = None
    ) -> "Detector":
        """The inverse of `bundle`."""
        settings = Settings(**bundle.settings["settings"])
        ranking = Ranking.from_bundle(bundle.part("ranking"), settings, ranker, task_map)
        return cls(
            bundle.settings["classes"], WordMaps.from_bundle(bundle.part("features")), ranking
        )

    def save(self, path: PathLike) -> None:
        """Write one file, atomically. Only another detector is ever replaced."""
        self.bundle().save(path, "detector")

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: Device = None,
        ranker: Ranker | None = None,
        task_map: TaskMap | None = None,
    ) -> "Detector":
        """Read a detector. A file holds no code: give your own `ranker` or `task_map` again."""
        return cls.from_bundle(
            Bundle.load(path, "detector").to(choose_device(device)), ranker, task_map
        )

    def find(
        self, maps: list[Tensor], sizes: Sequence[Size], strategy: Callable[..., Leaves] = search
    ) -> list[Detections]:
        """Search a batch of word maps, from images of these sizes, for every class."""
        pyramid = Pyramid([m.to(self.device) for m in maps], self.settings)
        lanes = torch.arange(len(maps) * len(self.classes), device=self.device)
        images, classes = lanes // len(self.classes), lanes % len(self.classes)
        partition, spaces = (
            self.settings.partition,
            self.ranking.spaces(pyramid.sizes[images], classes),
        )
        leaves = strategy(
            partition, spaces, self.ranking.scorer(pyramid, images, classes), self.settings.limits
        )
        calls = leaves.calls.view(len(maps), -1).sum(1).tolist()
        images, classes = images[leaves.lanes], classes[leaves.lanes]
        boxes = partition.middle_box(leaves.sets)
        for label, refiner in self.ranking.refiners.items():
            rows = classes == label
            x = pyramid.describe(images[rows], partition.hull(leaves.sets[rows]))
            boxes[rows] = refine(refiner, x, boxes[rows])
        scale = torch.tensor(sizes, device=self.device)[images].tile(2)
        boxes = (boxes / pyramid.sizes[images].tile(2)).clamp(0, 1) * scale
        order = leaves.scores.argsort(descending=True, stable=True)
        order = order[images[order].argsort(stable=True)]
        counts = torch.bincount(images, minlength=len(maps)).tolist()
        columns = (
            v[order].cpu().split(counts)
            for v in (boxes, leaves.scores, classes, leaves.found_after)
        )
        found = []
        for n, box, score, label, after in zip(calls, *columns, strict=True):
            first = _distinct(box, label, self.settings.overlap)
            score = score.where(first, score - self.settings.penalty)
            keep = score.argsort(descending=True, stable=True)[: int(score.isfinite().sum())]
            found.append(
                Detections(
                    box[keep],
                    score[keep],
                    [self.classes[i] for i in label[keep].tolist()],
                    n,
                    after[keep],
                )
            )
        return found

    def stream(self, images: Any, *, threshold: float | None = None) -> Iterator[Detections]:
        """`detect`, yielding each result as soon as its batch is done."""
        sources = list(expand(images))
        results = extract_stream(
            self.features.extract, (s for s, _ in sources), self.features.fit_size, self.device
        )

        def readable() -> Iterable[tuple[Any, str | None, Size, Tensor]]:
            for (source, in_folder), result in zip(
                sources, progress(results, "Detecting", len(sources)), strict=True
            ):
                if not isinstance(result, ImageError):
                    if not (in_folder and result[0].drawn):
                        yield source, result[0].path, result[0].size, result[1][0]
                elif in_folder:
                    log.warning("Skipped %s", result)
                else:
                    raise result

        for batch in chunks(readable(), images_per_batch(self.settings.words)):
            given, paths, sizes, maps = zip(*batch, strict=True)
            for found, image, path in zip(self.find(list(maps), sizes), given, paths, strict=True):
                least = self.settings.threshold if threshold is None else threshold
                yield replace(found, image=image, path=path).above(least)

    def detect(self, images: Any, *, threshold: float | None = None) -> list[Detections]:
        """One result for each image, in order.

        Args:
            images: One or many paths, folders, hits, PIL images, (C, H, W) tensors or (H, W, C)
                arrays. A bad file is an error if it is named, and is skipped if found in a folder.
            threshold: The least score to report; by default the detector's own. `-math.inf` gives
                every box that the search reached.
        """
        return list(self.stream(images, threshold=threshold))

    def detect_dataset(
        self, data: Dataset, strategy: Callable[..., Leaves] = search
    ) -> list[Detections]:
        """Every box that the search reaches in each image. The features are cached on disk."""
        maps = progress(self.features.cached(data.images), "Detecting", len(data))
        found = []
        for batch in chunks(
            zip(maps, data.entries, strict=True), images_per_batch(self.settings.words)
        ):
            found += self.find(
                [m[0] for m, _ in batch], [entry.size for _, entry in batch], strategy
            )
        return found

    def evaluate(
        self, data: Dataset | PathLike, *, split: str | None = None, metric: str = "voc07"
    ) -> Evaluation:
        """AP of each class that the dataset has a box of, with `metric` voc07 or voc10."""
        check_metric(metric)
        data = Dataset.resolve(data, split, training=False)
        return score_detections(self.detect_dataset(data), data, self.classes, metric)


def _distinct(boxes: Tensor, labels: Tensor, overlap: float) -> Tensor:
    """Greedy suppression among sorted boxes: single boxes overlap more than their sets need to."""
    clash = (iou(boxes.numpy(), boxes.numpy()) > overlap) & (labels[:, None] == labels).numpy()
    keep = torch.ones(len(boxes), dtype=torch.bool)
    flags = keep.numpy()
    for i in (clash.sum(1) > 1).nonzero()[0]:
        if flags[i]:
            flags[i + 1 :] &= ~clash[i, i + 1 :]
    return keep
