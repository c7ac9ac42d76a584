"""Softmax attention. torch's own reaches a fifth of what an AMD CPU can do in bfloat16."""

import math

import numba
import numpy as np
import torch.nn.functional as F
from torch import Tensor

from brgpu.kernels.runtime import Array, cpu_function, cpu_kernel
from brgpu.kernels.simd import NARROW_PRODUCTS, exp2, full, load, pack_bfloat16, store, where_less
from brgpu.kernels.six_rows import six_rows

_HEAD = 64  # numbers in a head, in every SigLIP and DINOv2 but the largest SigLIP


@cpu_kernel
def _pack(qkv: Array, keys: Array, values: Array) -> None:
    """Write each head's `keys` and `values` as the pairs of bfloat16s that `six_rows` takes.

    A key's entry d is paired with its entry d + 32. The values are transposed, and each token is
    paired with the next.
    """
    _, tokens, _, heads, _ = qkv.shape
    for job in numba.prange(len(keys)):
        image = qkv[job // heads]
        pairs = np.empty(_HEAD, np.int32)
        for t in range(tokens):
            at = ((3 * t + 1) * heads + job % heads) * _HEAD
            store(keys[job, t], 0, pack_bfloat16(load(image, at, 32), load(image, at + 32, 32)))
        keys[job, tokens:] = 0
        values[job] = 0
        for t in range(0, tokens, 2):
            at = ((3 * t + 2) * heads + job % heads) * _HEAD
            after = at + 3 * heads * _HEAD if t + 1 < tokens else at
            store(pairs, 0, pack_bfloat16(load(image, at, _HEAD), load(image, after, _HEAD)))
            for d in range(_HEAD):
                values[job, d, t // 2] = pairs[d]


@cpu_function
def _attend(queries: Array, keys: Array, values: Array, tokens: int, out: Array) -> None:
    """Write one head's results for 64 queries to the columns of `out`, which is (66, 64).

    Each query has a lane, so that the softmax needs no sum across lanes.
    """
    logits = np.empty((len(keys), 64), np.float32)
    highest = full(np.float32(-np.inf), 64)
    for t in range(0, tokens, 6):
        six_rows(np.float32(0), keys, t, 0, _HEAD // 2, queries, logits[t:])
        for i in range(t, min(t + 6, tokens)):
            logit = load(logits, i * 64, 64)
            highest = where_less(highest, logit, logit, highest)
    logits[tokens : tokens + 1] = -np.inf  # the partner of an odd last token
    weights = logits.view(np.int32)  # they overwrite logits that have been read
    total = full(np.float32(0), 64)
    for t in range(0, tokens, 2):
        even = exp2(load(logits, t * 64, 64) - highest)
        odd = exp2(load(logits, t * 64 + 64, 64) - highest)
        total = total + even + odd
        store(weights, t * 32, pack_bfloat16(even, odd))
    for d in range(0, _HEAD, 6):
        six_rows(np.float32(0), values, d, 0, (tokens + 1) // 2, weights, out[d:])
    for d in range(_HEAD):
        store(out, d * 64, load(out, d * 64, 64) / total)


@cpu_kernel
def _apply(qkv: Array, keys: Array, values: Array, out: Array) -> None:
    """Fill `out`. A job is a tile of 64 queries, in one head of one image."""
    _, tokens, _, heads, _ = qkv.shape
    tiles = (tokens + 63) // 64
    scale = np.float32(math.log2(math.e) / math.sqrt(_HEAD))  # the softmax is in base 2
    for job in numba.prange(len(keys) * tiles):
        image_head = job // tiles
        image = image_head // heads
        head = image_head % heads
        first = job % tiles * 64
        count = min(64, tokens - first)
        queries = np.zeros((_HEAD // 2, 64), np.int32)
        pairs = np.empty(_HEAD // 2, np.int32)
        for i in range(count):
            query = qkv[image, first + i, 0, head]
            store(pairs, 0, pack_bfloat16(load(query, 0, 32) * scale, load(query, 32, 32) * scale))
            for d in range(_HEAD // 2):
                queries[d, i] = pairs[d]
        result = np.empty((_HEAD + 2, 64), np.float32)
        _attend(queries, keys[image_head], values[image_head], tokens, result)
        for i in range(count):
            row = out[image, first + i, head]
            for d in range(_HEAD):
                row[d] = result[d, i]


def attention(qkv: Tensor) -> Tensor:
    """Return softmax(q k / sqrt(D)) v, for every head.

    Args:
        qkv: (B, N, 3, heads, D) queries, keys and values of N tokens; float32 on the CPU.

    Returns:
        (B, N, heads * D), of the type of `qkv`.
    """
    batch, tokens, _, heads, depth = qkv.shape
    if not (qkv.is_cpu and NARROW_PRODUCTS and depth == _HEAD):
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    qkv = qkv.contiguous()
    out = qkv.new_empty(batch, tokens, heads, depth)
    # Both have spare rows, since `six_rows` always reads six.
    keys = np.empty((batch * heads, tokens + 6, _HEAD // 2), np.int32)
    values = np.empty((batch * heads, _HEAD + 2, (tokens + 1) // 2), np.int32)
    _pack(qkv, keys, values)
    _apply(qkv, keys, values, out)
    return out.flatten(2)
