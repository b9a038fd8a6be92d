"""The interface of a dynamics model."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from rem_tsrl import specs
from rem_tsrl.agents.base import Metrics
from rem_tsrl.dynamics import cloning, forecasts
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.analysis import AnalyzedDataset
from rem_tsrl.dynamics.ensemble import Ensemble, Prediction, Scope, create_scope, draw_block_weights
from rem_tsrl.dynamics.transitions import History, Transitions


class ValidationReport(NamedTuple):
    """Whether a model or an estimator applies to a dataset.

    Attributes:
        is_valid: Whether held-out data bears it out.
        reason: The measurement that decided this, as a clause.
    """

    is_valid: bool
    reason: str


class TrainingData(NamedTuple):
    """A dataset on the device.

    Attributes:
        transitions: All transitions.
        terminal_rows: The indices of the terminal ones, or [0] if there are none.
    """

    transitions: Transitions
    terminal_rows: Any


class ModelBatch(NamedTuple):
    """The examples of one update.

    Attributes:
        history: The history of each example, with (batch,) in front.
        transitions: Its transition, with (batch,) in front.
        weights: Its weight in each member's mean loss, (members, batch). It is 0 where held out.
        scope: The members' scope.
        dataset_size: The number of transitions that the batch was drawn from.
    """

    history: History
    transitions: Transitions
    weights: Any
    scope: Scope
    dataset_size: int


@dataclasses.dataclass(frozen=True)
class DynamicsModel(abc.ABC):
    """An ensemble that predicts one step of a system: frozen settings and pure functions.

    A subclass implements `init`, `update`, `predict` and `predict_reward`. States are normalized,
    actions are encoded, and rewards are in the data's own units.

    Attributes:
        task: The task, with the history that the model sees.
        steps: The number of updates.
        name: The name under which results mention the model.
        stage: The prefix of its keys in a run's checkpoint.
        fixed_history: The history that `prepare_dataset` sets, or 0 if it keeps the dataset's.
        batch_size: The number of transitions in each update.
        member_count: The size of the ensemble.
        training_members: The members in which model-based candidates are optimized.
        evaluation_members: The members that evaluate the candidates of a run.
        rollout_length: The number of steps for which rollouts stay meaningful.
        selection_gamma: The discount with which candidates are compared. It is higher than a
            critic's, because slow drifts are what harm a plant.
        includes_episode_starts: Whether half of the rollouts begin at an episode's first step.
        predicts_uncertainty: Whether `Prediction.uncertainty` shows where the model is unreliable.
            Otherwise an estimator treats the tails of each column as unreliable.
    """

    task: specs.Task
    steps: int

    name: ClassVar[str] = "custom"
    stage: ClassVar[str] = "custom_models"
    fixed_history: ClassVar[int] = 0
    batch_size: ClassVar[int] = 128
    member_count: ClassVar[int] = 8
    training_members: ClassVar[slice] = slice(0, 4)
    evaluation_members: ClassVar[slice] = slice(4, 8)
    rollout_length: ClassVar[int] = 300
    selection_gamma: ClassVar[float] = 0.995
    includes_episode_starts: ClassVar[bool] = False
    predicts_uncertainty: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    @classmethod
    def is_applicable(cls, dataset: AnalyzedDataset) -> bool:
        """Returns whether the model is worth fitting.

        Args:
            dataset: The dataset.
        """
        return True

    @classmethod
    def prepare_dataset(cls, dataset: AnalyzedDataset) -> AnalyzedDataset:
        """Returns the sample and the task that the model is fitted to.

        Args:
            dataset: The dataset as it was analyzed.
        """
        return dataset

    @classmethod
    def choose_step_count(cls, row_count: int) -> int:
        """Returns the default number of updates.

        Args:
            row_count: The number of transitions.
        """
        min_steps = np.clip(round(row_count, -2), 300, 1000)
        return int(np.clip(round(30 * row_count**0.5, -2), min_steps, 6000))

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Any:
        """Returns the initial state, a pytree whose shapes depend only on the settings.

        Args:
            key: A PRNG key.
        """

    def fit_closed_form(self, dataset: AnalyzedDataset, seed: int) -> tuple[Scope, dict[str, Any]]:
        """Computes, on the host and before any update, what needs no gradient descent.

        Args:
            dataset: The dataset.
            seed: The seed of any random numbers.

        Returns:
            The members' scope, and new values for fields of the state, which is then a NamedTuple.
        """
        rng, indices = np.random.default_rng(seed), range(self.member_count)
        block_weights = [draw_block_weights(rng, index) for index in indices]
        endogenous = [dataset.structure.possibly_endogenous] * self.member_count
        return create_scope(dataset.transitions, block_weights, endogenous), {}

    def sample_rows(self, data: TrainingData, scope: Scope, key: jax.Array) -> tuple[Any, Any]:
        """Returns the rows of one batch, (batch,), and their weights, (members, batch).

        Args:
            data: The dataset.
            scope: The members' scope.
            key: A PRNG key.
        """
        rows = jax.random.randint(key, (self.batch_size,), 0, data.transitions.row_count)
        return rows, scope.block_weights[:, sequences.get_block_indices(data.transitions, rows)]

    @abc.abstractmethod
    def update(
        self, state: Any, batch: ModelBatch, key: jax.Array, step: jax.Array
    ) -> tuple[Any, Metrics]:
        """Returns the state after one update of all members, and scalar metrics.

        Args:
            state: The current state.
            batch: The examples.
            key: A PRNG key.
            step: The scalar number of earlier updates.
        """

    def get_members(self, state: Any) -> Any:
        """Returns what `predict` needs, with the members on the first axis of every array.

        Args:
            state: The fitted state. By default it is a `TrainState`.
        """
        return state.params

    @abc.abstractmethod
    def predict(self, member: Any, history: History, action: jax.Array) -> Prediction:
        """Returns one member's prediction of one step.

        Args:
            member: One member of `get_members`.
            history: At least `task.history` states.
            action: An encoded action, (action_size,).
        """

    @abc.abstractmethod
    def predict_reward(
        self, member: Any, history: History, action: jax.Array, next_state: jax.Array
    ) -> jax.Array:
        """Returns one member's scalar reward for one step. A reward formula overrides it.

        Args:
            member: One member of `get_members`.
            history: At least `task.history` states.
            action: An encoded action, (action_size,).
            next_state: The state that followed, (state_size,).
        """

    def validate(self, ensemble: Ensemble, dataset: AnalyzedDataset) -> ValidationReport:
        """Returns whether the members forecast their held-out blocks accurately enough.

        Args:
            ensemble: The fitted members.
            dataset: The dataset that they were fitted to.
        """
        errors = forecasts.measure_errors(ensemble, dataset.transitions, held_out=True)
        horizon, limit = forecasts.HORIZONS[-1], dataset.thresholds.max_forecast_error
        if horizon not in errors.horizons:
            return ValidationReport(False, f"no episode allows a {horizon}-step forecast")
        error = float(errors.model[-1, errors.endogenous].max(initial=0))
        reason = f"its held-out {horizon}-step error is {error:.2g} standard deviations"
        return ValidationReport(error < limit, f"{reason}, and the limit is {limit:g}")

    def create_cloning(self) -> cloning.BehaviorCloning:
        """Returns the way in which the behavior model is trained beside this model."""
        return cloning.BehaviorCloning(self.task, self.steps)
