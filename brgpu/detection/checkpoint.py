"""Reading a detector's state from its own file, or from a Lightning checkpoint."""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from brgpu.errors import BrgpuError
from brgpu.storage.atomic import PathLike
from brgpu.storage.bundle import Bundle, kind_of


def _from_checkpoint(path: PathLike) -> Bundle:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if isinstance(checkpoint, dict) and "brgpu" in checkpoint:
            return Bundle(**checkpoint["brgpu"]["detector"])
    except pickle.UnpicklingError as error:
        raise BrgpuError(
            f"{path} holds pickled objects, which could run code. If you trust it, read it with "
            "torch.load(path, weights_only=False)."
        ) from error
    except RuntimeError as error:
        raise BrgpuError(f"{path} is damaged, or no brgpu detector.") from error
    raise BrgpuError(f"{path} is not a checkpoint of brgpu's DetectorModule.")


@contextmanager
def opened_detector(path: PathLike) -> Iterator[Bundle]:
    """Open a detector's file as `Bundle.opened` does, or a checkpoint. Neither can run code."""
    if kind_of(path) is None and zipfile.is_zipfile(path):
        yield _from_checkpoint(path)
    else:
        with Bundle.opened(path, "detector") as bundle:
            yield bundle
