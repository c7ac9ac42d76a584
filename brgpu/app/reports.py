"""`brgpu info` and `brgpu reproduce`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import brgpu
from brgpu.app.common import DeviceName, Json, print_json, print_row


def info(
    path: Annotated[Path, Argument(help="An index or a detector.")], as_json: Json = False
) -> None:
    """Say what an index or a detector holds, and check it for damage."""
    facts: dict[str, Any]
    if path.is_dir():
        facts = brgpu.Index.open(path, device="cpu").info()
    else:
        detector = brgpu.Detector.load(path, device="cpu")
        settings = {
            name: str(v) if v == float("inf") else v
            for name, v in detector.settings.in_use().items()
        }
        facts = {"classes": detector.classes, **settings}
    if as_json:
        print_json(facts)
        return
    for entry in facts.pop("skipped", []):
        print_row("skipped", entry["path"], entry["reason"])
    for name, value in facts.items():
        print_row(name, ", ".join(value) if isinstance(value, list) else value)


def reproduce(
    name: Annotated[
        Literal[
            "neural",
            "branch-and-rank",
            "branch-and-rank-figures",
            "visor",
            "words",
            "objects",
            "proposer",
            "answers",
            "calibration",
            "duplicates",
        ],
        Argument(
            help="The default detector; Branch&Rank's Table 2 with Figures 14-15, "
            "or its Figures 10-13; "
            "VISOR's Tables 1-4 and Figure 2; search by words; boxes from words; "
            "the shipped proposer; probabilities and counts; the shipped calibration; or copies."
        ),
    ],
    voc: Annotated[Path, Option(help="The VOC 2007 folder.")],
    out: Annotated[Path, Option(help="Where to put the tables and plots.")] = Path("brgpu-results"),
    quick: Annotated[bool, Option("--quick", help="A tiny run, to check the pipeline.")] = False,
    classes: Annotated[
        str | None, Option(help="Comma-separated; by default the experiment's own.")
    ] = None,
    distractors: Annotated[Path | None, Option(help="visor: a folder of other photos.")] = None,
    ignore: Annotated[
        Path | None,
        Option(help="visor: JSON, from each class to patterns of the distractors that show it."),
    ] = None,
    web_examples: Annotated[
        Path | None, Option(help="visor: a folder with a subfolder of examples for each class.")
    ] = None,
    pool: Annotated[
        Path | None, Option(help="visor: a folder of negatives from elsewhere.")
    ] = None,
    coco_dev: Annotated[
        Path | None,
        Option(help="objects, proposer, answers, calibration: a COCO JSON file to learn from."),
    ] = None,
    coco_test: Annotated[
        Path | None, Option(help="objects, answers: a COCO JSON file to score on.")
    ] = None,
    other: Annotated[
        list[Path] | None, Option(help="objects, answers, duplicates: a further dataset.")
    ] = None,
    device: DeviceName = None,
) -> None:
    """Regenerate the papers' tables and figures. An interrupted run resumes."""
    from importlib import import_module

    from brgpu.devices import choose_device
    from brgpu.experiments.study import Study

    chosen = [name.strip() for name in classes.split(",")] if classes else None
    study = Study(
        voc,
        out / name,
        quick,
        chosen,
        choose_device(device),
        distractors,
        ignore,
        web_examples,
        pool,
        {"dev": coco_dev, "test": coco_test},
        other or [],
    )
    import_module(f"brgpu.experiments.{name.replace('-', '_')}").run(study)
    print_row(f"Tables and plots are in {study.out}.")
