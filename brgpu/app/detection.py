"""`brgpu train`, `brgpu detect` and `brgpu evaluate`."""

import math
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import brgpu
from brgpu.app.common import DeviceName, Force, Json, print_json, print_row

Model = Annotated[Path, Argument(help="A saved detector.")]
Data = Annotated[Path, Argument(help="A VOC folder.")]
Frame = Annotated[
    str | None,
    Option(help="upright or stored: where boxes are on photos that EXIF turns, if unclear."),
]
Assignments = Annotated[
    list[str] | None, Option("--set", help="NAME=VALUE, for any setting in docs/detecting.md.")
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
    features: Annotated[str, Option(help="sift.")] = "sift",
    ranker: Annotated[str, Option(help="anchor, chi2, gaussian or linear.")] = "anchor",
    paper: Annotated[
        bool, Option("--paper", help="Use the paper's settings, not the tuned ones.")
    ] = False,
    frame: Frame = None,
    assignments: Assignments = None,
    force: Force = False,
    device: DeviceName = None,
) -> None:
    """Train a detector on images with boxes."""
    from brgpu.storage.atomic import refuse_existing, require_writable
    from brgpu.storage.bundle import check_replaceable

    refuse_existing(out, force)
    check_replaceable(out, "detector")
    require_writable(out)
    options: dict[str, Any] = {
        "features": features,
        "ranker": ranker,
        "paper": paper,
    } | parse_settings(assignments)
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
    brgpu.Detector.train(
        data, classes=data.classes if classes else None, device=device, **options
    ).save(out)
    print_row(f"Saved {out}.")


class _Gallery:
    """A folder of drawn pictures, named after their photos."""

    def __init__(self, folder: Path, force: bool) -> None:
        self._folder, self._force = folder, force
        self._used: set[str] = set()

    def add(self, found: "brgpu.Detections") -> None:
        from brgpu.pictures.save import save_drawing

        stem = Path(found.path or "image").stem
        names = (f"{stem}-{n}.jpg" if n > 1 else f"{stem}.jpg" for n in count(1))
        target = self._folder / next(name for name in names if name.lower() not in self._used)
        self._used.add(target.name.lower())
        save_drawing(found.draw(), target, force=self._force)


def detect(
    model: Model,
    paths: Annotated[list[Path], Argument(help="Images, or folders of them.")],
    threshold: Annotated[
        float | None, Option(help="The least score; by default the detector's own.")
    ] = None,
    every: Annotated[
        bool, Option("--all", help="Every box that the search reached, however weak.")
    ] = False,
    draw: Annotated[
        Path | None, Option(help="Save pictures with the boxes in this folder.")
    ] = None,
    assignments: Assignments = None,
    force: Force = False,
    device: DeviceName = None,
    as_json: Json = False,
) -> None:
    """Find objects. Prints path, class, score, x0, y0, x1 and y1."""
    if every and threshold is not None:
        raise BadParameter("Give --threshold or --all, not both.")
    detector = brgpu.Detector.load(model, device=device).searching(**parse_settings(assignments))
    gallery, rows = _Gallery(draw, force) if draw else None, []
    for found in detector.stream(paths, threshold=-math.inf if every else threshold):
        if gallery:
            gallery.add(found)
        boxes, scores = found.boxes.tolist(), found.scores.tolist()
        if as_json:
            rows.append(
                {
                    "path": found.path,
                    "boxes": boxes,
                    "scores": scores,
                    "labels": found.labels,
                    "calls": found.calls,
                }
            )
            continue
        for label, score, box in zip(found.labels, scores, boxes, strict=True):
            print_row(found.path, label, f"{score:.3f}", *(f"{v:.1f}" for v in box))
    if as_json:
        print_json(rows)


def evaluate(
    model: Model,
    dataset: Data,
    split: Annotated[
        str | None, Option(help="By default test, else val; without lists, every image.")
    ] = None,
    metric: Annotated[str, Option(help="voc07 (11 points) or voc10 (all points).")] = "voc07",
    frame: Frame = None,
    assignments: Assignments = None,
    device: DeviceName = None,
    as_json: Json = False,
) -> None:
    """Average precision of a detector, by class."""
    detector = brgpu.Detector.load(model, device=device).searching(**parse_settings(assignments))
    result = detector.evaluate(
        brgpu.Dataset.resolve(dataset, split, training=False, frame=frame), metric=metric
    )
    if as_json:
        print_json(vars(result))
        return
    width = max(len(name) for name in [*result.ap, "calls per image"])
    for name, value in [*result.ap.items(), (f"mAP ({metric})", result.map)]:
        print_row(f"{name:{width}}  {value:.4f}")
    print_row(f"{'calls per image':{width}}  {result.calls_per_image:.0f}")
