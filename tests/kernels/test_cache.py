"""Numba's cache of machine code follows every file that the code was made from."""

import os
import shutil
import subprocess
import sys

from tests.helpers import ROOT

PROBE = """
import numpy as np
from brgpu.kernels.runtime import cpu_function
from brgpu.kernels.simd import load, total

@cpu_function
def add_halves(x):
    return total(load(x, 0, 4) + load(x, 4, 4))

print(add_halves(np.arange(8, dtype=np.float32)), len(add_halves.stats.cache_hits))
"""


def test_an_edit_of_an_inlined_file_is_compiled(tmp_path):
    kernels = tmp_path / "brgpu/kernels"
    shutil.copytree(ROOT / "kernels", kernels, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("__init__.py", "writable.py"):
        shutil.copy(ROOT / "brgpu" / name, tmp_path / "brgpu")
    (kernels / "probe.py").write_text(PROBE)

    def result_and_cache_hits():
        command = [sys.executable, "-B", "-m", "brgpu.kernels.probe"]
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output(command, cwd=tmp_path, env=variables, text=True).split()

    assert result_and_cache_hits() == ["28.0", "0"]
    assert result_and_cache_hits() == ["28.0", "1"]
    simd = kernels / "simd.py"
    simd.write_text(simd.read_text().replace('operator.add, "fadd"', 'operator.add, "fsub"'))
    assert result_and_cache_hits() == ["-16.0", "0"]
