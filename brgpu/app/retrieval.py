"""`brgpu index` and `brgpu search`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, BadParameter, Option

import brgpu
from brgpu.app.common import (
    DetailName,
    DeviceName,
    DeviceNames,
    Force,
    Json,
    open_index,
    print_json,
    print_row,
    speaks,
    under_torchrun,
)
from brgpu.errors import BrgpuError

_QUERY = "Query"
_FILTERS = "Filters"
_OUTPUT = "Output"


def _option(panel: str, text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel=panel)


def index(
    folders: Annotated[list[Path], Argument(help="Folders or files of photos and videos.")],
    out: Annotated[Path, Option(help="The index folder. If it exists, what is new is added.")],
    encoder: Annotated[
        str | None,
        Option(
            help="siglip2 (the default), siglip, dinov2, bow, bow300, fisher, picodes, "
            "a model id or folder, or a saved encoder."
        ),
    ] = None,
    detail: DetailName = None,
    prune: Annotated[
        bool,
        Option("--prune", help="Delete the items of files that are gone, even with their folder."),
    ] = False,
    device: DeviceName = None,
    as_json: Json = False,
) -> None:
    """Index photos and videos."""
    built = brgpu.Index.build(
        folders,
        out,
        encoder=encoder,
        detail=detail,
        prune=prune,
        distributed=under_torchrun(),
        device=device,
    )
    report = built.report
    if not speaks():
        return
    if as_json:
        skipped = [{"path": path, "reason": reason} for path, reason in report.skipped.items()]
        print_json({"items": len(built), **vars(report), "skipped": skipped})
        return
    for path, reason in report.skipped.items():
        print_row("skipped", path, reason)
    print_row(
        f"{len(built)} items in {out}: {report.added} added on {built.device}, "
        f"{report.hidden} files gone or "
        f"changed, {len(report.skipped)} skipped"
        + (f", {report.pruned} items deleted." if prune else ".")
    )


def _cropped(like: list[Path], crop: str | None) -> list[Any]:
    if crop is None:
        return like
    try:
        (image,) = like
        x0, y0, x1, y1 = map(int, crop.split(","))
    except ValueError:
        raise BadParameter(
            "--crop takes x0,y0,x1,y1 in whole pixels, and exactly one --like."
        ) from None
    return [brgpu.Crop(image, (x0, y0, x1, y1))]


class _Mark(NamedTuple):
    """A picture's id and, if the mark is on one of its objects, that one's number."""

    item: int
    region: int | None

    @classmethod
    def parse(cls, text: str) -> "_Mark":
        if not (match := re.fullmatch(r"(-?[0-9]{1,18})(?::([0-9]{1,3}))?", text.strip())):
            raise BadParameter(
                f"A mark is an id as search prints it, such as 8 or 8:3, not {text}."
            )
        return cls(int(match[1]), None if match[2] is None else int(match[2]))

    def example(self, index: "brgpu.Index") -> "int | brgpu.Hit":
        if self.region is None:
            return self.item
        objects = index.objects(self.item)
        if self.region >= len(objects):
            raise BrgpuError(f"Item {self.item} has no object {self.region}.")
        return objects[self.region]


@dataclass(frozen=True)
class _Evidence:
    """What the options of `brgpu search` say about the thing to look for."""

    text: str | None
    like: list[Any]
    unlike: list[Path]
    right: list[_Mark]
    wrong: list[_Mark]
    web: str | None
    saved: Path | None
    pool: Path | None

    def concept(self, index: "brgpu.Index") -> "brgpu.Concept":
        """Learn from the words and examples, or load what was saved; then add the marks."""
        right: list[Any] = [mark.example(index) for mark in self.right]
        wrong: list[Any] = [mark.example(index) for mark in self.wrong]
        if self.saved:
            concept = brgpu.Concept.load(self.saved)
            right = [*self.like, *right]
            wrong = [*self.unlike, *wrong]
        elif self.text is None and not self.like:  # the right marks are the only examples
            concept = index.learn(None, right, self.unlike, web=self.web, pool=self.pool)
            right = []
        else:
            concept = index.learn(self.text, self.like, self.unlike, web=self.web, pool=self.pool)
        if right or wrong or (self.saved and self.pool):
            concept = index.refine(concept, right, wrong, pool=self.pool)
        return concept


def _print_senses(senses: list["brgpu.Sense"], as_json: bool) -> None:
    numbered = list(enumerate((sense.hits for sense in senses), 1))
    if as_json:
        print_json([row | {"sense": number} for number, hits in numbered for row in hits.records()])
        return
    for number, hits in numbered:
        _print_hits(hits, f"sense {number}")


def _print_hits(hits: "brgpu.Hits", *prefix: object) -> None:
    for hit in hits:
        print_row(
            *prefix,
            f"{hit.score:.4f}",
            hit.id if hit.region is None else f"{hit.id}:{hit.region}",
            hit.path or "",
            *(hit.box if hit.box and hit.region is not None else []),
            *([] if hit.time is None else [f"{hit.time:.3f}"]),
        )


def search(
    index: Annotated[Path, Argument(help="The index folder.")],
    text: Annotated[str | None, Argument(help="Words to search for.")] = None,
    like: Annotated[
        list[Path] | None, _option(_QUERY, "An example picture, or a folder of them.")
    ] = None,
    unlike: Annotated[
        list[Path] | None, _option(_QUERY, "A picture of what is not wanted.")
    ] = None,
    crop: Annotated[str | None, _option(_QUERY, "Use only x0,y0,x1,y1 of the one example.")] = None,
    right: Annotated[
        list[str] | None, _option(_QUERY, "Mark the hit with this id, such as 8 or 8:3, as right.")
    ] = None,
    wrong: Annotated[
        list[str] | None, _option(_QUERY, "Mark the hit with this id as wrong.")
    ] = None,
    web: Annotated[
        str | None,
        _option(
            _QUERY,
            "Send the words to commons, openverse, searxng:ADDRESS or brave, and learn from its "
            "pictures.",
        ),
    ] = None,
    concept: Annotated[Path | None, _option(_QUERY, "Start from this saved concept.")] = None,
    pool: Annotated[Path | None, _option(_QUERY, "An index of negatives to learn against.")] = None,
    sense: Annotated[int | None, _option(_QUERY, "Search for this one of the --senses.")] = None,
    instance: Annotated[
        bool, _option(_QUERY, "Find this very object, checked by geometry.", "--instance")
    ] = False,
    folder: Annotated[list[Path] | None, _option(_FILTERS, "Only items in this folder.")] = None,
    media: Annotated[str | None, _option(_FILTERS, "Only photo or video.")] = None,
    colour: Annotated[
        list[str] | None,
        _option(_FILTERS, "Only pictures with this colour.", "--colour", "--color"),
    ] = None,
    fold: Annotated[bool, _option(_FILTERS, "Leave out copies of better hits.", "--fold")] = False,
    k: Annotated[int, Option("-k", min=1, help="How many hits.")] = 20,
    objects: Annotated[
        bool, Option("--objects", help="List objects, with x0, y0, x1 and y1 after the path.")
    ] = False,
    exact: Annotated[
        bool, Option("--exact", help="Score every item, without the cascade.")
    ] = False,
    senses: Annotated[
        bool, _option(_OUTPUT, "List the query's meanings, with five hits each.", "--senses")
    ] = False,
    suggest: Annotated[
        bool, _option(_OUTPUT, "List the items most worth marking.", "--suggest")
    ] = False,
    sheet: Annotated[Path | None, _option(_OUTPUT, "Draw the hits in this .png or .jpg.")] = None,
    export: Annotated[
        Path | None, _option(_OUTPUT, "Write a .csv or .json, or copy the hits to a folder.")
    ] = None,
    save: Annotated[Path | None, _option(_OUTPUT, "Save the concept to this file.")] = None,
    force: Force = False,
    device: DeviceNames = None,
    as_json: Json = False,
) -> None:
    """Search by words, examples and marks. Prints score, id, path and, in a video, time."""
    if text is None and not (like or right or concept):
        raise BadParameter("Give words, --like, --right or --concept.")
    if concept and (text is not None or web):
        raise BadParameter("A saved concept has its own words; add only examples and marks.")
    right_marks = [_Mark.parse(mark) for mark in right or []]
    wrong_marks = [_Mark.parse(mark) for mark in wrong or []]
    other_query = any(
        [text, unlike, right, wrong, concept, sense, senses, suggest, save, web, pool, objects]
    )
    if instance and (other_query or not like):
        raise BadParameter("--instance takes --like, and no other query.")
    from brgpu.pictures.save import check_picture
    from brgpu.retrieval.export import checked_kind
    from brgpu.storage.targets import check_file

    if sheet:
        check_picture(sheet, force)
    if export:
        checked_kind(export, force)
    if save and save != concept:
        check_file(save, force)
    opened = open_index(index, device)
    examples = _cropped(like or [], crop)
    options: dict[str, Any] = {
        "objects": objects,
        "exact": exact,
        "folder": folder,
        "media": media,
        "colour": colour,
        "fold": fold,
    }
    meanings = []
    if instance:
        hits = opened.find_instance(examples, k, **options)
    else:
        evidence = _Evidence(
            text, examples, unlike or [], right_marks, wrong_marks, web, concept, pool
        )
        query = evidence.concept(opened)
        if senses or sense is not None:
            meanings = opened.senses(query, k=5, pool=pool, **options)
        if sense is not None:
            if not 1 <= sense <= len(meanings):
                raise BrgpuError(f"There is no sense {sense}: the query has {len(meanings)}.")
            query = meanings[sense - 1].concept
        if save:
            query.save(save)
        if senses:
            hits = brgpu.Hits(hit for meaning in meanings for hit in meaning.hits)
        elif suggest:
            hits = opened.suggest(query, k, **options)
        else:
            hits = opened.search(query, k, **options)
    for target in filter(None, (sheet, export)):
        hits.export(target, force=force)
    if senses:
        _print_senses(meanings, as_json)
    elif as_json:
        print_json(hits.records())
    else:
        _print_hits(hits)
