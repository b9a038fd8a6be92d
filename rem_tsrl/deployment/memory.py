"""A policy's memory: one float32 row for each episode, which is zero at the episode's start.

The row holds the past frames of each observation field, a validity flag for each past step, and
the past actions. Each segment is ordered oldest first, in the form that episodes store.

With a monitor, its state precedes these segments, and the row always ends with the last action.
The functions here take the segments alone, unless they say otherwise.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.data import features
from rem_tsrl.data.normalizer import Normalizer


def get_memory_size(task: specs.Task) -> int:
    """Returns the length of one episode's memory, which is 0 for a policy without one.

    Args:
        task: The policy's task.
    """
    return task.memory_length * sum(_get_segment_widths(task))


def split_memory(task: specs.Task, memory: Any) -> list[jax.Array]:
    """Splits one episode's memory into its segments.

    Args:
        task: The policy's task.
        memory: The episode's memory, (memory_size,).

    Returns:
        An array for each field, for the flags and for the actions, each (memory_length, width).
    """
    length, widths = task.memory_length, _get_segment_widths(task)
    bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [memory[length * a : length * b].reshape(length, b - a) for a, b in bounds]


def encode_observation(
    task: specs.Task, normalizer: Normalizer, fields: Sequence[Any], memory: jax.Array
) -> Any:
    """Builds an agent's input from one episode's current observation and its memory.

    Args:
        task: The policy's task.
        normalizer: The run's normalizer.
        fields: The current observation, as one array for each of `task.field_shapes`.
        memory: The episode's memory, (memory_size,).

    Returns:
        One normalized observation with its history, as `specs.Batch` describes it.
    """
    start = task.memory_length + 1 - task.history
    *past_fields, valid, actions = (segment[start:] for segment in split_memory(task, memory))
    frames = [_append_row(past, field) for past, field in zip(past_fields, fields, strict=True)]
    return features.encode_observation(task, normalizer, frames, actions, valid.reshape(-1) > 0)


def append_step(task: specs.Task, fields: Sequence[Any], memory: Any, action: Any) -> Any:
    """Appends a step to one episode's memory, and drops the oldest step.

    Args:
        task: The policy's task.
        fields: The step's observation, as one array for each of `task.field_shapes`.
        memory: The episode's memory, (memory_size,).
        action: The step's action in stored form: a scalar index, or (action_columns,).

    Returns:
        The next memory, (memory_size,).
    """
    if not task.memory_length:
        return memory
    pairs = zip(split_memory(task, memory), [*fields, np.ones(1), action], strict=True)
    return jnp.concatenate([_append_row(segment, row)[1:].reshape(-1) for segment, row in pairs])


def replace_last_actions(task: specs.Task, memory: Any, actions: Any, xp: Any = np) -> Any:
    """Overwrites the most recent actions in a batch of memories.

    Args:
        task: The policy's task.
        memory: The memories, with or without a monitor's state, (batch, memory_size).
        actions: The applied actions in stored form, (batch,) or (batch, action_columns).
        xp: The array namespace: `numpy`, or `jax.numpy` in traced code.

    Returns:
        The new memories, (batch, memory_size).
    """
    if not memory.shape[1] or task.stacked:
        return memory
    width = len(task.action_levels)
    return xp.hstack([memory[:, :-width], actions.reshape(-1, width).astype(np.float32)])


def convert_frame_stacks(task: specs.Task, stacks: np.ndarray) -> np.ndarray:
    """Builds the memories that hold all but the newest frame of each stack.

    Args:
        task: A task whose history is a frame stack.
        stacks: Frames with the newest last, (batch, height, width, history).

    Returns:
        The memories, (batch, memory_size).
    """
    size = math.prod(stacks.shape[1:3]) * task.memory_length
    memory = np.zeros((len(stacks), get_memory_size(task)), np.float32)
    memory[:, size : size + task.memory_length] = 1
    memory[:, :size] = np.moveaxis(stacks[..., :-1], -1, 1).reshape(len(stacks), size)
    return memory


def _get_segment_widths(task: specs.Task) -> list[int]:
    return [*map(math.prod, task.field_shapes), 1, len(task.action_levels)]


def _append_row(segment: jax.Array, values: Any) -> jax.Array:
    row = jnp.asarray(values).reshape(1, -1).astype(jnp.float32)
    return jnp.concatenate([segment, row]) if len(segment) else row
