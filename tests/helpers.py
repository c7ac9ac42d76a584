"""Small files for tests."""

import json
import os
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


def encode_video(path, frames, codec, options=None, *, container=None, rate=25, **settings):
    """(H, W, 3) uint8 frames, or PyAV's, at a constant rate. `settings` go to the encoder."""
    import av

    with av.open(str(path), "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, options=options)
        for number, frame in enumerate(frames):
            if isinstance(frame, np.ndarray):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
            if number == 0:
                for name, value in (
                    {"width": frame.width, "height": frame.height} | settings
                ).items():
                    setattr(stream.codec_context, name, value)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return str(path)


def write_video(path, frames, times=None, *, rotation=None, pixel_aspect=None):
    """(H, W, 3) uint8 frames, shown at `times`, by default ten a second."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, options={"qmax": "3"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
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


def save_network(folder, family, **options):
    """A small random SigLIP or DINOv2, as the hub would give it, and the `transformers` model."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2} | options
    sizes |= {"image_size": 70, "patch_size": 14, "initializer_range": 0.05}
    if family == "Siglip":
        text = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
        vision = sizes | {"intermediate_size": 256}
        config = transformers.SiglipConfig(vision_config=vision, text_config=text)
    else:
        config = getattr(transformers, f"{family}Config")(**sizes)
    model = getattr(transformers, f"{family}Model")(config).eval()
    for name, value in model.named_parameters():
        if value.ndim == 1 or "token" in name:
            value.data += 0.1 * torch.randn_like(value)
    model.save_pretrained(folder)
    processor = {"size": {"height": 70}, "image_mean": [0.5, 0.4, 0.3], "image_std": [0.2] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder, model


def torchrun(*args, env=None):
    """Run Python in two processes, and return how it ended."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    return subprocess.run(
        [sys.executable, *launch, "--local-addr=127.0.0.1", *map(str, args)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""} | (env or {}),
        capture_output=True,
        text=True,
        timeout=300,
    )


def add_comment(path, text="rated"):
    """Edit a JPEG's metadata, as a photo manager does, and leave its pixels alone."""
    content, comment = Path(path).read_bytes(), text.encode()
    segment = b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment
    Path(path).write_bytes(content[:2] + segment + content[2:])


def write_fixed_camera(path, visits, seconds):
    """A noisy view of a wall, in which a cat sits during each (start, end) of `visits`."""
    from PIL import Image
    from skimage import data

    wall = Image.fromarray(data.brick()).convert("RGB").resize((320, 240))
    cat, noise, frames = (
        Image.fromarray(data.chelsea()).resize((135, 90)),
        np.random.default_rng(0),
        [],
    )
    times = [i / 2 for i in range(2 * seconds)]
    for time in times:
        view = wall.copy()
        if any(start <= time < end for start, end in visits):
            view.paste(cat, (40 + 2 * round(time), 100))
        frames.append(
            (np.array(view) + noise.normal(0, 2, (240, 320, 1))).clip(0, 255).astype(np.uint8)
        )
    return write_video(path, frames, times)
