"""The losses of C51, continuous CQL and EDAC, each for one transition."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rem_tsrl.losses.actor_critic import cross_entropy

_MIN_SQUARED_NORM = 1e-12  # It keeps the derivative finite where a critic ignores the action.


def c51(
    logits: jax.Array,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    next_logits: jax.Array,
    support: jax.Array,
) -> jax.Array:
    """Computes the cross-entropy to the projected distribution of r + γ·Z(s′, greedy action).

    Args:
        logits: The online network's logits of the observation, shape (atoms, actions).
        action: The logged action's index, a scalar.
        reward: A scalar.
        discount: A scalar that includes γ, and is 0 at a terminal step.
        next_logits: The target network's logits of the next observation, with the same shape.
        support: The atoms' returns, evenly spaced and ascending, shape (atoms,).

    Returns:
        The scalar loss. No gradient flows into the target.
    """
    chex.assert_rank([logits, action, reward, discount], [2, 0, 0, 0])
    chex.assert_equal_shape([logits, next_logits])
    chex.assert_shape(support, logits.shape[:1])
    probabilities = jax.nn.softmax(next_logits, axis=0)
    next_action = jnp.sum(support[:, None] * probabilities, axis=0).argmax()
    returns = jnp.clip(reward + discount * support, support[0], support[-1])
    distances = jnp.abs(support[:, None] - returns[None]) / (support[1] - support[0])
    target = jnp.sum(jnp.maximum(1 - distances, 0) * probabilities[None, :, next_action], axis=1)
    return cross_entropy(logits[:, action], jax.lax.stop_gradient(target))


def cql(q_sampled: jax.Array, log_densities: jax.Array, q_logged: jax.Array) -> jax.Array:
    """Computes the CQL(H) penalty log ∫ exp Q(s,·) - Q(s,a) by importance sampling.

    Args:
        q_sampled: The critics' values of N sampled actions, shape (N, K).
        log_densities: The log density with which each was sampled, shape (N,). It takes no
            gradient.
        q_logged: The critics' values of the logged action, shape (K,).

    Returns:
        The scalar mean over the critics.
    """
    chex.assert_rank([q_sampled, log_densities, q_logged], [2, 1, 1])
    chex.assert_shape(q_sampled, (len(log_densities), len(q_logged)))
    log_weights = q_sampled - jax.lax.stop_gradient(log_densities)[:, None]
    return jnp.mean(jax.nn.logsumexp(log_weights, axis=0) - jnp.log(len(q_sampled)) - q_logged)


def edac(action_gradients: jax.Array) -> jax.Array:
    """Computes the mean cosine similarity of two different critics' action gradients.

    Args:
        action_gradients: Each critic's ∂Q/∂a at the logged action, shape (K, columns), with K > 1.

    Returns:
        The scalar mean over all pairs, which is the paper's term divided by K.
    """
    chex.assert_rank(action_gradients, 2)
    member_count = len(action_gradients)
    squared_norms = jnp.sum(jnp.square(action_gradients), axis=1, keepdims=True)
    directions = action_gradients * jax.lax.rsqrt(squared_norms + _MIN_SQUARED_NORM)
    pair_sum = jnp.sum(jnp.square(directions.sum(axis=0))) - jnp.sum(jnp.square(directions))
    return pair_sum / (member_count * (member_count - 1))
