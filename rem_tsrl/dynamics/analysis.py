"""A dataset with all that is known about it before any model is fitted."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from rem_tsrl import specs
from rem_tsrl.data import statistics as dataset_statistics
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.data.statistics import DatasetStatistics
from rem_tsrl.dynamics import behavior, behavior_regression, instruments, ridge, set_points
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.formulas import Specification, StepFormulas
from rem_tsrl.dynamics.structure import SystemStructure, identify_structure
from rem_tsrl.thresholds import SafetyThresholds

MAX_COLUMNS = 300  # The entries of a state and an encoded action together.
_RATE_TOLERANCE, _MIN_RATE_LIMITED_STEPS = 0.98, 3
_NEGLIGIBLE_PROJECTION = 0.01  # Squared, of an action column on the excited directions.


@dataclasses.dataclass(frozen=True, eq=False)
class AnalyzedDataset:
    """What dynamics models and off-policy estimators are fitted to.

    Attributes:
        transitions: The dataset, or a sample of a large one, in normalized units.
        task: The task, with the history that models use.
        structure: The system structure.
        normalizer: The units of `transitions`.
        specification: What the user states about the plant.
        total_count: The number of transitions in the whole dataset.
        read_episodes: Iterates over the whole dataset.
        thresholds: The thresholds of validation and of the decision rule.
    """

    transitions: sequences.Transitions
    task: specs.Task
    structure: SystemStructure
    normalizer: Normalizer
    specification: Specification
    total_count: int
    read_episodes: Callable[[], Iterable[Episode]]
    thresholds: SafetyThresholds = SafetyThresholds()

    @functools.cached_property
    def formulas(self) -> StepFormulas:
        """The user's reward formula and constraint, as functions of rollout steps."""
        return StepFormulas(self.specification, self.transitions, self.task, self.normalizer)

    @functools.cached_property
    def linear_behavior(self) -> behavior.BehaviorModel:
        """The linear part of the behavior model."""
        history = min(self.structure.behavior_history, self.task.history)
        return behavior_regression.fit_linear_part(self.transitions, self.task, history)

    @functools.cached_property
    def excitation(self) -> behavior.Excitation:
        """The excitation of the actions, including that by set-point moves."""
        covariance = set_points.measure_driven_actions(
            self.transitions,
            behavior_regression.compute_gains(self.task, self.linear_behavior),
            self.structure.instruments,
            self.plant_inputs & ~self.structure.possibly_endogenous,
        )
        minimum = self.thresholds.min_excitation
        return behavior_regression.measure_excitation(
            self.transitions, self.task, covariance, minimum
        )

    @functools.cached_property
    def action_noise(self) -> behavior.Excitation:
        """The excitation of the actions by their own unexplained variation alone."""
        minimum = self.thresholds.min_excitation
        return behavior_regression.measure_excitation(self.transitions, self.task, 0.0, minimum)

    def lift_rate_limits(self, stated_rates: Collection[str]) -> "AnalyzedDataset":
        """Returns the dataset without default rate limits on the actions that track set points.

        The largest logged change of such an action shows the controller's gains and not the
        actuator's speed, unless the changes saturate there. Where the actions are noisy, the
        limits are wide already, and they keep a network from exploiting a model.

        Args:
            stated_rates: The user's entries "COLUMN=STEP", which stay.
        """
        transitions, task, normalizer = self.transitions, self.task, self.normalizer
        is_lifted = instruments.find_driven_actions(self, self.structure.tracked_set_points)
        if self.action_noise.is_complete or not is_lifted.any():
            return self
        changes = np.diff(transitions.action[:, : task.continuous_size], axis=0)
        changes = np.abs(changes[transitions.continues[:-1]])
        at_limit = changes > _RATE_TOLERANCE * changes.max(axis=0, keepdims=True)
        # A ramp at the limit takes consecutive steps, and equal set-point steps do not.
        is_lifted &= (at_limit[1:] & at_limit[:-1]).sum(axis=0) < _MIN_RATE_LIMITED_STEPS
        stated = {entry.rpartition("=")[0].strip().casefold() for entry in stated_rates}
        is_stated = np.array([x.casefold() in stated for x in specs.get_column_names(task.actions)])
        is_lifted &= ~is_stated[np.equal(task.action_levels, 0)]
        widths = normalizer.action_high - normalizer.action_low
        rates = np.where(is_lifted, widths, normalizer.action_rate)
        return dataclasses.replace(self, normalizer=normalizer._replace(action_rate=rates))

    @functools.cached_property
    def confounded_actions(self) -> list[str]:
        """The action columns with unexplained variation that is not stated to be random.

        That variation may answer something which the data omits. No offline test can tell, unless
        the moves of set points confirm the action's effect.
        """
        noise, randomized = self.action_noise, self.specification.find_randomized_actions(self.task)
        if len(randomized) == len(self.task.action_levels):
            return []
        is_noisy = noise.excited_fractions > _NEGLIGIBLE_PROJECTION
        if self.structure.loops:
            is_driven, is_confirmed = instruments.check_instruments(self)
            is_noisy = (is_noisy | is_driven) & ~is_confirmed
        has_variation = np.ones(len(self.task.action_levels), bool)
        has_variation[np.equal(self.task.action_levels, 0)] = is_noisy
        names = specs.get_column_names(self.task.actions)
        return [names[index] for index in np.flatnonzero(has_variation) if index not in randomized]

    @property
    def endogenous(self) -> np.ndarray:
        """The state entries to predict. Without excitation, an effect could not have been seen."""
        structure = self.structure
        return (
            structure.endogenous if self.excitation.is_complete else structure.possibly_endogenous
        )

    @property
    def plant_inputs(self) -> np.ndarray:
        """A mask of the state entries that may affect the plant. No set point does."""
        structure = self.structure
        is_used = structure.relevant | structure.possibly_endogenous
        return structure.distinct & is_used & ~structure.instruments

    @property
    def reward_inputs(self) -> np.ndarray:
        """A mask of the state entries that may affect the plant or the reward."""
        return self.plant_inputs | self.structure.tracked_set_points

    @property
    def action_inputs(self) -> np.ndarray:
        """The index of each lag of each action among the standardizer's inputs, (history, size)."""
        task, input_count = self.task, len(sequences.list_input_lags(self.task))
        start = task.state_size * len(sequences.list_state_lags(task))
        past = start + np.arange((task.history - 1) * task.action_size)
        return np.r_[input_count + np.arange(task.action_size), past].reshape(task.history, -1)

    def mask_set_points(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the inputs of a plant model, (rows, inputs), in which the set points are zero.

        Args:
            inputs: The results of `standardizer`, (rows, inputs).
        """
        mask = np.tile(self.structure.instruments, len(sequences.list_state_lags(self.task)))
        return inputs * ~np.pad(mask, (0, inputs.shape[1] - len(mask)))[None]

    @functools.cached_property
    def standardizer(self) -> ridge.Standardizer:
        """The standardizer of the model inputs and the action. It masks what models ignore."""
        transitions, task, structure = self.transitions, self.task, self.structure
        rows = sequences.space_rows_evenly(transitions.row_count, ridge.MAX_ROWS)
        inputs = sequences.gather_inputs(task, transitions, rows)
        lags = np.pad(sequences.list_input_lags(task), (0, task.action_size))
        states = np.tile(self.reward_inputs, len(sequences.list_state_lags(task)))
        mask = lags < structure.plant_history
        mask[: len(states)] = states & (lags[: len(states)] < structure.state_history)
        return ridge.Standardizer.fit(np.hstack([inputs, transitions.action[rows]]), mask)


def analyze_dataset(
    dataset: Dataset,
    statistics: DatasetStatistics,
    task: specs.Task,
    normalizer: Normalizer,
    options: Any,
    *,
    structure: SystemStructure | None = None,
    drop_unused: bool = False,
) -> AnalyzedDataset:
    """Samples a dataset's transitions and identifies its system structure.

    Args:
        dataset: The dataset.
        statistics: Its statistics.
        task: Its task. The history is replaced by the one that the structure needs.
        normalizer: The units to work in.
        options: The `RunOptions`, which may state which columns are exogenous.
        structure: A structure that was identified earlier, if any.
        drop_unused: Whether to ignore the columns that turn out to be irrelevant.

    Returns:
        The analyzed dataset.
    """
    read_episodes = functools.partial(dataset_statistics.iterate_episodes, dataset, statistics)
    transitions = sequences.sample_transitions(read_episodes(), task, normalizer)
    specification = Specification.create(dataset, options)
    hints = specification.resolve_columns(task)
    if structure is None:
        structure = identify_structure(transitions, task, normalizer, hints)
        if drop_unused and (unused := structure.find_unused_columns(task)):
            transitions, task = sequences.drop_columns(transitions, task, unused)
            structure = identify_structure(transitions, task, normalizer, hints)
    task, total_count = task.replace_history(structure.history), statistics.size
    return AnalyzedDataset(
        transitions, task, structure, normalizer, specification, total_count, read_episodes
    )


def explain_unsupported(statistics: DatasetStatistics, min_transitions: int) -> str:
    """Returns why a dataset cannot be analyzed, or "" if it can.

    Args:
        statistics: The dataset's statistics.
        min_transitions: The smallest acceptable number of transitions.
    """
    task = statistics.task
    if task.images:
        return "it has images"
    if not statistics.ordered:
        return "its rows are out of order"
    if task.state_size + task.action_size > MAX_COLUMNS:
        return f"it has more than {MAX_COLUMNS} columns and labels"
    if statistics.rewards.count < min_transitions:
        return f"it has fewer than {min_transitions} transitions"
    return ""
