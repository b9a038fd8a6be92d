"""The MuJoCo tasks of D4RL, with the physics that its data was recorded on.

The data came from MuJoCo 2.0, which had other capsule masses and contacts. Scores on stock
Gymnasium and Gymnasium-Robotics are not comparable with published ones.
"""

from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.envs import adroit, antmaze, gym, legacy_physics

LOCOMOTION_IDS = {
    "hopper": "Hopper-v4",
    "halfcheetah": "HalfCheetah-v4",
    "walker2d": "Walker2d-v4",
    "ant": "Ant-v4",
}
# The random and the expert return of each task.
TASKS = {
    "hopper": (-20.272305, 3234.3),
    "halfcheetah": (-280.178953, 12135.0),
    "walker2d": (1.629008, 4592.3),
    "ant": (-325.6, 3879.7),
    "pen": (96.262799, 3076.8331017826877),
    "door": (-56.512833, 2880.5693087298737),
    "hammer": (-274.856578, 12794.134825156867),
    "relocate": (-6.425911, 4233.877797728884),
} | dict.fromkeys(antmaze.MAZES, (0.0, 1.0))

_HALFCHEETAH_MASS_KG = 14.0
_ANT_CONTACT_FORCE_COUNT = 84  # The last columns of each logged observation. All are zero.


class _AntSimulator(gym.GymSimulator):
    def __init__(self, env_id: str, seed: int) -> None:
        super().__init__(env_id, seed)
        width = self.task.state_size + _ANT_CONTACT_FORCE_COUNT
        self.task = specs.Task((specs.Part("", "vector", (width,)),), self.task.actions)

    def _pack_observation(self, observation: Any) -> np.ndarray:
        return np.pad(super()._pack_observation(observation), (0, _ANT_CONTACT_FORCE_COUNT))


def create_simulator(task: str, seed: int) -> gym.GymSimulator:
    """Returns a simulator with D4RL's observations, rewards and step limit.

    Args:
        task: A key of `TASKS`.
        seed: The seed of the first episode.
    """
    if task not in TASKS:
        raise errors.create_unknown_name_error("D4RL task", task, TASKS)
    errors.import_optional("mujoco", extra="mujoco")  # The `gym` extra lacks it.
    if task in adroit.SIMULATORS:
        return adroit.SIMULATORS[task](seed)
    if task in antmaze.MAZES:
        return antmaze.AntMazeSimulator(task, seed)
    simulator_class = _AntSimulator if task == "ant" else gym.GymSimulator
    simulator = simulator_class(LOCOMOTION_IDS[task], seed)
    env = simulator.gymnasium.unwrapped
    total_mass = _HALFCHEETAH_MASS_KG if task == "halfcheetah" else None
    legacy_physics.restore_contacts(env.model)
    legacy_physics.restore_masses(env.model, env.data, total_mass)
    return simulator


def get_reference_returns(task: str) -> dict[str, tuple[float, float]]:
    """Returns D4RL's random and expert returns, under the key `d4rl`.

    Args:
        task: A key of `TASKS`.
    """
    return {"d4rl": TASKS[task]}
