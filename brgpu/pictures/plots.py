"""Plots, as PIL images."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image


def _canvas(title: str, x: str, y: str, width: float = 6.4) -> Any:
    from matplotlib.figure import Figure

    axes = Figure((width, 4), dpi=110, layout="constrained").subplots()
    axes.set(title=title, xlabel=x, ylabel=y, axisbelow=True)
    axes.grid(axis="y", color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _finish(axes: Any) -> Image.Image:
    parts = axes.containers or axes.lines  # given by hand, so that a name may start with "_"
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(parts) > 6 else {}
    labels = [part.get_label() for part in parts]
    legend = axes.legend(
        parts, labels, frameon=False, fontsize="small", ncols=1 + len(parts) // 21, **place
    )
    for text in [*legend.get_texts(), *axes.get_xticklabels(), axes.title]:
        text.set_parse_math(False)
    axes.figure.savefig(buffer := io.BytesIO(), format="png")
    return Image.open(buffer).convert("RGB")


def bar_plot(
    title: str, groups: Sequence[str], series: Mapping[str, Sequence[float | None]], y: str
) -> Image.Image:
    """For each group, a bar from each series; None leaves a gap."""
    axes, step = _canvas(title, "", y, max(6.4, 0.55 * len(groups))), 0.8 / len(series)
    for i, (name, values) in enumerate(series.items()):
        places = [g + (i + 0.5) * step - 0.4 for g in range(len(groups))]
        axes.bar(places, [value or 0 for value in values], step, label=name)
    axes.set_xticks(range(len(groups)), groups, rotation=30, ha="right")
    return _finish(axes)


def line_plot(
    title: str,
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    x: str,
    y: str,
    *,
    style: str = "o-",
    log_x: bool = False,
) -> Image.Image:
    """Each series' x and y values, in a matplotlib `style`."""
    axes = _canvas(title, x, y)
    if len(series) > 10:
        from matplotlib import colormaps

        axes.set_prop_cycle(color=colormaps["tab20"](range(20)))
    for name, points in series.items():
        axes.plot(*points, style, label=name, alpha=0.5 if style == "." else 1)
    if log_x:
        axes.set_xscale("log")
    return _finish(axes)
