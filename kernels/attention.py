"""Softmax attention. torch's own reaches a fifth of what an AMD CPU can do in bfloat16."""

import math
from typing import Any

import numba
import numpy as np
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.runtime import cpu_function, cpu_kernel
from brgpu.kernels.simd import (
    NARROW_PRODUCTS,
    exp2,
    full,
    load,
    pair_halves,
    six_rows,
    store,
    where_less,
)

_HEAD = 64  # numbers in a head, in every SigLIP and DINOv2 but the largest SigLIP


@cpu_kernel
def _pack(qkv: Any, keys: Any, values: Any) -> None:
    """Pairs of bfloat16s: along a key's numbers, and for values, of two tokens, transposed."""
    _, tokens, _, heads, _ = qkv.shape
    for job in numba.prange(len(keys)):
        own, pairs = qkv[job // heads], np.empty(_HEAD, np.int32)
        for t in range(tokens):
            at = ((3 * t + 1) * heads + job % heads) * _HEAD
            store(keys[job, t], 0, pair_halves(load(own, at, 32), load(own, at + 32, 32)))
        keys[job, tokens:], values[job] = 0, 0
        for t in range(0, tokens, 2):
            at = ((3 * t + 2) * heads + job % heads) * _HEAD
            after = at + 3 * heads * _HEAD if t + 1 < tokens else at
            store(pairs, 0, pair_halves(load(own, at, _HEAD), load(own, after, _HEAD)))
            for d in range(_HEAD):
                values[job, d, t // 2] = pairs[d]


@cpu_function
def _attend(queries: Any, keys: Any, values: Any, tokens: int, out: Any) -> None:
    """One query a lane, so that the softmax needs no sum across lanes. `out` is (66, 64)."""
    logits = np.empty((len(keys), 64), np.float32)
    most = full(np.float32(-np.inf), 64)
    for t in range(0, tokens, 6):
        six_rows(np.float32(0), keys, t, 0, _HEAD // 2, queries, logits[t:])
        for i in range(t, min(t + 6, tokens)):
            v = load(logits, i * 64, 64)
            most = where_less(most, v, v, most)
    logits[tokens : tokens + 1] = -np.inf
    weights, total = logits.view(np.int32), full(np.float32(0), 64)
    for t in range(0, tokens, 2):
        a, b = exp2(load(logits, t * 64, 64) - most), exp2(load(logits, t * 64 + 64, 64) - most)
        total = total + a + b
        store(weights, t * 32, pair_halves(a, b))
    for d in range(0, _HEAD, 6):
        six_rows(np.float32(0), values, d, 0, (tokens + 1) // 2, weights, out[d:])
    for d in range(_HEAD):
        store(out, d * 64, load(out, d * 64, 64) / total)


@cpu_kernel
def _apply(qkv: Any, keys: Any, values: Any, out: Any) -> None:
    _, tokens, _, heads, _ = qkv.shape
    tiles, scale = (tokens + 63) // 64, np.float32(math.log2(math.e) / math.sqrt(_HEAD))
    for job in numba.prange(len(keys) * tiles):
        which, first = job // tiles, job % tiles * 64
        image, head, count = which // heads, which % heads, min(64, tokens - first)
        queries, pairs = np.zeros((_HEAD // 2, 64), np.int32), np.empty(_HEAD // 2, np.int32)
        for i in range(count):
            q = qkv[image, first + i, 0, head]
            store(pairs, 0, pair_halves(load(q, 0, 32) * scale, load(q, 32, 32) * scale))
            for d in range(_HEAD // 2):
                queries[d, i] = pairs[d]
        result = np.empty((_HEAD + 2, 64), np.float32)
        _attend(queries, keys[which], values[which], tokens, result)
        for i in range(count):
            row = out[image, first + i, head]
            for d in range(_HEAD):
                row[d] = result[d, i]


def attention(qkv: Tensor) -> Tensor:
    """softmax(q k / sqrt(D)) v: (B, N, 3, heads, D) -> (B, N, heads * D); float32 on the CPU."""
    batch, tokens, _, heads, depth = qkv.shape
    if not (qkv.is_cpu and NARROW_PRODUCTS and depth == _HEAD):
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    qkv, out = qkv.contiguous(), qkv.new_empty(batch, tokens, heads, depth)
    keys = np.empty((batch * heads, tokens + 6, _HEAD // 2), np.int32)
    values = np.empty((batch * heads, _HEAD + 2, (tokens + 1) // 2), np.int32)
    _pack(qkv, keys, values)
    _apply(qkv, keys, values, out)
    return out.flatten(2)
