"""Each op against plain float64 arithmetic. test_triton.py also runs these in the interpreter."""

from functools import partial

import numpy as np
import pytest
import torch

import brgpu
from brgpu.kernels import box_histograms as boxes
from brgpu.kernels.blur import blur
from brgpu.kernels.chi2 import chi2_distance, chi2_pack, chi2_score
from brgpu.kernels.cluster_sums import cluster_sums
from brgpu.kernels.inner import inner, symmetric
from brgpu.kernels.mixture_sums import mixture_sums
from brgpu.kernels.nearest_word import nearest_word
from brgpu.kernels.pq_assign import pq_assign
from brgpu.kernels.pq_scan import pq_scan
from brgpu.kernels.region_scan import pack_regions, region_scan
from brgpu.kernels.row_dot import pack_rows, row_dot, unpack_rows
from brgpu.kernels.runtime import INTERPRETING
from brgpu.kernels.sift_pool import sift_pool


def close(result, expected, tolerance):
    np.testing.assert_allclose(
        result.cpu().double().numpy(), np.asarray(expected), rtol=0, atol=tolerance
    )


def plain_chi2(x, z):
    x, z = x.double().numpy(), z.double().numpy()
    return np.array([[((a - b)[a + b > 0] ** 2 / (a + b)[a + b > 0]).sum() for b in z] for a in x])


@pytest.mark.parametrize(("n", "m", "k"), [(1, 1, 1), (3, 65, 131), (65, 270, 6), (513, 2, 5)])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e9])
def test_chi2_distance(device, n, m, k, scale):
    x, z = (scale * torch.rand(k, rows).T * (torch.rand(rows, k) < 0.6) for rows in (n, m))
    close(chi2_distance(x.to(device), z.to(device)), plain_chi2(x, z), 3e-6 * scale * k)


def test_chi2_by_hand_and_at_the_edges(device):
    x, z = (
        torch.tensor([[1.0, 3, 0], [0, 0, 0]], device=device),
        torch.tensor([[3.0, 1, 0]], device=device),
    )
    close(brgpu.chi2_kernel(x, z, 0.5), np.exp([[-1], [-2]]), 1e-6)
    close(brgpu.chi2_kernel(x, 0 * z, 0.5), np.exp([[-2], [0]]), 1e-6)
    close(brgpu.chi2_kernel(x.double(), z.long(), 0.5), np.exp([[-1], [-2]]), 1e-6)
    assert brgpu.chi2_kernel(x[:0], z, 1).shape == (0, 1)
    for bad in (-x, x * torch.nan, x[:, :2]):
        with pytest.raises(ValueError, match=r"non-negative|Need"):
            brgpu.chi2_kernel(bad, z, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chi2_score(device, dtype):
    x, z, weights = torch.rand(5, 140), torch.rand(70, 140).to(dtype), torch.randn(70)
    result = chi2_score(x.to(device), chi2_pack(z.to(device)), weights.to(device), 0.05)
    close(result, np.exp(-0.05 * plain_chi2(x, z)) @ weights.double().numpy(), 1e-4)


@pytest.mark.parametrize(("n", "k", "d"), [(1, 1, 128), (130, 67, 128), (70, 9, 384)])
def test_nearest_word(device, n, k, d):
    x, words = (torch.randint(0, 128, (rows, d), dtype=torch.int8) for rows in (n, k))
    words[-1] = words[0]  # a tie, which the first wins
    expected = [np.argmin(((words.double() - row) ** 2).sum(1).numpy()) for row in x.double()]
    assert nearest_word(x.to(device), words.to(device)).tolist() == expected
    assert nearest_word(x[:0].to(device), words.to(device)).shape == (0,)


@pytest.mark.skipif(INTERPRETING, reason="the CUDA path ignores the lists")
def test_nearest_word_keeps_to_the_list_of_its_centre():
    x, words, centres = (torch.randint(0, 128, (n, 128), dtype=torch.int8) for n in (200, 50, 3))
    lists = torch.arange(48).view(3, 16)
    own = lists[torch.cdist(x.double(), centres.double()).argmin(1)]
    nearest = torch.cdist(x.double(), words.double()).gather(1, own).argmin(1, keepdim=True)
    assert torch.equal(nearest_word(x, words, centres, lists).long(), own.gather(1, nearest)[:, 0])


@pytest.mark.parametrize(("n", "m"), [(1, 1), (131, 33), (7, 300), (2100, 3)])
def test_pq_scan(device, n, m):
    codes, tables = torch.randint(0, 256, (n, m), dtype=torch.uint8), torch.randn(m, 256)
    expected = np.array(
        [sum(float(tables[j, code]) for j, code in enumerate(row)) for row in codes.tolist()]
    )
    rows = torch.randint(n, (5,))
    close(pq_scan(codes.to(device), tables.to(device)), expected, 1e-4)
    close(
        pq_scan(codes.to(device), tables.to(device), rows.to(device)), expected[rows.numpy()], 1e-4
    )


@pytest.mark.parametrize(("count", "lines"), [(32, 5), (32, 224), (64, 17)])
def test_region_scan_and_its_checksum(device, count, lines):
    codes = torch.randint(0, 256, (5, count, lines), dtype=torch.uint8)
    tables = torch.randn(2 * lines, 16)
    rows = torch.tensor([4, 0, 3, 3, 1])
    table = tables.tolist()
    expected = [
        [
            sum(
                table[2 * m][code % 16] + table[2 * m + 1][code // 16] for m, code in enumerate(one)
            )
            for one in codes[row].tolist()
        ]
        for row in rows
    ]
    packed = pack_regions(codes.to(device))
    close(region_scan(packed, tables.to(device), rows.to(device)), expected, 1e-4)
    assert region_scan(packed, tables.to(device), rows[:0].to(device)).shape == (0, count)
    scan = partial(region_scan, packed, tables.to(device), rows.to(device))
    close(scan(best=True)[:, 0], np.max(expected, 1), 1e-4)
    some = [4, 0, 3]
    parts = (tables[2 * m][(codes[rows, :, m] % 16).long()] for m in some)
    parts = sum(parts) + sum(tables[2 * m + 1][(codes[rows, :, m] // 16).long()] for m in some)
    close(scan(lines=torch.tensor(some)), parts, 1e-4)
    packed[3, -5] ^= 16
    packed[0] = 0
    for best in (False, True):
        assert scan(best=best).isnan().all(1).tolist() == [False, True, True, True, False]


@pytest.mark.parametrize(("n", "m", "k", "d"), [(1, 1, 1, 1), (65, 17, 16, 8), (33, 2, 255, 3)])
def test_pq_assign(device, n, m, k, d):
    x, centroids = torch.randn(n, m, d), torch.randn(m, k, d)
    expected = [
        [int((centroids[j].double() - row[j]).norm(dim=1).argmin()) for j in range(m)] for row in x
    ]
    assert pq_assign(x.to(device), centroids.to(device)).tolist() == expected


@pytest.mark.parametrize(("dim", "scale"), [(1, 1.0), (259, 1e-20), (770, 1e9)])
def test_row_dot_and_its_checksum(device, dim, scale):
    x, weights, rows = (
        scale * torch.randn(11, dim),
        torch.randn(dim),
        torch.tensor([10, 3, 0, 3, 7, 1, 2, 4, 5]),
    )
    x[4] = 0
    packed, numbers = pack_rows(x.to(device), 100), torch.arange(100, 111, device=device)
    close(unpack_rows(packed, numbers, dim), x, 1e-4 * scale)
    close(
        row_dot(packed, weights.to(device), rows.to(device), 100),
        x[rows].double() @ weights.double(),
        2e-4 * scale * dim**0.5,
    )
    packed[3, 0] ^= 1
    packed[7] = 0
    broken = (rows == 3) | (rows == 7)
    assert torch.equal(
        row_dot(packed, weights.to(device), rows.to(device), 100).isnan().cpu(), broken
    )
    assert unpack_rows(packed, numbers, dim)[:, 0].isnan().nonzero().tolist() == [[3], [7]]


def test_cluster_sums(device):
    x, nearest = torch.randn(30, 9, 3), torch.randint(4, (30, 9), dtype=torch.uint8)
    expected = np.zeros((9, 5, 4))
    for n, m in np.ndindex(30, 9):
        expected[m, nearest[n, m]] += [*x[n, m], 1]
    close(cluster_sums(x.to(device), nearest.to(device), 5), expected, 1e-5)


def plain_filter(plane, taps):
    padded = np.pad(plane, len(taps) // 2, mode="edge")
    rows = np.stack([np.convolve(row, taps, "valid") for row in padded])
    return np.stack([np.convolve(column, taps, "valid") for column in rows.T], 1)


def test_blur(device):
    image, taps = torch.rand(2, 1, 3, 17), torch.tensor([1.0, 2, 3, 5, 3, 2, 1])
    close(
        blur(image.to(device), taps.to(device))[1, 0],
        plain_filter(image[1, 0].double().numpy(), taps.numpy()),
        1e-3,
    )


@pytest.mark.parametrize(("size", "step", "offset"), [(4, 2, 3), (3, 2, 0), (6, 4, 1)])
@pytest.mark.parametrize("root", [False, True])
def test_sift_pool(device, size, step, offset, root):
    maps = torch.rand(2, 2, 8, 26, 29) ** 8
    maps[1, 1] *= 1e-4  # too little contrast
    t = np.arange(1 - size, size)
    w = [np.exp(-((t - size * (i - 1.5)) ** 2) / (2 * (1.5 * size) ** 2)).mean() for i in range(4)]
    ys, xs = (range(offset, n - 3 * size, step) for n in (26, 29))
    expected = np.zeros((2, len(ys), len(xs), 2, 128))
    for b, c in np.ndindex(2, 2):
        pooled = [plain_filter(plane, 1 - abs(t) / size) for plane in maps[b, c].double().numpy()]
        for row, column in np.ndindex(len(ys), len(xs)):
            d = np.array(
                [
                    w[i] * w[j] * pooled[a][ys[row] + i * size, xs[column] + j * size]
                    for i, j, a in np.ndindex(4, 4, 8)
                ]
            )
            if d.sum() / (3 * size + 1) ** 2 >= 0.005:
                d = np.minimum(d / np.linalg.norm(d), 0.2)
                expected[b, row, column, c] = (
                    np.sqrt(d / d.sum()) if root else d / np.linalg.norm(d)
                )
    expected = expected.reshape(*expected.shape[:3], -1)
    assert expected[1, ..., :128].all() and not expected[1, ..., 128:].any()
    close(sift_pool(maps.to(device), size, step, offset, root=root), expected, 1e-5)
    close(
        sift_pool(maps.to(device), size, step, offset, root=root, int8=True), 254 * expected, 0.501
    )


@pytest.mark.parametrize("mode", [boxes.COUNTS, boxes.SATURATED, boxes.DENSITY, boxes.ROOT])
def test_box_histograms(device, mode):
    maps = [
        torch.randint(5, (2, 6, 9), dtype=torch.int16),
        torch.zeros(3, 120, 120, dtype=torch.int16),
    ]
    lines = torch.tensor([[[1, 4, 9], [0, 2, 6]], [[0, 0, 120], [0, 119, 120]]], dtype=torch.int32)
    regions, weights = (
        torch.tensor([[0, 0, 2, 2], [1, 0, 2, 1], [0, 1, 1, 2]], dtype=torch.int32),
        torch.tensor([1.0, 2, 7]),
    )
    expected = []
    for grid, (xs, ys) in zip(maps, lines.tolist(), strict=True):
        for (left, top, right, low), w in zip(regions.tolist(), weights.tolist(), strict=True):
            part = grid[:, ys[top] : ys[low], xs[left] : xs[right]]
            c, area = np.bincount(part.flatten(), minlength=5), max(1, part[0].numel())
            expected += [*(w * c, c / (c + w), w * c / area, np.sqrt(w * c / area))[mode]]
        expected.append(1)
    tables = boxes.integral_histograms([grid.to(device) for grid in maps], 5)
    result = boxes.box_histograms(
        *tables,
        *(v.to(device) for v in (lines, regions, weights)),
        mode,
        torch.ones(2, 1, device=device),
    )
    close(result.flatten(), expected, 1e-5)


@pytest.mark.parametrize(("n", "k"), [(0, 2), (1, 1), (150, 7)])
def test_mixture_sums(device, n, k):
    x, basis = (
        torch.randint(0, 128, (n, 128), dtype=torch.int8),
        torch.randint(-127, 128, (8, 128), dtype=torch.int8),
    )
    scale, shift, planes, offsets = (
        torch.rand(8) / 5e4,
        torch.randn(8),
        torch.randn(k, 16),
        torch.randn(k),
    )
    expected = np.zeros((k, 17))
    for row in x.double():
        z = basis.double() @ row * scale + shift
        q = (planes.double() @ torch.cat([z, z * z]) + offsets).softmax(0)
        expected += np.outer(q, [*z, *z * z, 1])
    close(
        mixture_sums(*(v.to(device) for v in (x, basis, scale, shift, planes, offsets))),
        expected,
        5e-3,
    )


@pytest.mark.parametrize("n", [3, 800])
def test_inner(device, n):
    a, b = torch.randn(1000, n).T, torch.randn(n + 1, 1000)
    close(inner(a.to(device), b.to(device)), a.double() @ b.double().T, 1e-3)
    close(symmetric(inner, b.to(device)), b.double() @ b.double().T, 1e-3)


def test_ops_declare_their_schemas_and_shapes(device):
    x, codes = (
        torch.rand(3, 8, device=device),
        torch.randint(0, 100, (3, 128), dtype=torch.uint8, device=device),
    )
    rows, ops = torch.arange(2, device=device), torch.ops.brgpu
    for op, args in (
        (ops.chi2, (x, *chi2_pack(x), None, 0.0)),
        (ops.chi2, (x, *chi2_pack(x), x[:, 0].clone(), 1.0)),
        (ops.pq_scan, (codes, torch.rand(128, 256, device=device), rows)),
        (ops.nearest_word, (codes.char(), codes.char(), None, None)),
        (ops.row_dot, (pack_rows(x, 0), x[0], rows, 0)),
        (ops.sift_pool, (torch.rand(1, 1, 8, 16, 16, device=device), 4, 2, 0, False, True)),
    ):
        results = torch.library.opcheck(
            op.default, args, test_utils=("test_schema", "test_faketensor")
        )
        assert set(results.values()) == {"SUCCESS"}
