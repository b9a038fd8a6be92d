"""The guards on a policy's memory, sensor readings and commands, for one episode.

Values are in the form that episodes store, and every operation can be exported to ONNX.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.data import dwell_times, features
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.deployment.memory import split_memory

MAX_PIXEL_RATIO = 10  # A float image this much brighter than the dataset's is on another scale.
_READING_MARGIN = 0.5  # How far past its logged range a reading is in data, as a fraction of it.
_MEMORY_MARGIN = 0.6  # The memory holds readings clipped to that margin, possibly rounded since.
# A fallback controller may switch an actuator off or fully on, far outside its logged range. An
# applied command is invalid only beyond this multiple of the smallest range that also includes 0.
_COMMAND_MARGIN = 5


class GuardedInputs(NamedTuple):
    """One episode's observation and memory after the guards.

    Attributes:
        fields: The observation's fields, with outliers clipped and invalid readings replaced.
        memory: The memory without any invalid step or the steps before it, (memory_size,).
        in_data: Whether the memory was valid, and every used reading was near its logged range.
        sensor_failed: Whether a used reading was replaced.
        has_last_command: Whether the memory ends with a valid applied command.
    """

    fields: list[Any]
    memory: Any
    in_data: Any
    sensor_failed: Any
    has_last_command: Any


def list_unused_columns(task: specs.Task, normalizer: Normalizer) -> list[str]:
    """Returns the names of the vector columns that are ignored, or were constant in the dataset.

    Args:
        task: The policy's task.
        normalizer: The run's normalizer.
    """
    names = specs.get_column_names(task.vectors)
    return [names[i] for i in np.flatnonzero(~_get_used_mask(task, normalizer))] if names else []


def guard_inputs(
    task: specs.Task, normalizer: Normalizer, fields: Sequence[Any], memory: Any
) -> GuardedInputs:
    """Clips readings that drift out of range, and replaces invalid readings and memory.

    A sensor has failed if its reading is not finite, is an unknown label, or has jumped past the
    margin from inside the logged range.

    Args:
        task: The policy's task.
        normalizer: The run's normalizer, which holds the logged ranges.
        fields: One observation, as one array for each of `task.field_shapes`.
        memory: The episode's memory, (memory_size,).

    Returns:
        Finite, bounded inputs, and their flags.
    """
    is_memory_valid, has_last_command, previous = jnp.array(True), jnp.array(False), None
    if task.memory_length:
        segments, is_memory_valid, has_last_command = _guard_memory(task, normalizer, memory)
        memory = jnp.concatenate([segment.reshape(-1) for segment in segments])
        previous = _get_last_row(segments[0]), _get_last_row(segments[-2]) > 0
    fields, outside, failed = _guard_fields(task, normalizer, fields, _READING_MARGIN, previous)
    in_data = is_memory_valid & ~(outside | failed)
    return GuardedInputs(fields, memory, in_data, failed, has_last_command)


def guard_action_mask(task: specs.Task, action_mask: Any) -> tuple[Any, Any]:
    """Allows every label of a column whose labels are all masked.

    Args:
        task: The policy's task.
        action_mask: Which labels are allowed, (labels of all discrete columns,).

    Returns:
        The mask in the same shape, and whether it was valid.
    """
    label_columns = features.list_label_columns(task)
    is_same_column = label_columns[:, None] == label_columns[None]
    has_choice = (is_same_column & action_mask[None]).any(axis=1)
    return action_mask | ~has_choice, has_choice.all()


def guard_command(
    task: specs.Task, normalizer: Normalizer, action: Any, inputs: GuardedInputs, action_mask: Any
) -> Any:
    """Applies the rate limits and minimum times, or repeats the command while a sensor has failed.

    The action range and the mask have priority. After an applied command outside the range, the
    next command is within it even if reaching it exceeds the rate limit.

    Args:
        task: The policy's task.
        normalizer: The run's normalizer, which holds the limits.
        action: The agent's action in stored form: a scalar index, or (action_columns,).
        inputs: The result of `guard_inputs`.
        action_mask: The result of `guard_action_mask`, which `action` obeys, or None.

    Returns:
        The command, with the shape of `action`.
    """
    if not task.memory_length or task.stacked:
        return action
    last = inputs.memory[-len(task.action_levels) :].reshape(action.shape).astype(action.dtype)
    command = jnp.where(inputs.sensor_failed, last, action)
    encode_action = functools.partial(features.encode_action, task, normalizer)
    if task.continuous_size:
        rate = _expand_to_columns(task, normalizer.action_rate, specs.MAX_LABELS)
        command = jnp.clip(command, last - rate, last + rate)
    if task.min_on_steps:
        *_, flags, past_actions = split_memory(task, inputs.memory)
        is_early = dwell_times.find_early_switches(
            task, jax.vmap(encode_action)(past_actions), flags.reshape(-1), encode_action(command)
        )
        command = jnp.where(is_early.reshape(action.shape), last, command)
    if task.continuous_size:
        command = jnp.clip(command, *_get_action_range(task, normalizer))
    if action_mask is not None:
        label_columns = dwell_times.list_entry_columns(task)[task.continuous_size :]
        is_masked = (encode_action(command)[task.continuous_size :] > 0) & ~action_mask
        is_in_column = np.arange(len(task.action_levels))[:, None] == label_columns[None]
        is_replaced = (is_in_column & is_masked[None]).any(axis=1)
        command = jnp.where(is_replaced.reshape(action.shape), action, command)
    return jnp.where(inputs.has_last_command, command, action)


def is_plausible_command(task: specs.Task, normalizer: Normalizer, action: Any) -> Any:
    """Returns whether an actuator could have been given a command that the memory holds.

    Args:
        task: The policy's task.
        normalizer: The run's normalizer, which holds the limits.
        action: An applied action in stored form, (action_columns,).
    """
    levels = np.array(task.action_levels, np.float32)
    low, high = _get_action_range(task, normalizer)
    low, high = jnp.minimum(low, 0), jnp.maximum(high, 0)
    margin = _COMMAND_MARGIN * (high - low)
    is_near_range = (levels == 0) & (action >= low - margin) & (action <= high + margin)
    return (is_near_range | _is_label_index(action, levels)).all()


def _get_last_row(segment: Any) -> Any:
    return segment[-1:].reshape(-1)


def _expand_to_columns(task: specs.Task, values: Any, default: float) -> Any:
    """Returns `values` in the continuous action columns, and `default` in the discrete ones."""
    defaults = (
        [np.full(len(task.one_hot_ranges), default, np.float32)] if task.one_hot_ranges else []
    )
    return features.restore_column_order(task, values, defaults)


def _get_action_range(task: specs.Task, normalizer: Normalizer) -> tuple[Any, Any]:
    low = _expand_to_columns(task, normalizer.action_low, 0)
    return low, _expand_to_columns(task, normalizer.action_high, specs.MAX_LABELS)


def _is_label_index(values: Any, levels: np.ndarray) -> Any:
    return (values >= 0) & (values < levels) & (jnp.floor(values) == values)


def _get_used_mask(task: specs.Task, normalizer: Normalizer) -> Any:
    in_state = np.isin(np.arange(len(task.observation_levels)), task.state_columns)
    is_category = np.not_equal(task.observation_levels, 0)
    return in_state & ((normalizer.observation_scale[0] > 0) | is_category)


def _guard_memory(task: specs.Task, normalizer: Normalizer, memory: Any) -> Any:
    """Returns the guarded segments, whether all were valid, and whether the last command is."""

    def check_step(fields: Any, flag: Any, action: Any) -> Any:
        is_finite = jnp.isfinite(jnp.concatenate(fields)).all()
        fields, outside, failed = _guard_fields(task, normalizer, fields, _MEMORY_MARGIN, None)
        is_command = is_plausible_command(task, normalizer, action)
        has_readings = (flag == 1) & ~(outside | failed)
        return fields, is_command, is_finite & is_command & (has_readings | (flag == 0))

    *fields, flags, actions = split_memory(task, memory)
    fields, is_command, is_valid = jax.vmap(check_step)(fields, flags.reshape(-1), actions)
    # The history restarts after an invalid step, as it does after a gap in the training data.
    is_same_or_later = np.triu(np.ones((task.memory_length,) * 2, bool))
    is_dropped = (is_same_or_later & ~is_valid[None]).any(axis=1)[:, None] | (flags != 1)
    segments = [jnp.where(is_dropped, 0, segment) for segment in (*fields, flags)]
    segments.append(jnp.where(is_command[:, None], actions, 0))
    has_last_command = _get_last_row(is_command[:, None] & (flags == 1)).reshape(())
    return segments, is_valid.all(), has_last_command


def _guard_fields(
    task: specs.Task, normalizer: Normalizer, fields: Sequence[Any], margin: float, previous: Any
) -> tuple[list[Any], Any, Any]:
    """Returns the guarded fields, and whether a used reading is past `margin`, or has failed."""
    fields, outside, failed = list(fields), jnp.array(False), jnp.array(False)
    if task.vectors:
        fields[0], outside, failed = _guard_vector(task, normalizer, fields[0], margin, previous)
    for i, part in enumerate(task.images, len(fields) - len(task.images)):
        if jnp.issubdtype(fields[i].dtype, jnp.floating):
            float_limit = MAX_PIXEL_RATIO / normalizer.observation_scale[i]
            is_pixel = jnp.abs(fields[i]) <= {"uint8": 255, "bool": 1}.get(part.dtype, float_limit)
            fields[i] = jnp.where(is_pixel, fields[i], 0)
            failed |= ~is_pixel.all()
    return fields, outside, failed


def _guard_vector(
    task: specs.Task, normalizer: Normalizer, values: Any, margin: float, previous: Any
) -> tuple[Any, Any, Any]:
    """Guards the vector field. `previous` is None, or the last vector and whether it is valid."""
    levels, values = np.array(task.observation_levels, np.float32), values.astype(jnp.float32)
    low, high = normalizer.lowest, normalizer.highest
    tolerance = margin * (high - low)
    clipped = jnp.where(levels > 0, values, jnp.clip(values, low - tolerance, high + tolerance))
    failed = ~jnp.isfinite(values) | ((levels > 0) & ~_is_label_index(values, levels))
    outside = clipped != values
    substitute = default = jnp.where(levels > 0, 0, normalizer.observation_mean[0])
    if previous is not None:
        last, has_last = previous
        failed |= outside & has_last & (last >= low) & (last <= high)
        substitute = jnp.where(has_last, last, default)
    used = _get_used_mask(task, normalizer)
    guarded = jnp.where(used, jnp.where(failed, substitute, clipped), default)
    return guarded, (used & outside).any(), (used & failed).any()
