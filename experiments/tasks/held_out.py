"""Six tasks from Gymnasium and scikit-learn, on which no default was designed or tuned."""

from typing import Any, override

import gymnasium
import numpy as np
import sklearn.datasets
import sklearn.linear_model
from gymnasium.envs.toy_text import TaxiEnv

from experiments.tasks.bandits import BanditTask
from experiments.tasks.base import Task, sample_epsilon_greedy
from experiments.tasks.tabular import TabularTask


class Taxi(TabularTask):
    """Deterministic planning with subgoals. The four factors of the state are each one-hot."""

    episode_length = 200
    dataset_episodes = 500
    evaluation_episodes = 500
    epsilon = 0.6
    _FACTOR_SIZES = 5, 5, 5, 4  # Row, column, passenger's location and destination.

    @override
    def create_env(self) -> Any:
        return TaxiEnv()

    @override
    def encode_states(self, states: np.ndarray) -> np.ndarray:
        factors = zip(self._FACTOR_SIZES, np.unravel_index(states, self._FACTOR_SIZES), strict=True)
        return np.hstack([np.eye(size, dtype=np.float32)[values] for size, values in factors])


class DiabetesDosing(BanditTask):
    """A bandit with a continuous action, which costs its distance to a patient's target.

    The behavior policy sees only the body mass index. The reference is a ridge regression on the
    recorded patients' targets, which the dataset does not contain.
    """

    dataset_episodes = 5000
    recorded_rows = slice(0, 300)
    evaluation_rows = slice(300, None)
    _BODY_MASS_INDEX = 2

    @override
    def load_examples(self) -> tuple[np.ndarray, np.ndarray]:
        features, targets = sklearn.datasets.load_diabetes(return_X_y=True)
        return features / features.std(axis=0), (targets - targets.mean()) / targets.std()

    @override
    def compute_rewards(self, actions: np.ndarray) -> np.ndarray:
        return -np.abs(actions[:, 0] - self.targets)

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        return self.behavior_rng.normal(0.2 * observations[:, [self._BODY_MASS_INDEX]] - 0.3, 0.6)

    @override
    def compute_reference_actions(self, observations: np.ndarray) -> np.ndarray:
        features, targets = (array[self.recorded_rows] for array in self.examples)
        return sklearn.linear_model.Ridge().fit(features, targets).predict(observations)[:, None]


class GymnasiumTask(Task):
    """A task with one Gymnasium environment for each episode."""

    env_id: str
    observed_columns: Any = slice(None)

    @override
    def reset(self) -> np.ndarray:
        self.envs = [gymnasium.make(self.env_id).unwrapped for _ in range(self.batch_size)]
        seeds = self.rng.integers(2**31, size=self.batch_size).tolist()
        states = [env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds, strict=True)]
        self.states = np.array(states, np.float32)
        return self.states[:, self.observed_columns].copy()

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, self.terminated = np.zeros(self.batch_size), self.terminated.copy()
        for i in np.flatnonzero(~self.terminated):
            self.states[i], rewards[i], self.terminated[i], _, _ = self.envs[i].step(actions[i])
        return self.states[:, self.observed_columns].copy(), rewards


class Blackjack(GymnasiumTask):
    """Short episodes whose return is mostly chance. The behavior policy imitates the dealer."""

    env_id = "Blackjack-v1"
    episode_length = 20  # No hand can be longer.
    dataset_episodes = 30_000
    evaluation_episodes = 40_000

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        return sample_epsilon_greedy(self.behavior_rng, 1 * (observations[:, 0] < 17), 2, 0.4)

    @override
    def compute_reference_actions(self, observations: np.ndarray) -> np.ndarray:
        """Returns the optimal actions (Sutton and Barto, 2018, figure 5.2)."""
        total, dealer_card, has_usable_ace = observations.T
        # The lowest total at which to stand, by the dealer's card from the ace to ten.
        hard_totals = np.array([17, 13, 13, 12, 12, 12, 17, 17, 17, 17])
        soft_totals = np.array([19, 18, 18, 18, 18, 18, 18, 18, 19, 19])
        index = dealer_card.astype(int) - 1
        return 1 * (total < np.where(has_usable_ace, soft_totals[index], hard_totals[index]))


class ContinuousMountainCar(GymnasiumTask):
    """A deceptive reward: force costs at once, and the goal pays only after hundreds of steps."""

    env_id = "MountainCarContinuous-v0"
    episode_length = 999
    dataset_episodes = 60
    evaluation_episodes = 100

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        forces = 0.1 * np.sign(observations[:, 1:])
        return self.behavior_rng.normal(forces, 0.5).clip(-1, 1)

    @override
    def compute_reference_actions(self, observations: np.ndarray) -> np.ndarray:
        return np.where(observations[:, 1:] < 0, -0.2, 0.2)


class PositionOnlyCartPole(GymnasiumTask):
    """A partially observed, unstable system: CartPole without its two velocities.

    Both policies use finite differences. The behavior policy ignores the cart, which drifts away.
    """

    env_id = "CartPole-v1"
    observed_columns = slice(0, None, 2)
    episode_length = 500
    dataset_episodes = 150
    evaluation_episodes = 100
    _TIME_STEP = 0.02

    @override
    def reset(self) -> np.ndarray:
        self.previous_observations = super().reset()
        return self.previous_observations

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        actions = self._step_controller(observations, [0, 3], [0, 0.3])
        return sample_epsilon_greedy(self.behavior_rng, actions, 2, 0.4)

    @override
    def compute_reference_actions(self, observations: np.ndarray) -> np.ndarray:
        return self._step_controller(observations, [0.1, 3], [0.2, 0.6])

    def _step_controller(
        self, observations: np.ndarray, position_gains: list[float], velocity_gains: list[float]
    ) -> np.ndarray:
        velocities = (observations - self.previous_observations) / self._TIME_STEP
        self.previous_observations = observations
        return 1 * (observations @ position_gains + velocities @ velocity_gains > 0)


class Reacher(GymnasiumTask):
    """A goal-conditioned arm in MuJoCo, under a PD controller on its inverse kinematics."""

    env_id = "Reacher-v5"
    episode_length = 50
    dataset_episodes = 400
    _LINK_LENGTHS = 0.1, 0.11

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        torques = self._compute_torques(observations, 0.01, 0.02)
        return self.behavior_rng.normal(torques, 0.1).clip(-1, 1)

    @override
    def compute_reference_actions(self, observations: np.ndarray) -> np.ndarray:
        return self._compute_torques(observations, 0.12, 0.035)

    def _compute_torques(
        self, observations: np.ndarray, proportional_gain: float, derivative_gain: float
    ) -> np.ndarray:
        cosines, sines, targets, velocities, _ = np.hsplit(observations, 5)
        angles, (upper, lower) = np.arctan2(sines, cosines), self._LINK_LENGTHS
        target = targets[:, 0] + 1j * targets[:, 1]
        elbow_cosine = (np.abs(target) ** 2 - upper**2 - lower**2) / (2 * upper * lower)
        errors = []
        for elbow in np.outer([1, -1], np.arccos(elbow_cosine.clip(-1, 1))):
            shoulder = np.angle(target / (upper + lower * np.exp(1j * elbow)))
            shoulder_error = np.angle(np.exp(1j * (shoulder - angles[:, 0])))
            errors.append(np.column_stack([shoulder_error, elbow - angles[:, 1]]))
        nearest = np.linalg.norm(errors, axis=2).argmin(axis=0)
        error = np.array(errors)[nearest, np.arange(self.batch_size)]
        return (proportional_gain * error - derivative_gain * velocities).clip(-1, 1)
