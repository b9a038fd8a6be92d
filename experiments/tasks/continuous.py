"""Continuous control: a noisy smooth plant, a multimodal behavior policy, and a sparse reward."""

from typing import override

import numpy as np
import scipy.sparse.csgraph

from experiments.tasks.base import Task


class FourTank(Task):
    """Johansson's quadruple tank, with PC-Gym's parameters, under a noisy, detuned PI loop.

    Observations are four levels in metres and the set points of the lower two. Actions are two pump
    voltages. Each pump mostly feeds the upper tank that drains into the other pump's lower tank.
    """

    episode_length = 100
    dataset_episodes = 200
    _SAMPLE_PERIOD = 16.0  # Seconds.
    _SUBSTEP_COUNT = 16
    _VOLTAGE_RANGE = 1.0, 10.0
    _OUTLET_COEFFICIENTS = np.array([3.5e-3, 3e-3, 2e-3, 2.5e-3]) * np.sqrt(2 * 9.81)
    _PUMP_FLOWS = np.array([[0.2, 0, 0, 0.8], [0, 0.2, 0.8, 0]]) * [[8.5e-4], [9.5e-4]]

    @override
    def reset(self) -> np.ndarray:
        shape = (self.batch_size, 4)
        self.levels = self.rng.uniform(-0.05, 0.05, shape) + [0.14, 0.17, 0.28, 0.15]
        self.change_steps = self.rng.integers([25, 58], [42, 76], (self.batch_size, 2))
        # Each set point is the steady state of a pair of voltages, so it is reachable.
        inflows = self.rng.uniform(4, 8.5, (self.batch_size, 3, 2)) @ self._PUMP_FLOWS
        self.schedule = ((inflows[..., :2] + inflows[..., 2:]) / self._OUTLET_COEFFICIENTS[:2]) ** 2
        self.integral = np.full((self.batch_size, 2), 0.5)
        self.step_index = 0
        return self._get_observations()

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inflows = actions.clip(*self._VOLTAGE_RANGE) @ self._PUMP_FLOWS
        duration = self._SAMPLE_PERIOD / self._SUBSTEP_COUNT
        for _ in range(self._SUBSTEP_COUNT):  # The midpoint method.
            midpoint = self.levels + duration / 2 * self._compute_rates(self.levels, inflows)
            self.levels = self.levels + duration * self._compute_rates(midpoint, inflows)
        rewards = -100 * np.square(self.levels[:, :2] - self._get_set_points()).sum(axis=1)
        self.step_index += 1
        return self._get_observations(), rewards

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        noise = self.behavior_rng.normal(0, 0.08, (self.batch_size, 2))
        return self._convert_to_voltages(self._step_controller(observations, 1.5, 0.1) + noise)

    @override
    def compute_reference_actions(self, observations: np.ndarray) -> np.ndarray:
        return self._convert_to_voltages(self._step_controller(observations, 10, 0.5))

    def _step_controller(
        self, observations: np.ndarray, proportional_gain: float, integral_gain: float
    ) -> np.ndarray:
        errors = (observations[:, 4:] - observations[:, :2])[:, ::-1]
        self.integral = (self.integral + integral_gain * errors).clip(0, 1)
        return self.integral + proportional_gain * errors

    def _convert_to_voltages(self, fractions: np.ndarray) -> np.ndarray:
        return np.interp(fractions, (0, 1), self._VOLTAGE_RANGE)

    def _compute_rates(self, levels: np.ndarray, inflows: np.ndarray) -> np.ndarray:
        outflows = self._OUTLET_COEFFICIENTS * np.sqrt(levels.clip(0))
        rates = inflows - outflows
        rates[:, :2] += outflows[:, 2:]
        return rates

    def _get_set_points(self) -> np.ndarray:
        segments = (self.step_index + 1 >= self.change_steps).sum(axis=1)
        return self.schedule[np.arange(self.batch_size), segments]

    def _get_observations(self) -> np.ndarray:
        measurements = self.levels * self.rng.normal(1, 0.005, self.levels.shape)
        return np.hstack([measurements, self._get_set_points()])


class Obstacle(Task):
    """A point under velocity control, which operators steer left or right around a disc.

    A step costs 1. Reaching the goal pays 100, a collision costs 100, and either terminates.
    """

    episode_length = 120
    dataset_episodes = 440
    evaluation_episodes = 500
    _GOAL = np.array([0, 1.5])
    _MAX_VELOCITY = np.array([0.7, 0.1])

    @override
    def reset(self) -> np.ndarray:
        self.positions = self.rng.uniform([-0.15, -2.5], [0.15, -1], (self.batch_size, 2))
        self.lanes = self.behavior_rng.choice([-0.7, 0.7], self.batch_size)
        self.speeds = self.behavior_rng.uniform(0.5, 0.9, self.batch_size)
        return self.positions

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        noise = self.rng.normal(0, 0.005, self.positions.shape)
        self.positions = self.positions + self._MAX_VELOCITY * actions.clip(-1, 1) + noise
        has_collided = np.linalg.norm(self.positions, axis=1) < 0.4
        has_arrived = np.linalg.norm(self.positions - self._GOAL, axis=1) < 0.2
        self.terminated = self.terminated | has_collided | has_arrived
        return self.positions, np.select([has_collided, has_arrived], [-100.0, 100.0], -1.0)

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        noise = self.behavior_rng.normal(0, [0.05, 0.15], observations.shape)
        return (self._compute_velocities(observations, self.speeds) + noise).clip(-1, 1)

    @override
    def compute_reference_actions(self, observations: np.ndarray) -> np.ndarray:
        return self._compute_velocities(observations, np.ones(self.batch_size)).clip(-1, 1)

    def _compute_velocities(self, positions: np.ndarray, speeds: np.ndarray) -> np.ndarray:
        x, y = positions.T
        is_passing = (y > -0.52) & (y < 0.5)
        lateral = np.where(is_passing, (self.lanes - x) / self._MAX_VELOCITY[0], -x / 2)
        forward = np.minimum(speeds, (self._GOAL[1] - y) / self._MAX_VELOCITY[1])
        return np.column_stack([lateral, forward])


class PointMaze(Task):
    """D4RL's medium maze: a ball that is rewarded within 0.45 m of one fixed goal.

    The behavior policy drives noisily between random cells, so a good policy must stitch its paths.
    Observations are position and velocity. Walls are soft contacts with MuJoCo's default constants.
    """

    episode_length = 500
    dataset_episodes = 200
    _LAYOUT = """
        ########
        #..##..#
        #..#...#
        ##...###
        #..#...#
        #.#..#.#
        #...#.G#
        ########
    """
    _TIME_STEP = 0.01
    _MASS = 4.18879
    _CONTACT_DISTANCE = 0.102  # The ball's radius and the contact margin.
    _IMPEDANCE, _CONTACT_DAMPING, _CONTACT_STIFFNESS = 0.95, 105.26, 2631.6

    def __init__(self) -> None:
        grid = np.array([list(row) for row in self._LAYOUT.split()])
        rows, columns = np.indices(grid.shape)
        centers = np.stack([columns - 3.5, 3.5 - rows], axis=-1)
        self.walls, self.cells = centers[grid == "#"], centers[grid != "#"]
        self.goal_index = int(np.argmax(grid[grid != "#"] == "G"))
        is_adjacent = np.abs(self.cells[:, None] - self.cells).sum(axis=-1) == 1
        # Entry [target, cell] is the cell that follows `cell` on a shortest path to `target`.
        _, self.waypoints = scipy.sparse.csgraph.shortest_path(
            is_adjacent, return_predecessors=True
        )
        np.fill_diagonal(self.waypoints, np.arange(len(self.cells)))

    @override
    def reset(self) -> np.ndarray:
        starts = self.rng.choice(np.delete(self.cells, self.goal_index, axis=0), self.batch_size)
        self.positions = starts + self.rng.uniform(-0.25, 0.25, starts.shape)
        self.velocities = np.zeros_like(starts)
        self.targets = self.behavior_rng.integers(len(self.cells), size=self.batch_size)
        return np.hstack([self.positions, self.velocities])

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.velocities = self.velocities.clip(-5, 5)
        accelerations = (100 * actions.clip(-1, 1) - self.velocities) / self._MASS
        accelerations = self._add_contact_accelerations(accelerations)
        implicit_damping = self._MASS / (self._MASS + self._TIME_STEP)
        self.velocities = self.velocities + self._TIME_STEP * implicit_damping * accelerations
        self.positions = self.positions + self._TIME_STEP * self.velocities
        distances = np.linalg.norm(self.positions - self.cells[self.goal_index], axis=1)
        return np.hstack([self.positions, self.velocities]), 1.0 * (distances <= 0.45)

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        forces = self._compute_forces(observations, self.targets)
        distances = np.linalg.norm(observations[:, :2] - self.cells[self.targets], axis=1)
        new_targets = self.behavior_rng.integers(len(self.cells), size=self.batch_size)
        self.targets = np.where(distances < 0.3, new_targets, self.targets)
        return (forces + self.behavior_rng.normal(0, 0.5, forces.shape)).clip(-1, 1)

    @override
    def compute_reference_actions(self, observations: np.ndarray) -> np.ndarray:
        return self._compute_forces(observations, np.full(self.batch_size, self.goal_index))

    def _compute_forces(self, observations: np.ndarray, targets: np.ndarray) -> np.ndarray:
        positions, velocities = np.hsplit(observations, 2)
        cell_indices = np.square(positions[:, None] - self.cells).sum(axis=-1).argmin(axis=1)
        waypoints = self.cells[self.waypoints[targets, cell_indices]]
        return (10 * (waypoints - positions) - velocities).clip(-1, 1)

    def _add_contact_accelerations(self, accelerations: np.ndarray) -> np.ndarray:
        """Resolves the contacts with the two nearest wall cells, one after the other."""
        offsets = self.positions[:, None] - self.walls
        offsets = offsets - offsets.clip(-0.5, 0.5)
        distances = np.linalg.norm(offsets, axis=-1)
        episodes = np.arange(self.batch_size)
        for wall_indices in distances.argsort(axis=1).T[:2]:
            distance = distances[episodes, wall_indices]
            normals = offsets[episodes, wall_indices] / distance[:, None].clip(1e-9)
            penetration = self._CONTACT_DISTANCE - distance
            target = self._CONTACT_STIFFNESS * penetration
            target -= self._CONTACT_DAMPING * np.vecdot(self.velocities, normals)
            correction = self._IMPEDANCE * (target - np.vecdot(accelerations, normals)).clip(0)
            accelerations = accelerations + (correction * (penetration > 0))[:, None] * normals
        return accelerations
