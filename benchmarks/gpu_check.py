"""`make gpu-check`: the CUDA tests, then the benchmarks, in one JSON report. It needs no network.

Each part runs in a process of its own, so that a crashed kernel does not spoil the others, and the
report is rewritten after each, so that it survives a time limit.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.__main__ import JOBS, LONG
from brgpu.devices import choose_device
from brgpu.errors import BrgpuError


def _run(*args, seconds):
    try:
        done = subprocess.run(
            [sys.executable, "-m", *map(str, args)], capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return {"passed": False, "output": f"stopped after {seconds} s"}
    print(done.stdout[-3000:], flush=True)
    return {"passed": done.returncode == 0, "output": (done.stdout + done.stderr)[-20_000:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        default=["tests", *(j for j in JOBS if j not in (*LONG, "cold", "video", "export"))],
    )
    parser.add_argument("--device", default="cuda", help="cpu rehearses it without a GPU")
    parser.add_argument("--out", type=Path, default="gpu-check.json")
    parser.add_argument("--tune", action="store_true", help="try other warps and stages")
    options = parser.parse_args()
    report = {}
    try:
        kind = choose_device(options.device).type
    except BrgpuError as error:
        sys.exit(str(error))
    if not find_spec("kornia"):
        sys.exit("kornia must be installed: the SIFT rows need it.")
    os.environ["BRGPU_BENCH_RANDOM"] = "1"
    if options.tune:
        os.environ |= {"BRGPU_AUTOTUNE": "1", "TRITON_PRINT_AUTOTUNING": "1"}
    for part in options.parts:
        with tempfile.TemporaryDirectory() as work:
            rows = Path(work, "rows.json")
            if part == "tests":
                report[part] = _run(
                    "pytest", "-q", "-m", kind, "--continue-on-collection-errors", seconds=300
                )
            else:
                report[part] = _run(
                    "benchmarks", part, "--device", options.device, "--out", rows, seconds=120
                )
                report[part] |= json.loads(rows.read_text()) if rows.exists() else {}
        options.out.write_text(json.dumps(report, indent=1))
    failed = [part for part, result in report.items() if not result["passed"]]
    print(f"Wrote {options.out}. Failed: {', '.join(failed) or 'nothing'}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
