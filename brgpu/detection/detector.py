"""The detector that users hold."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from brgpu.datasets.dataset import Dataset, Unlabelled
from brgpu.detection.arguments import (
    DatasetLike,
    Option,
    check_class_words,
    check_dataset,
    check_path,
    check_threshold,
)
from brgpu.detection.checkpoint import opened_detector
from brgpu.detection.families import family_of, from_stored, to_stored
from brgpu.detection.features import Features
from brgpu.detection.objects.describer import Describer
from brgpu.detection.objects.nouns import has_regions
from brgpu.detection.objects.words import RegionMaps, WordRanking, WordSettings
from brgpu.detection.ranking import Ranking
from brgpu.detection.reading import ImageMap, Input, detect_each, without_skipped
from brgpu.detection.results import Detections, Evaluation, score_detections
from brgpu.detection.search import Leaves, search
from brgpu.detection.seen import SeenImages
from brgpu.detection.settings import SearchSettings, Settings
from brgpu.detection.suppression import collect_detections
from brgpu.detection.svm.ranking import Ranker, TaskMap
from brgpu.detection.torch_data import as_images, label_names, named_as
from brgpu.detection.torch_module import DetectionModel
from brgpu.devices import Device, choose_device
from brgpu.distributed import worker_group
from brgpu.errors import BrgpuError
from brgpu.features.batches import chunks, shrinking
from brgpu.features.pretrained import MODELS, Model
from brgpu.images.decode import Size
from brgpu.images.load import ImagesLike, expand
from brgpu.metrics.precision import check_metric
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle

#: A function with the signature of `search.search`, such as the sliding window `search.slide`.
Strategy = Callable[..., Leaves]

log = logging.getLogger("brgpu")


class Detector:
    """Finds objects of the classes that it was trained on. Make one with `train` or `load`.

    Attributes:
        classes: The names of its classes.
        features: What it sees of an image.
        ranking: What scores sets of boxes on those features.
        origin: Facts about its training set, such as COCO's "category_ids".
        seen: The labelled images that it was trained on, which `evaluate` leaves out.

    >>> import brgpu, torch
    >>> image = torch.zeros(3, 30, 300)
    >>> image[:, 5:25, 100:130] = 1
    >>> data = brgpu.Dataset([image], [[[100, 5, 130, 25]]], [["lamp"]])
    >>> detector = brgpu.Detector.train(data, features="sift", words=8, rounds=0, device="cpu")
    >>> (found,) = detector.detect(image)
    >>> found.labels[0], found.size
    ('lamp', (300, 30))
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

    @property
    def label_names(self) -> dict[int, str]:
        """The class of each numeric label, as torch has them.

        Labels are those of a torch training set, or a COCO one's category ids. Otherwise they
        count through `classes` from 1.
        """
        return label_names(self.classes, self.origin.get("category_ids", {}))

    @classmethod
    def train(
        cls,
        data: DatasetLike,
        *,
        split: str | None = None,
        classes: Sequence[str] | None = None,
        background: ImagesLike | None = None,
        val: DatasetLike | None = None,
        val_split: str | None = None,
        device: Device = None,
        **options: Option | Sequence[float] | Ranker | TaskMap | Features,
    ) -> "Detector":
        """Train a detector. No generator or other state of the process is changed.

        Args:
            data: A `Dataset`, its path, or a torch dataset or loader in torchvision's format.
            split: The part of a path to train on; by default the usual one.
            classes: The classes to learn; by default all that have a box.
            background: Unlabelled photos from where it will be used. They may hold the objects.
            val, val_split: Images to calibrate the scores on, less any training images.
            device: By default CUDA if there is one.
            options: Those of `DetectorModule`. If `c` is a list, one detector is trained for each
                value, and the best on `val` is returned.

        Returns:
            The detector, on `device`. Its `settings` show what was chosen from the data.
        """
        from brgpu.detection.training.entry import train  # the model's only use of training

        data_options: dict[str, object] = {"split": split, "classes": classes}
        data_options |= {"background": background, "val": val, "val_split": val_split}
        return train(data, data_options, choose_device(device), options)

    @classmethod
    def from_words(
        cls,
        classes: str | Sequence[str],
        *,
        detail: Literal["normal", "high"] = "high",
        model: PathLike = "siglip2",
        device: Device = None,
    ) -> "Detector":
        """Make a detector from the names of its classes, with no boxes and no training.

        It scores the regions that an index would keep of each image. A detector that is trained on
        even a few boxes usually draws them better.

        Args:
            classes: One or more names, such as "coffee cup".
            detail: "high" also looks at tiles, which finds small things in seven times the time.
            model: The folder of a copy of SigLIP 2, in place of the download.
            device: By default CUDA if there is one.

        Returns:
            A detector like any other, whose scores run from 0 to 1.
        """
        names = check_class_words(classes)
        settings = WordSettings(features=detail)
        network = Model.find(os.fspath(model), choose_device(device))
        if not has_regions(network):
            raise BrgpuError(f"Boxes from words need {MODELS['siglip2']}, not {network.name}.")
        features = RegionMaps(Describer(network, detail))
        return cls(names, features, WordRanking.of(names, network, settings))

    def with_ranking(self, ranking: Ranking[Any]) -> "Detector":
        """Return a detector with the same classes and features.

        Args:
            ranking: Its ranking function.
        """
        return Detector(self.classes, self.features, ranking, self.origin, self.seen)

    def searching(self, **options: float) -> "Detector":
        """Return the same detector with other search settings.

        Args:
            options: Any of `threshold`, `stop`, `max_calls`, `overlap`, `penalty` and `width`.
        """
        if fixed := options.keys() - SearchSettings.names():
            listed = ", ".join(SearchSettings.names())
            raise BrgpuError(f"After training, only {listed} can be set, not {min(fixed)}.")
        return self.with_ranking(replace(self.ranking, settings=self.settings.changed(**options)))

    def to(self, device: Device) -> "Detector":
        """Return the same detector on another device, or itself if it is there already.

        Args:
            device: "cpu", "cuda" or "cuda:N".
        """
        device = choose_device(device)
        if device == self.device:
            return self
        return self.from_bundle(self.bundle().to(device), **self.ranking.custom_parts)

    def as_module(self, *, threshold: float | None = None) -> DetectionModel:
        """Return a copy as an `nn.Module` in eval mode, which acts as torchvision's detectors do.

        Args:
            threshold: The least score that it reports, as for `detect`.

        Returns:
            A module that takes a list of (3, H, W) floats from 0 to 1, and gives for each a dict of
            "boxes", "scores" and "labels". Its `label_names` gives the class of each label.
        """
        threshold = check_threshold(threshold, self.settings.threshold)
        ranking = self.searching(threshold=threshold).ranking
        bundle = Detector(self.classes, self.features, ranking, self.origin).bundle()
        restore = partial(Detector.from_bundle, **ranking.custom_parts)
        return DetectionModel(bundle.to(self.device), restore)

    def bundle(self) -> Bundle:
        """Return all that its file holds."""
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
        """Restore a detector, on the device of the bundle's tensors.

        Args:
            bundle: What the method of that name returned.
            ranker, task_map: As for `load`.

        Returns:
            The detector, which may share the bundle's tensors.
        """
        settings = from_stored(bundle.settings["settings"])
        family = family_of(settings.ranker)
        custom_parts = {"ranker": ranker, "task_map": task_map}
        ranking = family.ranking.from_bundle(bundle.part("ranking"), settings, custom_parts)
        features = family.features.from_bundle(bundle.part("features"), ranking.device)
        origin = bundle.settings.get("origin", {})  # format version 1 has none
        seen = SeenImages(sampled_files=frozenset(map(tuple, origin.get("files", ()))))
        if "seen" in bundle.settings:
            seen |= SeenImages.from_bundle(bundle.part("seen"))
        return cls(bundle.settings["classes"], features, ranking, origin, seen)

    def __reduce__(self) -> tuple[Callable[..., "Detector"], tuple[Bundle]]:
        """A pickle or a copy holds what a file does, and follows `torch.load`'s `map_location`."""
        return partial(self.from_bundle, **self.ranking.custom_parts), (self.bundle(),)

    def save(self, path: PathLike) -> None:
        """Write one file, atomically.

        Args:
            path: Where to write. A file that is there is replaced only if it is a detector.
        """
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
        """Read a detector, without running any code from its file.

        Args:
            path: A file from `save`, or a Lightning checkpoint of a `DetectorModule`.
            device: By default CUDA if there is one.
            ranker, task_map: Your own objects, if it was trained with any.

        Returns:
            The detector, on `device`.
        """
        with opened_detector(check_path(path)) as bundle:
            return cls.from_bundle(bundle.to(choose_device(device)), ranker, task_map)

    def detect(
        self,
        images: ImagesLike | DatasetLike,
        *,
        threshold: float | None = None,
        distributed: bool = False,
    ) -> list[Detections]:
        """Find the objects in images and videos.

        Args:
            images: One or many paths, folders, hits, PIL images, (C, H, W) tensors or (H, W, C)
                arrays; or a dataset or `DataLoader` of images or of (image, target) pairs. A bad
                file is an error if it is named, and is skipped if it is found in a folder.
            threshold: The least score to report; by default the detector's own. `-math.inf` gives
                every box that the search reached.
            distributed: Every process that `torchrun` started makes this call, and helps. The
                first gets all results, and the others none.

        Returns:
            One result for each image, in order. A video gives one for each sampled frame.

        Raises:
            BrgpuError: If a named file cannot be read, or every input is skipped.
        """
        return list(self.stream(images, threshold=threshold, distributed=distributed))

    def stream(
        self,
        images: ImagesLike | DatasetLike,
        *,
        threshold: float | None = None,
        distributed: bool = False,
        skip: bool = False,
    ) -> Iterator[Detections]:
        """Yield the results of `detect`, each as soon as its batch is done.

        Args:
            images, threshold, distributed: As for `detect`. An iterator is read as it goes.
            skip: Whether a bad file is skipped even if it is named.
        """
        threshold = check_threshold(threshold, self.settings.threshold)
        if images is None:
            raise BrgpuError("There is nothing to detect in: images is None.")
        images = as_images(images)
        with worker_group(distributed, self.device) as workers:
            local = self.to(workers.device)
            workers.jobs = {"detect": local._detect_each}
            if not workers.is_leader:
                workers.serve()
                return
            inputs: Iterable[Input] = (
                Input(source, in_folder or skip) for source, in_folder in expand(images, video=True)
            )
            if not isinstance(images, Iterator):  # a missing folder is then named at once
                inputs = progress(list(inputs), "Detecting")
            results = (result for _, result in workers.map("detect", inputs, Input.is_video))
            for found in without_skipped(results):
                if found.unfinished >= max(threshold, self.settings.sure_score):
                    log.warning(
                        "%s: the search ran out of calls with more to find; raise max_calls.",
                        found.path or "An image",
                    )
                yield found.above(threshold)

    def _detect_each(self, inputs: Iterable[tuple[int, Input]]) -> Iterator[tuple[int, object]]:
        return detect_each(inputs, self.features, self._find_all, self.ranking.images_per_batch)

    def detect_dataset(self, data: Dataset, strategy: Strategy = search) -> list[Detections]:
        """Return every box that the search reaches in each image, however weak.

        Args:
            data: The images. Their features are cached on disk.
            strategy: The search, or another such as the sliding window.
        """
        all_maps = progress(self.features.cached(data.images), "Detecting", len(data))
        pairs = zip(all_maps, data.entries, strict=True)
        images = (ImageMap(maps[0], entry.size) for maps, entry in pairs)
        batches = chunks(images, self.ranking.images_per_batch)
        return [found for batch in batches for found in self._find_all(batch, strategy)]

    def _find_all(self, images: list[ImageMap], strategy: Strategy = search) -> list[Detections]:
        """Call `find`, on smaller batches if the GPU's memory runs out."""

        def work(batch: list[ImageMap]) -> list[Detections]:
            return self.find([one.map for one in batch], [one.size for one in batch], strategy)

        return shrinking(work, images, len(images))

    @torch.no_grad()
    def find(
        self, maps: list[Tensor], sizes: Sequence[Size], strategy: Strategy = search
    ) -> list[Detections]:
        """Search one batch of images whose features are at hand, and return every box reached.

        Args:
            maps: Each image's map, from `features.extract`.
            sizes: Each image's original width and height, in pixels.
            strategy: As for `detect_dataset`.

        Returns:
            One result for each map, in order, without an `image` or a `path`.
        """
        settings = self.settings
        with torch.autocast(self.device.type, enabled=False):  # a caller's would coarsen the boxes
            problem = self.ranking.search_problem([m.to(self.device) for m in maps])
            leaves = strategy(settings.partition, problem.spaces, problem.score, settings.limits)
            return collect_detections(problem, leaves, sizes, self.classes, settings)

    def evaluate(
        self,
        data: DatasetLike,
        *,
        split: str | None = None,
        metric: str = "voc07",
        unlabelled: Unlabelled | None = None,
        include_training: bool = False,
    ) -> Evaluation:
        """Measure the average precision of each class that the dataset has a box of.

        Args:
            data, split: The test set, as `train` takes its training set.
            metric: "voc07", "voc10" or "coco".
            unlabelled: Whether images without a label file are "background", or to "skip".
            include_training: Also measure on images that it was trained on. By default they are
                left out and counted, and it is an error if no others remain.

        Returns:
            Each class's average precision, from 0 to 1, and their mean.
        """
        check_metric(metric)
        data = Dataset.resolve(check_dataset(data), split, training=False, unlabelled=unlabelled)
        data = named_as(data, self.label_names)
        used = data
        if not include_training:
            advice = "Give others, or take them in with --include-training (include_training=True)."
            used = self.seen.leave_out(data, self.classes, advice)
        result = score_detections(self.detect_dataset(used), used, self.classes, metric)
        return replace(result, left_out=len(data) - len(used))
