"""Process plants: the tank's variants, a thermostat, a PI loop and a house."""

import dataclasses
from typing import override

import numpy as np

from experiments import heated_tank
from experiments.plants.base import Plant


@dataclasses.dataclass
class Tank(Plant):
    """The heated tank, with optional irrelevant sensors, dead time and action noise."""

    irrelevant_sensor_count: int = 0
    delay: int = 0  # The dead time of both valves, in steps.
    noise: float = 10.0  # The std of the behavior policy's valve openings, in percent.

    episode_length = heated_tank.SHIFT_MINUTES
    dataset_episodes = 21

    @override
    def reset(self) -> np.ndarray:
        self.state = heated_tank.sample_initial_states(self.rng, self.batch_size)
        self.irrelevant_readings = self.rng.normal(
            size=(self.batch_size, self.irrelevant_sensor_count)
        )
        self.pending_actions = [np.tile([42.0, 45.0], (self.batch_size, 1))] * self.delay
        return np.hstack([self.state, self.irrelevant_readings])

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        applied_actions, *self.pending_actions = *self.pending_actions, actions
        self.state, cost = heated_tank.advance_states(self.state, applied_actions, self.rng)
        self.irrelevant_readings = 0.98 * self.irrelevant_readings + self.rng.normal(
            0, 0.2, self.irrelevant_readings.shape
        )
        return np.hstack([self.state, self.irrelevant_readings]), -cost

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        return heated_tank.compute_behavior_actions(observations, self.behavior_rng, self.noise)


class Thermostat(Plant):
    """A thermostat with a proportional behavior policy. The second sensor is noise."""

    episode_length = 50
    dataset_episodes = 100

    @override
    def reset(self) -> np.ndarray:
        self.temperature = self.rng.uniform(17, 23, self.batch_size)
        return self._get_observations()

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        reward = -((self.temperature - 20) ** 2)
        self.temperature += 0.02 * (actions[:, 0] - 50) + self.rng.normal(0, 0.5, self.batch_size)
        return self._get_observations(), reward

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        return self.behavior_rng.normal(50 - 10 * (observations[:, :1] - 20), 5).clip(0, 100)

    def _get_observations(self) -> np.ndarray:
        return np.column_stack([self.temperature, self.rng.normal(size=self.batch_size)])


class PiLoop(Plant):
    """A first-order lag with dead time under a noiseless PI loop. The load is not measured."""

    episode_length = 500
    dataset_episodes = 20

    @override
    def reset(self) -> np.ndarray:
        self.level = self.rng.normal(50, 2, self.batch_size)
        self.load = np.zeros(self.batch_size)
        self.target = self.rng.uniform(40, 60, self.batch_size)
        self.integral = np.full(self.batch_size, 50.0)
        self.pending_actions = [self.integral.copy()] * 4
        return np.column_stack([self.level, self.target])

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        applied_actions, *self.pending_actions = *self.pending_actions, actions[:, 0]
        self.load = 0.99 * self.load + self.rng.normal(0, 0.7, self.batch_size)
        self.level += 0.1 * (applied_actions + self.load - self.level)
        reward = -((self.level - self.target) ** 2) - 0.02 * applied_actions
        changes_target = self.rng.random(self.batch_size) < 0.01
        self.target = np.where(
            changes_target, self.rng.uniform(40, 60, self.batch_size), self.target
        )
        return np.column_stack([self.level, self.target]), reward

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        error = observations[:, 1] - observations[:, 0]
        self.integral += 0.04 * error
        return (self.integral + 0.4 * error).clip(0, 100)[:, None]


class MildDays(Plant):
    """A house whose return depends mostly on the weather. Its heat loss rises below 5 °C."""

    episode_length = 96
    dataset_episodes = 104

    @override
    def reset(self) -> np.ndarray:
        self.outdoor_temperature = self.rng.uniform(-12, 18, self.batch_size)
        self.indoor_temperature = self.rng.normal(20, 1, self.batch_size)
        return np.column_stack([self.indoor_temperature, self.outdoor_temperature])

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heat = actions[:, 0].clip(0, 100)
        self.indoor_temperature += 0.02 * (
            heat - self._compute_heat_loss(self.indoor_temperature, self.outdoor_temperature)
        )
        self.indoor_temperature += self.rng.normal(0, 0.05, self.batch_size)
        self.outdoor_temperature += self.rng.normal(0, 0.1, self.batch_size)
        reward = -0.05 * heat - (self.indoor_temperature - 20) ** 2
        return np.column_stack([self.indoor_temperature, self.outdoor_temperature]), reward

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        indoor_temperature, outdoor_temperature = observations.T
        heat = self._compute_heat_loss(20, outdoor_temperature) + 8 * (20 - indoor_temperature)
        return self.behavior_rng.normal(heat, 2).clip(0, 100)[:, None]

    @staticmethod
    def _compute_heat_loss(
        indoor_temperature: np.ndarray | float, outdoor_temperature: np.ndarray
    ) -> np.ndarray:
        return 1.2 * (indoor_temperature - outdoor_temperature) + 2.5 * (
            5 - outdoor_temperature
        ).clip(0)
