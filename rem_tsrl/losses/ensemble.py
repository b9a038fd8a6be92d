"""The uncertainty penalty. The K members of an ensemble lie along the first axis."""

import jax
import jax.numpy as jnp

SPREADS = ("std", "variance")


def uncertainty(q: jax.Array, spread: str = "std") -> jax.Array:
    """Computes U, the disagreement of an ensemble.

    Args:
        q: The members' values, shape (K, ...).
        spread: "std" for the population standard deviation, or "variance".

    Returns:
        U, shape (...).
    """
    if spread not in SPREADS:
        raise ValueError(f"spread must be one of {SPREADS}, but is {spread!r}.")
    variance = jnp.var(q, axis=0)
    if spread == "variance":
        return variance
    # The square root's derivative is infinite at 0, so even the unused branch must not get a 0.
    is_zero = variance == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, variance)))


def penalized(q: jax.Array, beta: float, spread: str = "std") -> jax.Array:
    """Computes mean(Q) - β·U. For two members, β = 1 and "std", this is their minimum.

    Args:
        q: The members' values, shape (K, ...).
        beta: β, the weight of the penalty.
        spread: The measure of U. See `uncertainty`.

    Returns:
        The penalized value, shape (...).
    """
    return jnp.mean(q, axis=0) - penalty(q, beta, spread)


def penalty(q: jax.Array, beta: float, spread: str) -> jax.Array:
    """Computes β·U, and skips U if β is the constant 0.

    Args:
        q: The members' values, shape (K, ...).
        beta: β, the weight of the penalty.
        spread: The measure of U. See `uncertainty`.

    Returns:
        The penalty, shape (...).
    """
    is_disabled = isinstance(beta, int | float) and beta == 0
    return jnp.zeros_like(q[0]) if is_disabled else beta * uncertainty(q, spread)
