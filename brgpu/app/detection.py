"""`brgpu train`, `brgpu detect` and `brgpu evaluate`."""

import math
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

import brgpu
from brgpu.app.common import DeviceName, Force, Json, print_json, print_row, speaks, under_torchrun

Model = Annotated[Path, Argument(help="A saved detector.")]
Data = Annotated[Path, Argument(help="A VOC folder, a COCO JSON file or a YOLO data.yaml.")]
Frame = Annotated[
    str | None,
    Option(help="upright or stored: where boxes are on photos that EXIF turns, if unclear."),
]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set", help="NAME=VALUE, for any setting in docs/detecting.md or docs/svm-rankers.md."
    ),
]


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """NAME=VALUE strings as options of a detector."""
    from brgpu.detection.settings import Settings

    options = {}
    for name, _, text in (item.partition("=") for item in assignments or []):
        if name not in (defaults := vars(Settings())):
            raise BadParameter(f"--set: there is no setting '{name}'.")
        kind = type(defaults[name])
        try:
            options[name] = (
                {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
            )
        except (KeyError, ValueError, TypeError):
            raise BadParameter(
                f"--set {name} takes a value of type {kind.__name__}, not '{text}'."
            ) from None
    return options


def _pictures(paths: list[Path] | None, choose: Callable[["brgpu.Index"], Iterable[Any]]) -> Any:
    """`paths`, with each index among them replaced by what `choose` takes from it."""
    from brgpu.retrieval.store.catalogue import NAME

    if not any((path / NAME).exists() for path in paths or ()):
        return paths
    groups = [
        choose(brgpu.Index.open(path, device="cpu")) if (path / NAME).exists() else [path]
        for path in paths or ()
    ]
    return chain.from_iterable(groups)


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
    from brgpu.storage.atomic import refuse_existing, require_writable
    from brgpu.storage.bundle import check_replaceable

    refuse_existing(out, force)
    check_replaceable(out, "detector")
    require_writable(out)
    chosen = {"features": features, "ranker": ranker, "paper": paper, "from_scratch": from_scratch}
    options: dict[str, Any] = {k: v for k, v in chosen.items() if v} | parse_settings(assignments)
    data = brgpu.Dataset.resolve(dataset, split, training=True, frame=frame)
    data = (
        data.only([name.strip() for name in classes.split(",") if name.strip()])
        if classes
        else data
    )
    print_row(
        f"{len(data)} images; boxes: "
        + ", ".join(f"{name} {n}" for name, n in data.counts().items())
    )
    detector = brgpu.Detector.train(
        data,
        classes=data.classes if classes else None,
        background=_pictures(background, lambda index: index.sample(BACKGROUND)),
        val=val,
        val_split=val_split,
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
    from brgpu.datasets.export import check_target
    from brgpu.pictures.save import save_drawing
    from brgpu.storage.names import Names

    if export and out:
        check_target(out, export, force)
    detector = brgpu.Detector.load(model, device=device).searching(**parse_settings(assignments))
    names, kept = Names(), []
    query = concept and brgpu.Concept.load(concept)
    images = _pictures(paths, lambda index: index.search(query, k) if query else index.items())
    if query and images is paths:
        raise BadParameter("--concept needs an index among the paths.")
    for found in detector.stream(
        images,
        skip=images is not paths,
        threshold=-math.inf if every else threshold,
        distributed=under_torchrun(),
    ):
        if draw:
            save_drawing(found.draw(), draw / f"{names.of(found.image)}.jpg", force=force)
        if as_json or export:
            kept.append(found)
        when = [] if found.time is None else [f"{found.time:.3f}"]
        for i, box in enumerate([] if as_json else found.boxes.tolist()):
            cells = found.labels[i], f"{found.scores[i]:.3f}", *(f"{v:.1f}" for v in box)
            print_row(found.path, *cells, *when)
    if export and out and speaks():
        # It was checked above; what is there now can only be this run's drawings.
        brgpu.Dataset.from_detections(kept, detector).export(out, export, force=True)
    if as_json and speaks():
        print_json([found.record() for found in kept])


def evaluate(
    model: Model,
    dataset: Data,
    split: Annotated[
        str | None,
        Option(help="By default val, or a VOC folder's test; without lists, every image."),
    ] = None,
    metric: Annotated[str, Option(help="voc07 (11 points), voc10 (all points) or coco.")] = "voc07",
    plot: Annotated[Path | None, Option(help="Draw precision against recall in this .png.")] = None,
    force: Force = False,
    frame: Frame = None,
    assignments: Assignments = None,
    device: DeviceName = None,
    as_json: Json = False,
) -> None:
    """Average precision of a detector, by class."""
    from brgpu.pictures.save import check_target, save_picture

    if plot:
        check_target(plot, force)
    detector = brgpu.Detector.load(model, device=device).searching(**parse_settings(assignments))
    result = detector.evaluate(
        brgpu.Dataset.resolve(dataset, split, training=False, frame=frame), metric=metric
    )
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
