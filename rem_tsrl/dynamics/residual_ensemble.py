"""The default dynamics model: ridge regressions, and small networks for their residuals.

Members differ in their bootstrap weights, their ridge penalty, and a random prior on the effects of
the actions. An effect that the dataset cannot identify therefore shows as disagreement.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rem_tsrl import losses, networks
from rem_tsrl.agents.base import Metrics
from rem_tsrl.agents.train_state import TrainState
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.dynamics import cloning, linear_ensemble, reward_splines, ridge
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.analysis import AnalyzedDataset
from rem_tsrl.dynamics.ensemble import (
    NEVER_TERMINATES,
    Ensemble,
    Prediction,
    Scope,
    compare_prediction,
)
from rem_tsrl.dynamics.forecasts import ResidualStatistics, measure_errors, measure_residuals
from rem_tsrl.dynamics.linear_ensemble import LinearMember, Scales
from rem_tsrl.dynamics.model import DynamicsModel, ModelBatch, ValidationReport
from rem_tsrl.dynamics.transitions import History, Transitions
from rem_tsrl.thresholds import SafetyThresholds

_REWARD_HIDDEN = (64, 64)
_LASSO_REFERENCE_ROWS = 8000  # With fewer rows the lasso is stronger, and the regressions dominate.


@declare_keys(scales="models.sizes", linear="models.members", networks="of_models")
class EnsembleState(NamedTuple):
    """The ensemble while it trains.

    Attributes:
        scales: What all members share.
        linear: The regressions, with the members on the first axis.
        networks: The train state of all members' networks.
    """

    scales: Scales
    linear: LinearMember
    networks: TrainState


@declare_keys(scales="scales", linear="linear", params="networks")
class Member(NamedTuple):
    """One fitted member.

    Attributes:
        scales: The scales of its inputs and outputs.
        linear: Its regressions.
        params: The parameters of its networks, by name.
    """

    scales: Scales
    linear: LinearMember
    params: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ResidualEnsemble(DynamicsModel):
    """Suits smooth plants with additive noise, dead times and saturation."""

    name = "residual_ensemble"
    stage = "models"
    hidden: ClassVar[tuple[int, ...]] = (64, 64)

    @override
    def init(self, key: jax.Array) -> EnsembleState:
        size = self.task.state_size
        width = len(sequences.list_input_lags(self.task)) + self.task.action_size
        inputs, splines = jnp.zeros(width), 2 * size + self.task.action_size

        def init_member(key: jax.Array) -> tuple[LinearMember, dict[str, Any]]:
            coefficients = jnp.zeros((width + 1, size))
            linear = LinearMember(coefficients, reward_splines.init_splines(splines), jnp.zeros(()))
            return linear, self._init_networks(key, inputs)

        linear, params = jax.vmap(init_member)(jax.random.split(key, self.member_count))
        scales = Scales(ridge.Standardizer(inputs, inputs), jnp.zeros(size), jnp.zeros(()))
        return EnsembleState(scales, linear, TrainState.create(params, self._create_optimizer(0)))

    @override
    def fit_closed_form(self, dataset: AnalyzedDataset, seed: int) -> tuple[Scope, dict[str, Any]]:
        scope, scales, linear = linear_ensemble.fit_members(dataset, self.member_count, seed)
        return scope, {"scales": scales, "linear": linear}

    @override
    def update(
        self, state: EnsembleState, batch: ModelBatch, key: jax.Array, step: jax.Array
    ) -> tuple[EnsembleState, Metrics]:
        inputs = jax.vmap(functools.partial(sequences.encode_inputs, self.task))(batch.history)

        def compute_member_losses(linear: Any, params: Any, endogenous: Any, weights: Any) -> Any:
            member = Member(state.scales, linear, params)

            def compute_example_losses(inputs: Any, row: Transitions, prediction: Any) -> Metrics:
                error, next_state = compare_prediction(prediction, row, batch.scope.limits)
                reward_error = row.reward - _predict_reward(member, inputs, row.action, next_state)
                scale, logit = state.scales.residual_std, prediction.termination_logit
                change, reward, termination = self._compute_losses(
                    endogenous * error / scale,
                    prediction.error_scale / scale,
                    reward_error / (linear.reward_residual_std + 1e-9),
                    optax.sigmoid_binary_cross_entropy(logit, row.terminal),
                )
                terms = {"change_loss": change * row.has_successor, "reward_loss": reward}
                return terms | {"termination_loss": termination}

            # Mixed-precision layers need the whole batch at once.
            predictions = self._predict_from_inputs(member, inputs, batch.transitions.action)
            terms = jax.vmap(compute_example_losses)(inputs, batch.transitions, predictions)
            return jax.tree.map(lambda term: term * weights, terms)

        def compute_loss(params: Any) -> tuple[Any, Metrics]:
            members = state.linear, params, batch.scope.endogenous, batch.weights
            terms = jax.tree.map(jnp.mean, jax.vmap(compute_member_losses)(*members))
            return sum(terms.values()), terms

        optimizer = self._create_optimizer(step)
        train_state, metrics = state.networks.minimize(compute_loss, optimizer, step=step)
        params = self._regularize(train_state.params, step, batch.dataset_size)
        return state._replace(networks=train_state._replace(params=params)), metrics

    @override
    def get_members(self, state: EnsembleState) -> Member:
        scales = jax.tree.map(lambda array: array[None].repeat(self.member_count, 0), state.scales)
        return Member(scales, state.linear, state.networks.params)

    @override
    def predict(self, member: Member, history: History, action: jax.Array) -> Prediction:
        return self._predict_from_inputs(
            member, sequences.encode_inputs(self.task, history), action
        )

    @override
    def predict_reward(
        self, member: Member, history: History, action: jax.Array, next_state: jax.Array
    ) -> jax.Array:
        inputs = sequences.encode_inputs(self.task, history)
        return _predict_reward(member, inputs, action, next_state)

    @override
    def validate(self, ensemble: Ensemble, dataset: AnalyzedDataset) -> ValidationReport:
        residuals, thresholds = measure_residuals(ensemble, dataset.transitions), dataset.thresholds
        if not residuals.persistence_ratio <= thresholds.max_persistence_ratio:
            reason = f"its held-out error is {residuals.persistence_ratio:.2g} times persistence's"
            return ValidationReport(False, reason)
        if (report := self._validate_residuals(residuals, thresholds)).is_valid:
            return report
        forecast = super().validate(ensemble, dataset)  # Errors may fade and not accumulate.
        return forecast._replace(reason=f"{report.reason}; {forecast.reason}")

    def compare_with_regression(
        self, state: EnsembleState, scope: Scope, dataset: AnalyzedDataset
    ) -> EnsembleState:
        """Returns the state without the networks' corrections, if a plain ARX forecasts better.

        A few set-point moves identify a regression, but a network can memorize them.

        Args:
            state: The fitted state, in NumPy arrays.
            scope: The members' scope.
            dataset: The dataset that they were fitted to.
        """
        params, size = jax.tree.map(np.array, state.networks.params), self.task.state_size
        for array in params["change"]["params"][f"Dense_{len(self.hidden)}"].values():
            array[..., :size] = 0
        states = state, state._replace(networks=state.networks._replace(params=params))
        network, regression = (
            measure_errors(
                Ensemble(self, self.get_members(x), scope), dataset.transitions, held_out=True
            )
            for x in states
        )
        ratios = np.log((network.model + 1e-9) / (regression.model + 1e-9))[:, network.endogenous]
        return states[int(ratios.sum() > 0)]

    def _validate_residuals(
        self, residuals: ResidualStatistics, thresholds: SafetyThresholds
    ) -> ValidationReport:
        ratio, limit = residuals.disagreement_ratio, thresholds.max_disagreement_ratio
        reason = f"its disagreement ratio is {ratio:.2g}, and the limit is {limit:g}"
        return ValidationReport(bool(ratio < limit), reason)

    def _init_networks(self, key: jax.Array, inputs: jax.Array) -> dict[str, Any]:
        size, (change_key, reward_key) = self.task.state_size, jax.random.split(key)
        return {
            "change": networks.MLP(self.hidden, 2 * size + 1).init(change_key, inputs),
            "reward": networks.MLP(_REWARD_HIDDEN, 1).init(reward_key, jnp.pad(inputs, (0, size))),
        }

    def _predict_from_inputs(self, member: Member, inputs: Any, action: Any) -> Prediction:
        """Predicts from the model inputs of one example, or of a batch."""
        scales, size = member.scales, self.task.state_size
        standardized = scales.standardizer(jnp.concatenate([inputs, action], axis=-1))
        # The regression omits the set points, which only the reward may use.
        is_plant_input = (member.linear.coefficients[:-1] != 0).any(axis=1)
        clipped = jnp.broadcast_to(is_plant_input, standardized.shape) * ridge.clip_inputs(
            standardized
        )
        outputs = networks.apply_mlp(member.params["change"], clipped)
        residual, raw_scale, raw_logit = jnp.split(outputs, [size, 2 * size], axis=-1)
        scale = jnp.broadcast_to(scales.residual_std, residual.shape)
        linear_change = ridge.apply_regression(member.linear.coefficients, standardized)
        next_state = inputs[..., :size] + linear_change + scale * residual
        prior = jax.scipy.special.logit(jnp.clip(scales.terminal_fraction, 1e-6, 1 - 1e-6))
        logit = prior + 3 * self._select_termination_output(member, raw_logit, next_state)[..., 0]
        relative_scale = jax.nn.softplus(raw_scale) + 0.02
        return Prediction(
            next_state=next_state,
            error_scale=scale * relative_scale,
            termination_logit=jnp.where(scales.terminal_fraction > 0, logit, NEVER_TERMINATES),
            uncertainty=relative_scale.mean(axis=-1),
        )

    def _select_termination_output(self, member: Member, output: Any, next_state: Any) -> Any:
        return output

    def _compute_losses(self, error: Any, scale: Any, reward_error: Any, termination: Any) -> Any:
        """Returns the three loss terms of one example, from errors in residual deviations."""
        reward_loss = losses.huber(reward_error, 0.1) / 0.1
        return losses.noisy_regression(error, scale), reward_loss, 10 * termination

    def _create_optimizer(self, step: Any) -> optax.GradientTransformation:
        return cloning.create_small_optimizer(step, self.steps)

    def _regularize(self, params: Any, step: jax.Array, row_count: int) -> Any:
        weights = {"change": max(_LASSO_REFERENCE_ROWS / row_count, 1), "reward": 1}
        return {
            name: cloning.apply_group_lasso(params[name], step, self.steps, weights[name])
            for name in params
        }


def _predict_reward(member: Member, inputs: Any, action: Any, next_state: Any) -> jax.Array:
    size, standardizer = len(next_state), member.scales.standardizer
    standardized = standardizer(jnp.concatenate([inputs, action]))
    features = jnp.concatenate([standardized, next_state * (standardizer.scale[:size] > 0)])
    (residual,) = networks.apply_mlp(member.params["reward"], ridge.clip_inputs(features))
    splines = member.linear.reward(jnp.concatenate([inputs[:size], action, next_state]))
    return splines + member.linear.reward_residual_std * residual
