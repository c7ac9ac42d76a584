"""The kernels, and the SVM."""

import numpy as np
import torch

import brgpu
from benchmarks.harness import Row
from brgpu.kernels.nearest_word import nearest_word
from brgpu.kernels.pq_scan import pq_scan, pq_tables
from brgpu.svm.dual import Margins
from brgpu.svm.linear import Pool, split_sgd


def chi2(device, work):
    @torch.compile
    def plain(x, z):
        return torch.exp(-((x[:, None] - z) ** 2 / (x[:, None] + z + 1e-12)).sum(-1))

    for rows in (128, 1024):
        x, z = (torch.rand(n, 2100, device=device) / 1050 for n in (rows, 4000))
        yield Row(
            f"χ² kernel, {rows} x 4,000 x 2,100, no empty bins",
            lambda x=x, z=z: brgpu.chi2_kernel(x, z, 1.0),
            "torch.compile",
            lambda x=x, z=z: plain(x, z),
            lambda ours, theirs: f"differs by {(ours - theirs).abs().max():.0e}",
            (rows * 4000 * 2100 / 1e9, "G terms"),
        )


def words(device, work):
    x = torch.randint(0, 60, (170_000, 128), dtype=torch.int8, device=device)
    floats = x.float().cpu().numpy()

    def peer():
        import faiss

        return faiss.knn(floats, floats[:4000], 1)[1][:, 0]

    yield Row(
        "word assignment, 170,000 x 4,000, exhaustive",
        lambda: nearest_word(x, x[:4000]),
        "faiss-cpu",
        peer,
        lambda ours, theirs: f"{(ours.cpu().numpy() == theirs).mean():.1%} the same",
        bound=(170_000 * 4000 * 256 / 1e9, "int8"),
    )


def pq(device, work):
    centroids = torch.randn(8000, 256, 4)
    weights = torch.randn(8000, 4)
    for count in (5_000, 1_000_000 if device.type == "cuda" else 50_000):
        codes = torch.randint(0, 256, (count, 8000), dtype=torch.uint8, device=device)
        on_device = centroids.to(device), weights.to(device)
        held = []

        def ours(codes=codes, on_device=on_device):
            return pq_scan(codes, pq_tables(*on_device)).topk(100).indices

        def peer(codes=codes, held=held):
            import faiss

            if not held:
                held.append(faiss.IndexPQ(32_000, 8000, 8, faiss.METRIC_INNER_PRODUCT))
                faiss.copy_array_to_vector(centroids.numpy().ravel(), held[0].pq.centroids)
                held[0].is_trained = True
                held[0].add_sa_codes(codes.cpu().numpy())
            return held[0].search(weights.view(1, -1).numpy(), 100)[1][0]

        yield Row(
            f"PQ scan, {count:,} x 8,000 bytes",
            ours,
            "faiss IndexPQ",
            peer if count < 10**6 else None,
            lambda a, b: f"{np.isin(a.cpu().numpy(), b).mean():.0%} of the top 100 the same",
            (codes.numel() / 1e9, "GB"),
            (codes.numel() / 1e9, "memory"),
        )


def svm(device, work):
    generator = torch.Generator().manual_seed(0)
    themes = torch.rand(40, 32_000, generator=generator) ** 8
    mixes = torch.rand(1200, 40, generator=generator) ** 4
    mixes[:200, :3] += 0.3
    histograms = torch.poisson(mixes @ themes, generator)
    x = torch.nn.functional.normalize(histograms.sqrt(), dim=1).to(device)
    positive = torch.arange(1200, device=device) < 200
    signs = 2.0 * positive - 1
    pool = Pool(x[200:])

    def ours():
        margins = Margins(positive, signs, torch.full_like(signs, 10 * pool.scale**2))
        weights, bias = pool.fit(pool.standardise(x[:200]), margins)
        return weights / pool.scale, bias - weights @ pool.mean / pool.scale

    def peer():
        from sklearn.svm import LinearSVC

        model = LinearSVC(C=10, loss="hinge", max_iter=10_000).fit(
            x.cpu().numpy(), signs.cpu().numpy()
        )
        return torch.tensor(model.coef_[0], device=device).float(), model.intercept_[0]

    def objective(weights, bias):
        return float(
            weights @ weights / 2 + 10 * (1 - signs * (x @ weights + bias)).clamp(min=0).sum()
        )

    def ratio(a, b):
        return f"objective {objective(*a) / objective(*b):.3f} of the peer's"

    yield Row(
        "SVM, 200 + 1,000 x 32,000, the pool's Gram matrix kept", ours, "liblinear", peer, ratio
    )
    yield Row(
        "the same SVM",
        ours,
        "the paper's split SGD",
        lambda: split_sgd(x, positive, 10 * signs.abs()),
        ratio,
    )
