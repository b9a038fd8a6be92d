"""An ensemble's errors when it forecasts one or more steps from the logged actions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl.data.columns import Column
from rem_tsrl.dynamics import rollouts
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.ensemble import Ensemble
from rem_tsrl.dynamics.transitions import Transitions

HORIZONS = (1, 10, 60)
_STARTS_PER_MEMBER = 128
_RESIDUAL_ROWS = 4096


class ForecastErrors(NamedTuple):
    """Root-mean-square errors in normalized units.

    Attributes:
        horizons: Those of `HORIZONS` for which the episodes are long enough.
        model: The model's errors, (horizons, state_size).
        persistence: The errors of predicting no change, (horizons, state_size).
        endogenous: A mask of the entries that all members predict, (state_size,).
    """

    horizons: list[int]
    model: np.ndarray
    persistence: np.ndarray
    endogenous: np.ndarray

    def describe_columns(self, columns: list[Column]) -> dict[str, Any]:
        """Returns the errors of the predicted numeric columns in their own units, for JSON.

        Args:
            columns: The observation columns.
        """
        errors = {
            column.name: {
                "models": (column.unit * self.model[:, column.entries[0]]).tolist(),
                "unchanged": (column.unit * self.persistence[:, column.entries[0]]).tolist(),
            }
            for column in columns
            if self.endogenous[column.entries[0]] and column.unit and not column.part.labels
        }
        return {"steps": self.horizons, "columns": errors}


def measure_errors(
    ensemble: Ensemble, transitions: Transitions, *, held_out: bool
) -> ForecastErrors:
    """Measures forecast errors from random starts.

    Args:
        ensemble: The fitted ensemble.
        transitions: A dataset of NumPy arrays.
        held_out: If true, this is the ensemble's own dataset, and each member forecasts alone from
            the blocks that it held out. Otherwise the forecasts of the members are averaged.

    Returns:
        The errors.
    """
    scope, all_rows = jax.device_get(ensemble.scope), np.arange(transitions.row_count)
    is_held_out = scope.block_weights[:, sequences.get_block_indices(transitions, all_rows)] == 0
    has_history = transitions.age >= ensemble.model.task.history - 1
    eligible = [all_rows[has_history & (mask | (not held_out))] for mask in is_held_out]
    starts = np.stack(
        [
            np.random.default_rng(0).choice(rows if len(rows) else all_rows, _STARTS_PER_MEMBER)
            for rows in eligible
        ]
    )
    rows = rollouts.list_rollout_rows(transitions, starts, HORIZONS[-1])
    indices, is_last = np.array(HORIZONS) - 1, ~transitions.continues[rows]
    # From here on, arrays are (horizons, members, starts, state_size).
    is_valid = ((is_last.cumsum(axis=0) == is_last) & transitions.has_successor[rows])[indices]
    counts, actual = is_valid.sum(axis=(1, 2)), transitions.next_state[rows[indices]]
    is_measured = counts >= _STARTS_PER_MEMBER // 4
    forecasts = np.asarray(_forecast_states(ensemble, transitions, rows)).swapaxes(0, 1)[indices]

    def compute_rms_error(predicted: np.ndarray) -> np.ndarray:
        squares = (is_valid[..., None] * (predicted - actual) ** 2).sum(axis=(1, 2))
        return np.sqrt(squares[is_measured] / counts[is_measured, None])

    return ForecastErrors(
        horizons=np.array(HORIZONS)[is_measured].tolist(),
        model=compute_rms_error(forecasts if held_out else forecasts.mean(axis=1, keepdims=True)),
        persistence=compute_rms_error(transitions.state[starts][None]),
        endogenous=scope.endogenous.min(axis=0) > 0,
    )


@jax.jit
def _forecast_states(ensemble: Ensemble, transitions: Transitions, rows: jax.Array) -> jax.Array:
    task = ensemble.model.task
    state = rollouts.start_rollouts(transitions, rows[0], ensemble.member_count, task.history)
    entries = tuple(range(-task.state_size, 0))
    _, trajectory = rollouts.roll_out(
        ensemble,
        transitions,
        lambda _, row: (transitions.action[row], ()),
        rows,
        state,
        None,
        entries,
    )
    return trajectory.steps


class ResidualStatistics(NamedTuple):
    """An ensemble's one-step errors, in standard deviations of each entry's change.

    Attributes:
        disagreement_ratio: The members' spread, weighted by its share of their error and summed
            over the predicted entries. Rollouts treat every residual as a disturbance that no
            action changes. Members agree on true disturbances, so this measures unlearned dynamics.
        mean_error: The mean absolute error on held-out rows.
        persistence_ratio: The root-mean-square error on those rows, over that of no change.
    """

    disagreement_ratio: Any
    mean_error: Any
    persistence_ratio: Any


@jax.jit
def measure_residuals(ensemble: Ensemble, transitions: Transitions) -> ResidualStatistics:
    """Returns the statistics of an ensemble's one-step errors.

    Args:
        ensemble: The fitted ensemble.
        transitions: The dataset that it was fitted to.
    """
    rows = jnp.linspace(0, transitions.row_count - 1, _RESIDUAL_ROWS).astype(jnp.int32)
    changes, scope = transitions.next_state - transitions.state, ensemble.scope
    change_std = changes.std(axis=0)
    # From here on, arrays are (members, rows, state_size).
    weights = (scope.endogenous.min(axis=0) * (change_std > 0) / (change_std + 1e-12))[None, None]
    errors = weights * ensemble.compute_residuals(transitions, rows).state
    spread, size = errors.std(axis=0, ddof=1).mean(axis=0), abs(errors).mean(axis=(0, 1))
    blocks = sequences.get_block_indices(transitions, rows)
    # A member that holds out a dataset's only start has never seen an incomplete history.
    has_history = transitions.age[rows] >= ensemble.model.task.history - 1
    is_held_out = ((scope.block_weights[:, blocks] == 0) & has_history[None])[..., None]
    persistence = jnp.sum(is_held_out * jnp.square(weights * changes[rows][None]))
    return ResidualStatistics(
        disagreement_ratio=jnp.sum(spread**2 / (size + 1e-12)),
        mean_error=abs(errors).mean(where=is_held_out),
        persistence_ratio=jnp.sqrt(jnp.sum(is_held_out * errors**2) / (persistence + 1e-12)),
    )
