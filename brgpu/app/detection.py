"""`brgpu train`, `brgpu detect` and `brgpu evaluate`."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

import brgpu
from brgpu.app.common import DeviceName, Force, Json, print_json, print_row, speaks, under_torchrun
from brgpu.errors import BrgpuError

Model = Annotated[Path, Argument(help="A saved detector.")]
Data = Annotated[Path, Argument(help="A VOC folder, a COCO JSON file or a YOLO data.yaml.")]
Frame = Annotated[
    Literal["upright", "stored"] | None,
    Option(help="upright or stored: where boxes are on photos that EXIF turns, if unclear."),
]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set", help="NAME=VALUE, for any setting in docs/detecting.md or docs/svm-rankers.md."
    ),
]

_BOOLEANS = {"true": True, "false": False}


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """Return NAME=VALUE strings as options of a detector."""
    from brgpu.detection.families import option_defaults

    defaults = option_defaults()
    options = {}
    for assignment in assignments or []:
        name, _, text = assignment.partition("=")
        if name not in defaults:
            raise BadParameter(f"--set: there is no setting '{name}'.")
        kind = type(defaults[name])
        try:
            options[name] = _BOOLEANS[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            raise BadParameter(
                f"--set {name} takes a value of type {kind.__name__}, not '{text}'."
            ) from None
    return options


class _Pictures:
    """`paths`, with each index among them replaced by the hits that `choose` takes from it."""

    def __init__(
        self, paths: list[Path], choose: Callable[["brgpu.Index"], Iterable["brgpu.Hit"]]
    ) -> None:
        from brgpu.retrieval.store.catalogue import NAME

        self._paths = paths
        self._hits = {
            path: choose(brgpu.Index.open(path, device="cpu"))
            for path in paths
            if (path / NAME).exists()
        }
        self._gone: dict[Path, set[str]] = {path: set() for path in self._hits}

    @property
    def has_index(self) -> bool:
        return bool(self._hits)

    def sources(self) -> Iterable["Path | brgpu.Hit"]:
        """Return the paths, and the hits whose files are there. An index is read as it goes."""
        return self._with_hits() if self.has_index else self._paths

    def _with_hits(self) -> Iterator["Path | brgpu.Hit"]:
        for path in self._paths:
            yield from self._present(path) if path in self._hits else [path]

    def _present(self, index: Path) -> Iterator["brgpu.Hit"]:
        any_present = False
        for hit in self._hits[index]:
            if os.path.isfile(hit):
                any_present = True
                yield hit
            elif hit.path is not None:
                self._gone[index].add(hit.path)
        if not any_present:
            self.check_none_gone()
            raise BrgpuError(f"The index {index} has no files to look at; index your photos again.")

    def check_none_gone(self) -> None:
        """It is an error if a file of the hits so far has moved, changed or been deleted."""
        for index, gone in self._gone.items():
            if gone:
                raise BrgpuError(
                    f"The index {index} names files that are gone or changed ({len(gone)}, such as "
                    f"{min(gone)}); index the photos again, where they are now."
                )


def _print_boxes(found: "brgpu.Detections") -> None:
    when = [] if found.time is None else [f"{found.time:.3f}"]
    for label, score, box in zip(found.labels, found.scores, found.boxes.tolist(), strict=True):
        print_row(found.path, label, f"{score:.3f}", *(f"{value:.1f}" for value in box), *when)


def train(
    dataset: Data,
    out: Annotated[Path, Option(help="The file to save the detector to.")],
    split: Annotated[
        str | None,
        Option(
            help="By default train, with val if there is a test list; without lists, every image."
        ),
    ] = None,
    classes: Annotated[str | None, Option(help="Comma-separated; by default all.")] = None,
    features: Annotated[str | None, Option(help="dinov2 (the default) or sift.")] = None,
    ranker: Annotated[
        str | None,
        Option(help="neural (the default), or an SVM: anchor, chi2, gaussian or linear."),
    ] = None,
    background: Annotated[
        list[Path] | None, Option(help="Unlabelled photos, or an index of them.")
    ] = None,
    val: Annotated[Path | None, Option(help="A dataset to calibrate the scores on.")] = None,
    val_split: Annotated[str | None, Option(help="Its split; by default as for evaluate.")] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Do not start from the shipped ranker.")
    ] = False,
    paper: Annotated[
        bool, Option("--paper", help="Use the paper's settings, not the tuned ones.")
    ] = False,
    frame: Frame = None,
    assignments: Assignments = None,
    force: Force = False,
    device: DeviceName = None,
) -> None:
    """Train a detector on images with boxes."""
    from brgpu.detection.settings import BACKGROUND
    from brgpu.storage.bundle import check_replaceable
    from brgpu.storage.targets import check_file

    check_file(out, force)
    check_replaceable(out, "detector")
    chosen = {"features": features, "ranker": ranker, "paper": paper, "from_scratch": from_scratch}
    options: dict[str, Any] = {k: v for k, v in chosen.items() if v} | parse_settings(assignments)
    data = brgpu.Dataset.resolve(dataset, split, training=True, frame=frame)
    if classes:
        data = data.only([name.strip() for name in classes.split(",") if name.strip()])
    unlabelled = f" and {len(data.unlabelled)} unlabelled" if data.unlabelled else ""
    boxes = ", ".join(f"{name} {n}" for name, n in data.counts().items())
    print_row(f"{len(data)} images{unlabelled}; boxes: {boxes}")
    pictures = _Pictures(background or [], lambda index: index.sample(BACKGROUND))
    photos = list(pictures.sources())
    pictures.check_none_gone()
    detector = brgpu.Detector.train(
        data,
        classes=data.classes if classes else None,
        background=photos,
        val=val and brgpu.Dataset.resolve(val, val_split, training=False, frame=frame),
        val_split=None if val else val_split,
        device=device,
        **options,
    )
    detector.save(out)
    print_row(f"Trained on {detector.device}. Saved {out}.")


def detect(
    model: Model,
    paths: Annotated[list[Path], Argument(help="Images, videos, folders of them, or an index.")],
    concept: Annotated[
        Path | None, Option(help="In an index, look only at this concept's best hits.")
    ] = None,
    k: Annotated[int, Option("-k", min=1, help="How many of those hits.")] = 200,
    threshold: Annotated[
        float | None, Option(help="The least score; by default the detector's own.")
    ] = None,
    every: Annotated[
        bool, Option("--all", help="Every box that the search reached, however weak.")
    ] = False,
    draw: Annotated[
        Path | None, Option(help="Save pictures with the boxes in this folder.")
    ] = None,
    export: Annotated[
        Literal["coco", "voc", "yolo"] | None, Option(help="Save the boxes in this format.")
    ] = None,
    out: Annotated[Path | None, Option(help="The folder for --export.")] = None,
    empty: Annotated[
        bool, Option("--empty", help="Also export pictures without a detection, as background.")
    ] = False,
    assignments: Assignments = None,
    force: Force = False,
    device: DeviceName = None,
    as_json: Json = False,
) -> None:
    """Find objects. Prints path, class, score, x0, y0, x1, y1 and, in a video, time."""
    if every and threshold is not None:
        raise BadParameter("Give --threshold or --all, not both.")
    if (export is None) != (out is None):
        raise BadParameter("Give --export and --out together.")
    if empty and not export:
        raise BadParameter("--empty needs --export.")
    from brgpu.datasets.export import check_export
    from brgpu.pictures.save import save_drawing
    from brgpu.storage.names import Names

    if export and out:
        check_export(out, export, force)
    detector = brgpu.Detector.load(model, device=device).searching(**parse_settings(assignments))
    names = Names()
    kept = []
    query = concept and brgpu.Concept.load(concept)
    pictures = _Pictures(paths, lambda index: index.search(query, k) if query else index.items())
    if query and not pictures.has_index:
        raise BadParameter("--concept needs an index among the paths.")
    for found in detector.stream(
        pictures.sources(),
        skip=pictures.has_index,
        threshold=-math.inf if every else threshold,
        distributed=under_torchrun(),
    ):
        if draw:
            save_drawing(found.draw(), draw / f"{names.of(found.image)}.jpg", force=force)
        if as_json or export:
            kept.append(found)
        if not as_json:
            _print_boxes(found)
    if export and out and speaks():
        # It was checked above; what is there now can only be this run's drawings.
        brgpu.Dataset.from_detections(kept, detector, empty=empty).export(out, export, force=True)
    if as_json and speaks():
        print_json([found.record() for found in kept])
    pictures.check_none_gone()  # only now, so that the results for the other files are kept


def evaluate(
    model: Model,
    dataset: Data,
    split: Annotated[
        str | None,
        Option(help="By default val, or a VOC folder's test; without lists, every image."),
    ] = None,
    metric: Annotated[str, Option(help="voc07 (11 points), voc10 (all points) or coco.")] = "voc07",
    plot: Annotated[Path | None, Option(help="Draw precision against recall in this .png.")] = None,
    unlabelled: Annotated[
        Literal["background", "skip"] | None,
        Option(help="What images without a label file are, if they are many."),
    ] = None,
    include_training: Annotated[
        bool, Option("--include-training", help="Also measure on images that it was trained on.")
    ] = False,
    force: Force = False,
    frame: Frame = None,
    assignments: Assignments = None,
    device: DeviceName = None,
    as_json: Json = False,
) -> None:
    """Average precision of a detector, by class."""
    from brgpu.pictures.save import check_picture, save_picture

    if plot:
        check_picture(plot, force)
    detector = brgpu.Detector.load(model, device=device).searching(**parse_settings(assignments))
    data = brgpu.Dataset.resolve(dataset, split, training=False, frame=frame, unlabelled=unlabelled)
    result = detector.evaluate(data, metric=metric, include_training=include_training)
    if plot:
        save_picture(result.plot(), plot, force=force)
    record = result.record()
    if as_json:
        print_json(record)
        return
    width = max(len(name) for name in [*result.ap, "calls per image"])
    print_row(f"{'class':{width}}  AP      recall  boxes")
    for name, value in result.ap.items():
        counts = f"{record['recall'][name]:.4f}  {record['boxes'][name]}"
        print_row(f"{name:{width}}  {value:.4f}  {counts}")
    print_row(f"{f'mAP ({metric})':{width}}  {result.map:.4f}")
    print_row(f"{'calls per image':{width}}  {result.calls_per_image:.0f}")
    left_out = f" ({result.left_out} training images left out)" if result.left_out else ""
    print_row(f"{'images':{width}}  {result.images}{left_out}")
