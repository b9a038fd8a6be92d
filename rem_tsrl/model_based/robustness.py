"""The peak sensitivity of a linear controller around each member of an ensemble.

A peak of M guarantees a gain margin of M / (M - 1) and a phase margin of 2 asin(1 / 2M), for one
loop at a time (Skogestad and Postlethwaite, Multivariable Feedback Control, section 2.4).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl.dynamics import AnalyzedDataset, Ensemble, History
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.model_based.controller_terms import Gains

OPERATING_POINT_COUNT = 8
FREQUENCIES = np.geomspace(0.002, np.pi, 64)  # In radians for each step.


def compute_frequency_responses(ensemble: Ensemble, dataset: AnalyzedDataset) -> np.ndarray:
    """Linearizes each member at logged operating points.

    Args:
        ensemble: The fitted members.
        dataset: Their dataset.

    Returns:
        The real and imaginary parts of each entry's response to each continuous action,
        (2, members, points, frequencies, state_size, continuous_size).
    """
    transitions, task = dataset.transitions, ensemble.model.task
    rows = np.flatnonzero(transitions.age >= min(task.history - 1, transitions.age.max()))
    rows = rows[
        ((np.arange(OPERATING_POINT_COUNT) + 0.5) * len(rows)).astype(int) // OPERATING_POINT_COUNT
    ]
    jacobians = jax.device_get(_compute_jacobians(ensemble, transitions, rows))
    delays = np.exp(-1j * np.outer(FREQUENCIES, np.arange(task.history, 0, -1)))
    state_terms, action_terms = (
        np.einsum("mi,mpilj,fl->mpfij", ensemble.scope.endogenous, jacobian, delays)
        for jacobian in jacobians
    )
    identity = np.eye(task.state_size)[None, None, None]
    responses = np.linalg.solve(identity - state_terms, action_terms[..., : task.continuous_size])
    return np.stack([responses.real, responses.imag], dtype=np.float32)


def compute_peak_sensitivities(responses: jax.Array, gains: Gains) -> jax.Array:
    """Returns the largest sensitivity at any actuator and frequency, (members, points).

    Args:
        responses: The result of `compute_frequency_responses`, (2, members, points, ...).
        gains: The controller's gains.
    """
    difference = (1 - np.exp(-1j * FREQUENCIES)).astype(np.complex64)
    filters = np.stack([difference**0, 1 / difference, difference])
    controller = jnp.einsum("kf,kia->fai", filters, jnp.stack(gains[:3]))
    loop = jnp.einsum("fai,mpfib->mpfab", controller, jax.lax.complex(*responses))
    sensitivity = jnp.linalg.inv(loop + np.eye(len(gains.bias), dtype=np.float32)[None, None, None])
    return jnp.abs(jnp.diagonal(sensitivity, axis1=-2, axis2=-1)).max(axis=(-2, -1))


@jax.jit
def _compute_jacobians(ensemble: Ensemble, transitions: sequences.Transitions, rows: Any) -> Any:
    """Returns those by states and by actions, (members, points, state_size, history, entries)."""
    model = ensemble.model

    def compute_jacobian(member: Any, row: jax.Array) -> Any:
        history = sequences.gather_histories(transitions, row, model.task.history)

        def predict_next_state(states: jax.Array, actions: jax.Array) -> jax.Array:
            past = History(states, actions[:-1], history.mask)
            return model.predict(member, past, actions[-1]).next_state

        actions = jnp.concatenate([history.actions, transitions.action[row][None]])
        return jax.jacrev(predict_next_state, argnums=(0, 1))(history.states, actions)

    return jax.vmap(jax.vmap(compute_jacobian, (None, 0)), (0, None))(ensemble.members, rows)
