"""The likelihood of an action under a mixture of Gaussians."""

import chex
import jax

from rem_tsrl.losses.actor_critic import gaussian


def gaussian_mixture(
    logits: jax.Array, means: jax.Array, log_stds: jax.Array, logged: jax.Array
) -> jax.Array:
    """Computes the negative log likelihood under K diagonal Gaussians, without its constant.

    Args:
        logits: The components' unnormalized log weights, shape (K,).
        means: Their means, shape (K, columns).
        log_stds: Their log standard deviations, shape (K, columns).
        logged: The logged action, shape (columns,).

    Returns:
        The scalar loss. For one component, it equals `gaussian`.
    """
    chex.assert_shape(logits, means.shape[:1])
    component_losses = jax.vmap(gaussian, in_axes=(0, 0, None))(means, log_stds, logged)
    return -jax.nn.logsumexp(jax.nn.log_softmax(logits) - component_losses)
