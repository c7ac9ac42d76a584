"""What this machine can do at best, to compare a job's rate with."""

from functools import cache

import numba
import numpy as np
import torch

from benchmarks.harness import Row, measure
from brgpu.kernels.runtime import cpu_kernel
from brgpu.kernels.simd import NARROW_PRODUCTS
from brgpu.kernels.six_rows import six_rows


@cpu_kernel
def _spin(repeats, out):
    """Byte products that never leave the L1 cache."""
    for thread in numba.prange(len(out)):
        rows = np.ones((6, 96), np.int32)
        panel = np.ones((96, 64), np.int32)
        for i in range(repeats):
            rows[0, 0] = i
            six_rows(np.int32(0), rows, 0, 0, 96, panel, out[thread, i % 2])


def _probes(device):
    """By kind: work, and its amount in 10^9 bytes or operations."""
    side = 8192 if device.type == "cuda" else 2048
    long = torch.ones(2**28, device=device)
    half = torch.ones(side, side, dtype=torch.bfloat16, device=device)
    small = half.to(torch.int8)
    amount = 2 * side**3 / 1e9
    probes = {
        "memory": (long.sum, long.nbytes / 1e9),
        "bfloat16": (lambda: half @ half.T, amount),
        "int8": (lambda: torch._int_mm(small, small.T), amount),
    }
    if device.type == "cpu" and NARROW_PRODUCTS:
        out = np.empty((torch.get_num_threads(), 2, 6, 64), np.int32)
        probes["int8"] = lambda: _spin(50_000, out), len(out) * 50_000 * 6 * 96 * 64 * 8 / 1e9
    return probes


@cache
def peak(kind, device):
    """10^9 bytes or operations a second."""
    work, amount = _probes(device)[kind]
    return amount / min(measure(work, device, 0.2)[0]["s"] for _ in range(3))


def limits(device, work):
    for kind, (probe, amount) in _probes(device).items():
        yield Row(f"limit: {kind}", probe, amount=(amount, "GB" if kind == "memory" else "G ops"))
