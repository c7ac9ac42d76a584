"""One encoder's part of VISOR's experiments: classifiers, scores with PQ on, and the cascade."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brgpu.encoding.encoder import Encoder
from brgpu.encoding.picodes import PiCoDes
from brgpu.encoding.pq import ProductQuantiser, paper_width
from brgpu.experiments.categories import index_of, ranking_accuracy
from brgpu.experiments.collection import Collection
from brgpu.experiments.study import Study
from brgpu.experiments.vectors import encode_files, fitted_encoder
from brgpu.features.batches import extract_stream
from brgpu.kernels.inner import inner, symmetric
from brgpu.kernels.pq_scan import pq_scan
from brgpu.retrieval.index import Index
from brgpu.retrieval.search.cascade import Cascade
from brgpu.retrieval.search.quantisers import Quantisers
from brgpu.retrieval.store.folder import Store
from brgpu.retrieval.store.vectors import scan_codes
from brgpu.svm.dual import Margins, solve_dual

_COSTS = (1.0, 3.0, 10.0, 30.0)
_K = 10  # the cascade's recall is taken at this k, as a few thousand images stand for a million


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """The median time of `work`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return median(times)


class Encoded(NamedTuple):
    """An encoder, and its vectors of the training images and of the images that are searched."""

    encoder: Encoder
    train: Tensor
    searched: Tensor


def encode_collection(name: str, study: Study, images: Collection) -> Encoded:
    """Fit the encoder of this name on the training images, and encode all images."""
    encoder = fitted_encoder("bow" if name == "picodes" else name, images.train, study.device)
    train = encode_files(encoder, images.train)
    searched = encode_files(encoder, images.test, images.distractors)
    if name != "picodes":
        return Encoded(encoder, train, searched)
    labels = (images.train_signs > 0).to(study.device)
    picodes = PiCoDes.learn(encoder, train.to(study.device), labels)

    def bits(x: Tensor) -> Tensor:
        return torch.cat([picodes.binarise(part.to(study.device)).cpu() for part in x.split(1024)])

    return Encoded(picodes, bits(train), bits(searched))


def _duals(gram: Tensor, signs: Tensor, cost: float) -> Tensor:
    """Solve a one-against-the-rest SVM for each class, and return the (classes, n) duals."""
    duals = []
    for column in signs.T.to(gram.device):
        margins = Margins(column > 0, column.float(), cost * column.abs().float())
        duals.append(solve_dual(gram, margins)[0])
    return torch.stack(duals)


def classifiers(x: Tensor, signs: Tensor, device: torch.device) -> tuple[Tensor, float]:
    """Learn (classes, D) weights, and return them with their C.

    C is the one that does best when learned on the even images and scored on the odd ones.
    """
    blocks = x.split(8192, 1)
    gram = torch.zeros(len(x), len(x), device=device)
    for block in blocks:
        gram += symmetric(inner, block.to(device, torch.float32))

    def held_out_ap(cost: float) -> float:
        scores = _duals(gram[::2, ::2].contiguous(), signs[::2], cost) @ gram[::2, 1::2]
        by_class = zip(scores, signs[1::2].T, strict=True)
        return sum(ranking_accuracy(row, column).ap for row, column in by_class)

    cost = max(_COSTS, key=held_out_ap)
    duals = _duals(gram, signs, cost)
    weights = torch.cat([duals @ block.to(device, torch.float32) for block in blocks], 1)
    return weights, cost


def compressed_scorer(
    store: Store, train: Tensor, device: torch.device
) -> tuple[Callable[..., Tensor], int]:
    """Return score(weights, rows) on the paper's codes of an index, and the bytes of a code."""
    if store.meta["binary"]:
        return store.vectors.score, store.vectors.column.width
    centroids = Quantisers.load(store, device).fine
    if centroids is not None:
        fine = ProductQuantiser(centroids)

        def score(weights: Tensor, rows: Tensor) -> Tensor:
            return scan_codes(store.fine, fine.tables(weights), rows)

        return score, len(centroids)
    # An index of short vectors keeps no such codes, so they are made here.
    quantiser = ProductQuantiser.fit(train.to(device), paper_width(store.vectors.dim))
    codes = quantiser.encode(store.vectors.read(torch.arange(len(store), device=device)))
    return lambda weights, rows: pq_scan(codes, quantiser.tables(weights), rows), codes.shape[1]


def cascade_recall(cascade: Cascade, queries: Tensor) -> dict[str, float]:
    """Measure the share of the exact top 10 that the cascade keeps, and of items read in full."""
    vectors = cascade.store.vectors
    score = vectors.score
    read: list[int] = []

    def counted(weights: Tensor, rows: Tensor) -> Tensor:
        read.append(len(rows))
        return score(weights, rows)

    exact = [cascade.search(weights, _K, exact=True)[0] for weights in queries]
    vectors.score = counted  # type: ignore[method-assign]
    found = [cascade.search(weights, _K, watched=2 * _K)[0] for weights in queries]
    del vectors.score
    kept = [torch.isin(best, rows).float().mean() for best, rows in zip(exact, found, strict=True)]
    return {
        "recall": float(torch.stack(kept).mean()),
        "read": sum(read) / len(queries) / len(cascade.store),
    }


def _on_the_fly(
    index: Index, images: Collection, score: Callable[[Tensor], Tensor], study: Study, train: Tensor
) -> dict[str, Any]:
    """Table 3: concepts from noisy examples and a fixed pool; and each stage's time."""
    assert index.encoder
    encoder = index.encoder
    train_rows = {path: i for i, path in enumerate(images.train)}

    def vectors(paths: list[str]) -> Tensor:
        if train_rows.keys() >= set(paths):
            return train[[train_rows[path] for path in paths]]
        return encode_files(encoder, paths)

    examples = [vectors(paths) for paths in images.web]
    negatives = vectors(images.pool)
    result: dict[str, Any] = {}
    for size, count in (("small", max(2, len(negatives) // 10)), ("enlarged", len(negatives))):
        with index_of(negatives[:count], encoder, study.out) as pool:
            for solver in ("dual", "sgd"):
                learn = partial(index.learn, None, pool=pool, solver=solver)
                result[f"{size} {solver}"] = [score(learn(x).weights).tolist() for x in examples]
                result[f"{size} {solver} s"] = seconds(partial(learn, examples[0]), study.device, 3)
    files = extract_stream(encoder, images.web[0], encoder.fit_size, study.device)
    return result | {
        "features s": seconds(lambda: list(files), study.device, 1),
        "examples": len(images.web[0]),
    }


def measure(name: str, study: Study, images: Collection) -> dict[str, Any]:
    """Everything that the tables need of one encoder. `scores` is (classes, collection)."""
    encoder, train, searched = encode_collection(name, study, images)
    weights, cost = classifiers(train, images.train_signs, study.device)
    rows = torch.arange(len(searched), device=study.device)
    tens = [
        train[(column > 0).nonzero()[i : i + 10, 0]]
        for column in images.train_signs.T
        for i in (0, 10, 20)
    ]
    with index_of(searched, encoder, study.out) as index:
        index.compress()
        cascade = index.snapshot().cascade
        scorer, size = compressed_scorer(cascade.store, train, study.device)
        score = partial(scorer, rows=rows)
        concepts = torch.stack(
            [*weights, *(index.learn(positives=x).weights for x in tens if len(x))]
        )
        timed: dict[str, Callable[[], object]] = {
            "full": partial(cascade.search, weights[0], 100, exact=True),
            "codes": partial(score, weights[0]),
            **{f"1/{n}": partial(scorer, weights[0], rows[::n]) for n in (10, 100)},
        }
        return {
            "c": cost,
            "bytes": size,
            "full bytes": cascade.store.vectors.column.width,
            "scores": [score(w).tolist() for w in weights],
            "full scores": [cascade.store.vectors.score(w, rows).tolist() for w in weights],
            "seconds": {label: seconds(work, study.device) for label, work in timed.items()},
            "concepts": len(concepts),
            **cascade_recall(cascade, concepts),
            "web": _on_the_fly(index, images, score, study, train) if name == "bow" else None,
        }
