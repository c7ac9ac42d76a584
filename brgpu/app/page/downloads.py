"""The page's exports, as one file each."""

import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

import brgpu
from brgpu.app.page.work import ClassWork
from brgpu.retrieval.export import write_table


def _zipped(folder: Path, top: str) -> Path:
    """Move a folder's files into `top`.zip beside it, all under one folder named `top`.

    Unpacked among photos, loose files would replace others, and an ignore mark would hide them all.
    """
    target = folder.with_name(f"{top}.zip")
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
        for path in sorted(p for p in folder.rglob("*") if p.is_file()):
            name = f"{top}/{path.relative_to(folder).as_posix()}"
            archive.write(path, name.encode(errors="replace").decode())
            path.unlink()
    return target


def write_hits(hits: Sequence[brgpu.Hit], work: ClassWork, target: Path) -> None:
    """Write hits as a table, with each picture's mark, or without a suffix as copied files."""
    if not target.suffix:
        brgpu.Hits(hits).export(target)
        return
    records = zip(hits, brgpu.Hits(hits).records(), strict=True)
    write_table([record | {"mark": work.label(hit.key).mark} for hit, record in records], target)


def download(title: str, name: str, write: Callable[[Path], None]) -> FileResponse:
    """Send what `write` puts at a path of this `name`, under a name made from `title`.

    A folder is zipped. It is all made in a private temporary folder, which goes once it is sent.
    """
    stem = "".join(c if c.isalnum() else "-" for c in title)[:60].strip("-") or "brgpu"
    work = tempfile.TemporaryDirectory()
    try:
        write(path := Path(work.name, name))
        if path.is_dir():
            stem = f"{stem}-{name}"
            path = _zipped(path, stem)
    except BaseException:
        work.cleanup()
        raise
    return FileResponse(path, filename=stem + path.suffix, background=BackgroundTask(work.cleanup))
