"""Small files for tests."""

import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np

ROOT = Path(__file__).parent.parent


def python(*args, env=None, timeout=600):
    """Run Python in the checkout, and return its stdout."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=ROOT,
        env=env,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def voc_xml(objects, size=(0, 0), extra=""):
    """`objects` are (name, 1-based box) or (name, box, more XML)."""
    things = "".join(
        f"<object><name>{escape(name)}</name>{''.join(more)}<bndbox>"
        + "".join(
            f"<{k}>{v}</{k}>" for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        )
        + "</bndbox></object>\n"
        for name, box, *more in objects
    )
    extra += f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n{extra}\n{things}</annotation>\n"


def write_voc(folder, **splits):
    """Datasets in the devkit's layout."""
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)
    for split, data in splits.items():
        for i, entry in enumerate(data.entries):
            shutil.copy(entry.image, folder / f"JPEGImages/{split}{i}.jpg")
            boxes = [(x0 + 1, y0 + 1, x1, y1) for x0, y0, x1, y1 in entry.boxes.tolist()]
            (folder / f"Annotations/{split}{i}.xml").write_text(
                voc_xml(zip(entry.names, boxes, strict=True), entry.size)
            )
        (folder / f"ImageSets/Main/{split}.txt").write_text(
            "".join(f"{split}{i}\n" for i in range(len(data)))
        )
    return folder


def write_video(path, frames, times=None, *, rotation=None, pixel_aspect=None):
    """(H, W, 3) uint8 frames, shown at `times`, by default ten a second."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, options={"qmax": "3"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 1000)
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        if rotation:
            stream.set_display_rotation(rotation)
        for i, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = (
                round(1000 * (times[i] if times else i / 10)),
                Fraction(1, 1000),
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)
