"""The objectives of dynamics models, and of a policy that is optimized in them."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rem_tsrl.losses.ensemble import penalized
from rem_tsrl.losses.q_learning import huber


def noisy_regression(error: jax.Array, noise: jax.Array) -> jax.Array:
    """Computes a heteroscedastic Huber loss for one example.

    The threshold is the predicted error scale, so low-noise regions are fitted precisely and
    outliers have little influence. A second term regresses `noise` on the error's magnitude.

    Args:
        error: The residuals in units of the typical residual, shape (columns,).
        noise: Their predicted scales in the same units, shape (columns,).

    Returns:
        The scalar loss.
    """
    chex.assert_equal_shape([error, noise])
    chex.assert_rank(error, 1)
    scale, magnitude = jax.lax.stop_gradient((noise, jnp.abs(error)))
    return jnp.sum(scale * huber(error / scale) + 0.2 * huber(noise - magnitude))


def absolute_regression(error: jax.Array, noise: jax.Array) -> jax.Array:
    """Computes an L1 loss for one example, for residuals far below the typical one.

    A Laplace likelihood with a small weight fits `noise`, and hardly affects the mean's fit.

    Args:
        error: The residuals in units of the typical residual, shape (columns,).
        noise: Their predicted scales in the same units, shape (columns,).

    Returns:
        The scalar loss.
    """
    chex.assert_equal_shape([error, noise])
    chex.assert_rank(error, 1)
    magnitude = jnp.abs(error)
    return jnp.sum(magnitude + 0.01 * (jax.lax.stop_gradient(magnitude) / noise + jnp.log(noise)))


def pinball(errors: jax.Array, levels: ArrayLike) -> jax.Array:
    """Computes the quantile regression loss for one example.

    Args:
        errors: Each observed value minus its predicted quantile, shape (columns, levels).
        levels: The quantile levels in (0, 1), shape (levels,).

    Returns:
        The scalar loss, summed over columns and levels.
    """
    chex.assert_rank([errors, levels], [2, 1])
    return jnp.sum(errors * (jnp.asarray(levels)[None] - (errors < 0)))


def rollout_actor(
    gains: jax.Array, deviation: ArrayLike, *, beta: float, weight: float
) -> jax.Array:
    """Computes a policy's loss on the model rollouts from one start state.

    Args:
        gains: The return or its improvement in each ensemble member, shape (K,).
        deviation: The scalar cost of deviating from the behavior policy's actions.
        beta: β, the weight of the uncertainty penalty on `gains`.
        weight: The weight of `deviation`.

    Returns:
        The scalar loss.
    """
    chex.assert_rank([gains, deviation], [1, 0])
    return weight * jnp.asarray(deviation) - penalized(gains, beta)
