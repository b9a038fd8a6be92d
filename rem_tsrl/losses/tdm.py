"""The T-symmetric dynamics model's losses, from Cheng et al. (https://arxiv.org/abs/2306.04220)."""

import functools
from typing import NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp

from rem_tsrl.losses.batches import Terms


class LatentDynamics(Protocol):
    """The interface of a TDM: the paper's φ, ψ_s, ψ_a, f and g, each for one example.

    `networks.BoundTdm` implements it.
    """

    def encode(self, state: jax.Array, action: jax.Array, /) -> tuple[jax.Array, jax.Array]:
        """Applies the encoder φ.

        Args:
            state: Shape (state size,).
            action: Shape (action size,).

        Returns:
            The latent state z_s and the latent action z_a.
        """

    def decode_state(self, z: jax.Array, delta: float, /) -> jax.Array:
        """Applies the state decoder ψ_s.

        Args:
            z: A latent state, or a latent state difference, with the shape of z_s.
            delta: 0.0 to decode a state, or 1.0 to decode a state difference.

        Returns:
            The state or state difference, shape (state size,).
        """

    def decode_action(self, z_a: jax.Array, /) -> jax.Array:
        """Applies the action decoder ψ_a.

        Args:
            z_a: A latent action, shape (latent action size,).

        Returns:
            The action, shape (action size,).
        """

    def forward(self, z_s: jax.Array, z_a: jax.Array, /) -> jax.Array:
        """Applies the forward dynamics f.

        Args:
            z_s: A latent state, shape (latent state size,).
            z_a: A latent action, shape (latent action size,).

        Returns:
            The difference to the next latent state, with the shape of `z_s`.
        """

    def reverse(self, z_s: jax.Array, z_a: jax.Array, /) -> jax.Array:
        """Applies the reverse dynamics g.

        Args:
            z_s: A next latent state, shape (latent state size,).
            z_a: The latent action that led to it, shape (latent action size,).

        Returns:
            The difference to the previous latent state, with the shape of `z_s`.
        """

    def get_dynamics_kernels(self) -> list[jax.Array]:
        """Returns the weight matrices of f and g, to which the L1 penalty applies."""


class TdmTerms(NamedTuple):
    """The unweighted terms of the TDM's loss, each a squared norm.

    Attributes:
        rec: The reconstruction error of the state and the action.
        ds: The error of the decoded state difference.
        fwd: The error of the forward dynamics in latent space.
        rvs: The error of the reverse dynamics in latent space.
        t_sym: The T-symmetry loss.
    """

    rec: jax.Array
    ds: jax.Array
    fwd: jax.Array
    rvs: jax.Array
    t_sym: jax.Array


def tdm_terms(
    model: LatentDynamics, state: jax.Array, action: jax.Array, next_state: jax.Array
) -> TdmTerms:
    """Computes the five terms of the TDM's loss for one transition.

    Args:
        model: The TDM.
        state: Shape (state size,).
        action: Shape (action size,).
        next_state: Shape (state size,).

    Returns:
        The scalar terms.
    """
    chex.assert_rank([state, action], 1)
    chex.assert_equal_shape([state, next_state])
    change = next_state - state

    def encode_state(s: jax.Array) -> tuple[jax.Array, jax.Array]:
        return model.encode(s, action)

    (z_s, z_a), (z_change, _) = jax.jvp(encode_state, (state,), (change,))
    z_next, (z_reverse_change, _) = jax.jvp(encode_state, (next_state,), (-change,))
    step = model.forward(z_s, z_a)
    return TdmTerms(
        rec=_sum_squares(state - model.decode_state(z_s, 0.0))
        + _sum_squares(action - model.decode_action(z_a)),
        ds=_sum_squares(change - model.decode_state(step, 1.0)),
        fwd=_sum_squares(z_change - step),
        rvs=_sum_squares(z_reverse_change - model.reverse(*z_next)),
        t_sym=t_symmetry(model, z_s, z_a, step),
    )


def tdm_loss(
    model: LatentDynamics,
    states: jax.Array,
    actions: jax.Array,
    next_states: jax.Array,
    has_successor: jax.Array | None = None,
    *,
    rec: float = 1.0,
    ds: float = 1.0,
    fwd: float = 0.1,
    rvs: float = 0.1,
    t_sym: float = 0.1,
    l1_weight: float = 1e-5,
) -> tuple[jax.Array, Terms]:
    """Computes the TDM's objective: the weighted batch means of `tdm_terms`, plus an L1 penalty.

    Args:
        model: The TDM.
        states: Shape (batch, state size).
        actions: Shape (batch, action size).
        next_states: Shape (batch, state size).
        has_successor: 0 where `next_states` is a placeholder and 1 elsewhere, shape (batch,).
            Rows with 0 count only in "rec" and "t_sym". None means that all rows have one.
        rec: The weight of the reconstruction term.
        ds: The weight of the state-difference term.
        fwd: The weight of the forward term.
        rvs: The weight of the reverse term.
        t_sym: The weight of the T-symmetry term.
        l1_weight: The weight of the L1 norm of f's and g's kernels.

    Returns:
        The scalar loss, and the unweighted terms "rec", "ds", "fwd", "rvs", "t_sym" and "l1".
    """
    rows = jax.vmap(functools.partial(tdm_terms, model))(states, actions, next_states)
    mask = 1 if has_successor is None else has_successor / jnp.maximum(has_successor.mean(), 1e-8)
    rows = rows._replace(ds=mask * rows.ds, fwd=mask * rows.fwd, rvs=mask * rows.rvs)
    terms = jax.tree.map(jnp.mean, rows)._asdict() | {"l1": l1(model.get_dynamics_kernels())}
    weights = {"rec": rec, "ds": ds, "fwd": fwd, "rvs": rvs, "t_sym": t_sym, "l1": l1_weight}
    return sum((weights[name] * term for name, term in terms.items()), jnp.zeros(())), terms


def t_symmetry(
    model: LatentDynamics, z_s: jax.Array, z_a: jax.Array, step: jax.Array | None = None
) -> jax.Array:
    """Computes ‖f(z_s, z_a) + g(z_s + f(z_s, z_a), z_a)‖², which is 0 if g undoes f.

    Args:
        model: The TDM.
        z_s: A latent state, shape (latent state size,).
        z_a: A latent action, shape (latent action size,).
        step: f(z_s, z_a) if it is already computed, with the shape of `z_s`.

    Returns:
        The scalar loss.
    """
    chex.assert_rank([z_s, z_a], 1)
    step = model.forward(z_s, z_a) if step is None else step
    return _sum_squares(step + model.reverse(z_s + step, z_a))


def l1(weights: chex.ArrayTree) -> jax.Array:
    """Computes the L1 norm of a pytree.

    Args:
        weights: A pytree of arrays.

    Returns:
        The scalar sum of absolute values.
    """
    return sum((jnp.sum(jnp.abs(leaf)) for leaf in jax.tree.leaves(weights)), jnp.zeros(()))


def _sum_squares(x: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(x))
