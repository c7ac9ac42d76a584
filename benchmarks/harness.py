"""Timing two ways to do one job, in one run."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch


@dataclass
class Row:
    """One comparison.

    Attributes:
        job: What is done.
        ours: Does it with brgpu.
        peer_name, peer: What it is compared with, and a function that does it that way, if any.
        accuracy: From our result and the peer's to a note on how they agree.
        amount: The work that one call does, and its unit.
        bound: The 10^9 bytes or operations of one call, and the kind of limit that they meet.
    """

    job: str
    ours: Callable[[], object]
    peer_name: str = ""
    peer: Callable[[], object] | None = None
    accuracy: Callable[..., str] | None = None
    amount: tuple[float, str] | None = None
    bound: tuple[float, str] | None = None


def resident(field):
    """A line of /proc/self/status, in bytes; 0 where there is none."""
    with suppress(OSError):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    return 0


def measure(work, device, budget=1.5):
    """Time `work` for about `budget` seconds, and return the figures and its last result.

    The figures are the median seconds, the range of the middle 80% over that, and peak extra bytes.
    """
    cuda = device.type == "cuda"

    def once():
        start = time.perf_counter()
        result = work()
        if cuda:
            torch.cuda.synchronize(device)
        return time.perf_counter() - start, result

    once()  # compiles and warms up
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    if cuda:
        torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device) if cuda else resident("VmRSS")
    times = []
    while len(times) < 3 or (sum(times) < budget and len(times) < 50):
        seconds, result = once()
        times.append(seconds)
        if seconds > 2 * budget:
            break
    peak = torch.cuda.max_memory_allocated(device) if cuda else resident("VmHWM")
    middle = sorted(times)[len(times) // 10 : len(times) - len(times) // 10]
    figures = {
        "s": median(times),
        "spread": (middle[-1] - middle[0]) / median(times),
        "bytes": max(0, peak - before),
    }
    return figures, result


def compare(row, device, peak):
    """Run a row. A peer that is not installed is reported as missing."""
    ours, result = measure(row.ours, device)
    report = {"job": row.job, "ours": ours, "peer_name": row.peer_name}
    theirs = None
    if row.peer:
        try:
            report["peer"], theirs = measure(row.peer, device)
            report["ratio"] = report["peer"]["s"] / ours["s"]
        except ImportError as error:
            report["peer_name"] += f" (missing: {error})"
    if row.accuracy and theirs is not None:
        report["accuracy"] = row.accuracy(result, theirs)
    if row.amount:
        report["rate"] = f"{row.amount[0] / ours['s']:,.1f} {row.amount[1]}/s"
    if row.bound:
        amount, kind = row.bound
        report["share"] = f"{amount / ours['s'] / peak(kind, device):.0%} of the {kind} limit"
    return report


def as_line(report):
    """A row of a Markdown table."""

    def side(figures):
        if not figures:
            return ""
        duration = f"{1000 * figures['s']:,.1f} ms ±{50 * figures['spread']:.0f}%"
        return f"{duration}, {figures['bytes'] / 1e6:.0f} MB"

    ratio = f"{report['ratio']:.2f}x" if "ratio" in report else ""
    notes = "; ".join(report[key] for key in ("rate", "share", "accuracy") if key in report)
    cells = report["job"], side(report["ours"]), report["peer_name"], side(report.get("peer"))
    return f"| {' | '.join([*cells, ratio, notes])} |"
