"""Run the named jobs, or all the usual ones; print a Markdown table, and write JSON."""

import argparse
import json
import os
import platform
import tempfile
import traceback
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.harness import as_line, compare
from benchmarks.limits import peak
from brgpu.devices import choose_device

#: The module of each job. A job is a function of a device and a working folder that yields `Row`s.
JOBS = {
    "limits": "limits",
    **dict.fromkeys(["chi2", "words", "pq", "svm"], "ops"),
    **dict.fromkeys(["phow", "bow", "fisher", "siglip"], "encoders"),
    "detection": "detection",
    **dict.fromkeys(["search", "scale"], "search"),
    **dict.fromkeys(["details", "regions"], "regions"),
    "answers": "answers",
    "duplicates": "duplicates",
    "page": "page",
    "neural": "neural",
    "cold": "commands",
    **dict.fromkeys(["video", "export", "archive"], "archive"),
}
LONG = (
    "scale",
    "archive",
    "regions",
    "answers",
    "duplicates",
    "page",
)  # run only when they are named


def run(names, device):
    """Each job's rows. One that fails or lacks a package is recorded, and the rest go on."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    report = {
        "device": hardware,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "rows": [],
        "skipped": {},
        "failed": {},
    }
    print(f"{hardware}, {report['threads']} threads, torch {torch.__version__}\n")
    print("| job | brgpu | peer | its time | ratio | notes |\n|---|---|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as work:
            os.environ["BRGPU_CACHE"] = str(Path(work, "cache"))
            try:
                job = getattr(import_module(f"benchmarks.{JOBS[name]}"), name)
                for row in job(device, Path(work)):
                    report["rows"].append(compare(row, device, peak))
                    print(as_line(report["rows"][-1]), flush=True)
            except ImportError as error:
                report["skipped"][name] = str(error)
                print(f"| {name} | skipped: {error} |")
            except Exception:
                report["failed"][name] = traceback.format_exc()
                traceback.print_exc()
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, default="bench.json")
    options = parser.parse_args()
    result = run(
        options.jobs or [name for name in JOBS if name not in LONG], choose_device(options.device)
    )
    options.out.write_text(json.dumps(result, indent=1))
    raise SystemExit(bool(result["failed"]))
