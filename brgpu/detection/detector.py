"""The detector that users hold."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from brgpu.datasets.dataset import Dataset, Unlabelled
from brgpu.detection.arguments import Images, check_dataset, check_path
from brgpu.detection.checkpoint import opened_detector
from brgpu.detection.families import family_of, from_stored, to_stored
from brgpu.detection.features import Features
from brgpu.detection.ranking import Ranking
from brgpu.detection.reading import Input, Picture, Skipped, read_pictures, without_skipped
from brgpu.detection.results import Detections, Evaluation, score_detections
from brgpu.detection.search import Leaves, search
from brgpu.detection.seen import SeenImages
from brgpu.detection.settings import SearchSettings, Settings
from brgpu.detection.suppression import collect_detections
from brgpu.detection.svm.ranking import Ranker, TaskMap
from brgpu.detection.training.isolation import isolated
from brgpu.devices import Device, choose_device
from brgpu.distributed import worker_group
from brgpu.errors import BrgpuError
from brgpu.features.batches import chunks, shrinking
from brgpu.images.decode import Size
from brgpu.images.load import expand, is_path
from brgpu.metrics.precision import check_metric
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle

log = logging.getLogger("brgpu")


class Detector:
    """Finds objects of the classes it was trained on. Make one with `train` or `load`.

    Attributes:
        classes: The names of its classes.
        origin: Facts about its training set, such as COCO's "category_ids".
        seen: The labelled images that it was trained on, which `evaluate` leaves out.
    """

    def __init__(
        self,
        classes: Sequence[str],
        features: Features,
        ranking: Ranking[Any],
        origin: dict[str, Any] | None = None,
        seen: SeenImages | None = None,
    ) -> None:
        self.classes = list(classes)
        self.features = features
        self.ranking = ranking
        self.origin = origin or {}
        self.seen = seen or SeenImages()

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
        background: Images | None = None,
        val: Dataset | PathLike | None = None,
        val_split: str | None = None,
        device: Device = None,
        **options: Any,
    ) -> "Detector":
        """Train a detector. No generator or other state of the process is changed.

        Args:
            data, split: The training set, or its path and split.
            classes: The classes to learn; by default all that have a box.
            background: Unlabelled photos from where it will be used. They may hold the objects.
            val, val_split: Images to calibrate the scores on, less any training images.
            device: By default CUDA if there is one.
            options: Those of `DetectorModule`. If `c` is a list, one detector is trained for each
                value, and the best on `val` is returned.
        """
        feeding: dict[str, object] = {"split": split, "classes": classes, "background": background}
        feeding |= {"val": val, "val_split": val_split}
        chosen = choose_device(device)
        with isolated(chosen):
            from brgpu.detection.training.fit import train

            return train(data, feeding, chosen, options)

    def with_ranking(self, ranking: Ranking[Any]) -> "Detector":
        """The same detector with another ranking function."""
        return Detector(self.classes, self.features, ranking, self.origin, self.seen)

    def searching(self, **options: Any) -> "Detector":
        """The same detector with other search settings, such as `max_calls` or `stop`."""
        if fixed := options.keys() - SearchSettings.names():
            listed = ", ".join(SearchSettings.names())
            raise BrgpuError(f"After training, only {listed} can be set, not {min(fixed)}.")
        return self.with_ranking(replace(self.ranking, settings=self.settings.changed(**options)))

    def bundle(self) -> Bundle:
        """All that it knows."""
        bundle = Bundle({"classes": self.classes, "settings": to_stored(self.settings)})
        bundle.settings["origin"] = self.origin
        bundle.put("features", self.features.bundle())
        bundle.put("ranking", self.ranking.bundle())
        bundle.put("seen", self.seen.bundle())
        return bundle

    @classmethod
    def from_bundle(
        cls, bundle: Bundle, ranker: Ranker | None = None, task_map: TaskMap | None = None
    ) -> "Detector":
        """The inverse of `bundle`."""
        settings = from_stored(bundle.settings["settings"])
        origin = bundle.settings.get("origin", {})  # format version 1 has none
        seen = SeenImages(sampled_files=frozenset(map(tuple, origin.get("files", ()))))
        if "seen" in bundle.settings:
            seen |= SeenImages.from_bundle(bundle.part("seen"))
        family = family_of(settings.ranker)
        custom_parts = {"ranker": ranker, "task_map": task_map}
        ranking = family.ranking.from_bundle(bundle.part("ranking"), settings, custom_parts)
        features = family.features.from_bundle(bundle.part("features"), ranking.device)
        return cls(bundle.settings["classes"], features, ranking, origin, seen)

    def __reduce__(self) -> tuple[Callable[..., "Detector"], tuple[object, ...]]:
        """A pickle or a copy holds what a file does, and follows `torch.load`'s `map_location`."""
        return partial(self.from_bundle, **self.ranking.custom_parts), (self.bundle(),)

    def save(self, path: PathLike) -> None:
        """Write one file, atomically. Only another detector is ever replaced."""
        self.bundle().save(check_path(path), "detector")

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: Device = None,
        ranker: Ranker | None = None,
        task_map: TaskMap | None = None,
    ) -> "Detector":
        """Read a saved detector, or a Lightning checkpoint of a `DetectorModule`.

        A file holds no code: give your own `ranker` or `task_map` again.
        """
        with opened_detector(check_path(path)) as bundle:
            return cls.from_bundle(bundle.to(choose_device(device)), ranker, task_map)

    @torch.no_grad()
    def find(
        self, maps: list[Tensor], sizes: Sequence[Size], strategy: Callable[..., Leaves] = search
    ) -> list[Detections]:
        """Search a batch of maps, from images of these sizes, for every class."""
        settings = self.settings
        with torch.autocast(self.device.type, enabled=False):  # a caller's would coarsen the boxes
            problem = self.ranking.search_problem([m.to(self.device) for m in maps])
            leaves = strategy(settings.partition, problem.spaces, problem.score, settings.limits)
            return collect_detections(problem, leaves, sizes, self.classes, settings)

    def stream(
        self,
        images: Images,
        *,
        threshold: float | None = None,
        distributed: bool = False,
        skip: bool = False,
    ) -> Iterator[Detections]:
        """`detect`, yielding each result as soon as its batch is done.

        An iterator of images is read as it goes. With `skip`, a bad file is skipped even if it is
        named. It is always an error if every input is skipped.
        """
        least = self.settings.threshold if threshold is None else threshold
        if not isinstance(least, Real | Tensor) or math.isnan(least):
            raise BrgpuError(f"threshold must be a number, not {least!r}.")
        if images is None:
            raise BrgpuError("There is nothing to detect in: images is None.")
        with worker_group(distributed, self.device) as workers:
            local = self
            if workers.device != self.device:
                local = self.from_bundle(
                    self.bundle().to(workers.device), **self.ranking.custom_parts
                )
            workers.jobs = {"detect": local._job}
            if not workers.is_leader:
                workers.serve()
                return
            inputs: Iterable[Input] = (
                Input(image.source, image.in_folder or skip) for image in expand(images, video=True)
            )
            if not isinstance(images, Iterator):  # a missing folder is then named at once
                inputs = progress(list(inputs), "Detecting")
            results = (result for _, result in workers.map("detect", inputs, Input.is_video))
            for found in without_skipped(results):
                if found.unfinished >= max(least, self.settings.limits.sure):
                    log.warning(
                        "%s: the search ran out of calls with more to find; raise max_calls.",
                        found.path or "An image",
                    )
                yield found.above(least)

    def _job(
        self, inputs: Iterable[tuple[int, Input]]
    ) -> Iterator[tuple[int, Detections | Skipped]]:
        """Each image's or video frame's detections, or why it was skipped."""
        for batch in chunks(read_pictures(inputs, self.features), self.ranking.images_per_batch):
            found = iter(self._find_all([(p.map, p.size) for p in batch if isinstance(p, Picture)]))
            for picture in batch:
                if isinstance(picture, Skipped):
                    yield picture.number, picture
                    continue
                source = picture.source
                path = os.fspath(source) if is_path(source) else None
                time = getattr(source, "time", None) if path else None
                yield picture.number, replace(next(found), image=source, path=path, time=time)

    def _find_all(
        self, images: list[tuple[Tensor, Size]], strategy: Callable[..., Leaves] = search
    ) -> list[Detections]:
        def work(batch: list[tuple[Tensor, Size]]) -> list[Detections]:
            return self.find([maps for maps, _ in batch], [size for _, size in batch], strategy)

        return shrinking(work, images, len(images))

    def detect(
        self, images: Images, *, threshold: float | None = None, distributed: bool = False
    ) -> list[Detections]:
        """One result for each image, in order. A video gives one for each sampled frame.

        Args:
            images: One or many paths, folders, hits, PIL images, (C, H, W) tensors or (H, W, C)
                arrays. A bad file is an error if it is named, and is skipped if found in a folder.
            threshold: The least score to report; by default the detector's own. `-math.inf` gives
                every box that the search reached.
            distributed: Every process that `torchrun` started makes this call, and helps. The
                first gets all results, and the others none.

        Raises:
            BrgpuError: If a named file cannot be read, or every input is skipped.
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
        self,
        data: Dataset | PathLike,
        *,
        split: str | None = None,
        metric: str = "voc07",
        unlabelled: Unlabelled | None = None,
        include_training: bool = False,
    ) -> Evaluation:
        """Measure the average precision of each class that the dataset has a box of.

        Args:
            data, split: The test set, or its path and split.
            metric: "voc07", "voc10" or "coco".
            unlabelled: Whether images without a label file are "background", or to "skip".
            include_training: Also measure on images that it was trained on. By default they are
                left out and counted, and it is an error if no others remain.
        """
        check_metric(metric)
        data = Dataset.resolve(check_dataset(data), split, training=False, unlabelled=unlabelled)
        used = data
        if not include_training:
            advice = "Give others, or take them in with --include-training (include_training=True)."
            used = self.seen.leave_out(data, self.classes, advice)
        if left_out := len(data) - len(used):
            log.warning("Left out %d of %d images, which it was trained on.", left_out, len(data))
            if self.seen.is_sample:
                log.warning("This older detector knows only a sample of those; train it again.")
        result = score_detections(self.detect_dataset(used), used, self.classes, metric)
        return replace(result, left_out=left_out)
