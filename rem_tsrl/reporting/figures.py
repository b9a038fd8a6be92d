"""The report's figures. Users' names are drawn literally, never parsed as mathematical text."""

import base64
import collections
import functools
import io
import math
import textwrap
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rem_tsrl import files
from rem_tsrl.reporting import statistics
from rem_tsrl.reporting.results import Run

COLORS = matplotlib.color_sequences["tab10"]
_LINE_STYLES = ("-", "--", ":", "-.")


def plot_learning_curves(
    runs: list[Run],
    methods: list[str],
    tasks: list[str],
    baselines: dict[str, dict[str, float]],
    *,
    normalized: bool = False,
) -> Figure:
    """Returns a figure of the mean return over seeds during training, and its range.

    Args:
        runs: Runs that have scores.
        methods: The methods to plot.
        tasks: The tasks, with one subplot each.
        baselines: For any task, named levels to draw as horizontal lines.
        normalized: Whether to plot normalized scores, in which `baselines` then are too.
    """
    column_count = 2 if len(tasks) == 4 else min(len(tasks), 3)
    row_count = math.ceil(len(tasks) / column_count)
    size = max(3.4 * column_count, 6), 2.4 * row_count + 0.6
    figure = Figure(figsize=size, layout="constrained")
    returns: dict[tuple[str, str], dict[int, list[float]]] = collections.defaultdict(dict)
    for run in runs:
        for curve in run.read_curves(normalized=normalized):
            for step, score in curve.items():
                returns[run.task, run.method].setdefault(step, []).append(score)
    for position, task in enumerate(tasks, start=1):
        axes = figure.add_subplot(row_count, column_count, position)
        axes.set(xlabel="updates", ylabel="normalised score" if normalized else "return")
        axes.set_title(task, parse_math=False, fontsize=10)
        axes.locator_params(axis="x", nbins=4)
        for index, (name, level) in enumerate(baselines.get(task, {}).items()):
            axes.axhline(level, color="grey", linestyle="--", linewidth=0.8)
            x = 0.99 - 0.3 * index  # Labels are staggered, since two baselines may be close.
            transform = axes.get_yaxis_transform()
            axes.text(x, level, name, transform=transform, ha="right", va="bottom", fontsize=7)
        for index, method in enumerate(methods):
            if by_step := dict(sorted(returns[task, method].items())):
                curves = [list(map(f, by_step.values())) for f in (np.mean, np.min, np.max)]
                _plot_band(axes, list(by_step), curves, index, marker=".")
    return add_legend(figure, methods)


def plot_aggregate_curves(curves: dict[str, tuple[np.ndarray, np.ndarray]], label: str) -> Figure:
    """Returns a figure of an aggregate score during training, with its interval.

    Args:
        curves: By method, the update counts, (N,), and the estimate and its two bounds, (3, N).
        label: The name and unit of the score.
    """
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="updates", ylabel=textwrap.fill(label, 40))
    for index, (steps, estimates) in enumerate(curves.values()):
        _plot_band(axes, steps, estimates, index, marker=".")
    return add_legend(figure, list(curves))


def plot_performance_profiles(scores: dict[str, statistics.Scores], unit: str) -> Figure:
    """Returns a figure of the fraction of runs above each score, with pointwise 95% bands.

    Args:
        scores: Each method's scores.
        unit: The unit of the scores.
    """
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=f"threshold ({unit})", ylabel="fraction of runs above it")
    pooled = np.concatenate([runs for by_task in scores.values() for runs in by_task])
    margin = np.ptp(pooled) / 50 or 1
    thresholds = np.linspace(pooled.min() - margin, pooled.max() + margin, 100)
    statistic = functools.partial(statistics.compute_performance_profile, thresholds=thresholds)
    for index, by_task in enumerate(scores.values()):
        _plot_band(axes, thresholds, statistics.bootstrap_estimate(statistic, by_task), index)
    return add_legend(figure, list(scores))


def encode_data_url(figure: Figure) -> str:
    """Returns a figure as an SVG data URL.

    Args:
        figure: The figure.
    """
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def encode_pdf(figure: Figure) -> bytes:
    """Returns a figure as a PDF file with TrueType fonts, as publishers reject Type 3 fonts.

    Args:
        figure: The figure.
    """
    content = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(content, format="pdf", metadata={"Creator": files.SIGNATURE})
    return content.getvalue()


def _get_style(index: int) -> dict[str, Any]:
    cycle, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "linestyle": _LINE_STYLES[cycle % len(_LINE_STYLES)]}


def _plot_band(axes: Axes, x: Any, curves: Any, index: int, **line_options: Any) -> None:
    (center, low, high), style = curves, _get_style(index)
    axes.plot(x, center, **style, **line_options)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.12, linewidth=0)


def add_legend(figure: Figure, labels: list[str]) -> Figure:
    """Returns the figure with a legend below it.

    Args:
        figure: The figure.
        labels: The name of each line style, in order.
    """
    handles = [Line2D([], [], **_get_style(index)) for index in range(len(labels))]
    max_columns = int(figure.get_figwidth() * 9) // (max(map(len, labels)) + 8)
    ncols = max(1, min(len(labels), max_columns))
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=ncols, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
