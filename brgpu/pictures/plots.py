"""Plots, as PIL images."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from PIL import Image

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.container import Container


def _new_axes(title: str, x: str, y: str, inches_wide: float = 6.4) -> "Axes":
    from matplotlib.figure import Figure

    axes = Figure((inches_wide, 4), dpi=110, layout="constrained").subplots()
    axes.set(title=title, xlabel=x, ylabel=y, axisbelow=True)
    axes.grid(axis="y", color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _render(axes: "Axes") -> Image.Image:
    """Add the legend, and draw the figure."""
    from matplotlib.figure import Figure

    # The legend is given its entries, since by itself it leaves out names that start with "_".
    handles: list[Artist | Container] = [*axes.containers, *axes.lines]
    is_long = len(handles) > 6  # then it goes beside the plot
    legend = axes.legend(
        handles,
        [str(handle.get_label()) for handle in handles],
        frameon=False,
        fontsize="small",
        ncols=1 + len(handles) // 21,
        loc="upper left" if is_long else None,
        bbox_to_anchor=(1, 1) if is_long else None,
    )
    for text in [*legend.get_texts(), *axes.get_xticklabels(), axes.title]:
        text.set_parse_math(False)
    buffer = io.BytesIO()
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    figure.savefig(buffer, format="png")
    return Image.open(buffer).convert("RGB")


def bar_plot(
    title: str, groups: Sequence[str], series: Mapping[str, Sequence[float | None]], y: str
) -> Image.Image:
    """Draw groups of bars, with one bar from each series in each group.

    Args:
        title: The line above the plot.
        groups: The name under each group.
        series: For each name in the legend, a value for each group. None leaves a gap.
        y: The label of the vertical axis.
    """
    axes = _new_axes(title, "", y, inches_wide=max(6.4, 0.55 * len(groups)))
    bar_width = 0.8 / len(series)
    for i, (name, values) in enumerate(series.items()):
        centres = [group + (i + 0.5) * bar_width - 0.4 for group in range(len(groups))]
        axes.bar(centres, [value or 0 for value in values], bar_width, label=name)
    axes.set_xticks(range(len(groups)), groups, rotation=30, ha="right")
    return _render(axes)


def line_plot(
    title: str,
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    x: str,
    y: str,
    *,
    style: str = "o-",
    log_x: bool = False,
) -> Image.Image:
    """Draw one curve for each series.

    Args:
        title: The line above the plot.
        series: For each name in the legend, the x values and the y values.
        x: The label of the horizontal axis.
        y: The label of the vertical axis.
        style: A matplotlib format, such as "-" for lines or "." for dots.
        log_x: Whether the horizontal axis is logarithmic.
    """
    axes = _new_axes(title, x, y)
    if len(series) > 10:
        from matplotlib import colormaps

        axes.set_prop_cycle(color=colormaps["tab20"](range(20)))
    for name, points in series.items():
        axes.plot(*points, style, label=name, alpha=0.5 if style == "." else 1)
    if log_x:
        axes.set_xscale("log")
    return _render(axes)
