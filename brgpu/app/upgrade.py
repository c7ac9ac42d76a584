"""`brgpu upgrade`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

import brgpu
from brgpu.app.common import DetailName, DeviceName, print_row
from brgpu.errors import BrgpuError


def upgrade(
    index: Annotated[Path, Argument(help="The index folder, which is left as it is.")],
    out: Annotated[Path, Option(help="The folder for the copy.")],
    encoder: Annotated[str | None, Option(help="As for index; by default siglip2.")] = None,
    detail: DetailName = None,
    concept: Annotated[
        list[Path] | None, Option(help="A saved concept to learn again, into OUT/concepts.")
    ] = None,
    device: DeviceName = None,
) -> None:
    """Copy an index with another encoder or detail, and the same ids, marks and boxes."""
    files = concept or []
    if len({path.name for path in files}) < len(files):
        raise BadParameter("Two concepts have the same file name.")
    old = brgpu.Index.open(index, device=device)
    concepts = {path: brgpu.Concept.load(path) for path in files}
    for path, saved in concepts.items():
        old.require_encoder(saved.encoder, str(path))
    new = old.upgrade(out, encoder=encoder, detail=detail)
    for name, reason in new.report.skipped.items():
        print_row("skipped", name, reason)
    print_row(f"{len(new)} items in {out}, at the detail {new.detail}.")
    failures = []
    for path, saved in concepts.items():
        target = out / "concepts" / path.name
        try:
            new.relearn(saved, old).save(target)
            print_row(f"Learned {path} again, as {target}.")
        except BrgpuError as error:
            failures.append(f"{path} was not learned again. {error}")
    if failures:
        raise BrgpuError(" ".join(failures))
