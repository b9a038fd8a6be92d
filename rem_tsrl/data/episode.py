"""The episode format that every reader yields."""

import dataclasses
import math
from typing import Any

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data.images import EncodedImages


@dataclasses.dataclass(frozen=True, eq=False)
class Episode:
    """T steps and their T + 1 observations. Step t takes `actions[t]` in `observations[t]`.

    A step with neither flag is not trained on, but its reward counts toward the return.

    Attributes:
        observations: (T + 1, ...) observations, in the stored form that `parts` describes.
        actions: (T,) int32 indices, or (T, columns) float32 values.
        rewards: (T,) float32 rewards.
        terminal: (T,) whether the step stops bootstrapping.
        has_successor: (T,) whether the step really led to `observations[t + 1]`.
        times: (T,) each step's timestamp in epoch seconds, if the source has dates.
        propensities: (T,) float32, the behavior policy's probability of each logged action, if the
            source has them.
        action_masks: (T + 1, actions) whether each observation allows each discrete action, if the
            source states it.
    """

    observations: np.ndarray | EncodedImages
    actions: np.ndarray
    rewards: np.ndarray
    terminal: np.ndarray
    has_successor: np.ndarray
    times: np.ndarray | None = None
    propensities: np.ndarray | None = None
    action_masks: np.ndarray | None = None

    def __post_init__(self) -> None:
        lengths = set(map(len, (self.actions, self.rewards, self.terminal, self.has_successor)))
        if lengths != {len(self.observations) - 1}:
            raise errors.InputError(
                f"an episode has {len(self.observations)} observations for {len(self.actions)} "
                f"actions, {len(self.rewards)} rewards and {len(self.terminal)} flags"
            )

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def usable(self) -> np.ndarray:
        """A (T,) mask of the steps that are trained on."""
        return self.terminal | self.has_successor

    @property
    def used_observations(self) -> np.ndarray:
        """A (T + 1,) mask of the observations that belong to a usable step."""
        return np.append(self.usable, False) | np.append(False, self.has_successor)

    @property
    def terminated(self) -> bool:
        """Whether the last step is terminal."""
        return bool(self.terminal[-1:].any())

    @property
    def total_reward(self) -> float:
        """The undiscounted return, without missing rewards."""
        return float(np.nansum(self.rewards, dtype=np.float64))


def create_padded_episode(
    observations: np.ndarray | EncodedImages, actions: Any, rewards: Any, *, terminated: bool
) -> Episode:
    """Returns the episode of a source that lacks the final observation.

    Args:
        observations: (T, ...) stored observations. The last is repeated as padding.
        actions: (T, ...) actions.
        rewards: (T,) rewards.
        terminated: Whether the last step is terminal. If not, that step is unusable.
    """
    is_last = np.arange(len(observations)) == len(observations) - 1
    actions, rewards = convert_actions(actions), convert_rewards(rewards)
    return Episode(pad_observations(observations), actions, rewards, is_last & terminated, ~is_last)


def pad_observations(observations: np.ndarray | EncodedImages) -> np.ndarray | EncodedImages:
    """Returns (T + 1, ...) observations, with the last one repeated.

    Args:
        observations: (T, ...) stored observations.
    """
    if isinstance(observations, EncodedImages):
        return EncodedImages([*observations.files, *observations.files[-1:]], observations.origin)
    return np.concatenate([observations, observations[-1:]])


def convert_actions(values: Any) -> np.ndarray:
    """Returns (T,) int32 indices for one integer per step, or else (T, columns) float32 values.

    Args:
        values: (T, ...) numbers.
    """
    values = _convert_numeric(values, "actions")
    if values.dtype.kind in "iub" and values.size == len(values):
        return values.reshape(-1).astype(np.int64).clip(-(2**30), 2**30).astype(np.int32)
    return values.reshape(len(values), math.prod(values.shape[1:])).astype(np.float32, copy=False)


def convert_rewards(values: Any) -> np.ndarray:
    """Returns (T,) float32 rewards.

    Args:
        values: One number per step.
    """
    with np.errstate(over="ignore"):  # An overflow is later refused as not finite.
        return _convert_column(values, "rewards").astype(np.float32, copy=False)


def convert_flags(values: Any, name: str) -> np.ndarray:
    """Returns (T,) booleans.

    Args:
        values: One 0 or 1 per step.
        name: The field's name in errors.
    """
    values = _convert_column(values, name)
    if values.dtype != np.bool_ and (rows := np.flatnonzero((values != 0) & (values != 1))).size:
        raise errors.InputError(f"{name} must be 0 or 1, but row {rows[0]} has {values[rows[0]]}")
    return values.astype(bool, copy=False)


def _convert_column(values: Any, name: str) -> np.ndarray:
    values = _convert_numeric(values, name)
    if values.size != len(values):
        raise errors.InputError(f"{name} must hold one number a step, not shape {values.shape}")
    return values.reshape(-1)


def _convert_numeric(values: Any, name: str) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind not in "fiub" or values.ndim == 0:
        raise errors.InputError(
            f"{name} must be an array of numbers, not {values.dtype} of shape {values.shape}"
        )
    return values
