"""Search and feedback in large indexes."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, cycle

import numpy as np
import torch

import brgpu
from benchmarks.harness import Row, resident
from benchmarks.inputs import embeddings


def _concepts(index, count=20):
    """Concepts from ten items that are like one another, and from one."""
    groups = [index.search(index.vectors([i])[0], 30)[::3] for i in range(count)]
    return [index.learn(positives=hits[: 1 if i % 2 else 10]) for i, hits in enumerate(groups)]


def _recall(index, concepts):
    kept = [
        len(set(index.search(c, 100)) & set(index.search(c, 100, exact=True))) for c in concepts
    ]
    return f"recall {np.mean(kept) / 100:.3f} over {len(kept)} concepts"


def _page(index, marks):
    """Over HTTP, to a server in another process. Each round has new marks, so none is cached."""
    import httpx

    command = [sys.executable, "-m", "brgpu", "serve", index.path, "--port", "0"]
    command += ["--device", str(index.device)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = httpx.URL(server.stdout.readline().split()[-1])
            client = httpx.Client(
                base_url=address.join("api/"),
                headers={"Authorization": f"Bearer {address.params['token']}"},
                timeout=60,
                trust_env=False,
            )

            def begin():
                path = f"concepts/{client.post('concepts', json={}).json()['id']}/marks"
                client.post(path, json={i: "right" if i in marks[:10] else "wrong" for i in marks})
                return path

            def through_page(path, item):
                answer = client.post(path, json={item: "wrong"}).raise_for_status()
                return [hit["id"] for hit in answer.json()["hits"]]

            def bare(wrong):
                hits = index.search(index.learn(None, marks[:10], marks[10:] + wrong), 60)
                return [hit.id for hit in hits]

            def crowd():
                def person(i):
                    ids = through_page(begin(), 5000 + i)
                    return ids[:30] == [n for n in bare([5000 + i]) if n not in marks[10:]][:30]

                with ThreadPoolExecutor(8) as pool:
                    return f"{sum(pool.map(person, range(8)))} of 8 clients at once were right"

            path = begin()
            ours = count(1000)
            theirs = count(1000)
            yield Row(
                "a round of feedback through the page, 1M x 768",
                lambda: through_page(path, next(ours)),
                "the bare API",
                lambda: bare(list(range(1000, next(theirs) + 1))),
                lambda *_: crowd(),
            )
        finally:
            server.terminate()


def search(device, work):
    x = torch.cat(list(embeddings(1_000_000)))
    index = brgpu.Index.from_vectors(x, work / "million", device=device)
    concepts = _concepts(index)
    held = []

    def flat(weights):
        import faiss

        if not held:
            held.append(faiss.IndexFlatIP(768))
            held[0].add(x.numpy())
        return held[0].search(np.asarray(weights, np.float32)[None], 100)[1]

    ours = cycle(concepts)
    theirs = cycle(concepts)
    yield Row(
        "search, 1M x 768, top 100",
        lambda: index.search(next(ours), 100),
        "faiss IndexFlatIP",
        lambda: flat(next(theirs).weights.cpu()),
        lambda *_: _recall(index, concepts),
        bound=(0.096, "memory"),
    )
    yield Row(
        "the same, as a concept's first search, which works out its probabilities",
        lambda: index.search(replace(next(ours)), 100),
        "faiss IndexFlatIP",
        lambda: flat(next(theirs).weights.cpu()),
    )
    marks = [hit.id for hit in index.search(concepts[0], 20)]

    def feedback():
        from sklearn.svm import LinearSVC

        rows = [*marks, *range(0, 1_000_000, 1000)]
        return flat(
            LinearSVC(C=0.1, class_weight="balanced")
            .fit(x[rows], np.arange(len(rows)) < 10)
            .coef_[0]
        )

    yield Row(
        "a round of feedback, 1M x 768",
        lambda: index.search(index.refine(concepts[0], marks[:10], marks[10:]), 100),
        "faiss + scikit-learn",
        feedback,
    )
    yield from _page(index, marks)
    command = [
        sys.executable,
        "-m",
        "brgpu",
        "search",
        work / "million",
        "--right",
        "0",
        "--device",
        str(device),
    ]
    yield Row(
        "`brgpu search`, 1M x 768, from a cold start",
        lambda: subprocess.run(command, check=True, capture_output=True),
        "`import torch`",
        lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True),
    )


def scale(device, work):
    """Not run by default: it writes 17 GB."""
    index = None
    spent = 0.0
    for batch in embeddings(10_000_000):
        start = time.perf_counter()
        if index is None:
            index = brgpu.Index.from_vectors(batch, work / "scale", device=device)
        else:
            index.add(batch)
        spent += time.perf_counter() - start
        if len(index) in (10**5, 10**6, 10**7):
            concepts = _concepts(index, 6)
            disk = sum(path.stat().st_size for path in index.path.iterdir()) / len(index)
            facts = f"built in {spent:.0f} s; {disk:.0f} bytes an item on disk; "
            facts += f"{resident('RssAnon') / 1e6:.0f} MB of the process's own memory"
            queries = cycle(concepts)
            yield Row(
                f"search, {len(index):,} x 768",
                lambda i=index, q=queries: i.search(next(q), 100),
                "`exact=True`",
                lambda i=index, c=concepts: i.search(c[0], 100, exact=True),
                lambda *_, i=index, c=concepts, f=facts: f"{_recall(i, c)}; {f}",
            )
