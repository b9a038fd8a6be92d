"""Q-learning losses for one transition, from Agarwal et al. (https://arxiv.org/abs/1907.04543).

No gradient flows into a target.
"""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rem_tsrl.losses.ensemble import penalized, penalty


@jax.custom_jvp
def huber(error: ArrayLike, delta: float = 1.0) -> jax.Array:
    """Computes error² / 2 within `delta` of zero, and its linear continuation beyond.

    Args:
        error: An array of any shape.
        delta: The threshold.

    Returns:
        The elementwise loss, with the shape of `error`.
    """
    clipped = jnp.clip(error, -delta, delta)
    return clipped * (error - clipped / 2)


# The automatic derivative stores five masks the size of `error`, which has K² entries in QR-DQN.
huber.defjvps(
    lambda tangent, _, error, delta: tangent * jnp.clip(error, -delta, delta),
    lambda tangent, _, error, delta: tangent * jnp.maximum(jnp.abs(error) - delta, 0),
)


def dqn(
    q: jax.Array,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    q_next: jax.Array,
    *,
    delta: float = 1.0,
) -> jax.Array:
    """Computes the Huber loss of the TD error of a single Q-function.

    Args:
        q: The online network's values of the observation, shape (actions,).
        action: The logged action's index, a scalar.
        reward: A scalar.
        discount: A scalar that includes γ, and is 0 at a terminal step.
        q_next: The target network's values of the next observation, shape (actions,).
        delta: The Huber threshold.

    Returns:
        The scalar loss.
    """
    _assert_one_transition(1, q, action, reward, discount, q_next)
    target = reward + discount * jnp.max(q_next)
    return huber(q[action] - jax.lax.stop_gradient(target), delta)


def ensemble_dqn(
    q: jax.Array,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    q_next: jax.Array,
    *,
    delta: float = 1.0,
    beta: float = 0.0,
    spread: str = "std",
) -> jax.Array:
    """Computes the members' mean DQN loss, with a separate target for each member.

    Args:
        q: The online network's values of the observation, shape (K, actions).
        action: The logged action's index, a scalar.
        reward: A scalar.
        discount: A scalar that includes γ, and is 0 at a terminal step.
        q_next: The target network's values of the next observation, shape (K, actions).
        delta: The Huber threshold.
        beta: β, the weight of the uncertainty penalty on `q_next`, applied before the maximum.
        spread: The measure of uncertainty. See `uncertainty`.

    Returns:
        The scalar loss.
    """
    _assert_one_transition(2, q, action, reward, discount, q_next)
    q_next = q_next - penalty(q_next, beta, spread)[None]
    loss_fn = jax.vmap(functools.partial(dqn, delta=delta), in_axes=(0, None, None, None, 0))
    return loss_fn(q, action, reward, discount, q_next).mean()


def averaged_ensemble_dqn(
    q: jax.Array,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    q_next: jax.Array,
    *,
    delta: float = 1.0,
    beta: float = 0.0,
    spread: str = "std",
) -> jax.Array:
    """Computes the members' mean DQN loss, with one target from the mean of `q_next`.

    Args:
        q: The online network's values of the observation, shape (K, actions).
        action: The logged action's index, a scalar.
        reward: A scalar.
        discount: A scalar that includes γ, and is 0 at a terminal step.
        q_next: The target network's values of the next observation, shape (K, actions).
        delta: The Huber threshold.
        beta: β, the weight of the uncertainty penalty on `q_next`, applied before the maximum.
        spread: The measure of uncertainty. See `uncertainty`.

    Returns:
        The scalar loss.
    """
    _assert_one_transition(2, q, action, reward, discount, q_next)
    loss_fn = jax.vmap(functools.partial(dqn, delta=delta), in_axes=(0, None, None, None, None))
    return loss_fn(q, action, reward, discount, penalized(q_next, beta, spread)).mean()


def rem(
    q: jax.Array,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    q_next: jax.Array,
    weights: jax.Array,
    *,
    delta: float = 1.0,
    beta: float = 0.0,
    spread: str = "std",
) -> jax.Array:
    """Computes the DQN loss of one convex mixture of the members (Random Ensemble Mixture).

    Args:
        q: The online network's values of the observation, shape (K, actions).
        action: The logged action's index, a scalar.
        reward: A scalar.
        discount: A scalar that includes γ, and is 0 at a terminal step.
        q_next: The target network's values of the next observation, shape (K, actions).
        weights: Positive mixture weights, shape (K,). They are normalized to sum to 1.
        delta: The Huber threshold.
        beta: β, the weight of the uncertainty penalty on `q_next`, applied before the maximum.
        spread: The measure of uncertainty. See `uncertainty`.

    Returns:
        The scalar loss.
    """
    _assert_one_transition(2, q, action, reward, discount, q_next)
    chex.assert_shape(weights, q.shape[:1])
    mix = functools.partial(jnp.dot, weights / jnp.sum(weights), precision="highest")
    mixed_next = mix(q_next) - penalty(q_next, beta, spread)
    return dqn(mix(q), action, reward, discount, mixed_next, delta=delta)


def qr_dqn(
    q: jax.Array,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    q_next: jax.Array,
    *,
    delta: float = 1.0,
) -> jax.Array:
    """Computes the quantile Huber loss, summed over predicted and averaged over target quantiles.

    Args:
        q: The online network's values of the observation, shape (K, actions).
        action: The logged action's index, a scalar.
        reward: A scalar.
        discount: A scalar that includes γ, and is 0 at a terminal step.
        q_next: The target network's values of the next observation, shape (K, actions).
        delta: The Huber threshold.

    Returns:
        The scalar loss.
    """
    _assert_one_transition(2, q, action, reward, discount, q_next)
    target = reward + discount * q_next[:, jnp.argmax(jnp.mean(q_next, axis=0))]
    error = jax.lax.stop_gradient(target)[None, :] - q[:, action][:, None]
    midpoints = (jnp.arange(len(q))[:, None] + 0.5) / len(q)
    weighted = jnp.where(error < 0, 1 - midpoints, midpoints) * huber(error, delta)
    return weighted.mean(axis=1).sum()  # On a CPU, two reductions are far faster than one.


def conservative(q: jax.Array, action: ArrayLike) -> jax.Array:
    """Computes the CQL penalty log Σ exp Q(s,·) - Q(s,a) on the members' mean.

    It is from Kumar et al. (https://arxiv.org/abs/2006.04779).

    Args:
        q: The members' values, shape (K, actions).
        action: The logged action's index, a scalar.

    Returns:
        The scalar loss.
    """
    chex.assert_rank([q, action], [2, 0])
    return -jax.nn.log_softmax(jnp.mean(q, axis=0))[action]


def _assert_one_transition(
    rank: int, q: Any, action: Any, reward: Any, discount: Any, q_next: Any
) -> None:
    chex.assert_rank([q, action, reward, discount], [rank, 0, 0, 0])
    chex.assert_equal_shape([q, q_next])
    chex.assert_type(action, int)
