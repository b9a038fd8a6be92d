"""Suboptimal behavior policies for three small tasks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from experiments import heated_tank
from rem_tsrl import envs
from rem_tsrl.data import Episode
from rem_tsrl.envs import recording

BehaviorPolicy = Callable[[np.ndarray, np.random.Generator], Any]


def control_pendulum(observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the torque of a low-gain energy and PD controller, with strong Gaussian noise."""
    cos, sin, angular_velocity = observation
    energy = angular_velocity**2 / 30 + cos - 1
    is_upright = cos > 0.85
    torque = (
        -4 * sin - angular_velocity if is_upright else -0.5 * np.sign(angular_velocity * energy)
    )
    return np.clip([torque + rng.normal(0, 1.5)], -2, 2)


def control_cartpole(observation: np.ndarray, rng: np.random.Generator) -> int:
    """Returns a balancing action, or with probability 0.75 a random one."""
    _, _, angle, angular_velocity = observation
    return int(rng.integers(2) if rng.random() < 0.75 else angle + angular_velocity > 0)


POLICIES: dict[str, BehaviorPolicy] = {
    "Pendulum-v1": control_pendulum,
    "CartPole-v1": control_cartpole,
    heated_tank.ENV: heated_tank.compute_behavior_actions,
}


def record_episodes(env: str, step_count: int, seed: int = 0) -> list[Episode]:
    """Returns `step_count` steps of the behavior policy `POLICIES[env]`."""
    rng = np.random.default_rng(seed)
    with envs.create_environment(env, seed) as environment:
        episodes = recording.record_episodes(
            environment, lambda observation: POLICIES[env](observation, rng), step_count
        )
        return list(episodes)
