"""Vectorized plant simulators, which record datasets and evaluate policies."""

import abc
from typing import Any, NamedTuple, override

import numpy as np

from rem_tsrl.deployment.policy import Policy


class Plant(abc.ABC):
    """A simulator that runs `batch_size` episodes in parallel."""

    episode_length: int
    dataset_episodes: int
    evaluation_episodes = 200
    dataset_file = ""  # The file name of a published dataset.
    reference_returns: tuple[float, float] | None = None  # Those that score 0 and 100.

    def format_return(self, value: float, behavior_return: float) -> str:
        """Returns the benchmark's normalized score, or else the cost ratio to `behavior_return`."""
        if self.reference_returns:
            low, high = self.reference_returns
            return f"{100 * (value - low) / (high - low):.1f}"
        return f"{value / behavior_return:.2f}"

    def start_episodes(self, batch_size: int, seed: int) -> np.ndarray:
        """Seeds the simulator, and returns the first observations."""
        self.batch_size = batch_size
        self.rng = np.random.default_rng(seed)
        # A separate stream, so that every policy gets the same disturbances.
        self.behavior_rng = np.random.default_rng([seed, 1])
        self.terminated = np.zeros(batch_size, bool)
        return self.reset()

    @abc.abstractmethod
    def reset(self) -> np.ndarray:
        """Samples initial states, and returns their observations."""

    @abc.abstractmethod
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the next observations and the rewards, and updates `terminated`."""

    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        """Returns the behavior policy's actions. That of a published dataset is unknown."""
        raise NotImplementedError


class PaddedPlant(Plant):
    """Adds redundant columns to a plant's observations: constants, rescaled copies and noise."""

    def __init__(self, plant: Plant, extra_column_count: int) -> None:
        self._plant = plant
        self._extra_column_count = extra_column_count
        self.episode_length = plant.episode_length
        self.dataset_episodes = plant.dataset_episodes
        self.evaluation_episodes = plant.evaluation_episodes

    @override
    def start_episodes(self, batch_size: int, seed: int) -> np.ndarray:
        self._initial_observations = self._plant.start_episodes(batch_size, seed)
        return super().start_episodes(batch_size, seed + 1)

    @override
    def reset(self) -> np.ndarray:
        return self._pad_observations(self._initial_observations)

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        observations, rewards = self._plant.step(actions)
        self.terminated = self._plant.terminated
        return self._pad_observations(observations), rewards

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        return self._plant.compute_behavior_actions(observations[:, : -self._extra_column_count])

    def _pad_observations(self, observations: np.ndarray) -> np.ndarray:
        group_size = self._extra_column_count // 3
        constants = np.full((self.batch_size, group_size), 7.0)
        copies = 1.8 * observations[:, np.arange(group_size) % observations.shape[1]] + 32
        noise = self.rng.normal(size=(self.batch_size, self._extra_column_count - 2 * group_size))
        return np.hstack([observations, constants, copies, noise])


class Rollouts(NamedTuple):
    """Arrays of shape (episodes, steps, ...). `observations` has one more step."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    active: np.ndarray  # Whether the episode had not terminated before the step.
    terminals: np.ndarray


def run_episodes(
    plant: Plant,
    episode_count: int,
    seed: int,
    policy: Policy | None = None,
    switch_steps: Any = 0,
    step_count: int = 0,
) -> Rollouts:
    """Runs the behavior policy before `switch_steps`, and `policy`, if given, from then on."""
    observations = [plant.start_episodes(episode_count, seed)]
    memory: Any = policy.start(episode_count) if policy else None
    actions: Any = None
    rows = []
    for step in range(step_count or plant.episode_length):
        if policy is None:
            actions = plant.compute_behavior_actions(observations[-1])
        else:
            actions, memory = policy.step(observations[-1], memory, actions)
            if np.any(step < switch_steps):
                behavior_actions = plant.compute_behavior_actions(observations[-1])
                actions = np.where(step < switch_steps, behavior_actions.T, actions.T).T
        active = ~plant.terminated
        next_observations, rewards = plant.step(actions)
        observations.append(next_observations)
        rows.append((actions, rewards * active, active, plant.terminated & active))
    columns = (observations, *zip(*rows, strict=True))
    return Rollouts(*(np.stack(column, axis=1) for column in columns))


def record_dataset(plant: Plant, seed: int = 0) -> dict[str, np.ndarray]:
    """Returns the behavior policy's episodes as flat arrays with D4RL's keys."""
    rollouts = run_episodes(plant, plant.dataset_episodes, seed)
    is_last_step = np.arange(plant.episode_length)[None] == plant.episode_length - 1
    columns = {
        "observations": rollouts.observations[:, :-1],
        "next_observations": rollouts.observations[:, 1:],
        "actions": rollouts.actions,
        "rewards": rollouts.rewards,
        "terminals": rollouts.terminals,
        "timeouts": is_last_step & ~rollouts.terminals,
    }
    return {name: values[rollouts.active] for name, values in columns.items()}
