"""Arrays with one row for each step: D4RL's HDF5 files, OGBench, `.npz` files and dicts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import episode, outliers, parts
from rem_tsrl.data.dataset import Dataset, Locations, format_count_note
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import antmaze, successors, vector_envs

_ALIASES = {  # Each field's other names.
    "observations": "observation obs states",
    "next_observations": "next_observation next_obs next_states new_obs",
    "final_observations": "final_observation final_obs terminal_observations terminal_observation",
    "actions": "action",
    "rewards": "reward",
    "terminals": "terminal terminations termination terminated terminateds is_terminal",
    "timeouts": "timeout truncations truncation truncated truncateds episode_terminals",
    "dones": "done dones_float",  # They mark episode ends, which may or may not be terminal.
    "masks": "not_dones not_done",  # 0 stops bootstrapping.
    "discounts": "discount",  # Likewise, but they are used only if one is 0.
    "valids": "",  # In OGBench's compact layout, 0 marks a trajectory's final observation.
    "env_ids": "env_id env_index",
}
_OBSERVATION_FIELDS = ("observations", "next_observations", "final_observations")
_METADATA_FIELDS = ("propensities", "action_masks", "next_action_masks")
_FLAG_FIELDS = ("terminals", "timeouts", "dones", "masks")

Leaves = dict[str, np.ndarray]  # A field's arrays by path. A single array has the empty path.


def read_dataset(
    name: str, source: Mapping[str, Any], options: DataOptions, *, false_at_terminals: bool = False
) -> Dataset:
    """Returns the episodes of arrays, loaded into memory.

    Args:
        name: The dataset's name in messages.
        source: Arrays by name, with one leading axis of steps or two of time and environment.
            Observations and actions may be nested dicts of arrays.
        options: Selects the keys and the action type, and describes vector environments.
        false_at_terminals: Whether `next_observations` is known to be invalid in terminal rows.
    """
    keys = _find_keys(source)
    arrays = {field: _load_leaves(source[key], field) for field, key in keys.items()}
    metadata_keys = _find_metadata_keys(source, options)
    arrays |= {f: _load_leaves(_get_nested(source, key), f) for f, key in metadata_keys.items()}
    read_keys = {*keys.values(), *metadata_keys.values()}
    unread_keys = [key for key in source if key not in read_keys]
    notes = format_count_note("entries that are not read", unread_keys)
    for field in ("observation", "action"):
        leaves = arrays[f"{field}s"]
        paths = parts.select_paths(list(leaves), getattr(options, f"{field}_keys"), f"{field}_keys")
        arrays[f"{field}s"] = {path: leaves[path] for path in paths}
    shape = _find_leading_shape(arrays)
    _split_final_observations(arrays, shape)
    arrays = _flatten_leading_axes(arrays, shape)
    task = _infer_task(arrays, options.action_type)
    observations, next_observations, final_observations = (
        parts.pack_observations(task, arrays[field]) if field in arrays else None
        for field in _OBSERVATION_FIELDS
    )
    assert observations is not None
    terminal, truncated, absorbing = _resolve_flags(arrays)
    row_numbers = np.arange(len(terminal))
    has_rewards = "rewards" in arrays
    rows = successors.Rows(
        observations,
        parts.pack_actions(task, arrays["actions"].get("", arrays["actions"])),
        episode.convert_rewards(arrays["rewards"][""] if has_rewards else np.zeros(len(terminal))),
        terminal,
        truncated,
        row_numbers,
        next_observations,
        absorbing=absorbing,
        **{field: arrays[field][""] for field in _METADATA_FIELDS if field in arrays},
    )
    if has_rewards and "masks" not in arrays and antmaze.is_antmaze(rows):
        rows, layout_notes = antmaze.mark_resets(rows)
    elif "valids" in arrays and not (is_valid := _get_flag(arrays, "valids")).all():
        if len(shape) > 1 or rows.successors is not None or not rows.done[~is_valid].all():
            raise errors.InputError(
                f"valids is 0 in row {is_valid.argmin()}, but the arrays are not in OGBench's "
                "compact layout. Remove the invalid rows"
            )
        rows, layout_notes = _drop_invalid_rows(rows, is_valid), []
    else:
        env_ids = arrays["env_ids"][""].ravel() if "env_ids" in arrays else None
        if len(shape) == 2:
            time_axis = int(options.time_axis or vector_envs.infer_time_axis(rows, shape))
            env_ids = np.unravel_index(row_numbers, shape)[1 - time_axis]
            notes.append(f"time is axis {time_axis} of {shape}, and row numbers are flat indices")
        rows, layout_notes = vector_envs.normalize_rows(
            rows, options, Locations("row", row_numbers), env_ids, final_observations
        )
    dataset = successors.create_dataset(
        name,
        rows,
        task,
        "row",
        false_at_terminals=false_at_terminals,
        last_reward=options.last_reward,
    )
    return dataclasses.replace(dataset, has_rewards=has_rewards).add_notes(notes + layout_notes)


def _find_keys(source: Mapping[str, Any]) -> dict[str, str]:
    """Returns the key in `source` of each field that is present."""
    keys = {}
    for field, aliases in _ALIASES.items():
        if key := next((alias for alias in [field, *aliases.split()] if alias in source), None):
            keys[field] = key
    missing = [field for field in ("observations", "actions") if field not in keys]
    has_terminals = "terminals" in keys or "masks" in keys
    has_terminals |= keys.get("dones") == "done" and "timeouts" in keys  # NeoRL's names.
    if not has_terminals and ("rewards" in keys or keys.keys().isdisjoint(_FLAG_FIELDS)):
        missing.append("terminals")
    if missing:
        message = f"there is no array called {' or '.join(missing)}"
        if "dones" in keys and not has_terminals:
            message += f". Split `{keys['dones']}` into terminals and timeouts"
        raise errors.InputError(f"{message}. Found: {', '.join(map(str, source))}")
    return keys


def _find_metadata_keys(source: Mapping[str, Any], options: DataOptions) -> dict[str, str]:
    """Returns the path in `source` of each field of `Rows` that an option names."""
    keys = {"propensities": options.propensity_key, "action_masks": options.action_mask_key}
    for flag, key in zip(("propensity_key", "action_mask_key"), keys.values(), strict=True):
        if key and _get_nested(source, key) is None:
            paths = parts.flatten_mapping(source)
            raise errors.create_unknown_name_error(f"array in --{flag}", key, paths)
    next_key = f"next_{options.action_mask_key}"
    if options.action_mask_key and _get_nested(source, next_key) is not None:
        keys["next_action_masks"] = next_key
    return {field: key for field, key in keys.items() if key}


def _get_nested(source: Any, path: str) -> Any:
    """Returns the entry at a path such as "infos/action_mask", or None if there is none."""
    if not isinstance(source, Mapping):
        return None
    if path in source:
        return source[path]
    name, _, remainder = path.partition("/")
    return _get_nested(source[name], remainder) if name in source else None


def _load_leaves(value: Any, field: str) -> Leaves:
    """Returns a field's arrays, and infers a concrete dtype for object arrays."""
    leaves = {path: np.asarray(leaf) for path, leaf in parts.flatten_mapping(value).items()}
    if "" not in leaves and field not in (*_OBSERVATION_FIELDS, "actions"):
        raise errors.InputError(f"{field} must be one array, not a dict")
    return {
        path: np.array(array.tolist()) if array.dtype == object else array
        for path, array in leaves.items()
    }


def _find_leading_shape(arrays: dict[str, Leaves]) -> tuple[int, ...]:
    """Returns (steps,), or the lengths of the time and environment axes in their stored order."""
    shape = next(arrays[field][""].shape for field in _FLAG_FIELDS if field in arrays)
    if len(shape) < 2 or any(leaf.shape[:2] != shape[:2] for leaf in arrays["actions"].values()):
        return shape[:1] or (0,)
    # Flags of shape (N, 1) are common. An image of shape (1, H, W) does not make them two axes.
    observations = arrays["observations"].values()
    has_env_axis = all(leaf.ndim in (3, 5) and leaf.shape[1] == 1 for leaf in observations)
    return shape[:2] if shape[1] > 1 or has_env_axis else shape[:1]


def _split_final_observations(arrays: dict[str, Leaves], shape: tuple[int, ...]) -> None:
    """Derives `next_observations` from observations that include each final one."""
    if "next_observations" in arrays or not shape[0]:
        return
    observations = arrays["observations"]
    stored_shape = next(iter(observations.values())).shape[: len(shape)]
    if len(stored_shape) != len(shape) or stored_shape == shape:
        return
    surplus = np.subtract(stored_shape, shape)
    axis = int(surplus.argmax())
    indices = np.arange(shape[axis])
    if np.abs(surplus).sum() != 1 or surplus.min() < 0:
        flags = [arrays[field][""] for field in ("terminals", "timeouts") if field in arrays]
        if len(shape) > 1 or not flags or any(flag.size != shape[0] for flag in flags):
            return
        ends = np.any([flag.ravel()[:-1] for flag in flags], axis=0)
        if surplus[0] != ends.sum() + 1:
            return
        indices[1:] += np.cumsum(ends)  # Every episode has one more observation than steps.
    has_final_masks = (
        "action_masks" in arrays and arrays["action_masks"][""].shape[: len(shape)] == stored_shape
    )
    for field in ("observations", "action_masks") if has_final_masks else ("observations",):
        leaves = arrays[field]
        for name, offset in [(field, 0), (f"next_{field}", 1)]:
            arrays[name] = {
                path: leaf.take(indices + offset, axis) for path, leaf in leaves.items()
            }


def _flatten_leading_axes(arrays: dict[str, Leaves], shape: tuple[int, ...]) -> dict[str, Leaves]:
    """Validates the leading axes of every array, and merges them into one."""
    leading_shapes = {
        f"{field}/{path}".rstrip("/"): array.shape[: len(shape)]
        for field, leaves in arrays.items()
        for path, array in leaves.items()
    }
    if set(leading_shapes.values()) != {shape}:
        lengths = {k: dims if dims[1:] else sum(dims) for k, dims in leading_shapes.items()}
        raise errors.InputError(f"the arrays must have one row a step, but have {lengths} rows")
    if 0 in shape:
        raise errors.InputError("the arrays are empty")
    return {
        field: {
            path: array.reshape(np.prod(shape), *array.shape[len(shape) :])
            for path, array in leaves.items()
        }
        for field, leaves in arrays.items()
    }


def _infer_task(arrays: dict[str, Leaves], action_type: str) -> specs.Task:
    """Infers the parts from the values, and checks that float32 resolves the numeric ones."""
    observations, actions = arrays["observations"], arrays["actions"]
    all_observations = dict(observations)
    for path, values in observations.items():
        if values.dtype.kind in "OU":  # A label may occur only in a successor.
            fields = [arrays[field][path] for field in _OBSERVATION_FIELDS if field in arrays]
            all_observations[path] = np.concatenate(fields)
    task = specs.Task(
        parts.describe_observations(all_observations),
        parts.describe_actions(actions, action_type),
        dict_actions="" not in actions,
    )
    for field_parts, leaves in [(task.vectors, observations), (task.actions, actions)]:
        for part in field_parts:
            if not part.labels and part.size == leaves[part.name][0].size:
                outliers.check_float32_precision(leaves[part.name], specs.get_column_names((part,)))
    return task


def _get_flag(arrays: dict[str, Leaves], field: str) -> np.ndarray:
    """Returns a field as booleans, all false if it is absent. A mask is true where it is 0."""
    if field not in arrays:
        return np.zeros(len(next(iter(arrays["actions"].values()))), bool)
    values = arrays[field][""]
    return episode.convert_flags(values == 0 if field in ("masks", "discounts") else values, field)


def _resolve_flags(arrays: dict[str, Leaves]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the `terminal`, `truncated` and `absorbing` fields of `Rows`."""
    terminals, timeouts, dones = (_get_flag(arrays, f) for f in ("terminals", "timeouts", "dones"))
    is_masked = _get_flag(arrays, "masks") | _get_flag(arrays, "discounts")
    is_last = terminals | timeouts | dones
    if "masks" in arrays or is_masked.any():
        terminal = is_masked  # As in OGBench, `terminals` then only delimits trajectories.
        if "terminals" not in arrays and "dones" not in arrays:
            is_last |= is_masked
    elif "rewards" not in arrays and "timeouts" not in arrays:  # OGBench's published files.
        terminal = np.zeros_like(terminals)
    else:
        terminal = terminals if "terminals" in arrays else dones & ~timeouts
    return terminal & is_last, timeouts | (is_last & ~terminal), terminal & ~is_last


def _drop_invalid_rows(rows: successors.Rows, is_valid: np.ndarray) -> successors.Rows:
    """Turns the rows that hold only a final observation into the previous rows' successors."""
    has_successor = np.arange(1, len(is_valid) + 1) < len(is_valid)
    next_observations = np.roll(rows.observations, -1, axis=0)
    return rows._replace(successors=next_observations, has_successor=has_successor).select(is_valid)
