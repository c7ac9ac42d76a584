import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import brgpu
from benchmarks.inputs import embeddings
from brgpu.retrieval.ingest import codes as coding
from brgpu.retrieval.search import faiss_scan, quantisers
from brgpu.retrieval.search.quantisers import byte_tables
from brgpu.retrieval.store import folder as store
from brgpu.retrieval.store.vectors import Vectors, scan_codes


@pytest.fixture(scope="module")
def x():
    return torch.cat(list(embeddings(60_000, 384)))


@pytest.fixture(scope="module")
def path(x, tmp_path_factory):
    return brgpu.Index.from_vectors(x, tmp_path_factory.mktemp("cascade"), device="cpu").path


@pytest.fixture
def rows_read(monkeypatch):
    counts, score = [], Vectors.score
    monkeypatch.setattr(
        Vectors, "score", lambda self, w, rows: counts.append(len(rows)) or score(self, w, rows)
    )
    return counts


def recall(index, x, queries, k=100):
    found = [[hit.id for hit in index.search(w, k)] for w in queries]
    return np.mean(
        [np.isin((x @ w.cpu()).topk(k).indices, ids) for w, ids in zip(queries, found, strict=True)]
    )


@pytest.mark.parametrize("with_faiss", [True, False])
def test_the_cascade_keeps_the_top_100_and_reads_little(
    path, x, device, with_faiss, monkeypatch, rows_read
):
    if not with_faiss:
        monkeypatch.setitem(sys.modules, "faiss", None)
    index = brgpu.Index.open(path, device=device)
    queries = [index.learn(positives=range(i, 2 * i)).weights for i in range(1, 11)]
    rows_read.clear()
    assert recall(index, x, queries) >= 0.99
    assert sum(rows_read) < 0.15 * len(queries) * len(x)


def test_a_million_items(tmp_path):
    x = torch.cat(list(embeddings(1_000_000, 128)))
    index = brgpu.Index.from_vectors(x, tmp_path)
    assert index.info()["cascade"]
    assert (
        recall(index, x, [index.learn(positives=range(i, 2 * i)).weights for i in range(1, 6)])
        >= 0.99
    )


def test_the_shortlist_grows_where_the_code_says_nothing(path, x, monkeypatch):
    monkeypatch.setattr(quantisers.Quantisers, "tables", lambda self, weights: torch.randn(192, 16))
    assert recall(brgpu.Index.open(path, device="cpu"), x, x[:3]) == 1


def test_filters_act_before_the_shortlist_and_k_may_exceed_it(path, x, device):
    index, scores = brgpu.Index.open(path, device=device), x @ x[0]
    worst = scores.argsort()[:30_000]
    found = [hit.id for hit in index.search(x[0], 5, within=worst)]
    assert set(found) <= set(worst.tolist())
    torch.testing.assert_close(scores[found], scores[worst].flip(0)[:5])
    assert sorted(hit.id for hit in index.search(x[0], 10**6)) == list(range(len(x)))


@pytest.mark.parametrize("kind", ["FastScan", "InvertedLists"])
def test_faiss_agrees_with_our_kernel(path, kind, device):
    faiss = pytest.importorskip("faiss")
    if device.type == "cuda" and (kind == "FastScan" or not faiss.get_num_gpus()):
        pytest.skip("needs faiss-gpu")
    codes, tables = (
        brgpu.Index.open(path, device=device).snapshot().store.coarse,
        1e-7 * torch.randn(192, 16, device=device),
    )
    scanner = (
        faiss_scan.FastScan(faiss, codes)
        if kind == "FastScan"
        else faiss_scan.InvertedLists(faiss, codes, device)
    )
    ours = (
        scan_codes(codes, byte_tables(tables), torch.arange(len(codes), device=device))
        .topk(10_000)
        .indices
    )
    assert torch.isin(scanner.best(tables, 10_000), ours).float().mean() > 0.98


def test_codes_come_when_they_pay_and_are_retrained_as_the_index_grows(x, tmp_path, monkeypatch):
    monkeypatch.setattr(coding, "CASCADE_ITEMS", 2000)
    monkeypatch.setattr(coding, "CASCADE_BYTES", 0)
    index, trained = brgpu.Index.from_vectors(x[:50], tmp_path), []
    for batch in x[50:20_050].split(4000):
        trained.append(index.snapshot().store.trained_on)
        index.add(batch)
    assert trained == [0, 4050, 4050, 4050, 16_050]
    assert len(list(tmp_path.glob("coarse-*"))) == len(list(tmp_path.glob("quantisers-*"))) == 1
    assert recall(index, x[:20_050], x[20_045:20_050]) >= 0.99
    (codes,) = tmp_path.glob("coarse-*")
    codes.write_bytes(bytes(codes.stat().st_size))
    with pytest.raises(brgpu.BrgpuError, match="fails its checksum"):
        brgpu.Index.open(tmp_path).search(x[0])


def test_wide_vectors_are_re_ranked_on_pq_codes(tmp_path, device, rows_read):
    x = torch.randn(3000, 30) @ torch.randn(30, 4100) + torch.randn(3000, 4100)
    index = brgpu.Index.from_vectors(x, tmp_path, device=device)
    index.compress()
    assert index.snapshot().store.fine.width == 1025
    for weights in x[:5]:
        rows, _ = index.snapshot().cascade.search(weights.to(device), 10, watched=20)
        assert rows.tolist() == (x @ weights).topk(10).indices.tolist()
    assert sum(rows_read) < 5 * 200


def drifted(kind, count):
    """30,000 vectors of one subject, and `count` that are unlike them."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    subject = F.normalize(normal(384) + normal(30_000, 40) @ normal(40, 384) / 20, dim=1)
    if kind == "longer":
        return subject, 30 * F.normalize(subject[:count] + normal(count, 384) / 20, dim=1)
    return subject, F.normalize(normal(384) + normal(count, 384), dim=1)


@pytest.mark.parametrize("kind", ["other subjects", "longer"])
@pytest.mark.parametrize("how", ["added", "added and refitted", "there from the start"])
def test_items_that_the_codes_fit_badly_are_not_missed(kind, how, tmp_path, rows_read):
    subject, others = drifted(kind, 3000 if "refitted" in how else 600)
    x = torch.cat([subject, others])
    index = brgpu.Index.from_vectors(x if "start" in how else subject, tmp_path, device="cpu")
    index.compress()
    if "added" in how:
        index.add(others)
    assert (index.snapshot().store.trained_on == len(subject)) == (how == "added")
    assert recall(index, x, torch.cat([others[:10], others[:10] - others.mean(0)]), k=20) >= 0.99
    assert recall(index, x, subject[:10] - subject.mean(0), k=20) >= 0.99
    if how == "added":
        assert sum(rows_read) < 0.5 * 30 * len(x)


def test_codes_from_before_misfits_were_listed_miss_nothing(tmp_path):
    subject, others = drifted("other subjects", 600)
    index = brgpu.Index.from_vectors(subject, tmp_path, device="cpu")
    index.compress()
    index.add(others)
    with store.writing(index.path) as writer:
        listed = writer.catalogue.misfits()
        del writer.meta["codes"]["error_limit"]
        writer.catalogue.replace_misfits(0, listed[:0])
        writer.commit()
    assert recall(index, torch.cat([subject, others]), others[:10], k=20) >= 0.99
    index.compress()
    assert recall(index, torch.cat([subject, others]), others[:10], k=20) >= 0.99
