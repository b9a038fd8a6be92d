"""Policy optimization by backpropagation through model rollouts.

Related to MOOSE (Swazinna et al., 2021), with the on-policy corrections of Fröhlich et al. (2022).
"""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Self, override

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import losses, optimizers, specs
from rem_tsrl.agents.base import WHOLE_DATASET, Agent, Metrics, Phase
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.data import features
from rem_tsrl.dynamics import AnalyzedDataset, DynamicsModel, Ensemble, History, rollouts
from rem_tsrl.dynamics.behavior import BehaviorModel
from rem_tsrl.dynamics.fitting import ModelFitting
from rem_tsrl.dynamics.formulas import StepFormulas
from rem_tsrl.dynamics.transitions import Transitions
from rem_tsrl.settings import setting

# Penalties, in standard deviations of the reward.
_DEVIATION_PENALTY = 0.02  # For using the whole trust region, or twice the rate limit.
_RANGE_PENALTY = 10.0  # For a state that is one half-range past the logged range.
# The rarer a violation is in the dataset, the more one must cost to stay as rare.
_MIN_VIOLATION_PENALTY, _PENALTY_AT_LOGGED_RATE, _MIN_VIOLATION_RATE = 3.0, 0.1, 1e-3
_TARGET_VIOLATION_RATIO = 0.5  # Of the logged rate, which leaves a margin for other members.
_DUAL_LEARNING_RATE, _MAX_DUAL_GRADIENT, _MAX_MULTIPLIER = 0.05, 10.0, 100.0
_CONTINUATION_PROBABILITY = 0.7
_EPISODE_START_PERIOD = 4  # One in so many new rollouts begins at an episode's first step.


class RolloutData(NamedTuple):
    """A dataset on the device.

    Attributes:
        transitions: All transitions.
        violations: 1 at each transition that violates the user's constraint, (rows,).
        reward_scale: The standard deviation of the rewards.
        action_rates: The rate limit of each continuous encoded action, (continuous_size,).
    """

    transitions: Transitions
    violations: Any
    reward_scale: Any
    action_rates: Any

    @classmethod
    def create(cls, dataset: AnalyzedDataset) -> "RolloutData":
        """Returns the data as NumPy arrays.

        Args:
            dataset: The dataset that the dynamics model was fitted to.
        """
        rewards, violations = dataset.transitions.reward, dataset.formulas.logged_violations
        scale = np.array(rewards.std(dtype=np.float64) or abs(rewards[0]) or 1.0, np.float32)
        rates = np.array(dataset.normalizer.normalize_action_rates(), np.float32)
        return cls(dataset.transitions, violations, scale, rates)


@declare_keys(ensemble="dynamics", rollouts="moment", next_rows="rows", multiplier="caution")
class OptimizationState(NamedTuple):
    """The part of a policy's state that only training needs.

    Attributes:
        ensemble: The training members.
        rollouts: Where the last update's rollouts stopped.
        next_rows: Their next logged rows, or -1 where the episode has ended, (batch_size,).
        multiplier: The Lagrange multiplier of the constraint, (1,), or (0,) without formulas.
    """

    ensemble: Ensemble
    rollouts: Any = None
    next_rows: Any = None
    multiplier: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelBasedPolicy(Agent):
    """A modification of the behavior model that maximizes the penalized gain in an ensemble.

    Its state has the fields `correction` (the train state), `behavior` and `optimization`.

    Attributes:
        model: The dynamics model to train in. A policy that only acts has none.
        formulas: The user's formulas to train with, if any.
    """

    horizon: int = setting(64, "Steps in each rollout.", low=1)
    beta: float = setting(1.0, "Weight of the uncertainty penalty.")
    model: DynamicsModel | None = None
    formulas: StepFormulas | None = None

    supports_images = False
    max_grad_norm: ClassVar[float | None] = 1.0

    def bind_model(self, model: DynamicsModel, dataset: AnalyzedDataset) -> Self:
        """Returns the same policy, ready to train.

        Args:
            model: The dynamics model.
            dataset: The dataset that it was fitted to.
        """
        formulas = dataset.formulas if dataset.formulas.entries else None
        return dataclasses.replace(self, model=model, formulas=formulas)

    @abc.abstractmethod
    def create_fixed_state(
        self, dataset: AnalyzedDataset, ensemble: Ensemble, behavior: BehaviorModel, radius: float
    ) -> Any:
        """Returns the parts of one seed's state that training does not change, and None elsewhere.

        Args:
            dataset: The dataset.
            ensemble: The training members.
            behavior: The behavior model.
            radius: The radius of the trust region, for a policy that has one.
        """

    @abc.abstractmethod
    def compute_scores(self, state: Any, params: Any, observation: jax.Array) -> tuple[Any, Any]:
        """Returns one action's scores, (action_size,), and a scalar cost of their deviation.

        Args:
            state: The policy's state.
            params: The parameters of the correction.
            observation: One observation vector, (input_size,).
        """

    def compute_penalty(self, state: Any, params: Any) -> Any:
        """Returns a scalar term of the loss that needs no rollouts. By default it is 0.

        Args:
            state: The policy's state.
            params: The parameters of the correction.
        """
        return 0.0

    @override
    def phases(self) -> list[Phase]:
        return [Phase("policy", self.steps, WHOLE_DATASET, self.update)]

    @override
    def act(self, state: Any, observations: Any, key: jax.Array | None = None) -> jax.Array:
        scores = jax.vmap(functools.partial(self._compute_deployed_scores, state))(observations)
        if key is not None:  # The noise is that of the behavior policy.
            size, (normal_key, gumbel_key) = self.task.continuous_size, jax.random.split(key)
            normal = jax.random.normal(normal_key, scores[:, :size].shape)
            gumbel = jax.random.gumbel(gumbel_key, scores[:, size:].shape)
            scores += jnp.hstack([state.behavior.residual_std[None] * normal, gumbel])
        return scores.argmax(axis=1) if self.task.discrete else scores

    @override
    def update(
        self, state: Any, batch: Any, key: jax.Array, step: jax.Array
    ) -> tuple[Any, Metrics]:
        data, task, optimization = batch, self.task, state.optimization
        transitions, ensemble = data.transitions, optimization.ensemble
        starts, initial = self._sample_starts(optimization, transitions, key)
        rows = rollouts.list_rollout_rows(transitions, starts, self.horizon)
        logged_survival, is_uncensored = rollouts.find_logged_survival(transitions, rows)
        residuals = rollouts.tabulate_residuals(ensemble, transitions, rows)
        violation_rate = jnp.maximum(data.violations.mean(), _MIN_VIOLATION_RATE)
        penalty = jnp.maximum(_MIN_VIOLATION_PENALTY, _PENALTY_AT_LOGGED_RATE / violation_rate)
        multiplier = optimization.multiplier.prod()
        entries = self.formulas.entries if self.formulas else ()

        def compute_loss(params: Any) -> tuple[jax.Array, Any]:
            def choose_action(history: History) -> tuple[jax.Array, jax.Array]:
                scores, cost = self.compute_scores(state, params, history.encode(task.history))
                action = _discretize_straight_through(task, scores)
                return action, cost + _compute_rate_cost(task, history, action, data.action_rates)

            def act(histories: History, _: jax.Array) -> Any:
                return jax.vmap(jax.vmap(choose_action))(histories)

            final, trajectory = rollouts.roll_out(
                ensemble, transitions, act, rows, initial, residuals, entries
            )
            rewards, violations = trajectory.reward, jnp.zeros(())
            if self.formulas:
                rewards, violations = self.formulas.evaluate_with_gradients(
                    trajectory.steps, rewards
                )
                rewards -= multiplier * penalty * data.reward_scale * violations
            gains = (
                trajectory.survival * rewards - (logged_survival * transitions.reward[rows])[None]
            )
            # Dividing by the multiplier keeps the penalty's gradient within the rollout's clipping.
            gains /= multiplier * data.reward_scale
            gains -= (
                _RANGE_PENALTY * jax.lax.stop_gradient(trajectory.survival) * trajectory.distance
            )
            gains = jnp.mean(is_uncensored[None] * gains, axis=1)
            costs = jnp.mean(is_uncensored[None] * trajectory.extras, axis=(0, 1))
            start_loss = functools.partial(
                losses.rollout_actor, beta=self.beta, weight=_DEVIATION_PENALTY
            )
            loss = jax.vmap(start_loss)(gains.T, costs).mean() + self.compute_penalty(state, params)
            metrics = {"loss": loss, "gain": gains.mean(), "action_deviation": costs.mean()}
            return loss, (metrics, final, violations)

        learning_rate, params = self.compute_learning_rate(step), state.correction.params
        gradients, (metrics, final, violations) = jax.grad(compute_loss, has_aux=True)(params)
        correction = state.correction.apply_gradients(
            gradients, self._create_optimizer(learning_rate)
        )
        # Dual ascent: the multiplier grows for as long as violations are too frequent.
        excess = violations - _TARGET_VIOLATION_RATIO * data.violations[rows][None]
        excess = jnp.minimum(
            jnp.mean(is_uncensored[None] * excess) / violation_rate, _MAX_DUAL_GRADIENT
        )
        growth = jnp.exp(_DUAL_LEARNING_RATE * learning_rate / self.learning_rate * excess)
        optimization = optimization._replace(
            rollouts=final,
            next_rows=jnp.where(transitions.continues[rows].all(axis=0), rows[-1] + 1, -1),
            multiplier=jnp.clip(optimization.multiplier * growth, 1, _MAX_MULTIPLIER),
        )
        return state._replace(correction=correction, optimization=optimization), metrics

    def _compute_deployed_scores(self, state: Any, observation: jax.Array) -> jax.Array:
        return self.compute_scores(state, state.correction.params, observation)[0]

    def _create_optimizer(self, learning_rate: Any = 0.0) -> Any:
        return optimizers.create_optimizer("adam", learning_rate, max_grad_norm=self.max_grad_norm)

    def _init_optimization(self) -> OptimizationState | None:
        """Returns the training state with an all-zero ensemble, or None without a model."""
        if self.model is None:
            return None
        fitting, members = ModelFitting(self.model), self.model.training_members
        shapes = jax.eval_shape(
            lambda key: fitting.get_ensemble(fitting.init(key)).select_members(members),
            jax.random.key(0),
        )
        ensemble, task = jax.tree.map(jnp.zeros_like, shapes), self.task
        batch_shape, length = (ensemble.member_count, self.batch_size), task.memory_length
        fields = (length + 1, task.state_size), (length, task.action_size), (length,)
        history = History(*(jnp.zeros(batch_shape + shape) for shape in fields))
        return OptimizationState(
            ensemble=ensemble,
            rollouts=rollouts.RolloutState(history, jnp.zeros(batch_shape)),
            next_rows=jnp.full(self.batch_size, -1),
            multiplier=jnp.ones(1 if self.formulas else 0),
        )

    def _sample_starts(
        self, state: OptimizationState, transitions: Transitions, key: jax.Array
    ) -> tuple[jax.Array, rollouts.RolloutState]:
        """Continues most of the last rollouts, so that the policy meets the states it drifts to."""
        count, (row_key, continuation_key) = self.batch_size, jax.random.split(key)
        rows = jax.random.randint(row_key, (count,), 0, transitions.row_count)
        rows -= transitions.age[rows] * (jnp.arange(count) % _EPISODE_START_PERIOD == 0)
        continues = (
            (state.next_rows >= 0)
            & (state.rollouts.survival.min(axis=0) > 0.5)
            & (jax.random.uniform(continuation_key, (count,)) < _CONTINUATION_PROBABILITY)
        )
        history_length = self.task.memory_length + 1
        new = rollouts.start_rollouts(
            transitions, rows, state.ensemble.member_count, history_length
        )
        select = functools.partial(jax.vmap(jnp.where, in_axes=(0, 1, 1), out_axes=1), continues)
        return jnp.where(continues, state.next_rows, rows), jax.tree.map(
            select, state.rollouts, new
        )


def _compute_rate_cost(task: specs.Task, history: History, action: Any, rates: Any) -> jax.Array:
    """Penalizes exceeding the rate limits. Gradients through the limiter itself are unstable."""
    excess = action - rollouts.limit_rates(task, history, action, rates)
    return losses.huber(excess[: len(rates)] / (rates + 1e-3)).sum()


def _discretize_straight_through(task: specs.Task, scores: jax.Array) -> jax.Array:
    """Returns an encoded action whose one-hot groups have the gradients of their softmax."""
    probabilities = jnp.exp(features.compute_label_log_probabilities(task, scores))
    relaxed = jnp.concatenate([jnp.clip(scores[: task.continuous_size], -1, 1), probabilities])
    action = jnp.clip(features.discretize_scores(task, scores), -1, 1)
    return relaxed + jax.lax.stop_gradient(action - relaxed)
