"""A dataset with one discrete action, as indices of distinct states, in folds of whole episodes."""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rem_tsrl import specs
from rem_tsrl.data import formulas, parts
from rem_tsrl.data.episode import Episode
from rem_tsrl.dynamics.formulas import Specification
from rem_tsrl.ope.discrete import state_features
from rem_tsrl.thresholds import SafetyThresholds

FOLD_COUNT = 4
_HELD_OUT_FOLD = 0
_MAX_ROWS, _MAX_OBSERVATION_BYTES = 200_000, 500_000_000
_MIN_WINDOWS = 40  # Longer episodes are cut, because the bootstrap resamples whole windows.
_MAX_CENSORED_FRACTION = 0.05
_MIN_TIME_LIMIT_COUNT = 5  # So many terminations, all at the longest length, are no coincidence.
_UNLIMITED_HORIZON_RATIO = 4  # Without a time limit, a policy may outlast every logged episode.
_OUTCOME_REWARD_RATIO = 2.0
_RESAMPLE_COUNT = 200


class TrainingRows(enum.Enum):
    """The rows of a dataset on which the evaluated policies were trained."""

    NONE = enum.auto()
    ALL_BUT_HELD_OUT = enum.auto()
    ALL = enum.auto()


class Steps(NamedTuple):
    """Arrays with one row for each transition, in time order.

    Attributes:
        state: The index of the observation.
        action: The index of the action.
        reward: The reward, in the data's units.
        next_state: The index of the next observation, or `state` at a terminal step.
        terminal: Whether the episode terminated.
        propensity: The logged probability of the action, or NaN.
        episode_index: The index of the episode in the whole dataset.
        step_index: The index of the step in that episode.
    """

    state: Any
    action: Any
    reward: Any
    next_state: Any
    terminal: Any
    propensity: Any
    episode_index: Any
    step_index: Any


class Windows(NamedTuple):
    """The episodes, or pieces of equal length of long ones, whose returns are compared.

    Attributes:
        first_row: The first row of each window, (windows,).
        length: Its number of rows.
        is_complete: Whether it terminates or reaches the full length, and so is not censored.
        fold: Its fold, from 0 to `FOLD_COUNT` - 1.
        horizon: The number of steps after which a policy's return is cut off.
        has_time_limit: Whether terminations only mark a time limit that the state does not show.
    """

    first_row: np.ndarray
    length: np.ndarray
    is_complete: np.ndarray
    fold: np.ndarray
    horizon: int
    has_time_limit: bool


@dataclasses.dataclass(frozen=True, eq=False)
class DiscreteDataset:
    """What the estimators for a discrete action are fitted to. It has every observed column.

    Attributes:
        task: The task.
        observations: The distinct observations in stored form, (states, ...).
        action_masks: The actions that each of them allows, (states, actions), or None. The same
            observation with another mask is another state.
        transitions: The transitions, or those of evenly spaced episodes of a large dataset.
        violations: 1 at each transition that violates the user's constraint, or None without one.
        specification: What the user states about the system.
        training_rows: The rows on which the evaluated policies were trained.
        thresholds: The thresholds of validation and of the decision rule.
    """

    task: specs.Task
    observations: np.ndarray
    action_masks: np.ndarray | None
    transitions: Steps
    violations: np.ndarray | None
    specification: Specification
    training_rows: TrainingRows
    thresholds: SafetyThresholds = SafetyThresholds()

    @property
    def row_count(self) -> int:
        """The number of transitions."""
        return len(self.transitions.state)

    @property
    def has_propensities(self) -> bool:
        """Whether the probability of every action was logged."""
        return not np.isnan(self.transitions.propensity).any()

    @property
    def has_outcome_rewards(self) -> bool:
        """Whether the terminal rewards vary far more than the others, as wins and losses do."""
        rewards, is_final = self.transitions.reward, self.transitions.terminal & self.is_markov
        if is_final.all() or not is_final.any():
            return False
        return bool(rewards[is_final].std() > _OUTCOME_REWARD_RATIO * rewards[~is_final].std())

    @property
    def confounded_actions(self) -> list[str]:
        """The action column, unless its variation is stated or logged to be random."""
        is_random = self.has_propensities or self.specification.find_randomized_actions(self.task)
        return [] if is_random else specs.get_column_names(self.task.actions)

    @functools.cached_property
    def features(self) -> np.ndarray:
        """A scaled vector for each distinct observation, (states, features)."""
        return state_features.encode_states(self.task, self.observations, self.action_masks)

    @functools.cached_property
    def continues(self) -> np.ndarray:
        """Whether the next row is the next step of the same episode, (rows,)."""
        steps = self.transitions
        is_next = (np.diff(steps.episode_index) == 0) & (np.diff(steps.step_index) == 1)
        return np.append(is_next, False) & ~steps.terminal

    @functools.cached_property
    def age(self) -> np.ndarray:
        """The number of consecutive rows of the same episode that precede each row, (rows,)."""
        rows = np.arange(self.row_count)
        return rows - np.maximum.accumulate(np.where(np.roll(self.continues, 1), 0, rows))

    @functools.cached_property
    def windows(self) -> Windows:
        """The windows, which depend only on the data."""
        terminal, is_last = self.transitions.terminal, ~self.continues
        lengths, terminated = self.age[is_last] + 1, terminal[is_last]
        length = longest = int(lengths.max())
        if np.mean(~terminated & (lengths < longest)) > _MAX_CENSORED_FRACTION:
            cut_lengths = np.sort(lengths[~terminated])  # Most rows are in episodes this long.
            totals = cut_lengths.cumsum()
            length = int(cut_lengths[totals.searchsorted(_MAX_CENSORED_FRACTION * totals[-1])])
        if np.sum(-(-lengths // length)) < _MIN_WINDOWS:
            length = min(length, max(self.row_count // _MIN_WINDOWS, 1))
        first_rows = np.flatnonzero(self.age % length == 0)
        window_lengths = np.diff(first_rows, append=self.row_count)
        ends_terminal, is_full = terminal[first_rows + window_lengths - 1], window_lengths == length
        has_time_limit = (
            longest > 1
            and _MIN_TIME_LIMIT_COUNT
            <= terminated.sum()
            == np.sum(terminated & (lengths == longest))
            and not self._is_termination_observed()
        )
        is_limited = has_time_limit or (is_full & ~ends_terminal).any() or length == 1
        return Windows(
            first_row=first_rows,
            length=window_lengths,
            is_complete=ends_terminal | is_full,
            fold=np.random.default_rng(0).permutation(len(first_rows)) % FOLD_COUNT,
            horizon=length if is_limited else _UNLIMITED_HORIZON_RATIO * length,
            has_time_limit=bool(has_time_limit),
        )

    @functools.cached_property
    def fold(self) -> np.ndarray:
        """The fold of each row, (rows,)."""
        return np.repeat(self.windows.fold, self.windows.length)

    @property
    def evaluation_folds(self) -> list[int]:
        """The folds on which policies are evaluated."""
        is_held_out = self.training_rows == TrainingRows.ALL_BUT_HELD_OUT
        return [_HELD_OUT_FOLD] if is_held_out else list(range(FOLD_COUNT))

    @functools.cached_property
    def is_evaluated(self) -> np.ndarray:
        """Whether each row is in one of `evaluation_folds`, (rows,)."""
        return np.isin(self.fold, self.evaluation_folds)

    @functools.cached_property
    def evaluation_windows(self) -> np.ndarray:
        """The indices of the complete windows in `evaluation_folds`."""
        windows = self.windows
        return np.flatnonzero(windows.is_complete & self.is_evaluated[windows.first_row])

    @functools.cached_property
    def is_markov(self) -> np.ndarray:
        """Whether each row's outcome follows from its state, which a time limit's does not."""
        return ~(self.transitions.terminal & self.windows.has_time_limit)

    @functools.cached_property
    def resample_weights(self) -> np.ndarray:
        """Bayesian bootstrap weights, (1 + resamples, windows). The first row is all ones."""
        shape = 1 + _RESAMPLE_COUNT, len(self.windows.fold)
        weights = np.random.default_rng(1).standard_exponential(shape, np.float32)
        weights[0] = 1
        return weights

    def resample_mean(self, values: np.ndarray, windows: np.ndarray) -> np.ndarray:
        """Returns the mean of one value for each window under each resample, (1 + resamples,).

        Args:
            values: The values, (windows,).
            windows: The indices of their windows, (windows,).
        """
        weights, mean = self.resample_weights[:, windows], values.mean(dtype=float)
        return mean + weights @ np.float32(values - mean) / weights.sum(axis=1)

    def compute_returns(self, signal: np.ndarray, discount: float) -> np.ndarray:
        """Returns the discounted sum of a signal from each row to its window's end, (rows,).

        Args:
            signal: A reward for each row, (rows,).
            discount: The discount of each step.
        """
        windows, returns = self.windows, signal.astype(float)
        remaining = np.repeat(windows.first_row + windows.length, windows.length)
        remaining -= np.arange(self.row_count) + 1
        groups = np.split(np.argsort(remaining), np.bincount(remaining).cumsum()[:-1])
        for rows in groups[1:]:
            returns[rows] += discount * returns[rows + 1]
        return returns

    def mask_held_out(self, episodes: Iterable[Episode]) -> Iterator[Episode]:
        """Yields the dataset's episodes with every held-out step marked as unusable.

        Args:
            episodes: All episodes, in the order in which this dataset read them.
        """
        steps, is_held_out = self.transitions, self.fold == _HELD_OUT_FOLD
        indices, first_rows = np.unique(steps.episode_index[is_held_out], return_index=True)
        step_groups = np.split(steps.step_index[is_held_out], first_rows[1:])
        held_out = dict(zip(indices.tolist(), step_groups, strict=True))
        for index, episode in enumerate(episodes):
            if index in held_out:
                mask = np.ones(len(episode), bool)
                mask[held_out[index]] = False
                terminal, has_successor = episode.terminal & mask, episode.has_successor & mask
                episode = dataclasses.replace(
                    episode, terminal=terminal, has_successor=has_successor
                )
            yield episode

    def _is_termination_observed(self) -> bool:
        """Returns whether one feature, such as a clock, separates the terminal steps' states."""
        steps = self.transitions
        final, other = (
            self.features[np.unique(steps.state[mask])]
            for mask in (steps.terminal, ~steps.terminal)
        )
        is_above, is_below = final.min(0) > other.max(0), final.max(0) < other.min(0)
        return bool((is_above | is_below).any())


def read_discrete_dataset(
    episodes: Iterable[Episode],
    task: specs.Task,
    total_count: int,
    specification: Specification,
    training_rows: TrainingRows,
) -> DiscreteDataset:
    """Reads all transitions, or those of evenly spaced episodes if there are too many.

    Args:
        episodes: The dataset, which is iterated once.
        task: Its task, which has one discrete action.
        total_count: Its number of transitions.
        specification: What the user states about the system.
        training_rows: The rows on which the evaluated policies were trained.

    Returns:
        The dataset.
    """
    indices, pieces, successors = dict[tuple[bytes, bytes], int](), list[Steps](), []
    row_count = read_count = 0
    for index, episode in enumerate(episodes):
        if not pieces:
            example = np.asarray(episode.observations[:1])
            max_rows = min(_MAX_ROWS, _MAX_OBSERVATION_BYTES // example.nbytes)
        usable = np.flatnonzero(episode.usable)
        # Systematic sampling spreads the chosen episodes over the dataset, whatever their lengths.
        is_due = row_count * total_count <= read_count * max_rows
        read_count += len(usable)
        if not (is_due and len(usable)):
            continue
        usable = usable[:max_rows]
        observations = np.ascontiguousarray(episode.observations[: usable[-1] + 2])
        terminal = episode.terminal[usable]
        states = np.zeros(len(observations), int)
        masks = episode.action_masks
        masks = np.zeros((len(observations), 0), bool) if masks is None else masks
        for step in np.union1d(usable, usable + ~terminal).tolist():
            key = observations[step].tobytes(), masks[step].tobytes()
            states[step] = indices.setdefault(key, len(indices))
        propensities = episode.propensities
        pieces.append(
            Steps(
                state=states[usable],
                action=episode.actions[usable],
                reward=episode.rewards[usable],
                next_state=states[usable + ~terminal],
                terminal=terminal,
                propensity=np.full(len(usable), np.nan)
                if propensities is None
                else propensities[usable],
                episode_index=np.full(len(usable), index),
                step_index=usable,
            )
        )
        if specification.constraint:
            successors.append(observations[usable + episode.has_successor[usable]])
        row_count += len(usable)
    steps = Steps(*map(np.concatenate, zip(*pieces, strict=True)))
    content, mask_content = map(b"".join, zip(*indices, strict=True))
    distinct = np.frombuffer(content, example.dtype).reshape(-1, *example.shape[1:])
    masks = np.frombuffer(mask_content, bool).reshape(len(distinct), -1) if mask_content else None
    is_violated = None
    if specification.constraint:
        arrays = distinct[steps.state], steps.action, np.concatenate(successors)
        is_violated = _find_violations(specification.constraint, task, *arrays)
    task = dataclasses.replace(task, ignored=())
    return DiscreteDataset(task, distinct, masks, steps, is_violated, specification, training_rows)


def _find_violations(
    constraint: str, task: specs.Task, observations: Any, actions: Any, next_observations: Any
) -> np.ndarray:
    current = parts.unpack_observations(task, observations) | dict(
        parts.unpack_actions(task, actions)
    )
    following = parts.unpack_observations(task, next_observations)
    return 1.0 * (formulas.evaluate_formula(constraint, current, following) != 1)
