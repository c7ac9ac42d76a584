"""Small collections for the tests of copies and filters."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from PIL import Image
from torch import nn

import brgpu


def index_of(folder, **options):
    """An index beside the folder, made by an encoder that costs nothing."""
    encoder = brgpu.TorchEncoder(nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten()), size=96)
    return brgpu.Index.build(folder, f"{folder}.brgpu", encoder=encoder, device="cpu", **options)


def save(image, path, taken=None, **options):
    exif = Image.Exif()
    if taken:
        exif.get_ifd(0x8769)[0x9003] = taken
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif.tobytes(), **options)


def names(hits):
    return [Path(hit.path).name for hit in hits]


def earlier_index(folder):
    """An index of format version 2, as if it had been made of a copy of its photos in `folder`."""
    samples = Path(__file__).parents[1] / "storage/version-2"
    shutil.copytree(samples / "photos", folder)
    path = shutil.copytree(samples / "labelled.brgpu", Path(f"{folder}.brgpu"))
    with closing(sqlite3.connect(path / "catalogue.sqlite")) as db, db:
        for first, old in db.execute("SELECT first, path FROM files").fetchall():
            record_file(db, first, folder / Path(old.decode()).name)
    return path


def record_file(db, first, file):
    """Make a record of format version 2 stand for this file."""
    stamp = (file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else (0, 0)
    query = "UPDATE files SET path = ?, size = ?, mtime = ? WHERE first = ?"
    db.execute(query, (bytes(file), *stamp, first))
