"""Runs a user's controller along logged episodes, and as the policy of model rollouts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rem_tsrl.data import columns
from rem_tsrl.dynamics import AnalyzedDataset, History
from rem_tsrl.dynamics.transitions import select_rows
from rem_tsrl.ope.controllers import Controller

_INTEGER_TOLERANCE = 1e-3
_CHUNK_ROWS = 4096


def step_through_episodes(
    start: Callable[[int], Any],
    step: Callable[[np.ndarray, Any, bool], tuple[np.ndarray, Any]],
    age: np.ndarray,
    rows: np.ndarray,
) -> tuple[np.ndarray, Any]:
    """Steps a controller through the logged episodes in parallel, up to some of their rows.

    Args:
        start: Maps a batch size to the initial memory, a pytree of arrays with that many rows.
        step: Maps one row of each episode, their memory and whether they are first steps, to the
            actions and the next memory.
        age: The number of rows of the same episode that precede each logged row, (all rows,).
        rows: The rows at which results are needed, (rows,).

    Returns:
        The actions at `rows` and the memory after them, each with (rows,) in front.
    """
    if not any(array.size for array in jax.tree.leaves(start(1))):
        groups = [
            indices[offset : offset + _CHUNK_ROWS]
            for indices in (np.flatnonzero(age[rows] == 0), np.flatnonzero(age[rows] > 0))
            for offset in range(0, len(indices), _CHUNK_ROWS)
        ]
        results = [step(rows[g], start(len(g)), age[rows[g[0]]] == 0) for g in groups]
        return _merge_groups(results, groups)
    first_rows, episodes = np.unique(rows - age[rows], return_inverse=True)
    last_ages = np.zeros(len(first_rows), int)
    np.maximum.at(last_ages, episodes, age[rows])
    order = np.argsort(age[rows], kind="stable")
    counts: np.ndarray = np.bincount(age[rows])
    groups = np.split(order, counts.cumsum()[:-1])
    running, memory, results = np.arange(len(first_rows)), start(len(first_rows)), []
    for index, group in enumerate(groups):
        actions, memory = step(first_rows[running] + index, memory, index == 0)
        if len(group):
            results.append(select_rows((actions, memory), running.searchsorted(episodes[group])))
        continues = last_ages[running] > index
        running, memory = running[continues], select_rows(memory, continues)
    return _merge_groups(results, groups)


def _merge_groups(results: list[Any], groups: list[np.ndarray]) -> Any:
    """Concatenates the results of each nonempty group of indices, in the order of the indices."""
    order = np.argsort(np.concatenate(groups))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[order], *results)


class ControllerDriver:
    """Converts between a controller's units and a dynamics model's, and keeps its memory.

    Args:
        controller: The controller.
        dataset: The dataset, in which no column is ignored.
    """

    def __init__(self, controller: Controller, dataset: AnalyzedDataset) -> None:
        self._controller, self._transitions = controller, dataset.transitions
        self._task = task = dataset.task
        self._observed = columns.list_observation_columns(task, dataset.normalizer)
        self._actuators = [
            column._replace(entries=[entry - task.state_size for entry in column.entries])
            for column in columns.list_action_columns(task, dataset.normalizer)
        ]
        logged = _denormalize_columns(self._observed, self._transitions.state)
        # Normalization blurs a status or a count, which a controller may use as an index.
        self._is_integer = (np.abs(logged - logged.round()) < _INTEGER_TOLERANCE).all(axis=0)
        self._is_integer &= np.abs(logged).max(axis=0) > 1 - _INTEGER_TOLERANCE
        self._previous: tuple[np.ndarray, Any] | None = None

    def compute_logged_actions(self, rows: np.ndarray) -> np.ndarray:
        """Returns the encoded actions at logged states, (rows, action_size).

        Args:
            rows: Row indices, (rows,).
        """
        return self._encode_actions(self._run_logged_steps(rows)[0])

    def act(self, histories: History, rows: np.ndarray) -> np.ndarray:
        """Returns the encoded actions of the next rollout step, (members, starts, action_size).

        The first call warms the memory up on the logged steps before each rollout.

        Args:
            histories: The rollouts' histories, with (members, starts) in front.
            rows: The logged row of this step, (starts,).
        """
        states = np.asarray(histories.states)[..., -1, :]
        if self._previous is None:
            indices = np.tile(np.arange(len(rows)), len(states))
            self._previous = select_rows(self._run_logged_steps(rows), indices)
        else:
            observations = self._decode_states(states.reshape(-1, states.shape[-1]))
            last_actions, memory = self._previous
            self._previous = self._controller.step(observations, memory, last_actions)
        return self._encode_actions(self._previous[0]).reshape(*states.shape[:2], -1)

    @functools.cached_property
    def _logged(self) -> tuple[np.ndarray, np.ndarray]:
        """The logged observations and actions, in stored form."""
        actions = _denormalize_columns(self._actuators, self._transitions.action)
        actions = actions[:, 0].astype(np.int32) if self._task.discrete else actions
        return self._decode_states(self._transitions.state), actions

    def _run_logged_steps(self, rows: np.ndarray) -> tuple[np.ndarray, Any]:
        observations, actions = self._logged

        def step_logged(rows: np.ndarray, memory: Any, is_first: bool) -> tuple[np.ndarray, Any]:
            last_actions = None if is_first else actions[rows - 1]
            return self._controller.step(observations[rows], memory, last_actions)

        return step_through_episodes(
            self._controller.start, step_logged, self._transitions.age, rows
        )

    def _decode_states(self, states: np.ndarray) -> np.ndarray:
        values = _denormalize_columns(self._observed, states)
        return np.where(self._is_integer, values.round(), values)

    def _encode_actions(self, stored: np.ndarray) -> np.ndarray:
        encoded = np.zeros((len(stored), self._task.action_size), np.float32)
        for column, values in zip(self._actuators, stored.reshape(len(stored), -1).T, strict=True):
            if column.part.labels:
                encoded[:, column.entries] = values[:, None] == np.arange(len(column.entries))
            else:
                encoded[:, column.entries[0]] = (values - column.mean) / column.unit
        return encoded


def _denormalize_columns(selected: list[columns.Column], rows: np.ndarray) -> np.ndarray:
    return np.stack([column.denormalize(rows) for column in selected], axis=1, dtype=np.float32)
