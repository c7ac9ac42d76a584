"""Indexing and search with regions."""

import os
import shutil
from dataclasses import replace
from itertools import cycle

import numpy as np
import torch
import torch.nn.functional as F

import brgpu
from benchmarks.harness import Row
from benchmarks.inputs import photos
from brgpu.kernels.region_scan import pack_regions
from brgpu.retrieval.ingest.codes import update_codes
from brgpu.retrieval.store import folder as store
from brgpu.retrieval.store.records import Picture, Record

WORDS = (
    "bicycle bird boat bottle bus car cat chair cow dog horse lamp sheep sofa train window"
).split()


def collages(real, count, path):
    """An index of `count` pictures that are each made of four of a real index's, with noise.

    A collage has a quarter of each one's regions, and the mean of their vectors. So its vector says
    less about its regions than a photo's does. It has no file.
    """
    snapshot = real.snapshot()
    rows = snapshot.cascade.visible()
    vectors = snapshot.store.vectors.read(rows).cpu()
    codes = snapshot.regions.codes(rows).cpu().contiguous()
    each = snapshot.regions.count
    generator = torch.Generator().manual_seed(0)
    store.create(path, vectors.shape[1], real.encoder, detail=real.detail)
    with store.writing(path) as writer:
        for first in range(0, count, 4096):
            ids = range(first, min(count, first + 4096))
            parts = torch.randint(len(rows), (len(ids), 4), generator=generator)
            noise = 0.005 * torch.randn(len(ids), vectors.shape[1], generator=generator)
            writer.vectors.append(F.normalize(vectors[parts].mean(1) + noise, dim=1))
            regions = codes[parts.repeat(1, each // 4), torch.arange(each)]
            # An eighth of each vector's bytes come from other regions, so that no two are the same.
            swapped = slice(first // 4096 % 8, 208, 8)
            regions[:, :, swapped] = regions[:, :, swapped].roll(1, 0)
            writer.regions.column.append(pack_regions(regions))
            keys = [item.to_bytes(16, "big") for item in ids]
            writer.catalogue.put(
                Record(item, 1, b"%d.jpg" % item, key=key)
                for item, key in zip(ids, keys, strict=True)
            )
            writer.catalogue.put_pictures(Picture(item, width=640, height=480) for item in ids)
        writer.commit()
        update_codes(writer, real.device)
    return brgpu.Index.open(path, device=real.device)


def _require_weights():
    if os.environ.get("BRGPU_BENCH_RANDOM"):
        raise ImportError("regions need SigLIP 2's own weights")


def details(device, work):
    _require_weights()
    encoder = brgpu.Index.build(photos(work, 1), work / "first", device=device).encoder
    for size, count in (((500, 375), 512 if device.type == "cuda" else 32), ((4000, 3000), 8)):
        paths = photos(work, count, size)

        def build(detail, paths=paths):
            shutil.rmtree(work / "index", ignore_errors=True)
            brgpu.Index.build(paths, work / "index", encoder=encoder, detail=detail, device=device)

        for detail in ("normal", "high"):
            yield Row(
                f"indexing {count} JPEGs of {size[0]} x {size[1]}, detail {detail}",
                lambda detail=detail, build=build: build(detail),
                "detail low",
                lambda build=build: build("low"),
                amount=(count, "images"),
            )


def regions(device, work):
    """Not run by default: it writes 9 GB."""
    _require_weights()
    real = brgpu.Index.build(photos(work, 700), work / "real", device=device)
    yield from searches(collages(real, 1_000_000, work / "million"))


def searches(index):
    """A copy of a concept has no probabilities yet, so each search works them out."""
    concepts = [index.learn(word) for word in WORDS]
    held = []

    def flat(concept):
        import faiss

        if not held:
            held.append(faiss.IndexFlatIP(768))
            for rows in torch.arange(len(index)).split(50_000):
                held[0].add(index.snapshot().store.vectors.read(rows).numpy())
        return held[0].search(concept.weights.cpu().numpy()[None], 100)[1]

    def recall(objects):
        pairs = (
            [set(index.search(c, 100, objects=objects, exact=exact)) for exact in (False, True)]
            for c in concepts
        )
        return f"recall {np.mean([len(ours & best) for ours, best in pairs]) / 100:.3f}"

    theirs = cycle(concepts)
    for objects in (False, True):
        yield Row(
            f"top 100 {'objects' if objects else 'pictures'} of 1M with 32 regions, "
            f"{len(concepts)} queries",
            lambda objects=objects: [
                index.search(replace(c), 100, objects=objects) for c in concepts
            ],
            "faiss IndexFlatIP, on one vector a picture",
            lambda: [flat(next(theirs)) for _ in concepts],
            lambda *_, objects=objects: recall(objects),
        )
    yield Row(
        "all 32M regions, `exact=True`",
        lambda: index.search(concepts[0], 100, objects=True, exact=True),
        bound=(7.172, "memory"),
    )
