"""The multilayer perceptron, and ensembles of any module."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from rem_tsrl.networks import mixed_precision

ACTIVATIONS = {"relu": nn.relu, "silu": nn.silu}
KERNEL_INIT = nn.initializers.variance_scaling(1 / math.sqrt(3), "fan_in", "uniform")  # Dopamine's.


class MLP(nn.Module):
    """A multilayer perceptron, called with inputs of shape (..., features) and an optional key.

    Attributes:
        hidden: The widths of the hidden layers.
        output_size: The width of the linear output layer.
        activation: A key of `ACTIVATIONS`.
        layer_norm: Whether to normalize each hidden layer before its activation.
        dropout: The dropout rate, which may be traced. It applies only if a key is given.
        use_bfloat16: Whether a CPU multiplies the wide layers in bfloat16.
    """

    hidden: tuple[int, ...]
    output_size: int
    activation: str = "relu"
    layer_norm: bool = False
    dropout: float = 0.0
    use_bfloat16: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        for index, width in enumerate(self.hidden):
            x = self._apply_dense(x, width)
            if self.layer_norm:
                x = nn.LayerNorm(use_bias=False, use_scale=False)(x)
            x = ACTIVATIONS[self.activation](x)
            if key is not None:
                x = _apply_dropout(x, self.dropout, jax.random.fold_in(key, index))
        return self._apply_dense(x, self.output_size)

    @nn.nowrap
    def _apply_dense(self, x: jax.Array, width: int) -> jax.Array:
        use_bfloat16 = self.use_bfloat16 and mixed_precision.is_faster(x.shape[-1], width)
        dot_general = _multiply_in_bfloat16 if use_bfloat16 else None
        return nn.Dense(width, kernel_init=KERNEL_INIT, dot_general=dot_general)(x)


def apply_mlp(params: Any, x: jax.Array) -> jax.Array:
    """Applies the SiLU MLP whose layer widths `params` implies, with wide layers in bfloat16.

    To train wide layers, pass a batch: under `jax.vmap`, each row would get a separate gradient.

    Args:
        params: The parameters of an `MLP`.
        x: The inputs, shape (..., features).

    Returns:
        The outputs, shape (..., output size).
    """
    layers = params["params"]
    *hidden, output_size = (layers[f"Dense_{i}"]["bias"].shape[-1] for i in range(len(layers)))
    network: Any = MLP(tuple(hidden), output_size, "silu", use_bfloat16=True)
    return network.apply(params, x)


def _multiply_in_bfloat16(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    return mixed_precision.apply_kernel(x, kernel)


def _apply_dropout(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    """Rounds `rate` to 256ths: random bits cost as much as a matmul, so each unit gets only 8."""
    words = jax.random.bits(key, (math.ceil(x.size / 4),), jnp.uint32)
    samples = jax.lax.bitcast_convert_type(words, jnp.uint8).ravel()[: x.size].reshape(x.shape)
    threshold = jnp.minimum(jnp.round(rate * 256.0), 255)
    return jnp.where(samples >= threshold.astype(jnp.uint8), x * (256 / (256 - threshold)), 0)


class EnsembleModule(NamedTuple):
    """Independent copies of a module, evaluated under `jax.vmap`.

    Attributes:
        module: A module that takes inputs and an optional dropout key.
        size: The number of members. A single member's parameters have no member axis.
    """

    module: Any
    size: int

    def init(self, key: jax.Array, inputs: Any) -> Any:
        """Initializes the members.

        Args:
            key: A PRNG key.
            inputs: Example inputs of the module.

        Returns:
            The members' parameters, stacked on axis 0.
        """
        if self.size == 1:
            return self.module.init(key, inputs)
        return jax.vmap(self.module.init, (0, None))(jax.random.split(key, self.size), inputs)

    def apply(self, params: Any, inputs: Any, key: jax.Array | None = None) -> jax.Array:
        """Applies every member to the same inputs.

        Args:
            params: The result of `init`.
            inputs: A batch of inputs.
            key: A PRNG key for dropout, or None for no dropout.

        Returns:
            The outputs, shape (batch, members, ...).
        """
        if self.size == 1:
            return self.module.apply(params, inputs, key)[:, None]
        keys = None if key is None else jax.random.split(key, self.size)
        input_axis = None
        if jax.default_backend() == "cpu" and all(map(_is_matrix, jax.tree.leaves(inputs))):
            # With shared inputs, the members' axis comes second and is transposed in every pass.
            inputs = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.size, *x.shape)), inputs)
            input_axis = 0
        return jax.vmap(self.module.apply, (0, input_axis, 0), out_axes=1)(params, inputs, keys)


def _is_matrix(x: jax.Array) -> bool:
    """Returns false for images, and for the symbolic batch size of an ONNX export."""
    return x.ndim == 2 and isinstance(x.shape[0], int)
