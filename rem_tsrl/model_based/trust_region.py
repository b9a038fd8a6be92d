"""A network that is optimized in model rollouts and clipped to stay near the behavior model."""

import dataclasses
import functools
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import losses, networks, optimizers, specs
from rem_tsrl.agents.base import WHOLE_DATASET, Metrics, Phase, mask_unlogged_actions
from rem_tsrl.agents.train_state import TrainState
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.data import features
from rem_tsrl.dynamics import AnalyzedDataset, Ensemble, ridge, rollouts
from rem_tsrl.dynamics import behavior as behavior_models
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.model_based.base import ModelBasedPolicy, OptimizationState, RolloutData

_IMITATION_BATCH_SIZE, _IMITATION_WEIGHT_DECAY = 128, 0.1
_HANDOVER_DISTANCE = 0.2  # In half-ranges past the logged range. The handover ends at twice that.


@declare_keys(
    behavior="clone",
    excitation="support",
    radius="reach",
    standardizer="inputs",
    state_range="extent",
    endogenous="endogenous",
    optimization="",
    imitation="imitation",
    correction="correction",
)
class TrustRegionState(NamedTuple):
    """The state of a `TrustRegionPolicy`.

    Attributes:
        behavior: The behavior model, which is the center of the trust region.
        excitation: The excitation, which is the unit of its radius.
        radius: The radius.
        standardizer: The standardizer of the network's inputs.
        state_range: The logged range of each state entry, (2, state_size).
        endogenous: 1 for the entries that the actions affect, (state_size,).
        optimization: What only training needs.
        imitation: The network as it was pretrained on the logged actions.
        correction: What rollouts have added to those parameters.
    """

    behavior: behavior_models.BehaviorModel
    excitation: behavior_models.Excitation
    radius: Any
    standardizer: ridge.Standardizer
    state_range: Any
    endogenous: Any
    optimization: OptimizationState | None
    imitation: Any = None
    correction: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrustRegionPolicy(ModelBasedPolicy):
    """With a radius of 0 it is the behavior model, and needs no training."""

    @classmethod
    @override
    def get_preset(cls, preset: str, task: specs.Task, transition_count: int) -> dict[str, Any]:
        return {"steps": 600, "batch_size": 16, "learning_rate": 5e-3}

    @override
    def phases(self) -> list[Phase]:
        return [Phase("imitation", 2 * self.steps, WHOLE_DATASET, self._imitate), *super().phases()]

    @override
    def init(self, key: jax.Array) -> TrustRegionState:
        task, size = self.task, self.task.state_size
        inputs = jnp.zeros(len(sequences.list_input_lags(task)))
        params = self._network.init(key, inputs)
        return TrustRegionState(
            *behavior_models.init_behavior_model(task, key),
            radius=jnp.zeros(()),
            standardizer=ridge.Standardizer(*jnp.zeros((2, len(inputs) + task.action_size))),
            state_range=jnp.zeros((2, size)),
            endogenous=jnp.zeros(size),
            optimization=self._init_optimization(),
            imitation=TrainState.create(params, optimizers.create_optimizer()),
            correction=TrainState.create(
                jax.tree.map(jnp.zeros_like, params), self._create_optimizer()
            ),
        )

    @override
    def create_fixed_state(
        self,
        dataset: AnalyzedDataset,
        ensemble: Ensemble,
        behavior: behavior_models.BehaviorModel,
        radius: float,
    ) -> TrustRegionState:
        return TrustRegionState(
            behavior=behavior,
            excitation=dataset.excitation,
            radius=np.float32(radius),
            standardizer=ridge.cast_float32(dataset.standardizer),
            state_range=ensemble.scope.state_range,
            endogenous=ensemble.scope.endogenous[0],
            optimization=OptimizationState(ensemble),
        )

    @override
    def compute_scores(
        self, state: Any, params: Any, observation: jax.Array, weight: Any = 1.0
    ) -> tuple[Any, Any]:
        task, size = self.task, self.task.continuous_size
        inputs = sequences.select_inputs(task, observation)
        proposal = self._propose(
            state, jax.tree.map(jnp.add, state.imitation.params, params), inputs
        )
        center = behavior_models.predict_scores(task, state.behavior, inputs)
        difference, offsets, relative_deviations = proposal - center, [], []
        if size:
            directions, radii = (
                state.excitation.directions,
                state.radius * state.excitation.residual_std,
            )
            deviation = difference[:size] @ directions
            offsets.append(directions @ jnp.clip(deviation, -radii, radii))
            relative_deviations.append(deviation / jnp.where(radii > 0, radii, jnp.inf))
        if task.one_hot_ranges:  # Only differences between the logits of a column matter.
            columns, logit_radius = (
                features.list_label_columns(task),
                0.8 * jnp.log(1 + state.radius),
            )
            is_same_column = np.equal.outer(columns, columns)
            averaging = (is_same_column / is_same_column.sum(axis=0)[None]).astype(np.float32)
            deviation = difference[size:] - difference[size:] @ averaging
            offsets.append(jnp.clip(deviation, -logit_radius, logit_radius))
            relative_deviations.append(deviation / (logit_radius + 1e-6))
        scores = mask_unlogged_actions(task, center + weight * jnp.concatenate(offsets))
        return scores, losses.huber(jnp.concatenate(relative_deviations)).mean()

    def _compute_deployed_scores(self, state: Any, observation: jax.Array) -> jax.Array:
        """Hands control to the behavior model outside the logged range, where nothing is validated.

        Training omits this, so that the correction learns to return to the range by itself.
        """
        distances = rollouts.measure_distances(
            state.state_range, observation[: self.task.state_size]
        )
        weight = jnp.clip(2 - jnp.max(state.endogenous * distances) / _HANDOVER_DISTANCE, 0, 1)
        return self.compute_scores(state, state.correction.params, observation, weight)[0]

    def _imitate(
        self, state: TrustRegionState, data: RolloutData, key: jax.Array, step: jax.Array
    ) -> tuple[TrustRegionState, Metrics]:
        task, transitions, size = self.task, data.transitions, self.task.continuous_size
        rows = jax.random.randint(key, (_IMITATION_BATCH_SIZE,), 0, transitions.row_count)
        examples = sequences.gather_inputs(task, transitions, rows), transitions.action[rows]

        def compute_example_loss(params: Any, inputs: jax.Array, action: jax.Array) -> jax.Array:
            scores = self._propose(state, params, inputs)
            cross_entropy = features.compute_label_cross_entropy(task, scores, action)
            return losses.squared_error(scores[:size], action[:size]) + cross_entropy

        def compute_loss(params: Any) -> tuple[jax.Array, Metrics]:
            loss = jax.vmap(functools.partial(compute_example_loss, params))(*examples).mean()
            return loss, {"loss": loss}

        optimizer = optimizers.create_optimizer(
            "adam", self.compute_learning_rate(step // 2), weight_decay=_IMITATION_WEIGHT_DECAY
        )
        imitation, metrics = state.imitation.minimize(compute_loss, optimizer)
        return state._replace(imitation=imitation), metrics

    def _propose(self, state: TrustRegionState, params: Any, inputs: jax.Array) -> jax.Array:
        """Returns the network's own scores, before any clipping."""
        outputs: Any = self._network.apply(params, ridge.clip_inputs(state.standardizer(inputs)))
        size = self.task.continuous_size
        parts = [jnp.tanh(outputs[:size]), outputs[size:]]
        return jnp.concatenate([part for part in parts if len(part)])

    @property
    def _network(self) -> networks.MLP:
        return networks.MLP((64, 64), self.task.action_size, "silu")
