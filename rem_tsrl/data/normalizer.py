"""Converts between the data's units and the normalized units that agents use."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import outliers, parts
from rem_tsrl.data.moments import Moments
from rem_tsrl.data.statistics import DatasetStatistics

_MIN_RELATIVE_RANGE = 2e-7  # A column whose range is a smaller fraction of its mean is constant.
_UNLIMITED_RATE = 1e30
_UNLIMITED_DEVIATIONS = 1000
_MEAN_IMAGE_SAMPLES = 500


class Normalizer(NamedTuple):
    """Float32 arrays that are fitted once to the dataset, and stored with the run.

    Attributes:
        observation_mean: An array for each of `Task.field_shapes`.
        observation_scale: The matching multipliers. 0 for a constant column, since the dataset has
            no information about its other values.
        action_low: (continuous_size,) lower bounds of the continuous action columns.
        action_high: (continuous_size,) upper bounds.
        reward_scale: The multiplier of rewards.
        reward_limit: The magnitude at which scaled rewards are clipped.
        horizon: The length of the longest episode.
        mean_reward: The reward at which a truncated episode is extended to `horizon`.
        worst_return: The return whose episode quality is 0.
        best_return: The return whose episode quality is 1.
        action_rate: (continuous_size,) the largest change per step, for a policy with a memory.
        lowest: (columns,) the minimum of each column of the observation vector.
        highest: (columns,) the maximum.
    """

    observation_mean: Any
    observation_scale: Any
    action_low: Any
    action_high: Any
    reward_scale: Any
    reward_limit: Any
    horizon: Any
    mean_reward: Any
    worst_return: Any
    best_return: Any
    action_rate: Any
    lowest: Any
    highest: Any

    @classmethod
    def fit(
        cls,
        statistics: DatasetStatistics,
        rewards: str,
        low: tuple[float, ...] = (),
        high: tuple[float, ...] = (),
        *,
        centre: bool = False,
        rates: tuple[str, ...] = (),
    ) -> "Normalizer":
        """Returns the normalizer of a dataset.

        Args:
            statistics: The dataset's statistics.
            rewards: "scale" divides by the mean nonzero magnitude, "clip" clips to [-1, 1], and
                "raw" does neither.
            low: Lower bounds of the continuous actions, one or one each. By default the minima.
            high: Upper bounds, likewise.
            centre: Whether to subtract the mean image from uint8 images, and standardize them.
            rates: Entries "COLUMN=STEP" that replace a column's largest change in the dataset.
        """
        task, vector = statistics.task, statistics.observations[0]
        fields = [_fit_vector(vector)] if task.vectors else []
        for part in task.images:
            fields.append(_fit_image(statistics, len(fields), part, centre))
        action_low = _resolve_bound(task, "action_low", low, statistics.actions.low)
        action_high = _resolve_bound(task, "action_high", high, statistics.actions.high)
        if (action_low > action_high).any():
            raise errors.InputError(
                f"action_low is above action_high: {action_low}, {action_high}."
            )
        horizon, mean_reward = statistics.lengths.max(), statistics.rewards.mean
        remaining_steps = np.where(statistics.terminated, 0, horizon - statistics.lengths)
        best_return = (statistics.returns + remaining_steps * mean_reward).max()
        worst_reward = min(statistics.low_reward, 0 if statistics.terminated.any() else np.inf)
        return cls(
            observation_mean=[mean for mean, _ in fields],
            observation_scale=[scale for _, scale in fields],
            action_low=action_low,
            action_high=action_high,
            reward_scale=1 / statistics.reward_size if rewards == "scale" else 1,
            reward_limit=1 if rewards == "clip" else np.finfo(np.float32).max,
            horizon=horizon,
            mean_reward=mean_reward,
            worst_return=worst_reward * horizon if statistics.ordered else best_return,
            best_return=best_return,
            action_rate=_resolve_action_rates(statistics, rates),
            lowest=vector.low if task.vectors else [],
            highest=vector.high if task.vectors else [],
        ).cast_to_float32()

    def cast_to_float32(self) -> "Normalizer":
        """Returns the normalizer with its numbers and nested lists as float32 arrays."""
        mean, scale = (tuple(np.asarray(x, np.float32) for x in field) for field in self[:2])
        return Normalizer(mean, scale, *(np.asarray(field, np.float32) for field in self[2:]))

    def remove_limits(self) -> "Normalizer":
        """Returns it with no rate limit, and observation bounds of 1000 standard deviations."""
        mean, scale = self.observation_mean[0], self.observation_scale[0]
        margin = np.float32(_UNLIMITED_DEVIATIONS) / np.where(scale > 0, scale, 1)
        lowest, highest = np.asarray(mean - margin), np.asarray(mean + margin)
        rates = np.full_like(self.action_low, _UNLIMITED_RATE)
        return self._replace(action_rate=rates, lowest=lowest, highest=highest)

    def inherit_units(self, previous: "Normalizer") -> "Normalizer":
        """Returns it with a previous run's observation and reward scaling, for a warm start.

        Args:
            previous: That run's normalizer. Columns that were constant in it keep the new scaling.
        """
        masks = [scale > 0 for scale in previous.observation_scale]
        mean = tuple(map(np.where, masks, previous.observation_mean, self.observation_mean))
        scale = tuple(map(np.where, masks, previous.observation_scale, self.observation_scale))
        return self._replace(
            observation_mean=mean, observation_scale=scale, reward_scale=previous.reward_scale
        )

    def normalize_action(self, raw: Any, *, clip: bool = True) -> Any:
        """Returns continuous actions with their bounds mapped to -1 and 1.

        Args:
            raw: (..., continuous_size) values in the data's units.
            clip: Whether to clip the result to [-1, 1].
        """
        width = self.action_high - self.action_low
        action = 2 * (raw - self.action_low) / jnp.where(width > 0, width, 1) - 1
        return jnp.clip(action, -1, 1) if clip else action

    def denormalize_action(self, action: Any) -> Any:
        """Returns continuous actions in the data's units, clipped to their bounds.

        Args:
            action: (..., continuous_size) normalized values.
        """
        raw = self.action_low + (action + 1) / 2 * (self.action_high - self.action_low)
        return jnp.clip(raw, self.action_low, self.action_high)

    def normalize_action_rates(self) -> tuple[float, ...]:
        """Returns `action_rate` in normalized units, in which 2 means no limit."""
        width = np.maximum(self.action_high - self.action_low, 1 / _UNLIMITED_RATE)
        return tuple((2 * np.minimum(self.action_rate, width) / width).tolist())

    def normalize_reward(self, raw: Any) -> Any:
        """Returns scaled and clipped rewards.

        Args:
            raw: Rewards of any shape, in the data's units.
        """
        return jnp.clip(raw * self.reward_scale, -self.reward_limit, self.reward_limit)

    def compute_episode_quality(self, total_reward: Any, length: Any, terminated: Any) -> Any:
        """Returns each episode's return on a scale from 0 (`worst_return`) to 1 (`best_return`).

        Args:
            total_reward: Returns in the data's units, of any shape.
            length: The episodes' lengths.
            terminated: Whether each terminated. The others are extended to `horizon`.
        """
        remaining_steps = jnp.where(terminated, 0, jnp.maximum(self.horizon - length, 0))
        regret = self.best_return - total_reward - remaining_steps * self.mean_reward
        return_range = self.best_return - self.worst_return
        return jnp.clip(1 - regret / jnp.where(return_range > 0, return_range, jnp.inf), 0, 1)


def _fit_vector(moments: Moments) -> tuple[Any, Any]:
    varies = moments.high - moments.low > _MIN_RELATIVE_RANGE * np.abs(moments.mean)
    return moments.mean, 1 / np.where(varies, moments.std, np.inf)


def _fit_image(
    statistics: DatasetStatistics, field_index: int, part: specs.Part, center: bool
) -> tuple[Any, Any]:
    """Returns an image field's mean and scale."""
    if (moments := statistics.observations[field_index]).count:
        return 0, 1 / (max(np.abs(moments.low).max(), np.abs(moments.high).max()) or 1)
    if not (center and part.dtype == "uint8"):
        return 0, 1 / 255 if part.dtype == "uint8" else 1
    # Moving objects have little contrast with a game's background, which slows learning.
    fields = [parts.split_fields(e.observations)[field_index] for e in statistics.leading_episodes]
    steps = [(field, step) for field in fields for step in range(len(field) - 1)]
    sample = (
        steps[i] for i in np.random.default_rng(0).permutation(len(steps))[:_MEAN_IMAGE_SAMPLES]
    )
    images = np.stack([field[step].reshape(part.frame_shape) for field, step in sample])
    mean = images.mean(axis=0).round()
    return mean, 1 / max((images - mean[None]).std(), 1)


def _resolve_bound(task: specs.Task, name: str, values: tuple[float, ...], observed: Any) -> Any:
    size = task.continuous_size
    if values and (not size or len(values) not in (1, size)):
        raise errors.InputError(
            f"{name} has {len(values)} numbers, but the dataset has {size} continuous actions."
        )
    return np.broadcast_to(values or np.atleast_1d(observed)[np.equal(task.action_levels, 0)], size)


def _resolve_action_rates(statistics: DatasetStatistics, entries: tuple[str, ...]) -> np.ndarray:
    task, changes = statistics.task, statistics.action_changes
    names = specs.get_column_names(task.actions)
    rates = np.full(len(names), changes.high if changes.count else _UNLIMITED_RATE)
    for entry in entries:
        name, _, step = entry.rpartition("=")
        if not (name and (rate := outliers.parse_number(step)) and 0 < rate[0] < _UNLIMITED_RATE):
            raise errors.InputError(
                f"action_rate takes COLUMN=STEP with a step above 0, not {entry!r}."
            )
        if task.action_levels[index := specs.find_column_index(name.strip(), names)]:
            raise errors.InputError(f"action_rate names {name}, which is discrete and has no rate.")
        rates[index] = rate[0]
    return rates[np.equal(task.action_levels, 0)]
