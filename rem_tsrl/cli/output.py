"""Prints the results of commands."""

import json
from collections.abc import Mapping
from typing import Any


def print_result(result: Mapping[str, Any], *, as_json: bool = False) -> None:
    """Prints a result to standard output.

    Args:
        result: The entries by name.
        as_json: Whether to print one JSON object, instead of one line per entry.
    """
    if as_json:
        print(json.dumps(result))
        return
    width = max(map(len, result)) + 2
    for name, value in result.items():
        lines = value if name == "warnings" else [_format_value(value)]
        print(f"{name:{width}}" + (f"\n{'':{width}}".join(lines) or "none"))


def format_interval(estimate: Mapping[str, Any]) -> str:
    """Returns an estimate and its interval as text.

    Args:
        estimate: The keys `value`, `low` and `high`. `low` is None if there is no lower bound.
    """
    low = "no lower bound" if estimate["low"] is None else f"{estimate['low']:.5g}"
    return f"{estimate['value']:.5g}  [{low}, {estimate['high']:.5g}]"


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_format_value(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_value, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)
