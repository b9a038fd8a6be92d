"""Control loops whose behavior policy is a PID controller without noise."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple, override

import numpy as np

from experiments.plants.base import Plant


class Gains(NamedTuple):
    """The gains of each loop, in the plant's units for one step."""

    proportional: Any
    integral: Any
    derivative: Any = 0.0
    feedforward: Any = 0.0


@dataclasses.dataclass
class ControlLoop(Plant):
    """Observes the measurements, their set points, any measured load, and unused sensors.

    The reward is the negated squared distance of the next measurements from the set points.
    """

    gains: Gains | None = None  # By default the `installed_gains`.
    move_probability: float = 0.02  # Of each set point, in each step.
    unused_sensor_count: int = 0

    installed_gains: ClassVar[Gains]
    reference_gains: ClassVar[Gains]  # The best on a simulator's tuning seeds.
    set_point_range: ClassVar[tuple[Any, Any]]
    action_range: ClassVar[tuple[float, float]] = (0, 100)
    initial_action: ClassVar[Any]
    delay: ClassVar[int] = 0
    sensor_noise: ClassVar[float]

    episode_length = 400
    dataset_episodes = 30
    evaluation_episodes = 100

    @abc.abstractmethod
    def reset_process(self) -> None:
        """Samples the initial `output`, (batch, loops), and any `load`, (batch, 1)."""

    @abc.abstractmethod
    def advance_process(self, actions: np.ndarray) -> None:
        """Updates `output` and `load` for the actions that reach the process."""

    @override
    def reset(self) -> np.ndarray:
        self.output = self.load = np.zeros((self.batch_size, 0))
        self.reset_process()
        self.integral = self.initial_action + np.zeros_like(self.output)
        self.pending_actions = [self.integral.copy()] * self.delay
        self.set_points = self._sample_set_points()
        self.unused = self.rng.normal(size=(self.batch_size, self.unused_sensor_count))
        self.previous_measurements: np.ndarray | None = None
        return self._get_observations()

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        applied, *self.pending_actions = *self.pending_actions, actions.clip(*self.action_range)
        self.advance_process(applied)
        self.unused = 0.98 * self.unused + self.rng.normal(0, 0.2, self.unused.shape)
        previous = self.set_points
        moves = self.rng.random(previous.shape) < self.move_probability
        self.set_points = np.where(moves, self._sample_set_points(), previous)
        observations = self._get_observations()
        errors = observations[:, : previous.shape[1]] - previous
        return observations, -np.square(errors).sum(axis=1)

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        count, gains = self.output.shape[1], self.gains or self.installed_gains
        gains = Gains(*(np.reshape(gain, (1, -1)) for gain in gains))
        measurements, set_points = observations[:, :count], observations[:, count : 2 * count]
        errors, previous = set_points - measurements, self.previous_measurements
        self.previous_measurements = measurements
        actions = gains.proportional * errors + gains.feedforward * self.load.sum(1, keepdims=True)
        if previous is not None:
            actions -= gains.derivative * (measurements - previous)
        integral = self.integral + gains.integral * errors
        limited = (actions + integral).clip(*self.action_range)
        self.integral = np.where(limited == actions + integral, integral, self.integral)
        return limited

    def _sample_set_points(self) -> np.ndarray:
        low, high = np.reshape(self.set_point_range, (2, 1, -1))
        fractions = self.rng.random(self.output.shape)
        return low + (high - low) * (fractions if self.move_probability else 0 * fractions + 0.5)

    def _get_observations(self) -> np.ndarray:
        measurements = self.rng.normal(self.output, self.sensor_noise)
        return np.hstack([measurements, self.set_points, self.load, self.unused])


class PhLoop(ControlLoop):
    """A neutralization tank. Its gain is highest at pH 7, and the acid load is not measured."""

    installed_gains = Gains(0.05, 0.012)
    reference_gains = Gains(0.62, 0.058)
    set_point_range, action_range, initial_action = (6.0, 8.5), (-2, 2), 0.0
    delay, sensor_noise = 2, 0.01

    @override
    def reset_process(self) -> None:
        self.base_excess, self.acid_load = self.rng.normal(0, 0.1, (2, self.batch_size, 1))
        self.output = 7 + np.arcsinh(4 * self.base_excess)

    @override
    def advance_process(self, actions: np.ndarray) -> None:
        self.base_excess = 0.85 * self.base_excess + 0.15 * (actions - self.acid_load)
        self.acid_load = self.rng.normal(0.99 * self.acid_load, 0.014)
        self.output = 7 + np.arcsinh(4 * self.base_excess)


class CoupledZones(ControlLoop):
    """Two zones of an extruder. Each heater also warms the other zone, through its own lag."""

    installed_gains = Gains((0.5, 0.4), (0.03, 0.02))
    reference_gains = Gains((6.2, 6.9), (0.22, 0.24))
    set_point_range, initial_action = ((190.0, 195.0), (210.0, 215.0)), 50.0
    delay, sensor_noise = 1, 0.1

    @override
    def reset_process(self) -> None:
        self.heat, self.heat_loss = np.zeros((2, self.batch_size, 2))
        self.output = self.rng.normal([200, 205], 2, (self.batch_size, 2))

    @override
    def advance_process(self, actions: np.ndarray) -> None:
        self.heat += 0.35 * (actions - 50 - self.heat)
        self.heat_loss = self.rng.normal(0.99 * self.heat_loss, 0.25)
        steady_state = self.heat @ [[1.2, 0.55], [0.6, 1.0]] + [[200, 205]] - self.heat_loss
        self.output = self.output + np.array([[0.06, 0.045]]) * (steady_state - self.output)


class Dryer(ControlLoop):
    """A belt dryer. Steam lowers the outlet moisture, and the feed's moisture is measured."""

    installed_gains = Gains(-0.8, -0.09)
    reference_gains = Gains(-7.0, -0.29, 0, 2.9)
    set_point_range, initial_action = (10.0, 14.0), 50.0
    delay, sensor_noise = 6, 0.05

    @override
    def reset_process(self) -> None:
        self.load = self.rng.normal(0, 2, (self.batch_size, 1))
        self.loads_on_belt = [self.load] * (self.delay + 1)
        self.air_humidity = np.zeros_like(self.load)
        self.output = self.rng.normal(12, 0.5, self.load.shape)

    @override
    def advance_process(self, actions: np.ndarray) -> None:
        load, *self.loads_on_belt = *self.loads_on_belt, self.load
        steady_state = 12 - 0.2 * (actions - 50) + 0.6 * load + self.air_humidity
        self.output = self.output + 0.1 * (steady_state - self.output)
        self.load = self.rng.normal(0.985 * self.load, 0.35)
        self.air_humidity = self.rng.normal(0.99 * self.air_humidity, 0.04)


class LevelLoop(ControlLoop):
    """A surge drum: an integrating process with a square-root valve and an unmeasured outflow."""

    installed_gains = Gains(0.6, 0.012, 0.5)
    reference_gains = Gains(3.4, 0.0)
    set_point_range, initial_action = (40.0, 60.0), 45.0
    delay, sensor_noise = 3, 0.15

    @override
    def reset_process(self) -> None:
        self.output = self.rng.normal(50, 3, (self.batch_size, 1))
        self.outflow = np.zeros_like(self.output)

    @override
    def advance_process(self, actions: np.ndarray) -> None:
        self.outflow = self.rng.normal(0.98 * self.outflow, 0.015)
        self.output = self.output + 0.6 * (np.sqrt(actions) - 6.7) - self.outflow
