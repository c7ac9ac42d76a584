"""VOC's classification task, as both retrieval experiments score it."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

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


def judge(scores: Tensor, signs: Tensor) -> list[float]:
    """11-point AP, and precision at 10 and 50, of (N,) scores. Sign 0 does not count."""
    ranked = signs[scores.cpu().argsort(descending=True, stable=True)]
    correct = (ranked[ranked != 0] > 0).numpy()
    return [
        average_precision(correct, max(1, int(correct.sum()))),
        *(precision_at(correct, k) for k in (10, 50)),
    ]


@contextmanager
def index_of(vectors: Tensor, encoder: Encoder, beside: Path) -> Iterator[Index]:
    """A temporary index of vectors that `encoder` made earlier."""
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=beside, prefix=".") as folder:
        store.create(Path(folder), encoder.dim, encoder)
        building.add_matrix(Path(folder), vectors, None, encoder.device)
        index = Index(folder, encoder.device)
        index.encoder = encoder
        yield index
