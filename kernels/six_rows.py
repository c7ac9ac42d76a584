"""The innermost step of the CPU's 8-bit and 16-bit matrix products: one 6 x 64 tile."""

import numpy as np
from numba import intp, njit, uint64

from brgpu.kernels.runtime import Array
from brgpu.kernels.simd import dot_packed, full, load, store


@njit(inline="always")
def six_rows(
    zero: np.int32 | np.float32, rows: Array, row: int, start: int, stop: int, panel: Array,
    out: Array,
) -> None:  # fmt: skip
    """Set out = rows[row : row + 6, start:stop] @ panel[start:stop]. It needs `NARROW_PRODUCTS`.

    The tile has this size because its sums then fill 24 of the 32 registers of AVX-512.

    Args:
        zero: A zero of the result's type. With an int32, each entry of `rows` and `panel` packs
            four bytes, unsigned in `rows`. With a float32, each packs two bfloat16s.
        rows, panel: (N, K) and (K, 64) int32.
        row, start, stop: The first row, and the part of K to sum over.
        out: (6, 64), or the start of a longer array.
    """
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = full(zero, 64)
    row0 = rows[row]
    row1 = rows[row + 1]
    row2 = rows[row + 2]
    row3 = rows[row + 3]
    row4 = rows[row + 4]
    row5 = rows[row + 5]
    for k in range(uint64(start), uint64(stop)):  # unsigned, so that no index is tested for < 0
        line = load(panel, intp(k) * 64, 64)
        sum0 = dot_packed(sum0, row0[k], line)
        sum1 = dot_packed(sum1, row1[k], line)
        sum2 = dot_packed(sum2, row2[k], line)
        sum3 = dot_packed(sum3, row3[k], line)
        sum4 = dot_packed(sum4, row4[k], line)
        sum5 = dot_packed(sum5, row5[k], line)
    store(out, 0, sum0)
    store(out, 64, sum1)
    store(out, 128, sum2)
    store(out, 192, sum3)
    store(out, 256, sum4)
    store(out, 320, sum5)
