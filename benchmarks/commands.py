"""The command line from a cold start, each beside the least that its job must load."""

import subprocess
import sys

import brgpu
from benchmarks.harness import Row
from benchmarks.inputs import photos
from brgpu.features.pretrained import MODELS

_EMPTY_APP = """
import typer
app = typer.Typer(add_completion=False)
app.command("a")(lambda: None)
app.command("b")(lambda: None)
app(["--help"])
"""
_TEXT_MODEL = f"""
import torch
from transformers import AutoTokenizer, SiglipTextModel
AutoTokenizer.from_pretrained({MODELS["siglip2"]!r}, local_files_only=True)
SiglipTextModel.from_pretrained({MODELS["siglip2"]!r}, local_files_only=True)
"""


def python(*args):
    """Work that runs Python with these arguments."""
    command = [sys.executable, *map(str, args)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def cold(device, work):
    yield Row(
        "`brgpu --help`",
        python("-m", "brgpu", "--help"),
        "an empty Typer app",
        python("-c", _EMPTY_APP),
    )
    paths = photos(work / "photos", 8)
    brgpu.Index.build(paths, work / "index", device=device)
    data = brgpu.Dataset(paths, [[[50, 50, 300, 300]]] * len(paths), [["thing"]] * len(paths))
    brgpu.Detector.train(data, device=device).save(work / "model")

    def command(*args):
        return python("-m", "brgpu", *args, "--device", device)

    import_torch = python("-c", "import torch")
    yield Row(
        "`brgpu search` by words",
        command("search", work / "index", "a dog"),
        "loading its text model",
        python("-c", _TEXT_MODEL),
    )
    yield Row(
        "`brgpu detect`, one photo",
        command("detect", work / "model", paths[0]),
        "`import torch`",
        import_torch,
    )
    yield Row(
        "`brgpu index`, nothing new",
        command("index", work / "photos", "--out", work / "index"),
        "`import torch`",
        import_torch,
    )
