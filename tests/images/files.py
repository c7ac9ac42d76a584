"""Small image files, and edits of their metadata, for the tests of stills."""

import io
import struct
import zlib

import numpy as np
from PIL import Image
from skimage import data as samples

from brgpu.images.load import load_image


def cat(size=(96, 64)):
    return Image.fromarray(samples.chelsea()).resize(size)


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    if kind == "HEIF":
        import pillow_heif

        pillow_heif.from_pillow(image).save(buffer, **options)
    else:
        image.save(buffer, kind, **options)
    return buffer.getvalue()


def written(folder, content):
    """The path of a new file. Its name says nothing of its format."""
    path = folder / f"{len(list(folder.iterdir()))}.image"
    path.write_bytes(content)
    return str(path)


def pixels(source, fit=None):
    return np.asarray(load_image(source, fit).to_pil(), float)


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def with_chunks(png, *chunks, last=False):
    at = len(png) - 12 if last else 33
    return png[:at] + b"".join(chunks) + png[at:]


def segment(marker, body):
    return struct.pack(">BBH", 255, marker, len(body) + 2) + body


def exif_of(first=(), detail=()):
    exif = Image.Exif()
    exif.update(dict(first))
    if detail:
        exif[0x8769] = dict(detail)
    return exif.tobytes()
