"""Finds the limits that a constraint sets on its variables, by evaluating its formula."""

from typing import Any

import numpy as np

from rem_tsrl.data import formulas

_SAMPLE_ROWS, _GRID_SIZE, _BISECTION_COUNT = 128, 129, 50
_MAX_DISTANCE = 1e4  # The search extends this many logged ranges past the logged range.


def find_limits(constraint: str, values: dict[str, np.ndarray], name: str) -> dict[str, Any]:
    """Finds the values of one variable at which a constraint starts or ceases to hold.

    Args:
        constraint: The SQL condition. A variable's current and next values are varied together.
        values: The logged values of each variable that it names, (rows,).
        name: A numeric variable.

    Returns:
        `lower` and `upper`, the sorted distinct limits on each side, of which there are several if
        they depend on other variables; and `is_conditional`, whether some rows have no limit.
    """
    rows = np.linspace(0, len(values[name]) - 1, _SAMPLE_ROWS).astype(int)
    low, high = values[name].min(), values[name].max()
    distances = (high - low or 1) * np.geomspace(1 / _GRID_SIZE, _MAX_DISTANCE, _GRID_SIZE)
    grid = np.r_[low - distances[::-1], np.linspace(low, high, _GRID_SIZE), high + distances]

    def check_values(row_indices: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        operands = {key: column[row_indices] for key, column in values.items()} | {name: candidates}
        return formulas.evaluate_formula(constraint, operands, operands) == 1

    holds = check_values(rows.repeat(len(grid)), np.tile(grid, len(rows))).reshape(len(rows), -1)
    samples, cells = np.nonzero(holds[:, 1:] != holds[:, :-1])
    below, above, is_upper = grid[cells], grid[cells + 1], holds[samples, cells]
    for _ in range(_BISECTION_COUNT if len(cells) else 0):
        middle = (below + above) / 2
        is_below = check_values(rows[samples], middle) == is_upper
        below, above = np.where(is_below, middle, below), np.where(is_below, above, middle)
    decimals = 6 - int(np.ceil(np.log10(max(abs(low), abs(high)) or 1)))
    limits = below.round(decimals) + 0.0  # The sum turns -0.0 into 0.0.
    return {
        "lower": np.unique(limits[~is_upper]).tolist(),
        "upper": np.unique(limits[is_upper]).tolist(),
        "is_conditional": len(set(samples)) < len(rows),
    }
