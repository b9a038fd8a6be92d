"""A dynamics model and a behavior model as one trainable, which the training loop runs."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.agents.base import WHOLE_DATASET, Metrics, Phase
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.analysis import AnalyzedDataset
from rem_tsrl.dynamics.cloning import CloningState
from rem_tsrl.dynamics.ensemble import Ensemble, Scope
from rem_tsrl.dynamics.model import DynamicsModel, ModelBatch, TrainingData


@declare_keys(dynamics="", scope="models", behavior="")
class FittingState(NamedTuple):
    """The state of both models.

    Attributes:
        dynamics: The dynamics model's own state.
        scope: The scope of its members.
        behavior: The behavior model's state.
    """

    dynamics: Any
    scope: Scope
    behavior: CloningState


@dataclasses.dataclass(frozen=True)
class ModelFitting:
    """Fits a dynamics model in a first phase, and the behavior model in a second.

    Attributes:
        model: The dynamics model.
    """

    model: DynamicsModel

    @property
    def task(self) -> specs.Task:
        """The model's task."""
        return self.model.task

    def phases(self) -> list[Phase]:
        """Returns the two phases, whose batch is the whole `TrainingData`."""
        cloning_steps = self.model.create_cloning().steps
        return [
            Phase("dynamics", self.model.steps, WHOLE_DATASET, self._update_dynamics),
            Phase("behavior", cloning_steps, WHOLE_DATASET, self._update_behavior),
        ]

    def init(self, key: jax.Array) -> FittingState:
        """Returns the initial state, with zeros for what `fit_closed_form` computes.

        Args:
            key: A PRNG key.
        """
        model, (dynamics_key, behavior_key) = self.model, jax.random.split(key)
        block_weights = jnp.zeros((model.member_count, sequences.BLOCK_COUNT))
        endogenous = jnp.zeros((model.member_count, self.task.state_size))
        scope = Scope(block_weights, endogenous, *jnp.zeros((2, 2, self.task.state_size)))
        behavior = model.create_cloning().init(behavior_key)
        return FittingState(model.init(dynamics_key), scope, behavior)

    def fit_closed_form(self, dataset: AnalyzedDataset, seed: int) -> FittingState:
        """Returns the parts of the state that are solved on the host, and None for the others.

        Args:
            dataset: The dataset.
            seed: The seed of any random numbers.
        """
        scope, fields = self.model.fit_closed_form(dataset, seed)
        empty = jax.tree.map(lambda _: None, jax.eval_shape(self.model.init, jax.random.key(0)))
        behavior = CloningState(dataset.linear_behavior, dataset.excitation, None)  # type: ignore[arg-type]
        return FittingState(empty._replace(**fields) if fields else None, scope, behavior)

    def get_ensemble(self, state: FittingState) -> Ensemble:
        """Returns the fitted ensemble.

        Args:
            state: One seed's state.
        """
        return Ensemble(self.model, self.model.get_members(state.dynamics), state.scope)

    def _update_dynamics(
        self, state: FittingState, data: TrainingData, key: jax.Array, step: jax.Array
    ) -> tuple[FittingState, Metrics]:
        transitions, (rows, weights) = (
            data.transitions,
            self.model.sample_rows(data, state.scope, key),
        )
        batch = ModelBatch(
            history=sequences.gather_histories(transitions, rows, self.task.history),
            transitions=sequences.select_rows(transitions, rows),
            weights=weights,
            scope=state.scope,
            dataset_size=transitions.row_count,
        )
        update_key = jax.random.fold_in(key, 2)  # Sampling may split `key` in two.
        dynamics, metrics = self.model.update(state.dynamics, batch, update_key, step)
        return state._replace(dynamics=dynamics), metrics

    def _update_behavior(
        self, state: FittingState, data: TrainingData, key: jax.Array, step: jax.Array
    ) -> tuple[FittingState, Metrics]:
        cloning = self.model.create_cloning()
        behavior, metrics = cloning.update(state.behavior, data.transitions, key, step)
        return state._replace(behavior=behavior), metrics


def create_training_data(transitions: sequences.Transitions) -> TrainingData:
    """Returns the data that both phases take.

    Args:
        transitions: A dataset of NumPy arrays.
    """
    terminal_rows = np.flatnonzero(transitions.terminal)
    return TrainingData(transitions, terminal_rows if len(terminal_rows) else np.zeros(1, int))
