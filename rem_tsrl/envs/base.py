"""The base classes of the environment adapters."""

import abc
from collections.abc import Sequence
from typing import Any, override

import dm_env
import dm_env.specs
import numpy as np

from rem_tsrl import specs


class Simulator(dm_env.Environment):
    """A dm_env environment around a library's own reset and step. Only the first reset is seeded.

    Observations are in the form that episodes store. An action is an index, or a row of numbers.

    Attributes:
        task: The description of its observations and actions.
        is_successful: Whether the episode has met the task's success criterion, if it has one.
        action_mask: Which discrete actions are allowed now, (actions,), if the library says so.
    """

    is_successful: bool | None = None
    action_mask: Any = None

    def __init__(self, task: specs.Task, seed: int) -> None:
        self.task = task
        self._seed: int | None = seed
        self._needs_reset = True

    @override
    def reset(self) -> dm_env.TimeStep:
        observation = self._reset(self._seed)
        self._seed, self._needs_reset = None, False
        return dm_env.restart(observation)

    @override
    def step(self, action: Any) -> dm_env.TimeStep:
        if self._needs_reset:
            return self.reset()
        observation, reward, terminated, truncated = self._step(action)
        self._needs_reset = bool(terminated or truncated)
        step_type = dm_env.StepType.LAST if self._needs_reset else dm_env.StepType.MID
        return dm_env.TimeStep(step_type, float(reward), float(not terminated), observation)

    @override
    def observation_spec(self) -> dm_env.specs.Array:
        observation, self._needs_reset = self._reset(0), True
        return dm_env.specs.Array(observation.shape, observation.dtype)

    @override
    def action_spec(self) -> dm_env.specs.Array:
        return dm_env.specs.DiscreteArray(self.task.action_size)

    @abc.abstractmethod
    def render(self) -> np.ndarray:
        """Returns the current frame as uint8, (height, width) or (height, width, 3)."""

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> np.ndarray:
        """Starts an episode, and returns its first observation."""

    @abc.abstractmethod
    def _step(self, action: Any) -> tuple[np.ndarray, Any, Any, Any]:
        """Returns the next observation, the reward, `terminated` and `truncated`."""


class EpisodeBatch:
    """One episode in each of several simulators, which are stepped in sequence.

    Attributes:
        observations: The current observation of each episode, in the form that episodes store.
    """

    def __init__(self, simulators: Sequence[Simulator]) -> None:
        self._simulators = simulators
        self.observations = np.stack([simulator.reset().observation for simulator in simulators])

    def step(self, actions: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Advances the active episodes, and updates `observations`.

        Args:
            actions: An action for each episode, (batch,) or (batch, action_columns).
            active: The mask of the episodes that have not ended, (batch,).

        Returns:
            The rewards and the mask of ended episodes, each (batch,) and valid only where `active`.
        """
        rewards, ended = np.zeros(len(active)), np.zeros(len(active), bool)
        for i in np.flatnonzero(active).tolist():
            step = self._simulators[i].step(actions[i])
            self.observations[i], rewards[i], ended[i] = step.observation, step.reward, step.last()
        return rewards, ended

    def get_action_masks(self) -> np.ndarray | None:
        """Returns the allowed actions, (batch, actions), or None unless each episode has a mask."""
        masks = [simulator.action_mask for simulator in self._simulators]
        return np.array(masks, bool) if masks and all(mask is not None for mask in masks) else None

    def get_successes(self) -> list[bool]:
        """Returns whether each episode is successful, or [] for a task without a criterion."""
        successes = (simulator.is_successful for simulator in self._simulators)
        return [success for success in successes if success is not None]

    def close(self) -> None:
        """Closes every simulator."""
        for simulator in self._simulators:
            simulator.close()
