"""Writing a dataset as a folder that stands alone: annotations, and copies of the images."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from brgpu.datasets.coco import write_coco
from brgpu.datasets.entry import Entry
from brgpu.datasets.voc import write_voc
from brgpu.datasets.yolo import write_yolo
from brgpu.errors import BrgpuError
from brgpu.images.load import is_path, is_still_file, load_image
from brgpu.images.walk import IGNORE_MARK
from brgpu.progress import progress
from brgpu.storage.atomic import PathLike
from brgpu.storage.folders import check_folder, replacing_folder
from brgpu.storage.names import Names

_FORMATS = {
    "coco": (write_coco, "images"),
    "voc": (write_voc, "JPEGImages"),
    "yolo": (write_yolo, "images"),
}


def check_target(folder: PathLike, kind: str, force: bool) -> None:
    """Call it before long work, to fail early."""
    if kind not in _FORMATS:
        raise BrgpuError(f"Unknown format '{kind}'; choose from {', '.join(_FORMATS)}.")
    check_folder(folder, force)
    images = Path(folder, _FORMATS[kind][1])
    if images.is_dir() and any(images.iterdir()) and not (images / IGNORE_MARK).exists():
        raise BrgpuError(f"{images} holds other files; choose another folder.")


def export(
    entries: Sequence[Entry], ids: dict[str, int | str], folder: PathLike, kind: str, force: bool
) -> None:
    """Files are copied as they are; video frames and images from memory are saved upright."""
    check_target(folder, kind, force)
    (write, inner), names, files = _FORMATS[kind], Names(), []
    with replacing_folder(folder) as staged:
        (staged / inner).mkdir()
        (staged / inner / IGNORE_MARK).touch()
        for entry in progress(entries, "Exporting"):
            image, stem = entry.image, names.of(entry.image)
            if is_still_file(image):
                files.append(stem + (os.path.splitext(image)[1] or ".jpg"))
                shutil.copyfile(image, staged / inner / files[-1])
            else:
                files.append(stem + (".jpg" if is_path(image) else ".png"))
                load_image(image).to_pil().save(staged / inner / files[-1], quality=95)
        for name, text in write(entries, files, ids).items():
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_text(text, "utf-8")
