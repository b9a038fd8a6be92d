"""A linear approximation of any fitted ensemble, which runs without that ensemble's code."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.dynamics import ridge
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.ensemble import Ensemble, Prediction
from rem_tsrl.dynamics.transitions import History, Transitions

_ROW_COUNT = 8192
_PERTURBATION = 0.5  # The largest step from the logged actions toward those of another row.
_PENALTY = 1e-7


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LinearSurrogate:
    """Predicts as a `DynamicsModel` does. A member is a matrix, (inputs + 1, state_size).

    Attributes:
        task: The task, with the history that the approximated model sees.
    """

    task: specs.Task

    name = "linear_surrogate"

    def predict(self, member: Any, history: History, action: jax.Array) -> Prediction:
        """Returns one member's prediction of one step.

        Args:
            member: The member's coefficients.
            history: At least `task.history` states.
            action: An encoded action, (action_size,).
        """
        change = ridge.apply_regression(member, _encode_step(self.task, history, action))
        return Prediction(history.states[-1] + change)


def fit_surrogate(ensemble: Ensemble, transitions: Transitions) -> Ensemble:
    """Fits a `LinearSurrogate` to each member's predictions.

    The actions are perturbed, so that it learns their effect in the member even where the logged
    actions are a function of the state.

    Args:
        ensemble: The fitted ensemble.
        transitions: The dataset that it was fitted to.

    Returns:
        An ensemble with the same scope, which predicts states but no rewards.
    """
    rng = np.random.default_rng(0)
    rows, other_rows = rng.integers(transitions.row_count, size=(2, _ROW_COUNT))
    fractions = rng.uniform(0, _PERTURBATION, _ROW_COUNT)
    inputs, changes = jax.device_get(
        _predict_perturbed_steps(ensemble, transitions, rows, other_rows, fractions)
    )
    standardizer, targets = ridge.Standardizer.fit(inputs), changes.reshape(_ROW_COUNT, -1)
    weights, censored = np.ones(_ROW_COUNT), np.zeros(targets.shape, bool)
    coefficients = ridge.fit_regression(standardizer(inputs), targets, weights, censored, _PENALTY)
    coefficients[:-1] *= standardizer.scale[:, None]
    coefficients[-1] -= standardizer.mean @ coefficients[:-1]
    members = coefficients.reshape(-1, *changes.shape[1:]).swapaxes(0, 1).astype(np.float32)
    model: Any = LinearSurrogate(ensemble.model.task)
    return Ensemble(model, members, ensemble.scope)


def _encode_step(task: specs.Task, history: History, action: jax.Array) -> jax.Array:
    return jnp.concatenate([sequences.encode_inputs(task, history), action])


@jax.jit
def _predict_perturbed_steps(
    ensemble: Ensemble, transitions: Transitions, rows: Any, other_rows: Any, fractions: Any
) -> tuple[jax.Array, jax.Array]:
    """Returns the inputs, (rows, inputs), and predicted changes, (rows, members, state_size)."""
    model = ensemble.model

    def predict_row(row: Any, other_row: Any, fraction: Any) -> tuple[jax.Array, jax.Array]:
        history, other = (
            sequences.gather_histories(transitions, index, model.task.history)
            for index in (row, other_row)
        )
        history = history._replace(
            actions=(1 - fraction) * history.actions + fraction * other.actions
        )
        action = (1 - fraction) * transitions.action[row] + fraction * transitions.action[other_row]
        changes = jax.vmap(
            lambda member: model.predict(member, history, action).next_state - history.states[-1]
        )(ensemble.members)
        return _encode_step(model.task, history, action), changes

    return jax.vmap(predict_row)(rows, other_rows, fractions)
