"""D4RL's Adroit hand tasks, on the models and observations of Gymnasium-Robotics.

The rewards are computed here, because Gymnasium-Robotics has changed their signs between releases,
and does not end an episode when the pen drops.
"""

import abc
from typing import Any, override

import numpy as np

from rem_tsrl.envs import gym, legacy_physics


class _AdroitSimulator(gym.GymSimulator):
    """An episode is successful after more than `_success_step_count` steps at the goal."""

    _class_name: str
    _step_limit = 200
    _success_step_count = 25

    def __init__(self, seed: int) -> None:
        env_class = getattr(gym.import_robotics_module("adroit_hand"), self._class_name)
        with gym.suppress_mujoco_warnings():
            env = env_class()
        super().__init__(lambda: env, seed, self._step_limit)
        legacy_physics.restore_contacts(env.model, convex=True)
        self._data = env.data

    @override
    def _reset(self, seed: int | None) -> np.ndarray:
        self._goal_step_count, self.is_successful = 0, False
        return super()._reset(seed)

    @override
    def _step(self, action: Any) -> tuple[np.ndarray, Any, Any, Any]:
        observation, _, _, truncated = super()._step(action)
        reward, is_at_goal = self._compute_reward()
        self._goal_step_count += int(is_at_goal)
        self.is_successful = self._goal_step_count > self._success_step_count
        return observation, reward, self._is_terminal(), truncated

    @abc.abstractmethod
    def _compute_reward(self) -> tuple[float, bool]:
        """Returns the reward of the current state, and whether it is at the goal."""

    def _is_terminal(self) -> bool:
        return False

    def _get_position(self, name: str) -> np.ndarray:
        """Returns the position in metres of the body `Object`, or of the site `name`."""
        return (self._data.body if name == "Object" else self._data.site)(name).xpos

    def _measure_distance(self, first_name: str, second_name: str) -> float:
        offset = self._get_position(first_name) - self._get_position(second_name)
        return float(np.linalg.norm(offset))


class _Pen(_AdroitSimulator):
    _class_name = "AdroitHandPenEnv"
    _step_limit = 100
    _success_step_count = 20

    @override
    def _compute_reward(self) -> tuple[float, bool]:
        distance = self._measure_distance("Object", "eps_ball")
        cosine = float(self._compute_axis("object") @ self._compute_axis("target"))
        is_aligned, is_at_goal = (distance < 0.075 and cosine > limit for limit in (0.9, 0.95))
        bonus = 10 * is_aligned + 50 * is_at_goal - 5 * self._is_terminal()
        return cosine - distance + bonus, is_at_goal

    @override
    def _is_terminal(self) -> bool:
        return bool(self._get_position("Object")[2] < 0.075)

    def _compute_axis(self, name: str) -> np.ndarray:
        axis = self._get_position(f"{name}_top") - self._get_position(f"{name}_bottom")
        return axis / np.linalg.norm(axis)


class _Door(_AdroitSimulator):
    _class_name = "AdroitHandDoorEnv"

    @override
    def _compute_reward(self) -> tuple[float, bool]:
        angle = self._data.joint("door_hinge").qpos.item()
        cost = 0.1 * (self._measure_distance("S_grasp", "S_handle") + (angle - 1.57) ** 2)
        cost += 1e-5 * np.square(self._data.qvel).sum()
        return 2 * (angle > 0.2) + 8 * (angle > 1) + 10 * (angle > 1.35) - cost, angle >= 1.35


class _Hammer(_AdroitSimulator):
    _class_name = "AdroitHandHammerEnv"

    @override
    def _compute_reward(self) -> tuple[float, bool]:
        protrusion = self._measure_distance("S_target", "nail_goal")
        cost = 10 * protrusion + self._measure_distance("tool", "S_target")
        cost += 0.1 * self._measure_distance("S_grasp", "Object")
        cost += 0.01 * float(np.linalg.norm(self._data.qvel))
        is_lifted = all(self._get_position(name)[2] > 0.04 for name in ("Object", "tool"))
        is_at_goal = protrusion < 0.01
        return 2 * is_lifted + 25 * (protrusion < 0.02) + 75 * is_at_goal - cost, is_at_goal


class _Relocate(_AdroitSimulator):
    _class_name = "AdroitHandRelocateEnv"

    @override
    def _compute_reward(self) -> tuple[float, bool]:
        distance = self._measure_distance("Object", "target")
        reward = 10.0 * (distance < 0.1) + 20 * (distance < 0.05)
        if self._get_position("Object")[2] > 0.04:
            reward += 1 - (distance + self._measure_distance("S_grasp", "target")) / 2
        return reward - 0.1 * self._measure_distance("S_grasp", "Object"), distance < 0.1


SIMULATORS: dict[str, Any] = {"pen": _Pen, "door": _Door, "hammer": _Hammer, "relocate": _Relocate}
