"""The detector that users hold."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import tee
from typing import Any

import torch
from torch import Tensor

from brgpu.datasets.contents import among
from brgpu.datasets.dataset import Dataset
from brgpu.detection.features import Features
from brgpu.detection.neural.ranking import NeuralRanking
from brgpu.detection.results import Detections, Evaluation, score_detections
from brgpu.detection.search import Leaves, search
from brgpu.detection.settings import SEARCH_SETTINGS, Settings
from brgpu.detection.svm.ranking import Ranker, Ranking, TaskMap
from brgpu.detection.svm.words import WordMaps
from brgpu.detection.tokens import Tokens
from brgpu.devices import Device, choose_device
from brgpu.errors import BrgpuError, ImageError
from brgpu.features.batches import chunks, extract_stream, shrinking
from brgpu.features.team import gathered
from brgpu.images.decode import Size
from brgpu.images.load import expand, is_path, is_whole_video, pictures
from brgpu.metrics.boxes import iou
from brgpu.metrics.precision import check_metric
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle

log = logging.getLogger("brgpu")


class Detector:
    """Finds objects of the classes it was trained on. Make one with `train` or `load`."""

    def __init__(
        self,
        classes: Sequence[str],
        features: Features,
        ranking: Ranking | NeuralRanking,
        origin: dict[str, Any] | None = None,
    ) -> None:
        self.classes, self.features, self.ranking = list(classes), features, ranking
        self.origin = origin or {}  #: see `DetectorDataModule.origin`

    @property
    def settings(self) -> Settings:
        """How it was trained, and how it searches."""
        return self.ranking.settings

    @property
    def device(self) -> torch.device:
        """Where it runs."""
        return self.features.device

    @classmethod
    def train(
        cls,
        data: Dataset | PathLike,
        *,
        split: str | None = None,
        classes: Sequence[str] | None = None,
        background: Any = None,
        val: Dataset | PathLike | None = None,
        val_split: str | None = None,
        device: Device = None,
        **options: Any,
    ) -> "Detector":
        """Train on a dataset or its path. `options` are those of `DetectorModule`.

        If `c` is a list, one detector is trained for each value, and the best on `val` is returned.
        """
        from brgpu.detection.training import train

        feed = {"split": split, "classes": classes, "background": background}
        return train(
            data, feed | {"val": val, "val_split": val_split}, choose_device(device), options
        )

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
            self.origin,
        )

    def bundle(self) -> Bundle:
        """All that it knows."""
        bundle = Bundle({"classes": self.classes, "settings": asdict(self.settings)})
        bundle.settings["origin"] = self.origin
        bundle.put("features", self.features.bundle())
        bundle.put("ranking", self.ranking.bundle())
        return bundle

    @classmethod
    def from_bundle(
        cls, bundle: Bundle, ranker: Ranker | None = None, task_map: TaskMap | None = None
    ) -> "Detector":
        """The inverse of `bundle`."""
        settings = Settings(**bundle.settings["settings"])
        classes, features = bundle.settings["classes"], bundle.part("features")
        origin = bundle.settings.get("origin")  # format version 1 has none
        if settings.ranker == "neural":
            neural = NeuralRanking.from_bundle(bundle.part("ranking"), settings)
            return cls(
                classes, Tokens.from_bundle(features, neural.box_limits.device), neural, origin
            )
        ranking = Ranking.from_bundle(bundle.part("ranking"), settings, ranker, task_map)
        return cls(classes, WordMaps.from_bundle(features), ranking, origin)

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
        with Bundle.opened(path, "detector") as bundle:
            return cls.from_bundle(bundle.to(choose_device(device)), ranker, task_map)

    @torch.no_grad()
    def find(
        self, maps: list[Tensor], sizes: Sequence[Size], strategy: Callable[..., Leaves] = search
    ) -> list[Detections]:
        """Search a batch of maps, from images of these sizes, for every class."""
        settings = self.settings
        with torch.autocast(self.device.type, enabled=False):  # a caller's would coarsen the boxes
            survey = self.ranking.survey([m.to(self.device) for m in maps])
            leaves = strategy(settings.partition, survey.spaces, survey.score, settings.limits)
            images, (classes, boxes) = survey.images[leaves.lanes], survey.name(leaves)
        calls = leaves.calls.view(len(maps), -1).sum(1).tolist()
        left = leaves.unfinished.view(len(maps), -1).amax(1).tolist()
        scale = torch.tensor(sizes, device=self.device)[images].tile(2)
        boxes = (boxes / survey.spaces[leaves.lanes, :2].tile(2)).clamp(0, 1) * scale
        order = leaves.scores.argsort(descending=True, stable=True)
        order = order[images[order].argsort(stable=True)]
        counts = torch.bincount(images, minlength=len(maps)).tolist()
        columns = (
            v[order].cpu().split(counts)
            for v in (boxes, leaves.scores, classes, leaves.found_after)
        )
        found = []
        for n, size, rest, box, score, label, after in zip(
            calls, sizes, left, *columns, strict=True
        ):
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
                    size=size,
                    unfinished=rest,
                )
            )
        return found

    def stream(
        self,
        images: Any,
        *,
        threshold: float | None = None,
        distributed: bool = False,
        skip: bool = False,
    ) -> Iterator[Detections]:
        """`detect`, yielding each result as soon as its batch is done.

        An iterator of images is read as it goes. With `skip`, no bad file is an error.
        """
        least = self.settings.threshold if threshold is None else threshold
        with gathered(distributed, self.device) as team:
            same = team.device == self.device
            own = (
                self if same else self.from_bundle(self.bundle().to(team.device), *self.ranking.own)
            )
            team.jobs = {"detect": own._job}
            if not team.leads:
                team.serve()
                return
            sources: Iterable[Any] = ((s, flag or skip) for s, flag in expand(images, video=True))
            if not isinstance(images, Iterator):  # a missing folder is then named at once
                sources = progress(list(sources), "Detecting")
            for _, found in team.map("detect", sources, lambda pair: is_whole_video(pair[0])):
                if isinstance(found, ImageError):
                    log.warning("Skipped %s", found)
                    continue
                if found.unfinished >= max(least, self.settings.limits.sure):
                    log.warning(
                        "%s: the search ran out of calls with more to find; raise max_calls.",
                        found.path or "An image",
                    )
                yield found.above(least)

    def _job(self, sources: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Each image's or video frame's detections, or why a file in a folder was skipped."""
        features = self.features
        own, loading = tee(
            (n, *view)
            for n, (source, flag) in sources
            for view in pictures(source, flag, features.fit_size)
        )
        results = extract_stream(
            features.extract, (view[2] for view in loading), features.fit_size, self.device
        )
        pairs = (((n, s, flag), r) for (n, s, _, flag), r in zip(own, results, strict=True))
        for batch in chunks(pairs, self.ranking.images_per_batch):
            good = [result for _, result in batch if not isinstance(result, ImageError)]
            found = iter(self._find_all([(maps[0], photo.size) for photo, maps in good]))
            for (number, source, in_folder), result in batch:
                if isinstance(result, ImageError):
                    if not in_folder:
                        raise result
                    yield number, result
                    continue
                path, boxes = os.fspath(source) if is_path(source) else None, next(found)
                if not (in_folder and result[0].drawn):
                    time = getattr(source, "time", None) if path else None
                    yield number, replace(boxes, image=source, path=path, time=time)

    def _find_all(
        self, images: list[tuple[Tensor, Size]], strategy: Callable[..., Leaves] = search
    ) -> list[Detections]:
        def work(batch: list[tuple[Tensor, Size]]) -> list[Detections]:
            return self.find([maps for maps, _ in batch], [size for _, size in batch], strategy)

        return shrinking(work, images, len(images))

    def detect(
        self, images: Any, *, threshold: float | None = None, distributed: bool = False
    ) -> list[Detections]:
        """One result for each image, in order. A video gives one for each sampled frame.

        Args:
            images: One or many paths, folders, hits, PIL images, (C, H, W) tensors or (H, W, C)
                arrays. A bad file is an error if it is named, and is skipped if found in a folder.
            threshold: The least score to report; by default the detector's own. `-math.inf` gives
                every box that the search reached.
            distributed: Every process that `torchrun` started makes this call, and helps. The
                first gets all results, and the others none.
        """
        return list(self.stream(images, threshold=threshold, distributed=distributed))

    def detect_dataset(
        self, data: Dataset, strategy: Callable[..., Leaves] = search
    ) -> list[Detections]:
        """Every box that the search reaches in each image. The features are cached on disk."""
        maps = progress(self.features.cached(data.images), "Detecting", len(data))
        found = []
        for batch in chunks(zip(maps, data.entries, strict=True), self.ranking.images_per_batch):
            found += self._find_all([(m[0], entry.size) for m, entry in batch], strategy)
        return found

    def evaluate(
        self, data: Dataset | PathLike, *, split: str | None = None, metric: str = "voc07"
    ) -> Evaluation:
        """AP of each class that the dataset has a box of, with `metric` voc07, voc10 or coco."""
        check_metric(metric)
        data = Dataset.resolve(data, split, training=False)
        found = self.detect_dataset(data)
        if seen := sum(among(data.images, self.origin.get("files", ()))):
            log.warning(
                "It was trained on %d or more of these images, so its AP is too high.", seen
            )
        return score_detections(found, data, self.classes, metric)


def _distinct(boxes: Tensor, labels: Tensor, overlap: float) -> Tensor:
    """Greedy suppression among sorted boxes: single boxes overlap more than their sets need to.

    torchvision has it too, but importing that would add a second to every `brgpu detect`.
    """
    clash = (iou(boxes.numpy(), boxes.numpy()) > overlap) & (labels[:, None] == labels).numpy()
    keep = torch.ones(len(boxes), dtype=torch.bool)
    flags = keep.numpy()
    for i in (clash.sum(1) > 1).nonzero()[0]:
        if flags[i]:
            flags[i + 1 :] &= ~clash[i, i + 1 :]
    return keep
