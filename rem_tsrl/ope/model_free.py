"""The estimators for a discrete action as one evaluator, for policy selection and `evaluate`."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from rem_tsrl import ope
from rem_tsrl.data import features
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.data.statistics import DatasetStatistics, iterate_episodes
from rem_tsrl.dynamics.formulas import Specification
from rem_tsrl.model_based.lookup_policy import LookupPolicy, LookupState
from rem_tsrl.ope.discrete import base, planning
from rem_tsrl.ope.discrete.dataset import DiscreteDataset, TrainingRows, read_discrete_dataset
from rem_tsrl.ope.discrete.fitted_q import FittedQEstimator
from rem_tsrl.ope.discrete.importance import DoublyRobustEstimator, ImportanceSamplingEstimator
from rem_tsrl.ope.discrete.stochastic import StochasticModelEstimator
from rem_tsrl.ope.discrete.tabular import TabularEstimator

_CLASSES = (
    TabularEstimator,
    DoublyRobustEstimator,
    ImportanceSamplingEstimator,
    FittedQEstimator,
    StochasticModelEstimator,
)
ESTIMATORS: dict[str, type[base.DiscreteEstimator]] = {cls.name: cls for cls in _CLASSES}
SELECTION_GAMMA = 0.995
_MIN_TRANSITIONS = 200
_MIN_EXPLORATION = 0.01  # The fraction of rows whose action is not the usual one in their state.
_MAX_LOOKUP_ENTRIES = 4_000_000


@dataclasses.dataclass(frozen=True, eq=False)
class ModelFreeEvaluator:
    """Fits each estimator to one dataset when it is first needed.

    Attributes:
        data: The dataset, or None if no estimator could apply to it.
        gamma: The discount of each step.
        unsupported_reason: Why `data` is None.
        names: The estimators to use, or none for every one that is valid.
        has_dynamics_model: Whether a dynamics model is validated, so that none need be trained.
    """

    data: DiscreteDataset | None
    gamma: float
    unsupported_reason: str = ""
    names: Sequence[str] = ()
    has_dynamics_model: bool = False
    thresholds: ope.SafetyThresholds = ope.SafetyThresholds()
    _estimators: dict[str, base.DiscreteEstimator] = dataclasses.field(default_factory=dict)

    def get_estimator(self, name: str) -> base.DiscreteEstimator:
        """Returns a fitted estimator. The dataset must be supported.

        Args:
            name: A key of `ESTIMATORS`.
        """
        assert self.data
        if name not in self._estimators:
            self._estimators[name] = ESTIMATORS[name](self.gamma).fit(self.data)
        return self._estimators[name]

    def validate_estimator(self, name: str) -> ope.ValidationReport:
        """Returns whether an estimator counts on this dataset, and why.

        Args:
            name: A key of `ESTIMATORS`.
        """
        if not self.data:
            return ope.ValidationReport(False, self.unsupported_reason)
        if self.names and name not in self.names:
            return ope.ValidationReport(False, "it is not among the estimators to use")
        is_approximate = name in (FittedQEstimator.name, StochasticModelEstimator.name)
        if is_approximate and not self.names and self._has_counts:
            return ope.ValidationReport(False, "states repeat, so `tabular` needs no approximation")
        is_expensive = name == StochasticModelEstimator.name and not self.names
        if is_expensive and (self.has_dynamics_model or self._has_exact_estimator):
            return ope.ValidationReport(False, "a cheaper estimator is valid")
        return self.get_estimator(name).validate()

    @property
    def estimator_names(self) -> list[str]:
        """The names of the valid estimators."""
        return [name for name in ESTIMATORS if self.validate_estimator(name).is_valid]

    @property
    def is_valid(self) -> bool:
        """Whether any estimator is valid."""
        return any(self.validate_estimator(name).is_valid for name in ESTIMATORS)

    @property
    def reason(self) -> str:
        """Why each valid estimator is valid or, if there is none, why each is not."""
        if not self.data:
            return self.unsupported_reason
        names = self.estimator_names or ESTIMATORS
        return "; ".join(f"{name}: {self.validate_estimator(name).reason}" for name in names)

    @property
    def is_sufficient(self) -> bool:
        """Whether a valid estimator suits the dataset better than a dynamics model could."""
        if self._has_exact_estimator:
            return True
        # Such a model adds each logged residual back at its logged step. A reward that depends on
        # how the episode ends would then go to rollouts that end otherwise, or not at all.
        is_unsuited = bool(self.data and self.data.has_outcome_rewards)
        return is_unsuited and self.validate_estimator(StochasticModelEstimator.name).is_valid

    @property
    def _has_exact_estimator(self) -> bool:
        """Whether one that assumes no functional form is valid, and the actions vary."""
        if self.data and self._has_counts:
            counts = np.zeros((len(self.data.observations), self.data.task.action_size), int)
            np.add.at(counts, (self.data.transitions.state, self.data.transitions.action), 1)
            return bool(counts.max(axis=1).sum() < (1 - _MIN_EXPLORATION) * self.data.row_count)
        return self.validate_estimator(DoublyRobustEstimator.name).is_valid

    @property
    def horizon(self) -> int:
        """The length of the episode that contains a typical step, or 0 without a dataset."""
        lengths = self.data.windows.length if self.data else np.zeros(1, int)
        return round(lengths @ lengths / max(lengths.sum(), 1))

    @property
    def lookup_settings(self) -> dict[str, int] | None:
        """The settings of the `LookupPolicy` of the count-based model, if there is one."""
        if not (self.data and self._has_counts) or self.data.task.images:
            return None
        count = len(self._plan[0])
        is_small = count * self.data.task.state_size <= _MAX_LOOKUP_ENTRIES
        return {"state_count": count} if is_small else None

    def create_lookup_state(self, agent: LookupPolicy, normalizer: Normalizer) -> LookupState:
        """Returns the state of the policy that dynamic programming finds in the training rows.

        Args:
            agent: A policy with `lookup_settings`.
            normalizer: The run's normalizer.
        """
        assert self.data
        (indices, actions), task = self._plan, agent.task
        encode = jax.jit(jax.vmap(functools.partial(features.encode_state, task, normalizer)))
        states = np.asarray(encode(self.data.observations[indices]))
        ranges = np.ptp(states, axis=0)
        scale = 1 / np.where(ranges > 0, ranges, np.float32(1))
        one_hots = np.eye(task.action_size, dtype=np.float32)[actions]
        return LookupState(states * scale, one_hots, scale)

    def mask_held_out(self, episodes: Iterable[Episode]) -> Iterable[Episode]:
        """Returns the episodes to train on, in which the held-out steps are unusable.

        Args:
            episodes: All episodes, in the order of `iterate_episodes`.
        """
        return self.data.mask_held_out(episodes) if self.data else episodes

    def estimate_values(self, policy: Any) -> list[ope.ValueEstimate]:
        """Returns the estimates of the valid estimators or, if none is, of the first one to use.

        Args:
            policy: A `Policy`, or a user's `Controller`.
        """
        assert self.data
        names = self.estimator_names or self.names or [TabularEstimator.name]
        return ope.estimate_values(policy, list(map(self.get_estimator, names)), self.data)

    def evaluate_policy(self, policy: Any) -> ope.Verdict:
        """Returns the verdict of all valid estimators.

        Args:
            policy: A `Policy`, or a user's `Controller`.
        """
        return ope.create_verdict(self.estimate_values(policy), self.thresholds)

    @property
    def _has_counts(self) -> bool:
        return self.validate_estimator(TabularEstimator.name).is_valid

    @functools.cached_property
    def _plan(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.data
        return planning.plan_actions(self.data)


def fit_evaluator(
    dataset: Dataset,
    statistics: DatasetStatistics,
    options: Any,
    *,
    gamma: float = SELECTION_GAMMA,
    training_rows: TrainingRows = TrainingRows.ALL_BUT_HELD_OUT,
    names: Sequence[str] = (),
) -> ModelFreeEvaluator:
    """Returns the evaluator of a dataset. Nothing is read unless it has one discrete action.

    Args:
        dataset: The dataset.
        statistics: Its statistics.
        options: The `RunOptions`.
        gamma: The discount of each step.
        training_rows: The rows on which the evaluated policies are trained.
        names: The estimators to use. By default every one that is valid.
    """
    task = statistics.task
    for is_unsupported, reason in [
        (not task.discrete, base.NEEDS_DISCRETE_ACTION),
        (not dataset.has_rewards, "it needs rewards"),
        (not statistics.ordered, "it needs the rows in their order"),
        (task.stacked, "it needs one frame, and not a stack, to show the state"),
        (not statistics.fits_in_memory, "it needs a dataset that fits in memory"),
        (statistics.size < _MIN_TRANSITIONS, f"it needs {_MIN_TRANSITIONS} transitions"),
    ]:
        if is_unsupported:
            return ModelFreeEvaluator(None, gamma, reason)
    episodes = iterate_episodes(dataset, statistics)
    specification = Specification.create(dataset, options)
    step_count = statistics.rows - len(statistics.all_returns)  # Exact for large images too.
    data = read_discrete_dataset(episodes, task, step_count, specification, training_rows)
    return ModelFreeEvaluator(data, gamma, names=names)
