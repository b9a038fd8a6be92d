"""A plant with a reference policy, and the evaluation of policies in it."""

import abc
from typing import Any

import numpy as np

from experiments import plants

EVALUATION_SEED = 1_000_000  # Datasets are recorded with smaller seeds.
_MAX_BATCH_SIZE = 1000


class Task(plants.Plant):
    """A plant whose policies are scored between its behavior policy and a reference policy."""

    @abc.abstractmethod
    def compute_reference_actions(self, observations: np.ndarray) -> np.ndarray:
        """Returns the actions of the optimal policy, or of a well-tuned controller."""


class ReferencePolicy:
    """Gives a task's reference the `start` and `step` of a policy. The task holds its state."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def start(self, batch_size: int) -> None:
        """Returns no memory."""

    def step(self, observations: np.ndarray, *_: Any) -> tuple[np.ndarray, None]:
        """Returns the reference's actions, and no memory."""
        return self._task.compute_reference_actions(observations), None


def compute_returns(task: Task, policy: Any = None) -> np.ndarray:
    """Returns the evaluation episodes' returns under `policy`, or else the behavior policy."""
    returns = []
    for start in range(0, task.evaluation_episodes, _MAX_BATCH_SIZE):
        batch_size = min(_MAX_BATCH_SIZE, task.evaluation_episodes - start)
        rollouts = plants.run_episodes(task, batch_size, EVALUATION_SEED + start, policy)
        returns.append(rollouts.rewards.sum(axis=1))
    return np.concatenate(returns)


def sample_epsilon_greedy(
    rng: np.random.Generator, greedy_actions: np.ndarray, action_count: int, epsilon: float
) -> np.ndarray:
    """Replaces each of `greedy_actions` by a uniform one with probability `epsilon`."""
    random_actions = rng.integers(action_count, size=len(greedy_actions))
    return np.where(rng.random(len(greedy_actions)) < epsilon, random_actions, greedy_actions)
