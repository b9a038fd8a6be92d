"""The behavior model with constant set points, which are optimized in model rollouts.

It does only what the behavior policy did when it had those set points, so even the data of a
noiseless controller can validate it.
"""

import dataclasses
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.agents.base import mask_unlogged_actions
from rem_tsrl.agents.train_state import TrainState
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.dynamics import AnalyzedDataset, Ensemble
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.behavior import BehaviorModel, init_behavior_model, predict_scores
from rem_tsrl.model_based.base import ModelBasedPolicy, OptimizationState
from rem_tsrl.settings import setting


@declare_keys(behavior="clone", state_range="extent", optimization="", correction="correction")
class SetPointState(NamedTuple):
    """The state of a `SetPointPolicy`.

    Attributes:
        behavior: The behavior model.
        state_range: The logged range of each state entry, (2, state_size).
        optimization: What only training needs.
        correction: For each entry, the logit of its set point's position in that range.
    """

    behavior: BehaviorModel
    state_range: Any
    optimization: OptimizationState | None
    correction: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SetPointPolicy(ModelBasedPolicy):
    """Replaces each observed set point with one value within its logged range."""

    set_point_indices: tuple[int, ...] = setting((), "The state entries that are set points.")

    max_grad_norm = None  # Clipping would suppress the rare rollouts that reach a limit.

    @classmethod
    @override
    def get_preset(cls, preset: str, task: specs.Task, transition_count: int) -> dict[str, Any]:
        return {"steps": 300, "batch_size": 16, "learning_rate": 0.1}

    @override
    def init(self, key: jax.Array) -> SetPointState:
        size, (behavior, _) = self.task.state_size, init_behavior_model(self.task, key)
        correction = TrainState.create(jnp.zeros(size), self._create_optimizer())
        return SetPointState(behavior, jnp.zeros((2, size)), self._init_optimization(), correction)

    @override
    def create_fixed_state(
        self, dataset: AnalyzedDataset, ensemble: Ensemble, behavior: BehaviorModel, radius: float
    ) -> SetPointState:
        return SetPointState(behavior, ensemble.scope.state_range, OptimizationState(ensemble))

    def compute_set_points(self, state: SetPointState, params: Any = None) -> jax.Array:
        """Returns a normalized state, (state_size,), that is meaningful at `set_point_indices`.

        Args:
            state: The policy's state.
            params: The parameters of the correction, if not the state's own.
        """
        low, high = state.state_range
        return low + (high - low) * jax.nn.sigmoid(
            state.correction.params if params is None else params
        )

    @override
    def compute_scores(self, state: Any, params: Any, observation: jax.Array) -> tuple[Any, Any]:
        task, size = self.task, self.task.state_size
        inputs = sequences.select_inputs(task, observation)
        is_set_point = np.isin(np.arange(size), self.set_point_indices)
        mask = np.tile(is_set_point, len(sequences.list_state_lags(task)))
        # Past states are encoded as differences from the current one, so theirs are zero.
        zeros = np.zeros(len(inputs) - size, np.float32)
        replacement = jnp.concatenate([self.compute_set_points(state, params), zeros])
        inputs = jnp.where(np.pad(mask, (0, len(inputs) - len(mask))), replacement, inputs)
        return mask_unlogged_actions(task, predict_scores(task, state.behavior, inputs)), jnp.zeros(
            ()
        )
