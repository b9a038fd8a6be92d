"""The figures of the evidence page. Users' names are drawn literally, and every axis has a unit."""

import textwrap
from typing import Any

import matplotlib.dates
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rem_tsrl.reporting.figures import COLORS, add_legend
from rem_tsrl.reporting.plant_units import REWARD, PlantUnits

Json = dict[str, Any]

_UNSTATED_UNIT = "data's units"
_WIDTH = 10  # In inches.
_MAX_RESPONSE_PANELS, _RESPONSE_COLUMNS = 18, 3


def plot_rollout(traces: list[Json], variables: list[Json], units: PlantUnits) -> Figure:
    """Returns a figure of recorded values beside a policy's rollout and the models' range.

    Args:
        traces: One entry of evidence.json's `traces` for each subplot.
        variables: The constraint's variables, whose limits are drawn.
        units: The plant's units.
    """
    figure = Figure(figsize=(_WIDTH, 1.25 * len(traces) + 0.9), layout="constrained")
    time_unit, step_duration = units.choose_time_unit(len(traces[0]["logged"]))
    for axes, trace in zip(figure.subplots(len(traces), sharex=True), traces, strict=True):
        (low, median, high), labels, name = trace["policy"], trace["labels"], trace["name"]
        times = step_duration * np.arange(len(median))
        for color, values in zip(COLORS, (trace["logged"], median), strict=False):
            drawstyle = "steps-post" if labels else "default"
            axes.plot(times, values, color=color, drawstyle=drawstyle, linewidth=1.2)
        step = "post" if labels else None
        axes.fill_between(times, low, high, color=COLORS[1], step=step, alpha=0.2, linewidth=0)
        if labels:
            axes.set_yticks(range(len(labels)), labels, parse_math=False)
        for variable in variables:
            if variable["name"] == name:
                _draw_limits(axes, variable, units)
        title = "reward in each step" if trace is traces[-1] else name
        title += " (command)" if trace["action"] else ""
        _label_axes(axes, title, "state" if labels else units.get_unit(name, _UNSTATED_UNIT))
    axes.set_xlabel(f"{time_unit} since the policy took control")
    return add_legend(figure, ["as recorded", "with the policy, predicted"])


def plot_gains(
    starts: np.ndarray, gains: np.ndarray, period: str, units: PlantUnits, *, is_dated: bool
) -> Figure:
    """Returns a figure with one bar for each rollout's gain.

    Args:
        starts: (N,) the start of each rollout, as a timestamp or as the index of a step.
        gains: (N,) the gains per period, in the reward's units.
        period: "day" or "episode".
        units: The plant's units.
        is_dated: Whether `starts` are timestamps.
    """
    figure = Figure(figsize=(_WIDTH, 2.6), layout="constrained")
    axes = figure.add_subplot()
    positions = _prepare_time_axis(axes, starts, units, is_dated)
    axes.vlines(positions, 0, gains, [COLORS[2 if gain > 0 else 3] for gain in gains])
    _label_axes(axes, "predicted benefit", f"{units.get_unit(REWARD, REWARD)} per {period}")
    return figure


def plot_constraint(constraint: Json, variables: list[Json], units: PlantUnits) -> Figure:
    """Returns a figure of the constraint's variables in the rows that were used, with their limits.

    Args:
        constraint: The entry `constraint` of evidence.json.
        variables: The variables to plot.
        units: The plant's units.
    """
    figure = Figure(figsize=(_WIDTH, 1.8 * len(variables) + 0.7), layout="constrained")
    subplots = figure.subplots(len(variables), squeeze=False)[:, 0]
    for axes, variable in zip(subplots, variables, strict=True):
        positions = _prepare_time_axis(axes, constraint["positions"], units, constraint["is_dated"])
        axes.vlines(positions, *variable["logged"], color=COLORS[0], linewidth=1)
        axes.plot(positions, np.transpose(variable["logged"]), ".", color=COLORS[0], markersize=2)
        _draw_limits(axes, variable, units)
        name = variable["name"]
        _label_axes(axes, f"{name}, as recorded", units.get_unit(name, _UNSTATED_UNIT))
    return figure


def plot_step_responses(pairs: list[Json], units: PlantUnits) -> Figure:
    """Returns a figure of the models' mean step responses and their range.

    Args:
        pairs: The responses of evidence.json, of which at most 18 are drawn.
        units: The plant's units.
    """
    pairs = pairs[:_MAX_RESPONSE_PANELS]
    column_count = min(len(pairs), _RESPONSE_COLUMNS)
    row_count = -(-len(pairs) // column_count)
    size = min(5 * column_count, _WIDTH), 2.3 * row_count + 0.3
    figure = Figure(figsize=size, layout="constrained")
    for position, pair in enumerate(pairs, start=1):
        axes, (low, mean, high) = (
            figure.add_subplot(row_count, column_count, position),
            pair["curves"],
        )
        time_unit, step_duration = units.choose_time_unit(len(mean))
        times = step_duration * np.arange(len(mean))
        axes.axhline(0, color="grey", linewidth=0.6)
        axes.plot(times, mean, color=COLORS[0])
        axes.fill_between(times, low, high, color=COLORS[0], alpha=0.2, linewidth=0)
        step = " to ".join(pair["labels"]) or f"+1 {units.get_unit(pair['actuator'])}".rstrip()
        lines = [pair["output"], f"after {pair['actuator']} {step}"]
        title = "\n".join(textwrap.fill(line, 40) for line in lines)
        _label_axes(axes, title, f"change, {units.get_unit(pair['output'], _UNSTATED_UNIT)}")
        axes.set_xlabel(f"{time_unit} since the step")
    return figure


def _draw_limits(axes: Axes, variable: Json, units: PlantUnits) -> None:
    """Draws each limit that does not depend on another variable."""
    for side in ("lower", "upper"):
        if len(variable[side]) == 1:
            (limit,) = variable[side]
            axes.axhline(limit, color=COLORS[3], linestyle="--", linewidth=1)
            text = f"{side} limit {units.format_range(limit, limit, variable['name'])}"
            text += ", where it applies" if variable["is_conditional"] else ""
            options: Json = {"ha": "right", "va": "bottom", "color": COLORS[3], "parse_math": False}
            axes.text(1, limit, text, transform=axes.get_yaxis_transform(), fontsize=8, **options)


def _label_axes(axes: Axes, title: str, unit: str) -> None:
    axes.set_title(title, loc="left", parse_math=False, fontsize=10, pad=3)
    axes.set_ylabel(unit, parse_math=False, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)


def _prepare_time_axis(axes: Axes, positions: Any, units: PlantUnits, is_dated: bool) -> Any:
    """Labels the x axis, and returns the coordinates of timestamps or of step indices."""
    if not is_dated:
        axes.set_xlabel("steps into the data, in the order of reading")
        return positions
    locator = matplotlib.dates.AutoDateLocator()
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))
    axes.set_xlabel(f"date and time ({units.zone_name or 'as recorded'})", parse_math=False)
    return matplotlib.dates.date2num(list(map(units.convert_time, positions)))
