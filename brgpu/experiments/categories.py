"""VOC's classification task, as both retrieval experiments score it."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from brgpu.datasets.dataset import Dataset
from brgpu.encoding.encoder import Encoder
from brgpu.metrics.precision import average_precision, precision_at
from brgpu.retrieval.index import Index
from brgpu.retrieval.ingest import building
from brgpu.retrieval.store import folder as store


def class_signs(data: Dataset, classes: Sequence[str]) -> Tensor:
    """(images, classes): 1 if an image shows the class, 0 if only difficult ones, else -1."""
    signs = -np.ones((len(data), len(classes)), np.int64)
    for row, entry in zip(signs, data.entries, strict=True):
        for name, ignored in zip(entry.names, entry.ignore, strict=True):
            if name in classes:
                row[classes.index(name)] = max(row[classes.index(name)], int(not ignored))
    return torch.from_numpy(signs)


class Accuracy(NamedTuple):
    """How good a ranking is: its 11-point average precision, and its precision at 10 and 50."""

    ap: float
    precision_at_10: float
    precision_at_50: float


def ranking_accuracy(scores: Tensor, signs: Tensor) -> Accuracy:
    """Measure the ranking by (N,) scores against (N,) `class_signs`. A sign of 0 does not count."""
    ranked = signs[scores.cpu().argsort(descending=True, stable=True)]
    correct = (ranked[ranked != 0] > 0).numpy()
    ap = average_precision(correct, max(1, int(correct.sum())))
    return Accuracy(ap, precision_at(correct, 10), precision_at(correct, 50))


@contextmanager
def index_of(vectors: Tensor, encoder: Encoder, beside: Path) -> Iterator[Index]:
    """Give a temporary index of vectors that `encoder` made earlier."""
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=beside, prefix=".") as folder:
        store.create(Path(folder), encoder.dim, encoder)
        building.add_matrix(Path(folder), vectors, None, encoder.device)
        index = Index(folder, encoder.device)
        index.encoder = encoder
        yield index
