"""What can be checked of the CUDA paths without a GPU, and the CPU paths on an older CPU."""

import os
import platform
import re
import subprocess

import pytest
import torch

from brgpu.kernels import (
    box_histograms,
    chi2,
    nearest_word,
    pq_assign,
    pq_scan,
    region_scan,
    row_dot,
    sift_pool,
)
from tests.helpers import python

triton = pytest.importorskip("triton")

ORACLES = ("-m", "pytest", "-q", "-m", "cpu", "tests/kernels/test_oracles.py")


def test_kernels_match_their_oracles_in_the_interpreter():
    assert " passed" in python(*ORACLES, env=os.environ | {"TRITON_INTERPRET": "1"})


def test_cpu_paths_on_several_threads():
    threads = {"OMP_NUM_THREADS": "3", "NUMBA_NUM_THREADS": "3"}
    assert " passed" in python(
        *ORACLES, "tests/kernels/test_transformer.py", env=os.environ | threads
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma", "+sse2"])
def test_cpu_paths_without_avx512(features):
    older = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    assert " passed" in python(
        *ORACLES, "-k", "nearest_word or chi2_score or region_scan", env=os.environ | older
    )


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def chi2_launch(weights):
    return lambda: chi2._cuda(zeros(128, 2100), *chi2.chi2_pack(zeros(4000, 2100)), weights, 1.0)


LAUNCHES = {
    "chi2": chi2_launch(None),
    "chi2_fused": chi2_launch(zeros(4000)),
    "nearest_word": lambda: nearest_word._cuda(
        zeros(999, 128, dtype=torch.int8), zeros(4000, 128, dtype=torch.int8), None, None
    ),
    "nearest_word_rgb": lambda: nearest_word._cuda(
        zeros(999, 384, dtype=torch.int8), zeros(100, 384, dtype=torch.int8), None, None
    ),
    "pq_scan": lambda: pq_scan._cuda(
        zeros(9, 8000, dtype=torch.uint8), zeros(8000, 256), torch.arange(9)
    ),
    "pq_assign": lambda: pq_assign._cuda(zeros(9, 80, 8), zeros(80, 256, 8), zeros(80, 256)),
    "region_scan": lambda: region_scan._cuda(
        zeros(9, 7172, dtype=torch.uint8), zeros(448, 16), zeros(27).int(), torch.arange(9), True
    ),
    "region_scan_high": lambda: region_scan._cuda(
        zeros(9, 14340, dtype=torch.uint8), zeros(448, 16), zeros(224).int(), torch.arange(9), False
    ),
    "row_dot": lambda: row_dot._cuda(
        zeros(9, 1544, dtype=torch.uint8), zeros(768), torch.arange(9), 0
    ),
    "sift_pool": lambda: sift_pool._cuda(zeros(2, 3, 8, 75, 50), 4, 2, 9, True, True),
    "box_histograms": lambda: box_histograms._cuda(
        zeros(9, 256, dtype=torch.int16),
        zeros(3, 2, dtype=torch.long),
        zeros(3, 2, 7, dtype=torch.int32),
        zeros(25, 4, dtype=torch.int32),
        zeros(25),
        box_histograms.ROOT,
        zeros(3, 72),
    ),
}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", LAUNCHES)
def test_kernels_compile_without_spills(name, capability, monkeypatch, tmp_path):
    """Each launch is compiled with the arguments that its op really passes."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    compiled = []

    def compile_instead(kernel, *args, grid, warmup, **named):
        values = dict(zip(kernel.arg_names, args, strict=False)) | named
        options = {key: values.pop(key) for key in ("num_warps", "num_stages") if key in values}
        fixed = {p.name: values[p.name] for p in kernel.params if p.is_constexpr}
        signature = {
            n: "constexpr" if n in fixed else mangle_type(values[n]) for n in kernel.arg_names
        }
        aligned = {
            (i,): [["tt.divisibility", 16]]
            for i, n in enumerate(kernel.arg_names)
            if torch.is_tensor(values[n])
        }
        source = triton.compiler.ASTSource(kernel, signature, fixed, aligned)
        compiled.append(
            triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        )

    monkeypatch.setattr(JITFunction, "run", compile_instead)
    LAUNCHES[name]()
    (kernel,) = compiled
    (tmp_path / "k.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "k.cubin"], text=True
    )
    assert re.search(r"STACK:(\d+)", usage)[1] == "0", usage
    assert kernel.metadata.shared <= 160 * 1024
    if name.startswith("nearest_word"):
        assert re.search(r"mma\.sync|wgmma", kernel.asm["ptx"])
