"""A dataset's transitions in time order and normalized units, and the history before each."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.data import features
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.normalizer import Normalizer

MAX_TRANSITIONS = 100_000
BLOCK_COUNT = 64  # Errors are autocorrelated, so rows are resampled and held out in blocks.
_SEGMENT_LENGTH = 2000  # A larger dataset is sampled in segments of at most this many steps.
_MIN_TIME_LIMIT_COUNT = 5  # So many terminations, all at the longest length, are no coincidence.
_DENSE_LAG_INPUTS = 128  # Past states are subsampled once they exceed this many inputs.


class Transitions(NamedTuple):
    """Arrays with one row for each transition, in time order.

    Attributes:
        state: Normalized states, (rows, state_size). Categories are one-hot.
        action: Encoded actions, (rows, action_size): continuous in [-1, 1], then one-hot.
        reward: Rewards in the data's own units, (rows,).
        next_state: The next states, or `state` where `has_successor` is false.
        has_successor: Whether the next state was recorded, (rows,).
        terminal: Whether the episode terminated at this step, (rows,).
        continues: Whether the next row is the next step of the same episode, (rows,).
        age: The number of consecutive rows that precede this one, (rows,).
        quality: The episode's return scaled to [0, 1], (rows,).
        has_time_limit: True in every row if `terminal` only marks a fixed episode length, (rows,).
    """

    state: Any
    action: Any
    reward: Any
    next_state: Any
    has_successor: Any
    terminal: Any
    continues: Any
    age: Any
    quality: Any
    has_time_limit: Any

    @property
    def row_count(self) -> int:
        """The number of transitions."""
        return len(self.reward)


@declare_keys(states="states", actions="actions", mask="known")
class History(NamedTuple):
    """The latest steps of one episode, oldest first.

    Attributes:
        states: Normalized states, (length, state_size). The last is the current state.
        actions: The encoded actions between them, (length - 1, action_size).
        mask: 1 for each past step that exists and 0 before the episode's start, (length - 1,).
    """

    states: Any
    actions: Any
    mask: Any

    def append_step(self, action: jax.Array, state: jax.Array) -> "History":
        """Returns the history one step later, with the same length.

        Args:
            action: The encoded action that was taken, (action_size,).
            state: The state that followed, (state_size,).
        """
        pairs = zip(self, (state, action, jnp.ones(())), strict=True)
        return History(*(jnp.concatenate([past, latest[None]])[1:] for past, latest in pairs))

    def encode(self, length: int) -> jax.Array:
        """Returns an agent's observation vector, (input_size,).

        Args:
            length: The number of states that the agent sees.
        """
        return features.concatenate_history(*(field[len(self.states) - length :] for field in self))


def sample_transitions(
    episodes: Iterable[Episode], task: specs.Task, normalizer: Normalizer, max_rows: int = 0
) -> Transitions:
    """Reads all transitions, or uniformly random segments of a dataset that has too many.

    Args:
        episodes: The dataset. It is iterated once.
        task: The task, whose ignored columns are dropped.
        normalizer: The units of the result.
        max_rows: The largest number of transitions to return. 0 means `MAX_TRANSITIONS`.

    Returns:
        NumPy arrays in the dataset's order.
    """
    max_rows, row_count, first_step = max_rows or MAX_TRANSITIONS, 0, 0
    rng, segments = np.random.default_rng(0), list[tuple[float, Transitions]]()
    for episode in episodes:
        outcome = episode.total_reward, len(episode), episode.terminated
        observations, usable = np.asarray(episode.observations), np.flatnonzero(episode.usable)
        for start in range(0, len(usable), _SEGMENT_LENGTH):
            steps = usable[start : start + _SEGMENT_LENGTH]
            has_successor, terminal = episode.has_successor[steps], episode.terminal[steps]
            segment = Transitions(
                state=observations[steps],
                action=episode.actions[steps],
                reward=episode.rewards[steps],
                next_state=observations[steps + has_successor],
                has_successor=has_successor,
                terminal=terminal,
                continues=has_successor & ~terminal,
                age=first_step + steps,  # A step number, until the sample is complete.
                quality=np.tile(outcome, (len(steps), 1)),
                has_time_limit=np.zeros(len(steps), bool),
            )
            segments.append((rng.random(), segment))
            row_count += len(steps)
            if row_count > 2 * max_rows:
                segments, row_count = _subsample_segments(segments, max_rows), max_rows
        first_step += len(episode) + 1
    sample = [segment for _, segment in _subsample_segments(segments, max_rows)]
    raw = Transitions(*map(np.concatenate, zip(*sample, strict=True)))
    continues = raw.continues & np.append(np.diff(raw.age) == 1, False)
    rows = np.arange(raw.row_count)
    age = rows - np.maximum.accumulate(np.where(np.append(False, continues[:-1]), 0, rows))
    lengths = raw.quality[:, 1]
    is_final = raw.terminal & (lengths == lengths.max())
    raw.has_time_limit[:] = _MIN_TIME_LIMIT_COUNT <= is_final.sum() == raw.terminal.sum()
    return jax.device_get(
        _normalize_transitions(task, normalizer, raw._replace(continues=continues, age=age))
    )


@functools.partial(jax.jit, static_argnums=0)
def _normalize_transitions(
    task: specs.Task, normalizer: Normalizer, raw: Transitions
) -> Transitions:
    encode_states = jax.vmap(functools.partial(features.encode_state, task, normalizer))
    encode_action = functools.partial(features.encode_action, task, normalizer, clip=False)
    return raw._replace(
        state=encode_states(raw.state),
        next_state=encode_states(raw.next_state),
        action=jax.vmap(encode_action)(raw.action),
        quality=normalizer.compute_episode_quality(*raw.quality.T),
    )


def _subsample_segments(
    segments: list[tuple[float, Transitions]], max_rows: int
) -> list[tuple[float, Transitions]]:
    """Keeps, in order, the segments with the lowest random priorities that fit in `max_rows`."""
    order = np.argsort([priority for priority, _ in segments])
    row_counts = np.cumsum([segments[index][1].row_count for index in order])
    return [segments[index] for index in sorted(order[row_counts <= max_rows])]


def drop_columns(
    transitions: Transitions, task: specs.Task, columns: Iterable[int]
) -> tuple[Transitions, specs.Task]:
    """Returns the transitions without some observation columns, and the task that ignores them.

    Args:
        transitions: Transitions of `task`.
        task: Their task.
        columns: Indices among the stored observation columns.
    """
    reduced = dataclasses.replace(task, ignored=tuple(sorted({*task.ignored, *columns})))
    mask = np.isin(task.state_columns, reduced.state_columns)
    state, next_state = transitions.state[:, mask], transitions.next_state[:, mask]
    return transitions._replace(state=state, next_state=next_state), reduced


def select_rows(tree: Any, rows: Any) -> Any:
    """Returns a pytree with every array indexed along its first axis.

    Args:
        tree: Transitions, or any other pytree of arrays.
        rows: An index, a slice or an array of indices.
    """
    return jax.tree.map(lambda array: array[rows], tree)


def space_rows_evenly(row_count: int, max_count: int) -> np.ndarray:
    """Returns evenly spaced row indices, (min(row_count, max_count),).

    Args:
        row_count: The number of rows to choose from.
        max_count: The largest number of indices.
    """
    return np.linspace(0, row_count - 1, min(row_count, max_count)).astype(int)


def gather_histories(transitions: Transitions, rows: Any, length: int) -> History:
    """Returns the history that ends at each row, with the shape of `rows` in front.

    Args:
        transitions: The transitions to index.
        rows: Row indices of any shape.
        length: The number of states in each history.
    """
    lags = jnp.expand_dims(jnp.arange(length - 1, -1, -1), range(jnp.ndim(rows)))
    past_rows = rows[..., None] - lags
    mask = (lags[..., :-1] <= transitions.age[rows][..., None]).astype(jnp.float32)
    return History(transitions.state[past_rows], transitions.action[past_rows[..., :-1]], mask)


def get_block_indices(transitions: Transitions, rows: Any) -> Any:
    """Returns the index of each row's block, from 0 to `BLOCK_COUNT` - 1.

    Args:
        transitions: The transitions that are divided into blocks.
        rows: Row indices of any shape.
    """
    return rows * BLOCK_COUNT // transitions.row_count


def list_state_lags(task: specs.Task) -> list[int]:
    """Returns 0 and the lags of the past states that models use.

    Args:
        task: The task. If its state is wide, the older lags are spaced geometrically.
    """
    dense_lags = max(3, _DENSE_LAG_INPUTS // task.state_size)
    return [lag for lag in range(task.history) if lag <= dense_lags or lag & (lag + 1) == 0]


def list_input_lags(task: specs.Task) -> np.ndarray:
    """Returns the lag of each model input, (inputs,): states, then past actions, then their mask.

    Args:
        task: The task.
    """
    lags = np.arange(1, task.history)
    state_lags = np.repeat(list_state_lags(task), task.state_size)
    return np.concatenate([state_lags, np.repeat(lags, task.action_size), lags]).astype(int)


def select_inputs(task: specs.Task, observation: jax.Array) -> jax.Array:
    """Returns the model inputs, (inputs,): an observation with only `list_state_lags`' states.

    Args:
        task: The task.
        observation: An agent's observation vector, (input_size,).
    """
    size = task.state_size
    states = [lag * size + entry for lag in list_state_lags(task) for entry in range(size)]
    indices = [*states, *range(task.history * size, task.input_size)]
    return features.select_columns(observation, indices)


def encode_inputs(task: specs.Task, history: History) -> jax.Array:
    """Returns the model inputs of one history, (inputs,).

    Args:
        task: The task.
        history: At least `task.history` states.
    """
    return select_inputs(task, history.encode(task.history))


@functools.partial(jax.jit, static_argnums=0)
def gather_inputs(task: specs.Task, transitions: Transitions, rows: Any) -> jax.Array:
    """Returns the model inputs at some rows, (len(rows), inputs).

    Args:
        task: The task.
        transitions: The transitions to index.
        rows: A vector of row indices.
    """
    histories = gather_histories(transitions, rows, task.history)
    return jax.vmap(functools.partial(encode_inputs, task))(histories)
