"""Indexing as a collection grows, on the cheapest encoder; video; and exports."""

import json
import os
import shutil
from itertools import count

import torch
from PIL import Image

import brgpu
from benchmarks.commands import python
from benchmarks.harness import Row
from benchmarks.inputs import photos
from brgpu.encoding.registry import make_encoder
from brgpu.images.video import sample_frames

_BUILD = """
import resource, sys, time
import brgpu

start = time.perf_counter()
brgpu.Index.build(sys.argv[1], sys.argv[2], encoder=sys.argv[3], device=sys.argv[4])
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print([time.perf_counter() - start, int(peak) / 1000])
"""


def _fill(folder, image, numbers):
    """Small JPEGs, 200 a folder, each with its number written in black and white squares."""
    for n in numbers:
        for bit in range(18):
            x, y = 8 * (bit % 6), 8 * (bit // 6)
            image.paste("white" if n >> bit & 1 else "black", (x, y, x + 8, y + 8))
        subfolder = folder / f"{n // 200:04}"
        subfolder.mkdir(parents=True, exist_ok=True)
        image.save(subfolder / f"IMG_{n:06}.jpg")


def archive(device, work):
    """Not run by default: it takes minutes."""
    paths = photos(work / "sample", 8)
    folder = work / "archive"
    runs = []
    make_encoder("bow300", paths, device).save(work / "encoder")
    for start, stop in ((0, 10), (10, 10_000), (10_000, 100_000)):  # the first only warms up
        _fill(folder, Image.open(paths[0]).resize((48, 48)), range(start, stop))
        done = python("-c", _BUILD, folder, work / str(stop), work / "encoder", device)()
        runs.append(json.loads(done.stdout))
    facts = "; ".join(
        f"{n} files took {s:.1f} s and {mb:.0f} MB"
        for n, (s, mb) in zip(("10,000", "100,000"), runs[1:], strict=True)
    )

    def bare():
        return sum(
            os.stat(os.path.join(parent, name)).st_size
            for parent, _, names in os.walk(folder)
            for name in names
        )

    yield Row(
        "a rescan of 100,000 unchanged files",
        lambda: brgpu.Index.build(folder, work / "100000", device=device).report,
        "`os.walk` with `os.stat`",
        bare,
        lambda report, _: f"{report.added} added; {facts}",
    )


def video(device, work):
    import av

    stills = [Image.open(path) for path in photos(work, 4, (1280, 720))]
    path = str(work / "clip.mp4")
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=1280, height=720)
        for i in range(500):
            image = stills[i // 125].rotate(i % 125 / 20)
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())

    def script():
        with av.open(path) as container:
            return [f.to_image() for i, f in enumerate(container.decode(video=0)) if i % 50 == 0]

    yield Row(
        "sampling 20 s of 720p video, with its cuts",
        lambda: list(sample_frames(path)),
        "a PyAV loop, without cuts",
        script,
    )


def export(device, work):
    paths = photos(work / "photos", 20)
    names = count()
    boxes = torch.tensor([[10.0, 20, 200, 300]] * 5)
    for size in (20, 2000):
        data = brgpu.Dataset(paths, [boxes] * 20, [["a"] * 5] * 20).subset(
            i % 20 for i in range(size)
        )

        def copy(data=data):
            folder = work / str(next(names))
            folder.mkdir()
            for i, image in enumerate(data.images):
                shutil.copyfile(image, folder / f"{i}.jpg")

        yield Row(
            f"exporting {size:,} photos as COCO",
            lambda data=data: data.export(work / str(next(names))),
            "copying them alone",
            copy,
        )
