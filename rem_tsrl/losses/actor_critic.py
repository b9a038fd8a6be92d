"""The losses of behavior cloning, TD3+BC and IQL. Those named `*_loss` take a batch."""

import functools

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rem_tsrl.losses.batches import Terms

_MIN_LOG_STD = -3.0
_MAX_ADVANTAGE_WEIGHT = 100.0
LIKELIHOOD_SCALE = 0.1  # Gives `gaussian` the gradient of `squared_error` at a deviation of 0.22.


def squared_error(mean: jax.Array, logged: jax.Array) -> jax.Array:
    """Computes the squared distance between two actions.

    Args:
        mean: The policy's action, shape (columns,).
        logged: The logged action, shape (columns,).

    Returns:
        The scalar sum over the columns.
    """
    chex.assert_equal_shape([mean, logged])
    chex.assert_rank(mean, 1)
    return jnp.sum(jnp.square(mean - logged))


def bound_log_std(output: jax.Array) -> jax.Array:
    """Converts a network's output to a log standard deviation with a soft lower bound of -3.

    Args:
        output: An array of any shape.

    Returns:
        An array of the same shape.
    """
    return jnp.logaddexp(output, _MIN_LOG_STD)


def gaussian(mean: jax.Array, log_std: jax.Array, logged: jax.Array) -> jax.Array:
    """Computes the negative log likelihood under a diagonal Gaussian, without its constant.

    Args:
        mean: The mean, shape (columns,).
        log_std: The log standard deviation, shape (columns,).
        logged: The logged action, shape (columns,).

    Returns:
        The scalar sum over the columns.
    """
    chex.assert_equal_shape([mean, log_std, logged])
    chex.assert_rank(mean, 1)
    return jnp.sum(jnp.square(mean - logged) / 2 * jnp.exp(-2 * log_std) + log_std)


def squashed_gaussian(mean: jax.Array, log_std: jax.Array, sample: jax.Array) -> jax.Array:
    """Computes the negative log density of tanh(`sample`), where `sample` is Gaussian.

    Args:
        mean: The Gaussian's mean, shape (columns,).
        log_std: Its log standard deviation, shape (columns,).
        sample: The value before tanh, shape (columns,).

    Returns:
        The scalar sum over the columns.
    """
    log_jacobian = 2 * (jnp.log(2.0) - sample - jax.nn.softplus(-2 * sample))
    return gaussian(mean, log_std, sample) + jnp.sum(log_jacobian + jnp.log(2 * jnp.pi) / 2)


def cross_entropy(logits: jax.Array, logged: jax.Array) -> jax.Array:
    """Computes the cross-entropy of one discrete choice.

    Args:
        logits: Unnormalized log probabilities, shape (choices,).
        logged: The logged choice, one-hot, shape (choices,).

    Returns:
        The scalar loss.
    """
    chex.assert_equal_shape([logits, logged])
    chex.assert_rank(logits, 1)
    return -jnp.sum(logged * jax.nn.log_softmax(logits))


def td3_bc_actor(q: ArrayLike, clone: ArrayLike, alpha: ArrayLike) -> Terms:
    """Computes the terms of TD3+BC's actor loss, -α·Q + `clone`, for one observation.

    Args:
        q: The scalar value of the policy's action.
        clone: The scalar behavior cloning loss.
        alpha: The scalar α = α₀ / mean|Q|, which takes no gradient.

    Returns:
        The scalar terms "value" and "clone".
    """
    chex.assert_rank([q, clone, alpha], 0)
    return {"value": -jax.lax.stop_gradient(jnp.asarray(alpha)) * q, "clone": jnp.asarray(clone)}


def expectile(error: ArrayLike, tau: float) -> jax.Array:
    """Computes error², weighted by `tau` above zero and by 1 - `tau` below.

    Args:
        error: An array of any shape.
        tau: τ, the expectile, from 0 to 1.

    Returns:
        The elementwise loss, with the shape of `error`.
    """
    return jnp.where(jnp.greater(error, 0), tau, 1 - tau) * jnp.square(error)


def iql_actor(advantage: ArrayLike, clone: ArrayLike, *, weight: float) -> jax.Array:
    """Computes the advantage-weighted cloning loss for one transition.

    Args:
        advantage: The logged action's scalar advantage.
        clone: The scalar behavior cloning loss.
        weight: The inverse temperature.

    Returns:
        The scalar min(exp(`weight` · `advantage`), 100) · `clone`.
    """
    chex.assert_rank([advantage, clone], 0)
    return jnp.minimum(jnp.exp(weight * jnp.asarray(advantage)), _MAX_ADVANTAGE_WEIGHT) * clone


def td3_bc_actor_loss(
    q: jax.Array, clone: jax.Array, *, alpha: float = 2.5
) -> tuple[jax.Array, Terms]:
    """Computes TD3+BC's actor objective. Its critics minimize `critic_loss`.

    Args:
        q: The values of the policy's actions, shape (batch,).
        clone: Each row's behavior cloning loss, shape (batch,). The paper's is the mean squared
            error over the action's columns.
        alpha: α₀, which is divided by mean|Q|.

    Returns:
        The scalar loss, and its terms "value" and "clone".
    """
    scale = alpha / (jnp.abs(q).mean() + 1e-8)
    terms = jax.tree.map(jnp.mean, jax.vmap(td3_bc_actor, in_axes=(0, 0, None))(q, clone, scale))
    return terms["value"] + terms["clone"], terms


def iql_value_loss(advantages: jax.Array, *, tau: float = 0.7) -> jax.Array:
    """Computes the objective of IQL's value network. Its critics minimize `critic_loss`.

    Args:
        advantages: The target critics' Q(s,a) minus the value network's V(s), shape (batch,).
        tau: τ, the expectile.

    Returns:
        The scalar loss.
    """
    chex.assert_rank(advantages, 1)
    return expectile(advantages, tau).mean()


def iql_actor_loss(advantages: jax.Array, clone: jax.Array, *, weight: float = 3.0) -> jax.Array:
    """Computes IQL's actor objective: the batch mean of `iql_actor`.

    Args:
        advantages: The logged actions' advantages, shape (batch,).
        clone: Each row's behavior cloning loss, shape (batch,).
        weight: The inverse temperature.

    Returns:
        The scalar loss.
    """
    return jax.vmap(functools.partial(iql_actor, weight=weight))(advantages, clone).mean()
