"""The page's exports, as one file each."""

import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from brgpu.app.page.desk import Desk
from brgpu.app.page.notes import Topic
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


def _write(desk: Desk, topic: Topic, kind: str, target: Path, options: dict[str, Any]) -> Path:
    count, checked = options.pop("count"), options.pop("checked")
    if kind in ("coco", "voc", "yolo"):
        data = desk.dataset(topic, proposals=not checked, copies=True)
        if not any(data.counts().values()):
            raise BrgpuError("There are no boxes to export yet.")
        data.export(target, kind)
    elif kind == "concept":
        desk.concept(topic).save(target := target.with_suffix(".concept"))
    elif kind == "detector":
        if not (saved := desk.notes.file(topic.id, "detector")).exists():
            raise BrgpuError("There is no detector to export yet.")
        shutil.copyfile(saved, target := target.with_suffix(".brdet"))
    else:
        target = target if kind == "files" else target.with_suffix(f".{kind}")
        desk.best(topic, count, **options).export(target)
    return target


def download(desk: Desk, topic: Topic, kind: str, **options: Any) -> FileResponse:
    """Made in a temporary folder, which goes once the file is sent."""
    stem = "".join(c if c.isalnum() else "-" for c in topic.name)[:60].strip("-") or "brgpu"
    work = tempfile.TemporaryDirectory()
    try:
        path = _write(desk, topic, kind, Path(work.name, kind), options)
        if path.is_dir():
            stem = f"{stem}-{kind}"
            path = _zipped(path, stem)
    except BaseException:
        work.cleanup()
        raise
    return FileResponse(path, filename=stem + path.suffix, background=BackgroundTask(work.cleanup))
