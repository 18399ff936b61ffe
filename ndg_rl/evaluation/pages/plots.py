"""Line plots against the number of sampled replies. The HTML page supplies the titles and legends."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

Line = tuple[str, Sequence[tuple[float, float]]]
"""A color, and the `(reply count, value)` points of one run."""

_STYLE: Any = {
    "svg.hashsalt": "ndg_rl",
    "font.size": 9,
    "axes.edgecolor": "#c5cad3",
    "axes.formatter.useoffset": False,
    "axes.labelcolor": "#5b6472",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": "#5b6472",
    "ytick.color": "#5b6472",
    "text.usetex": False,
}
_SAMPLE_POINT_COUNT = 200
_SMOOTHING_DIVISOR = 25
_LOG_SCALE_RATIO = 5
"""The ratio of the longest to the shortest line at which the x-axis becomes logarithmic."""


def compute_moving_average(values: np.ndarray, radius: int) -> np.ndarray:
    """Return the centered moving average of `values`, over up to `radius` items on each side.

    The window shrinks symmetrically at both ends, so the first and last values are unchanged.
    """
    indices, prefix_sums = np.arange(len(values)), np.concatenate([[0], np.cumsum(values)])
    radii = np.minimum(indices, indices[::-1]).clip(max=radius)
    return (prefix_sums[indices + radii + 1] - prefix_sums[indices - radii]) / (2 * radii + 1)


def build_figure(lines: Sequence[Line]) -> Figure:
    figure = Figure((3.3, 2.1))
    axes = figure.add_axes((0.17, 0.2, 0.77, 0.73), xlabel="sampled replies")
    # Short lines are drawn last, so that long lines do not hide them.
    for color, points in sorted(lines, key=lambda line: -line[1][-1][0]):
        reply_counts, values = np.array(points, float).T
        positions = [
            spacing_function(1, len(points), _SAMPLE_POINT_COUNT)
            for spacing_function in (np.linspace, np.geomspace)
        ]
        indices = np.unique(np.round(positions).astype(int)) - 1
        if radius := len(points) // _SMOOTHING_DIVISOR:
            axes.plot(reply_counts[indices], values[indices], color=color, alpha=0.25, linewidth=0.8)
        smoothed_values = compute_moving_average(values, radius)[indices]
        axes.plot(
            reply_counts[indices], smoothed_values, color=color, linewidth=1.5, marker="" if radius else "."
        )
    final_counts = [points[-1][0] for _, points in lines if points[-1][0] > 0]
    if final_counts and max(final_counts) >= _LOG_SCALE_RATIO * min(final_counts):
        min_count = min(count for _, points in lines for count, _ in points if count > 0)
        # Unlike a log scale, symlog can show the validation at 0 replies.
        axes.set_xscale("symlog", linthresh=min_count, linscale=0.4)
        x_min, x_max = axes.get_xlim()
        multipliers = (1, 3) if max(final_counts) < 200 * min_count else (1,)
        ticks = [
            multiplier * 10**exponent
            for exponent in range(12)
            for multiplier in multipliers
            if multiplier * 10**exponent >= 0.8 * min_count
        ]
        axes.set_xticks([tick for tick in (0, *ticks) if x_min <= tick <= x_max])
        axes.minorticks_off()
        axes.set_xlabel("sampled replies (log scale)")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="#eceef2")
    return figure


def render_plot(lines: Sequence[Line]) -> str:
    """Return the plot of `lines` as an SVG data URL."""
    with matplotlib.rc_context(_STYLE):
        build_figure(lines).savefig(
            svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None}
        )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
