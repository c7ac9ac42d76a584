"""The coarse stage on faiss.

faiss builds its look-up tables from a query and centroids. With unit vectors for centroids, the
query is the table, so faiss needs nothing of our quantisers but their codes.
"""

import logging
import math
import os
import sys
import threading
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from brgpu.retrieval.search.quantisers import COARSE_BYTES, byte_tables
from brgpu.retrieval.store.shards import Column
from brgpu.retrieval.store.vectors import scan_codes

_GPU_K = 2048  # the most results that faiss's GPU index gives for a query

log = logging.getLogger("brgpu")


def _after_fork() -> None:
    """faiss has an OpenMP of its own, whose threads a forked child would wait for in vain."""
    if faiss := sys.modules.get("faiss"):
        faiss.omp_set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Scanner(Protocol):
    """Finds the rows with the best coarse scores."""

    def best(self, tables: Tensor, count: int) -> Tensor | None:
        """(192, 16) tables -> about the best `count` rows, in order; None if that is too deep."""


class FastScan:
    """faiss's scan of 4-bit codes in the CPU's registers."""

    def __init__(self, faiss: Any, codes: Column) -> None:
        parts = 2 * COARSE_BYTES
        plain = faiss.IndexPQ(16 * parts, parts, 4, faiss.METRIC_INNER_PRODUCT)
        faiss.copy_array_to_vector(
            np.tile(np.eye(16, dtype=np.float32).ravel(), parts), plain.pq.centroids
        )
        plain.is_trained = True
        plain.ntotal = len(codes)
        plain.codes.resize(len(codes) * COARSE_BYTES)
        rows = faiss.rev_swig_ptr(plain.codes.data(), plain.codes.size())
        first = 0
        for block in codes.blocks():
            rows[first : first + block.numel()] = block.numpy().ravel()
            first += block.numel()
        self._index = faiss.IndexPQFastScan(plain)
        self._index.orig_codes = None

    def best(self, tables: Tensor, count: int) -> Tensor:
        rows = torch.from_numpy(self._index.search(_query(tables), count)[1][0])
        return rows[rows >= 0].to(tables.device)


class InvertedLists:
    """An exhaustive scan on faiss's `IndexIVFPQ`, the only PQ index that it has for the GPU.

    Rows are dealt round the lists, so that each holds a like share of any query's best. Every list
    is searched as a query of its own, which gives each a thread block, and lifts the limit on k.
    """

    def __init__(self, faiss: Any, codes: Column, device: torch.device) -> None:
        self._rows = len(codes)
        dim = 32 * COARSE_BYTES
        self._lists = lists = max(
            min(math.ceil(len(codes) / _GPU_K), 512), math.ceil(len(codes) / 2**15)
        )
        self._centres = faiss.IndexFlatIP(dim)
        self._centres.add(np.zeros((lists, dim), np.float32))
        index = faiss.IndexIVFPQ(
            self._centres, dim, lists, COARSE_BYTES, 8, faiss.METRIC_INNER_PRODUCT
        )
        unit = np.eye(16, dtype=np.float32)
        byte = np.arange(256)
        centroids = np.hstack([unit[byte % 16], unit[byte // 16]])
        faiss.copy_array_to_vector(np.tile(centroids.ravel(), COARSE_BYTES), index.pq.centroids)
        first = 0
        for block in codes.blocks(2048 * lists):
            for i in range(min(lists, len(block))):
                ids = np.arange(first + i, first + len(block), lists)
                members = block[i::lists].contiguous().numpy()
                index.invlists.add_entries(
                    i, len(ids), faiss.swig_ptr(ids), faiss.swig_ptr(members)
                )
            first += len(block)
        index.is_trained = True
        index.ntotal = len(codes)
        index.nprobe = 1
        if device.type == "cuda":
            self._resources = faiss.StandardGpuResources()
            options = faiss.GpuClonerOptions()
            self._resources.setTempMemory(2**28)
            options.useFloat16 = True
            index = faiss.index_cpu_to_gpu(self._resources, device.index, index, options)
        self._index = index
        self._lock = threading.Lock()

    def best(self, tables: Tensor, count: int) -> Tensor | None:
        each = min(2 * count // self._lists + 64, math.ceil(self._rows / self._lists))
        if each > _GPU_K:
            return None
        queries = np.repeat(_query(tables), self._lists, 0)
        lists = np.arange(self._lists)[:, None]
        with self._lock:  # a GPU index is not for several threads
            scores, rows = self._index.search_preassigned(
                queries, each, lists, np.zeros(lists.shape, np.float32)
            )
        scores, rows = (torch.from_numpy(v[rows >= 0]).to(tables.device) for v in (scores, rows))
        result: Tensor = rows[scores.topk(min(count, len(rows))).indices]
        return result


def _query(tables: Tensor) -> np.ndarray[Any, Any]:
    """Entries near 1, for float16 and 8-bit tables."""
    return (tables / tables.abs().max().clamp(min=1e-30)).view(1, -1).cpu().numpy()


def make_scanner(codes: Column, device: torch.device) -> Scanner | None:
    """faiss on this device, if it is installed for it and agrees with our own kernel."""
    if sys.platform != "linux":
        # On macOS and Windows, faiss and torch each bring a copy of LLVM's OpenMP, which aborts
        # the process when it meets another. So faiss is not even imported there.
        return None
    try:
        import faiss
    except ImportError:
        return None
    if device.type == "cpu":
        return FastScan(faiss, codes)
    if not faiss.get_num_gpus():
        return None
    tables = torch.randn(2 * COARSE_BYTES, 16, generator=torch.Generator().manual_seed(0)).to(
        device
    )
    scores = scan_codes(codes, byte_tables(tables), torch.arange(len(codes), device=device))
    try:
        scanner = InvertedLists(faiss, codes, device)
        found = scanner.best(tables, 10)
        if found is not None and torch.allclose(
            scores[found], scores.topk(len(found)).values, atol=0.5
        ):
            return scanner
        reason = "its results differ from the kernel's"
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
    log.warning("Not using faiss on %s: %s.", device, reason)
    return None
