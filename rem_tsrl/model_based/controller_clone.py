"""A clone of a controller with a memory, which also starts as that controller does.

An integrator never forgets its first command. A regression on past commands has no term for the
proportional and feedforward parts of that one, so it gets a regression of its own.
"""

import dataclasses
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.dynamics import AnalyzedDataset, Ensemble, ridge
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.behavior import BehaviorModel, init_behavior_model, predict_scores
from rem_tsrl.model_based.base import ModelBasedPolicy

_PENALTY = 1e-6
_PRIOR_ROWS = 0.3  # The weight of the regression over all steps, beside the first steps.


@declare_keys(behavior="clone", start_coefficients="start_coefficients")
class CloneState(NamedTuple):
    """The state of a `ControllerClone`.

    Attributes:
        behavior: The behavior model.
        start_coefficients: The regression of an episode's first action on its first state,
            (state_size + 1, continuous_size).
    """

    behavior: BehaviorModel
    start_coefficients: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class ControllerClone(ModelBasedPolicy):
    """The behavior model of continuous actions with a history. It needs no training."""

    @override
    def init(self, key: jax.Array) -> CloneState:
        coefficients = jnp.zeros((self.task.state_size + 1, self.task.continuous_size))
        return CloneState(init_behavior_model(self.task, key)[0], coefficients)

    @override
    def create_fixed_state(
        self, dataset: AnalyzedDataset, ensemble: Ensemble, behavior: BehaviorModel, radius: float
    ) -> CloneState:
        transitions = dataset.transitions
        examples, is_first = (transitions.state, transitions.action), transitions.age == 0
        uncensored = np.zeros(transitions.action.shape, bool)
        prior = ridge.fit_regression(*examples, np.ones(len(is_first)), uncensored, _PENALTY)
        penalty = _PRIOR_ROWS / is_first.sum()
        coefficients = ridge.fit_regression(*examples, 1.0 * is_first, uncensored, penalty, prior)
        return CloneState(behavior, ridge.cast_float32(coefficients))

    @override
    def compute_scores(self, state: Any, params: Any, observation: jax.Array) -> tuple[Any, Any]:
        task, size, length = self.task, self.task.state_size, self.task.history - 1
        current, mask = observation[:size], observation[-length:]
        # Steps before the start repeat the oldest one, as if the loop had been at rest.
        is_oldest = mask - jnp.concatenate([mask[1:], jnp.zeros(1)])
        padded = [
            (past + (1 - mask[:, None]) * (is_oldest[None] @ past)).reshape(-1)
            for past in (
                observation[size : task.history * size].reshape(length, -1),
                observation[task.history * size : -length].reshape(length, -1),
            )
        ]
        inputs = sequences.select_inputs(
            task, jnp.concatenate([current, *padded, jnp.ones(length)])
        )
        first = jnp.clip(ridge.apply_regression(state.start_coefficients, current), -1, 1)
        return jnp.where(mask[:1] > 0, predict_scores(task, state.behavior, inputs), first), 0.0

    @override
    def _compute_deployed_scores(self, state: Any, observation: jax.Array) -> jax.Array:
        return self.compute_scores(state, None, observation)[0]
