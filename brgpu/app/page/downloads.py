"""The page's exports, as one file each."""

import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from brgpu.app.page.notes import Project
from brgpu.app.page.session import Session
from brgpu.errors import BrgpuError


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


def _write(
    session: Session,
    project: Project,
    kind: str,
    target: Path,
    *,
    count: int,
    checked: bool,
    **filters: Any,
) -> Path:
    """Write one kind of export at or beside `target`, and return its path."""
    if kind in ("coco", "voc", "yolo"):
        data = session.dataset(project, proposals=not checked, copies=True)
        if not any(data.counts().values()):
            raise BrgpuError("There are no boxes to export yet.")
        data.export(target, kind)
    elif kind == "concept":
        session.concept(project).save(target := target.with_suffix(".concept"))
    elif kind == "detector":
        if not (saved := session.notes.file(project.id, "detector")).exists():
            raise BrgpuError("There is no detector to export yet.")
        shutil.copyfile(saved, target := target.with_suffix(".brdet"))
    else:
        target = target if kind == "files" else target.with_suffix(f".{kind}")
        session.best(project, count, **filters).export(target)
    return target


def download(session: Session, project: Project, kind: str, **options: Any) -> FileResponse:
    """Made in a temporary folder, which goes once the file is sent."""
    stem = "".join(c if c.isalnum() else "-" for c in project.name)[:60].strip("-") or "brgpu"
    work = tempfile.TemporaryDirectory()
    try:
        path = _write(session, project, kind, Path(work.name, kind), **options)
        if path.is_dir():
            stem = f"{stem}-{kind}"
            path = _zipped(path, stem)
    except BaseException:
        work.cleanup()
        raise
    return FileResponse(path, filename=stem + path.suffix, background=BackgroundTask(work.cleanup))
