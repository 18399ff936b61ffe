"""Validation of export paths, and learning curves as vector figures."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ndg_rl import storage
from ndg_rl.agents.run import Run
from ndg_rl.errors import InputError
from ndg_rl.evaluation.comparison.series import extract_series
from ndg_rl.terminal import printable

FIGURE_SUFFIXES = (".pdf", ".svg")
_EXPORT_SUFFIXES = (".tex", ".md", ".csv", *FIGURE_SUFFIXES)
_AXIS_LABELS = {
    "validation/score": "mean return",
    "validation/success": "success, greedy",
    "validation/turns": "turns, greedy",
}


def check_exports(
    paths: Iterable[str | os.PathLike[str]], overwrite: bool, inputs: Sequence[object] = ()
) -> None:
    """Raise if one of `paths` has an unsupported suffix, is a duplicate, or may not be written."""
    resolved_paths = set()
    for path in map(Path, paths):
        if path.suffix.lower() not in _EXPORT_SUFFIXES:
            raise InputError(f"The export path {path} must end in one of: {', '.join(_EXPORT_SUFFIXES)}.")
        if path.resolve() in resolved_paths:
            raise InputError(f"--export names one file twice: {path}.")
        resolved_paths.add(path.resolve())
        storage.check_output_file(path, overwrite, inputs)


def save_learning_curves(runs_by_label: Mapping[str, Sequence[Run]], path: Path, suffix: str) -> None:
    """Plot validation metrics against sampled replies to `path`, with each label's mean and range over its runs."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    series_by_label = {
        label: [extract_series(run.read_log()) for run in runs] for label, runs in runs_by_label.items()
    }
    panels = {
        key: {
            label: [np.array(series[key], float).T for series in run_series]
            for label, run_series in series_by_label.items()
            if all(key in series for series in run_series)
        }
        for key in _AXIS_LABELS
    }
    if not (panels := {key: panel for key, panel in panels.items() if panel}):
        raise InputError(
            f"A {suffix} export plots learning curves, but none of the agents is a run with a log."
        )
    with matplotlib.rc_context(
        {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "svg.hashsalt": "ndg_rl"}
    ):
        figure = Figure((3.6 * len(panels), 3.2), layout="constrained")
        legend_handles = {}
        for axes, (key, panel) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            for label, curves in panel.items():
                reply_counts = min(curves, key=lambda curve: curve[0, -1])[0]
                color = f"C{[*runs_by_label].index(label)}"
                values = np.array([np.interp(reply_counts, *curve) for curve in curves])
                (legend_handles[label],) = axes.plot(reply_counts, values.mean(0), color=color, marker=".")
                axes.fill_between(
                    reply_counts, values.min(0), values.max(0), color=color, alpha=0.2, linewidth=0
                )
            axes.set(xlabel="sampled replies", ylabel=_AXIS_LABELS[key])
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.spines[["top", "right"]].set_visible(False)
        labels = map(printable, legend_handles)
        figure.legend(legend_handles.values(), labels, loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(path, format=suffix[1:])
