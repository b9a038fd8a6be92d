"""Gymnasium's classic control tasks, with near-optimal ε-greedy behavior policies."""

import dataclasses
from collections.abc import Callable
from typing import override

import gymnasium
import numpy as np

from experiments.plants.base import Plant


@dataclasses.dataclass
class ScriptedTask(Plant):
    """A Gymnasium task whose behavior policy is `script`, or random with probability `epsilon`."""

    env: str
    script: Callable[[np.ndarray], np.ndarray]
    dataset_episodes: int
    epsilon: float = 0.02

    evaluation_episodes = 100

    def __post_init__(self) -> None:
        self.episode_length = gymnasium.spec(self.env).max_episode_steps or 0

    @override
    def format_return(self, value: float, behavior_return: float) -> str:
        return f"{value:.0f}"

    @override
    def reset(self) -> np.ndarray:
        self.envs = [gymnasium.make(self.env).unwrapped for _ in range(self.batch_size)]
        seeds = self.rng.integers(2**31, size=self.batch_size).tolist()
        self.observations = np.array(
            [env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds, strict=True)]
        )
        return self.observations.copy()

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards = np.zeros(self.batch_size)
        self.terminated = self.terminated.copy()
        for index in np.flatnonzero(~self.terminated):
            result = self.envs[index].step(int(actions[index]))
            self.observations[index], rewards[index], self.terminated[index], _, _ = result
        return self.observations.copy(), rewards

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        action_count = self.envs[0].action_space.n
        random_actions = self.behavior_rng.integers(action_count, size=self.batch_size)
        explores = self.behavior_rng.random(self.batch_size) < self.epsilon
        return np.where(explores, random_actions, self.script(observations))


CARTPOLE = ScriptedTask("CartPole-v1", lambda states: 1 * (states @ [0.1, 0.3, 3, 1] > 0), 20)
ACROBOT = ScriptedTask("Acrobot-v1", lambda states: 2 * (states[:, 5] > states[:, 4]), 117)
MOUNTAIN_CAR = ScriptedTask("MountainCar-v0", lambda states: 2 * (states[:, 1] >= 0), 80)
