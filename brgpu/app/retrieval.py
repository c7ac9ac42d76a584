"""`brgpu index` and `brgpu search`."""

from pathlib import Path
from typing import Annotated, Any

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
from brgpu.app.evidence import Mark, QueryOptions, cropped
from brgpu.app.filters import FILTERS, Colours, Folders, Media, Taken, Within, filters
from brgpu.errors import BrgpuError

_QUERY = "Query"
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


def _print_senses(senses: list["brgpu.Sense"], as_json: bool) -> None:
    numbered = list(enumerate((sense.hits for sense in senses), 1))
    if as_json:
        print_json([row | {"sense": number} for number, hits in numbered for row in hits.records()])
        return
    for number, hits in numbered:
        _print_hits(hits, f"sense {number}")


def _print_count(count: "brgpu.Count", as_json: bool) -> None:
    if as_json:
        print_json(vars(count))
    else:
        print_row(count.estimate, count.low, count.high)


def _print_hits(hits: "brgpu.Hits", *prefix: object, by_probability: bool = False) -> None:
    for hit in hits:
        print_row(
            *prefix,
            f"{hit.probability if by_probability else hit.score:.4f}",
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
    without: Annotated[
        list[str] | None,
        _option(
            _QUERY, "Words, a picture or a saved concept: what must not be in the picture too."
        ),
    ] = None,
    example_weight: Annotated[
        float | None, _option(_QUERY, "The share of --like beside the words, from 0 to 1.")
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
    folder: Folders = None,
    media: Media = None,
    colour: Colours = None,
    taken: Taken = None,
    within: Within = None,
    fold: Annotated[bool, _option(FILTERS, "Leave out copies of better hits.", "--fold")] = False,
    k: Annotated[int, Option("-k", min=1, help="How many hits; --matches gives all.")] = 20,
    objects: Annotated[
        bool, Option("--objects", help="List objects, with x0, y0, x1 and y1 after the path.")
    ] = False,
    exact: Annotated[
        bool, Option("--exact", help="Score every item, without the cascade.")
    ] = False,
    matches: Annotated[
        bool,
        _option(_OUTPUT, "List every likely hit, with its probability for a score.", "--matches"),
    ] = False,
    min_probability: Annotated[
        float | None, _option(_OUTPUT, "As --matches, from this probability and not from 0.5.")
    ] = None,
    count: Annotated[
        bool, _option(_OUTPUT, "Print how many match: an estimate, and a 90% interval.", "--count")
    ] = False,
    senses: Annotated[
        bool, _option(_OUTPUT, "List the query's meanings, with five hits each.", "--senses")
    ] = False,
    suggest: Annotated[
        bool,
        _option(_OUTPUT, "List the items most worth marking, also for a --count.", "--suggest"),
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
    if concept and (text is not None or web or without or example_weight is not None):
        raise BadParameter("A saved concept has its own words; add only examples and marks.")
    matches = matches or min_probability is not None
    if matches and (count or suggest or senses or instance):
        raise BadParameter("--matches goes with none of --count, --suggest, --senses, --instance.")
    if count and (objects or fold or senses or instance or ((sheet or export) and not suggest)):
        raise BadParameter("--count counts pictures; it takes a query and filters, but not --fold.")
    right_marks = [Mark.parse(mark) for mark in right or []]
    wrong_marks = [Mark.parse(mark) for mark in wrong or []]
    other_query = any(
        [text, unlike, right, wrong, concept, sense, senses, suggest, save, web, pool, objects]
    )
    if instance and (other_query or without or example_weight is not None or not like):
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
    examples = cropped(like or [], crop)
    chosen = filters(folder, media, colour, taken, within)
    options: dict[str, Any] = chosen | {"objects": objects, "exact": exact, "fold": fold}
    meanings = []
    if instance:
        hits = opened.find_instance(examples, k, **options)
    else:
        evidence = QueryOptions(
            text=text,
            like=examples,
            unlike=unlike or [],
            without=without or [],
            example_weight=example_weight,
            right=right_marks,
            wrong=wrong_marks,
            web=web,
            saved=concept,
            pool=pool,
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
        elif count and suggest:
            hits = opened.suggest(query, k, purpose="count", **chosen)
        elif count:
            _print_count(opened.count(query, **chosen), as_json)
            return
        elif matches:
            hits = opened.matches(
                query, 0.5 if min_probability is None else min_probability, **options
            )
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
        _print_hits(hits, by_probability=matches)
