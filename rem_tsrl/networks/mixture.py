"""A mixture of Gaussians over continuous actions, for behavior that has several modes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl.networks.mlp import EnsembleModule

_MIN_LOG_STD = -3.0
# The mean of two equal components has this support when they are 5.6 standard deviations apart.
_MAX_GAP_SUPPORT = 0.02
_PATH_FRACTIONS = np.arange(4, dtype=np.float32)[None, :, None] / 4


class GaussianMixture(NamedTuple):
    """A batch of mixtures of K diagonal Gaussians. Its deterministic methods export to ONNX.

    Attributes:
        logits: The components' unnormalized log weights, shape (batch, K).
        means: Their means in [-1, 1], shape (batch, K, columns).
        log_stds: Their log standard deviations, shape (batch, K, columns).
    """

    logits: jax.Array
    means: jax.Array
    log_stds: jax.Array

    @staticmethod
    def count_outputs(component_count: int, column_count: int) -> int:
        """Returns the width of the network output that `from_output` takes.

        Args:
            component_count: K, the number of components.
            column_count: The number of continuous action columns.
        """
        return component_count * (1 + 2 * column_count)

    @classmethod
    def from_output(cls, output: jax.Array, component_count: int) -> "GaussianMixture":
        """Returns the mixtures that a network's output describes.

        Args:
            output: Shape (batch, `count_outputs`).
            component_count: K, the number of components.
        """
        column_count = output.shape[1] // component_count // 2
        boundaries = [component_count, component_count * (1 + column_count)]
        logits, means, log_stds = jnp.split(output, boundaries, axis=1)
        shape = output.shape[0], component_count, column_count
        # Components that start equal get equal gradients, and separate only slowly.
        offsets = np.linspace(-1, 1, component_count, dtype=np.float32)[None, :, None]
        log_stds = jnp.logaddexp(log_stds.reshape(shape) - 1, _MIN_LOG_STD)
        return cls(logits, jnp.tanh(means.reshape(shape) + offsets), log_stds)

    def compute_support(self, actions: jax.Array) -> jax.Array:
        """Computes Σ weight · exp(-d² / 2), where d is the Mahalanobis distance to a component.

        Unlike the density, it does not favor a narrow component, such as a saturated action's.

        Args:
            actions: N actions for each mixture, shape (batch, N, columns).

        Returns:
            Values from 0 to 1, shape (batch, N).
        """
        means, log_stds = (jnp.expand_dims(field, 1) for field in (self.means, self.log_stds))
        distances = jnp.square((jnp.expand_dims(actions, 2) - means) * jnp.exp(-log_stds))
        weights = jnp.expand_dims(jax.nn.softmax(self.logits), 1)
        return jnp.sum(weights * jnp.exp(-distances.sum(axis=3) / 2), axis=2)

    def is_multimodal(self) -> jax.Array:
        """Returns whether a gap separates each mixture's mean from its best mode, shape (batch,).

        A broad distribution has no gap, however many components describe it. A minor mode at the
        mean does not hide one.
        """
        weights = jnp.expand_dims(jax.nn.softmax(self.logits), 2)
        mean = jnp.sum(weights * self.means, axis=1, keepdims=True)
        path = mean + _PATH_FRACTIONS * (jnp.expand_dims(self.select_mode(), 1) - mean)
        return self.compute_support(path).min(axis=1) < _MAX_GAP_SUPPORT

    def select_mode(self) -> jax.Array:
        """Returns the component mean that has the most support, shape (batch, columns)."""
        return _select_components(self.means, self.compute_support(self.means))

    def sample_actions(self, key: jax.Array) -> jax.Array:
        """Returns one sample of each mixture, shape (batch, columns).

        Args:
            key: A PRNG key.
        """
        component_key, noise_key = jax.random.split(key)
        samples = self.means + jnp.exp(self.log_stds) * jax.random.normal(
            noise_key, self.means.shape
        )
        scores = self.logits + jax.random.gumbel(component_key, self.logits.shape)
        return _select_components(samples, scores)


class EnsembleWithMixture(NamedTuple):
    """An ensemble, and one further network whose output is appended to every member's.

    The two share no parameter, so the members train exactly as they would without the mixture.

    Attributes:
        ensemble: The members.
        mixture: The module whose output `GaussianMixture.from_output` takes.
    """

    ensemble: EnsembleModule
    mixture: Any

    def init(self, key: jax.Array, inputs: Any) -> Any:
        """Returns the ensemble's parameters, with the mixture's under the key "mixture".

        Args:
            key: A PRNG key.
            inputs: Example inputs of both.
        """
        mixture_params = self.mixture.init(jax.random.fold_in(key, self.ensemble.size), inputs)
        return self.ensemble.init(key, inputs) | {"mixture": mixture_params}

    def apply(self, params: Any, inputs: Any, key: jax.Array | None = None) -> jax.Array:
        """Returns the outputs, shape (batch, members, member's outputs + mixture's outputs).

        Args:
            params: The result of `init`.
            inputs: A batch of inputs.
            key: A PRNG key for dropout, or None for no dropout.
        """
        ensemble_params = {name: tree for name, tree in params.items() if name != "mixture"}
        output = self.ensemble.apply(ensemble_params, inputs, key)
        mixture = jnp.expand_dims(self.mixture.apply(params["mixture"], inputs, key), 1)
        mixture = jnp.broadcast_to(mixture, (*output.shape[:2], mixture.shape[2]))
        return jnp.concatenate([output, mixture], axis=2)


def _select_components(values: jax.Array, scores: jax.Array) -> jax.Array:
    """Reduces (batch, K, columns) to the component with the highest of the (batch, K) scores."""
    is_best = jax.nn.one_hot(scores.argmax(axis=1), scores.shape[1])
    return jnp.sum(jnp.expand_dims(is_best, 2) * values, axis=1)
