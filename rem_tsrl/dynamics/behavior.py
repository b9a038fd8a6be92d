"""A model of the behavior policy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from rem_tsrl import losses, networks, specs
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.data import features
from rem_tsrl.dynamics import ridge
from rem_tsrl.dynamics import transitions as sequences

QUANTILE_LEVELS = scipy.special.ndtr(np.linspace(-2.4, 2.4, 9))
_LOGIT_SCALE = 4.0


@declare_keys(
    standardizer="inputs",
    coefficients="linear",
    residual_std="noise",
    limits="limits",
    params="network",
)
class BehaviorModel(NamedTuple):
    """A regression, exact for a PID loop, and a network for its residual and discrete actions.

    Attributes:
        standardizer: The standardizer of the model inputs.
        coefficients: The regression of the continuous actions, (inputs + 1, continuous_size).
        residual_std: The standard deviation of its residuals, (continuous_size,).
        limits: The saturation limits of those actions, (2, continuous_size).
        params: The network's parameters.
    """

    standardizer: ridge.Standardizer
    coefficients: Any
    residual_std: Any
    limits: Any
    params: Any


@declare_keys(directions="directions", action_std="spread", residual_std="varied")
class Excitation(NamedTuple):
    """The variation of the continuous actions along orthogonal directions.

    Attributes:
        directions: The directions as columns, (continuous_size, continuous_size).
        action_std: The actions' standard deviation along each, (continuous_size,).
        residual_std: That of the part which the history does not explain, or 0 if negligible.
    """

    directions: Any
    action_std: Any
    residual_std: Any

    @property
    def is_complete(self) -> bool:
        """Whether every direction is excited."""
        return bool(self.residual_std.all())

    @property
    def excited_fractions(self) -> np.ndarray:
        """Each action's squared projection on the excited directions, (continuous_size,)."""
        return np.square(self.directions) @ (self.residual_std > 0)


def init_behavior_model(
    task: specs.Task, key: jax.Array, hidden: tuple[int, ...] = (64, 64), quantile_count: int = 0
) -> tuple[BehaviorModel, Excitation]:
    """Returns a model with a new network, and an excitation. Their other arrays are zero.

    Args:
        task: The task.
        key: A PRNG key.
        hidden: The widths of the network's layers.
        quantile_count: The number of quantiles to predict for each continuous action.
    """
    inputs, size = jnp.zeros(len(sequences.list_input_lags(task))), task.continuous_size
    model = BehaviorModel(
        standardizer=ridge.Standardizer(inputs, inputs),
        coefficients=jnp.zeros((len(inputs) + 1, size)),
        residual_std=jnp.zeros(size),
        limits=jnp.zeros((2, size)),
        params=networks.MLP(hidden, task.action_size + quantile_count * size).init(key, inputs),
    )
    return model, Excitation(jnp.zeros((size, size)), jnp.zeros(size), jnp.zeros(size))


def predict_scores(task: specs.Task, model: BehaviorModel, inputs: jax.Array) -> jax.Array:
    """Returns the continuous actions in [-1, 1] and then the logits, (..., action_size).

    Args:
        task: The task.
        model: The behavior model.
        inputs: Model inputs, (..., inputs).
    """
    means, logits, _ = _predict_distribution(task, model, inputs)
    parts = [part for part in (jnp.clip(means, -1, 1), logits) if part.shape[-1]]
    return jnp.concatenate(parts, axis=-1)


def transfer_noise(
    task: specs.Task, model: BehaviorModel, inputs: jax.Array, source: jax.Array, action: jax.Array
) -> jax.Array:
    """Returns continuous actions, (continuous_size,), with the noise of another logged step.

    If the model predicts quantiles, the noise takes the scale and skew that it has at `inputs`.

    Args:
        task: The task.
        model: The behavior model.
        inputs: The model inputs at which to act, (inputs,).
        source: The model inputs of the other step, (inputs,).
        action: The continuous actions that were logged at that step, (continuous_size,).
    """
    means, _, quantiles = _predict_distribution(task, model, inputs)
    source_means, _, source_quantiles = _predict_distribution(task, model, source)
    if quantiles.size:
        return jax.vmap(jnp.interp)(action, jnp.sort(source_quantiles), jnp.sort(quantiles))
    return jnp.clip(means, -1, 1) + action - jnp.clip(source_means, -1, 1)


def compute_loss(
    task: specs.Task, model: BehaviorModel, inputs: jax.Array, actions: jax.Array
) -> jax.Array:
    """Returns the mean cloning loss of a batch, a scalar.

    Args:
        task: The task.
        model: The behavior model.
        inputs: Model inputs, (batch, inputs).
        actions: The logged encoded actions, (batch, action_size).
    """

    def compute_example_loss(means: Any, logits: Any, quantiles: Any, action: Any) -> jax.Array:
        continuous, scale = action[: task.continuous_size], model.residual_std
        errors = ridge.compute_censored_error(means, continuous, model.limits) / scale
        loss = losses.huber(errors).sum() + features.compute_label_cross_entropy(
            task, jnp.r_[means, logits], action
        )
        if quantiles.size:
            quantile_errors = (continuous[:, None] - quantiles) / scale[:, None]
            loss += losses.pinball(quantile_errors, QUANTILE_LEVELS)
        return loss

    means, logits, quantiles = _predict_distribution(task, model, inputs)
    return jax.vmap(compute_example_loss)(means, logits, quantiles, actions).mean()


def _predict_distribution(task: specs.Task, model: BehaviorModel, inputs: jax.Array) -> Any:
    """Returns the unclipped continuous actions, the logits, and quantiles along a last axis."""
    inputs, size = model.standardizer(inputs), task.continuous_size
    outputs = networks.apply_mlp(model.params, ridge.clip_inputs(inputs))
    residuals, logits, offsets = jnp.split(outputs, [size, task.action_size], axis=-1)
    scale = jnp.broadcast_to(model.residual_std, residuals.shape)
    means = ridge.apply_regression(model.coefficients, inputs) + scale * residuals
    offsets = offsets.reshape(*means.shape, offsets.shape[-1] // max(size, 1))
    return means, _LOGIT_SCALE * logits, means[..., None] + scale[..., None] * offsets
