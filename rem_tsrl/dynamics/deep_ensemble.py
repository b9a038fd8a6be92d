"""A dynamics model with deep networks, for a large dataset that small networks cannot explain.

It sees only the current step. Where the past matters too, it fails validation.
"""

import dataclasses
from typing import Any, ClassVar, override

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rem_tsrl import losses, networks, optimizers
from rem_tsrl.dynamics import behavior, cloning
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.analysis import AnalyzedDataset
from rem_tsrl.dynamics.ensemble import Scope
from rem_tsrl.dynamics.forecasts import ResidualStatistics
from rem_tsrl.dynamics.model import TrainingData, ValidationReport
from rem_tsrl.dynamics.residual_ensemble import Member, ResidualEnsemble
from rem_tsrl.thresholds import SafetyThresholds

_MAX_TRANSITIONS, _MAX_OBSERVED_VALUES = 2_000_000, 100_000_000
_TERMINATION_HIDDEN = (64, 64)
_TERMINAL_ROWS_PER_BATCH = 64
_LEARNING_RATE, _WEIGHT_DECAY = 5e-3, 0.01


@dataclasses.dataclass(frozen=True)
class QuantileCloning(cloning.BehaviorCloning):
    """Trains a wide behavior network that also predicts the quantiles of each action."""

    hidden = (256, 256)
    quantile_count = len(behavior.QUANTILE_LEVELS)
    batch_size = 1024

    @property
    @override
    def steps(self) -> int:
        return self.model_steps // 2

    def _create_optimizer(self, step: Any) -> optax.GradientTransformation:
        return _create_soap(step, self.steps)

    def _regularize(self, params: Any, step: jax.Array) -> Any:
        return params


@dataclasses.dataclass(frozen=True)
class DeepEnsemble(ResidualEnsemble):
    """Suits legged robots. It fits absolute errors with SOAP, since a gait needs precise steps."""

    name = "deep_ensemble"
    stage = "deep_models"
    fixed_history = 1
    hidden = (256, 256, 256)
    batch_size = 1024
    member_count = 4
    evaluation_members = slice(None)
    rollout_length = 1000
    selection_gamma = 0.998
    includes_episode_starts = True  # A policy that sustains a gait may still fail to enter it.
    predicts_uncertainty = True
    min_transitions: ClassVar[int] = 100_000

    @classmethod
    @override
    def is_applicable(cls, dataset: AnalyzedDataset) -> bool:
        return (
            dataset.total_count >= cls.min_transitions
            and not (dataset.task.discrete or dataset.structure.behavior_has_memory)
            and dataset.action_noise.is_complete
        )

    @classmethod
    @override
    def prepare_dataset(cls, dataset: AnalyzedDataset) -> AnalyzedDataset:
        # Regressions cannot find the structure of such a system, so every entry is predicted.
        task, all_entries = (
            dataset.task.replace_history(cls.fixed_history),
            np.ones(dataset.task.state_size, bool),
        )
        structure = dataset.structure._replace(
            plant_history=1,
            state_history=1,
            behavior_history=1,
            endogenous=all_entries,
            possibly_endogenous=all_entries,
            relevant=all_entries,
            set_points=~all_entries,
            loops=(),
        )
        max_rows = min(_MAX_TRANSITIONS, _MAX_OBSERVED_VALUES // len(task.observation_levels))
        sample = sequences.sample_transitions(
            dataset.read_episodes(), task, dataset.normalizer, max_rows
        )
        return dataclasses.replace(dataset, transitions=sample, task=task, structure=structure)

    @classmethod
    @override
    def choose_step_count(cls, row_count: int) -> int:
        return int(round(5 * min(row_count, _MAX_TRANSITIONS) ** 0.5, -2))

    @override
    def sample_rows(self, data: TrainingData, scope: Scope, key: jax.Array) -> tuple[Any, Any]:
        # Terminations are rare, so every batch has some, with importance weights.
        transitions, (uniform_key, terminal_key) = data.transitions, jax.random.split(key)
        uniform_count = self.batch_size - _TERMINAL_ROWS_PER_BATCH
        rows = jax.random.randint(uniform_key, (uniform_count,), 0, transitions.row_count)
        terminal_fraction = transitions.terminal[data.terminal_rows].sum() / transitions.row_count
        terminal_weights = jnp.full(_TERMINAL_ROWS_PER_BATCH, terminal_fraction)
        weights = jnp.append(
            ~transitions.terminal[rows] / uniform_count, terminal_weights / _TERMINAL_ROWS_PER_BATCH
        )
        terminal_rows = jax.random.choice(terminal_key, data.terminal_rows, terminal_weights.shape)
        rows = jnp.append(rows, terminal_rows)
        is_used = scope.block_weights[:, sequences.get_block_indices(transitions, rows)] > 0
        return rows, self.batch_size * weights[None] * is_used

    @override
    def create_cloning(self) -> cloning.BehaviorCloning:
        return QuantileCloning(self.task, self.steps)

    def _validate_residuals(
        self, residuals: ResidualStatistics, thresholds: SafetyThresholds
    ) -> ValidationReport:
        error, limit = residuals.mean_error, thresholds.max_one_step_error
        if not error < limit:
            return super()._validate_residuals(residuals, thresholds)
        reason = f"its held-out error is {error:.2g} of a step's change, and the limit is {limit:g}"
        return ValidationReport(True, reason)

    def _init_networks(self, key: jax.Array, inputs: jax.Array) -> dict[str, Any]:
        network, state = networks.MLP(_TERMINATION_HIDDEN, 1), jnp.zeros(self.task.state_size)
        params = network.init(jax.random.fold_in(key, 2), state)
        return super()._init_networks(key, inputs) | {"ending": params}

    def _select_termination_output(self, member: Member, output: Any, next_state: Any) -> Any:
        # A robot's termination rule applies to the next state, which this model predicts precisely.
        return networks.apply_mlp(member.params["ending"], next_state)

    def _compute_losses(self, error: Any, scale: Any, reward_error: Any, termination: Any) -> Any:
        return losses.absolute_regression(error, scale), jnp.abs(reward_error), termination

    def _create_optimizer(self, step: Any) -> optax.GradientTransformation:
        return _create_soap(step, self.steps)

    def _regularize(self, params: Any, step: jax.Array, row_count: int) -> Any:
        return params


def _create_soap(step: Any, step_count: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(
        0, _LEARNING_RATE, step_count // 25, step_count + 1
    )
    return optimizers.create_optimizer(
        "soap", schedule(step), weight_decay=_WEIGHT_DECAY, use_bfloat16=True
    )
