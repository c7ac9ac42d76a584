"""Timing two ways to do one job, in one run."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch


@dataclass
class Row:
    """One comparison. `peer` may be None; `accuracy` is a function of our result and the peer's."""

    job: str
    ours: object
    peer_name: str = ""
    peer: object = None
    accuracy: object = None
    amount: tuple[float, str] | None = None  # work done by one call, and its unit
    bound: tuple[float, str] | None = None  # 10^9 bytes or operations, and which of the limits


def resident(field):
    """A line of /proc/self/status, in bytes; 0 where there is none."""
    with suppress(OSError):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    return 0


def measure(work, device, budget=1.5):
    """The median seconds, their spread (range over median), peak extra bytes, and the result."""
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
    before, times = torch.cuda.memory_allocated(device) if cuda else resident("VmRSS"), []
    while len(times) < 3 or (sum(times) < budget and len(times) < 50):
        seconds, result = once()
        times.append(seconds)
        if seconds > 2 * budget:
            break
    peak = torch.cuda.max_memory_allocated(device) if cuda else resident("VmHWM")
    middle = sorted(times)[len(times) // 10 : len(times) - len(times) // 10]
    return {
        "s": median(times),
        "spread": (middle[-1] - middle[0]) / median(times),
        "bytes": max(0, peak - before),
    }, result


def compare(row, device, peak):
    """Run a row. A peer that is not installed is reported as missing."""
    ours, result = measure(row.ours, device)
    report, theirs = {"job": row.job, "ours": ours, "peer_name": row.peer_name}, None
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

    def side(m):
        return (
            f"{1000 * m['s']:,.1f} ms ±{50 * m['spread']:.0f}%, {m['bytes'] / 1e6:.0f} MB"
            if m
            else ""
        )

    ratio = f"{report['ratio']:.2f}x" if "ratio" in report else ""
    notes = "; ".join(report[key] for key in ("rate", "share", "accuracy") if key in report)
    cells = report["job"], side(report["ours"]), report["peer_name"], side(report.get("peer"))
    return f"| {' | '.join([*cells, ratio, notes])} |"
