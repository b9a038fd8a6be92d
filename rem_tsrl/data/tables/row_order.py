"""Detects rows that do not follow each other: reversed, shuffled, or from several units."""

import re
from typing import Any

import numpy as np

from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.tables import cells, column_roles, units
from rem_tsrl.data.tables.column_roles import Roles
from rem_tsrl.data.tables.frames import Table

_COUNTER_NAME = re.compile(
    r"t|(?i:((time|global|env|sim)[ _]?)?(step|index|idx|frame|sample|row|tick|iter(ation)?"
    r"|seq(uence)?|scan|record|cycle)s?([ _]?(id|no|num|number|count|index|idx))?"
    r"|(second|minute|hour|day|week)s?|__index_level_0__)"
)
_UNIT_NAME = re.compile(
    r"(env(ironment)?|worker|actor|agent|unit|machine|device|asset|equipment|plant|site|building"
    r"|vehicle|robot|patient|user|instance|run|trial|traj(ectory)?|rollout)"
    r"[ _]?(id|idx|index|name|no|num|number)?",
    re.IGNORECASE,
)
_SAMPLE_ROWS = 5000
_SAMPLE_COLUMNS = 16
_MIN_STEPS = 3
_MIN_INDEX_STEPS = 10
_MIN_CHANGE_RATE = 0.3  # Two units in random order alternate in half of the rows.
_MAX_ROUGHNESS_RATIO = 0.3


def check_row_order(table: Table, roles: Roles, first_column: str, options: DataOptions) -> None:
    """Adds a problem if a column shows that consecutive rows are not consecutive steps.

    Args:
        table: The unsorted table, including its columns without a role.
        roles: The role of each column.
        first_column: The source's first column, which is often an index.
        options: The options. `time_key`, `episode_key` and `num_envs` can switch the checks off.
    """
    if roles.successors or options.num_envs:
        return
    episode_ids = table.get_group_ids(roles.episode)
    keys = [table[roles.time].to_numpy()] if roles.time else []
    order = np.lexsort((*keys, episode_ids))[:_SAMPLE_ROWS]
    has_next = np.diff(episode_ids[order]) == 0
    for name in roles.flag_columns:
        has_next &= table[name].gather(order[:-1]).to_numpy() != 1
    if has_next.sum() < _MIN_STEPS:
        return
    excluded = {*roles.actions, *roles.flag_columns, roles.reward, roles.episode, roles.time}
    samples = {
        name: column.gather(order)
        for name, column in table.columns.items()
        if name not in excluded and (column.dtype.is_numeric() or column.dtype.to_python() is str)
    }
    if options.episode_key != "none" and _check_units(table, roles, samples, order, has_next):
        return
    if not roles.time and options.time_key != "none":
        selected = set(column_roles.list_selected_columns(table.columns, options))
        for name, column in samples.items():
            if _is_counter_name(name) or name not in selected:
                _check_counter(table, column, name == first_column, order, has_next)


def _is_counter_name(name: str) -> bool:
    is_counter = bool(_COUNTER_NAME.fullmatch(units.split_unit(name)[0]))
    return is_counter or column_roles.is_time_name(name) or column_roles.is_unnamed(name)


def _check_counter(
    table: Table, column: Any, is_first: bool, order: np.ndarray, has_next: np.ndarray
) -> None:
    """Reports a column that counts down. `is_first` is whether it is the first column."""
    values = cells.parse_numbers(column, table.decimal_mark)[0].to_numpy()
    steps = np.diff(values)[has_next]
    if not (steps < 0).any():
        return
    row = order[1:][has_next][np.argmax(steps < 0)]
    message = (
        f"{table.format_cell(column.name, row)} is less than in the row above, and so are "
        f"{np.sum(steps < 0) - 1:,} more. If the rows are not in order of time, give "
        f"--time_key '{column.name}' or sort them. Otherwise give --time_key none"
    )
    if _is_counter_name(column.name):
        is_reversed = np.mean(steps < 0) > 0.6 or not (steps > 0).any()
        is_shuffled = np.mean(steps < 0) > 0.3 and len(np.unique(values)) == len(values)
        if is_reversed or is_shuffled:
            table.problems.append(message)
    elif np.mean(np.isclose(steps, np.median(steps), rtol=0.1) & (steps < 0)) > 0.95:
        # Otherwise it may be a countdown or a schedule.
        is_time = table.units.get(column.name) in ("ms", "s", "sec", "min", "h")
        is_index = (is_first or is_time) and len(steps) >= _MIN_INDEX_STEPS
        (table.problems if is_index else table.notes).append(message)


def _check_units(
    table: Table, roles: Roles, samples: dict[str, Any], order: np.ndarray, has_next: np.ndarray
) -> bool:
    """Reports a column that identifies interleaved units, and returns whether there is one."""
    numeric = [name for name in roles.observations if name in samples]
    numeric = [name for name in numeric if samples[name].dtype.is_float()][:_SAMPLE_COLUMNS]
    signals = {name: samples[name].to_numpy() for name in numeric}
    for name, column in samples.items():
        is_unit_name = bool(_UNIT_NAME.fullmatch(name))
        if not 1 < column.n_unique() <= len(order) / (2 if is_unit_name else 10):
            continue
        if column.dtype.is_float() and (column != column.round()).any():
            continue
        ids = column.rank("dense").fill_null(0).to_numpy()
        changes = np.flatnonzero((ids[1:] != ids[:-1]) & has_next)
        others = [signal for other, signal in signals.items() if other != name]
        is_frequent = len(changes) > _MIN_CHANGE_RATE * has_next.sum()
        is_interleaved = is_frequent and (is_unit_name or _is_smoother_by_id(ids, others))
        if is_interleaved or (is_unit_name and changes.size):
            key = f"{name},{roles.episode}" if roles.episode else name
            message = (
                f"{table.format_cell(name, order[changes[0] + 1])} differs from the previous row "
                f"of its episode, as do {len(changes) - 1:,} more of the first {len(order):,} "
                "rows. If it identifies separate environments or units, give "
                f"--episode_key '{key}'. Otherwise give --num_envs 1"
            )
            (table.problems if is_interleaved else table.notes).append(message)
        if is_interleaved:
            return True
    file_indices = table.locations.get_file_index(order)
    is_alternating = np.mean(np.diff(file_indices) != 0) > _MIN_CHANGE_RATE
    if is_alternating and _is_smoother_by_id(file_indices, list(signals.values())):
        row = order[np.argmax(np.diff(file_indices) != 0)]
        table.problems.append(
            f"from {table.locations.format_row(row)} on, files with different trajectories "
            "alternate in time. Give each file an episode column, or give --time_key none"
        )
    return False


def _is_smoother_by_id(ids: np.ndarray, signals: list[np.ndarray]) -> bool:
    """Returns whether most signals vary far less between rows of one id than between neighbors.

    Each id's mean is removed first, so that a mode which only shifts the signals does not count.
    """
    by_id = np.argsort(ids, kind="stable")
    is_same_id = np.diff(ids[by_id]) == 0
    votes = []
    for signal in signals:
        if np.isnan(signal).mean() > 0.2:
            continue
        is_valid = ~np.isnan(signal)
        means = np.bincount(ids, np.nan_to_num(signal)) / np.bincount(ids, is_valid).clip(1)
        residuals = signal - means[ids]
        if np.nanstd(residuals) > 1e-6 * np.nanstd(signal):
            grouped = np.nanmean(np.abs(np.diff(residuals[by_id]))[is_same_id])
            votes.append(grouped < _MAX_ROUGHNESS_RATIO * np.nanmean(np.abs(np.diff(residuals))))
    return bool(votes) and 2 * sum(votes) >= len(votes)
