"""Finite MDPs with Gymnasium's transition tables."""

import abc
import functools
from typing import Any, override

import numpy as np
from gymnasium.envs.toy_text import FrozenLakeEnv

from experiments.tasks.base import Task, sample_epsilon_greedy


class TabularTask(Task):
    """A finite MDP whose behavior policy is ε-greedy in the optimal discounted Q-values.

    The reference is the optimal policy for `episode_length` undiscounted steps.
    """

    epsilon: float

    @abc.abstractmethod
    def create_env(self) -> Any:
        """Returns the Gymnasium environment, which has `P` and `initial_state_distrib`."""

    @abc.abstractmethod
    def encode_states(self, states: np.ndarray) -> np.ndarray:
        """Returns the observations of the state indices `states`."""

    @functools.cached_property
    def env(self) -> Any:
        """The Gymnasium environment."""
        return self.create_env()

    @functools.cached_property
    def outcomes(self) -> np.ndarray:
        """Probability, next state, reward and terminal flag, (4, states, actions, outcomes)."""
        table = self.env.P
        outcome_count = max(len(entries) for row in table.values() for entries in row.values())
        outcomes = np.zeros((len(table), len(table[0]), outcome_count, 4))
        for state, action in np.ndindex(outcomes.shape[:2]):
            outcomes[state, action, : len(table[state][action])] = table[state][action]
        return np.moveaxis(outcomes, -1, 0)

    def compute_greedy_actions(self, discount: float) -> np.ndarray:
        """Returns each state's best action by value iteration, (steps to go, states)."""
        probabilities, next_states, rewards, terminals = self.outcomes
        values, actions = np.zeros(len(rewards)), []
        for _ in range(self.episode_length):
            targets = rewards + discount * (1 - terminals) * values[next_states.astype(int)]
            q_values = np.vecdot(probabilities, targets)
            values = q_values.max(axis=1)
            actions.append(q_values.argmax(axis=1))
        return np.array(actions)

    @override
    def reset(self) -> np.ndarray:
        probabilities = self.env.initial_state_distrib
        self.states = self.rng.choice(len(probabilities), self.batch_size, p=probabilities)
        self.behavior_actions = self.compute_greedy_actions(0.99)[-1]
        self.reference_actions = self.compute_greedy_actions(1.0)
        self.steps_to_go = self.episode_length
        return self.encode_states(self.states)

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outcomes = self.outcomes[:, self.states, actions.astype(int)]
        indices = (outcomes[0].cumsum(axis=1) > self.rng.random((self.batch_size, 1))).argmax(1)
        _, next_states, rewards, terminals = outcomes[:, np.arange(self.batch_size), indices]
        self.states = next_states.astype(int)
        self.terminated = self.terminated | (terminals > 0)
        self.steps_to_go = max(self.steps_to_go - 1, 1)
        return self.encode_states(self.states), rewards

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        greedy_actions, action_count = self.behavior_actions[self.states], self.outcomes.shape[2]
        return sample_epsilon_greedy(self.behavior_rng, greedy_actions, action_count, self.epsilon)

    @override
    def compute_reference_actions(self, observations: np.ndarray) -> np.ndarray:
        return self.reference_actions[self.steps_to_go - 1, self.states]


class FrozenLake(TabularTask):
    """The slippery 8 × 8 lake, with one-hot observations."""

    episode_length = 200
    dataset_episodes = 850
    evaluation_episodes = 8000
    epsilon = 0.3

    @override
    def create_env(self) -> Any:
        return FrozenLakeEnv(map_name="8x8")

    @override
    def encode_states(self, states: np.ndarray) -> np.ndarray:
        return np.eye(64, dtype=np.float32)[states]
