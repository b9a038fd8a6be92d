"""Published benchmarks: two plants of NeoRL-2 (Gao et al., 2025), and the Industrial Benchmark."""

import dataclasses
from typing import override

import numpy as np

from experiments.plants.base import Plant


class Dmsd(Plant):
    """Two masses between two walls, joined by springs and dampers, to be held at two targets."""

    episode_length = 100
    dataset_file = "DMSD-train.npz"
    reference_returns = 30.60, 849.51

    @override
    def reset(self) -> np.ndarray:
        self.step_index = 0
        shape = (self.batch_size, 2)
        self.state = np.hstack(
            [self.rng.uniform(-bound, bound, shape) for bound in (0.25, 0.1, 1.5)]
        )
        return self.state

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        position, velocity, target = np.split(self.state, 3, axis=1)
        force = 30 * actions.clip(-1, 1) + (2 * position + 4 * velocity) @ np.array(
            [[-2, 1], [1, -2]]
        )
        position = position + 0.2 * velocity
        velocity = velocity + 0.2 * force / 20
        self.step_index += 1
        if self.step_index == 50:
            changes_target = self.rng.random((self.batch_size, 1)) < 0.5
            target = np.where(changes_target, self.rng.uniform(-1.5, 1.5, target.shape), target)
        self.state = np.hstack([position, velocity, target])
        return self.state, -np.log(np.abs(position - target) + 0.01).sum(axis=1)


class Pipeline(Plant):
    """A gate whose flow reaches the outlet 19 steps later."""

    episode_length = 1000
    dataset_file = "Pipeline-rebuilt.npz"
    reference_returns = -296.0, 751.0
    _TARGETS = (50.0, 80.0, 110.0, 140.0)

    @override
    def reset(self) -> np.ndarray:
        # The flows of the last 45 steps, newest first.
        self.flows = np.tile(self.rng.uniform(80, 120, (self.batch_size, 1)), 45)
        self.target = self.rng.choice(self._TARGETS, (self.batch_size, 1))
        self.actions = np.zeros((self.batch_size, 25))
        return self._get_observations()

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        actions = actions.clip(-1, 1)
        self.flows = np.hstack([(self.flows[:, :1] + actions).clip(0, 200), self.flows[:, :-1]])
        self.actions = np.hstack([actions, self.actions[:, :-1]])
        changes_target = self.rng.random((self.batch_size, 1)) < 0.003
        self.target = np.where(
            changes_target, self.rng.choice(self._TARGETS, changes_target.shape), self.target
        )
        return self._get_observations(), (
            2 - np.abs(self.flows[:, 19] - self.target[:, 0]) / 100
        ) ** 2 - 3

    def _get_observations(self) -> np.ndarray:
        return np.hstack([self.flows[:, 19:20], self.target, self.flows[:, 20:], self.actions])


@dataclasses.dataclass
class Industrial(Plant):
    """Hein et al. (2017), from `pip install --no-deps industrial-benchmark-python`."""

    goal: float  # The behavior policy's target for each steering variable.
    epsilon: float = 0.2

    episode_length = 300
    dataset_episodes = 100
    evaluation_episodes = 25

    @override
    def reset(self) -> np.ndarray:
        vars(np).update(float=float, int=int)  # The package still uses these names.
        from industrial_benchmark_python.IDS import IDS

        self.simulators = [
            IDS(70, inital_seed=seed) for seed in self.rng.integers(2**31, size=self.batch_size)
        ]
        return self._read_variables("pvghfc")

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for simulator, action in zip(self.simulators, actions, strict=True):
            simulator.step(action)
        return self._read_variables("pvghfc"), -self._read_variables(["cost"])[:, 0] / 100

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        steering_actions = (self.goal - observations[:, 1:4]).clip(-1, 1)
        explores = self.behavior_rng.random((self.batch_size, 1)) < self.epsilon
        return np.where(
            explores, self.behavior_rng.uniform(-1, 1, steering_actions.shape), steering_actions
        )

    def _read_variables(self, names: str | list[str]) -> np.ndarray:
        return np.array(
            [[simulator.state[name] for name in names] for simulator in self.simulators], float
        )
