"""A network for vector, image and composite observations."""

from collections.abc import Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rem_tsrl.networks import convolution
from rem_tsrl.networks.mlp import KERNEL_INIT, MLP

# Each layer's channels, kernel size and stride.
_ATARI_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_MINATAR_LAYERS = ((16, 3, 1),)
_IMAGE_FEATURE_SIZE = 64
_LARGE_IMAGE_SIDE = 32


def has_large_images(shapes: Iterable[tuple[int, ...]]) -> bool:
    """Returns whether an image is large enough for Atari's three convolutions.

    Args:
        shapes: The shape of each part of one observation. An image's is (height, width, channels).
    """
    return any(len(shape) == 3 and min(shape[:2]) >= _LARGE_IMAGE_SIDE for shape in shapes)


class Network(nn.Module):
    """An MLP on the concatenated features of an observation's parts and of any further inputs.

    Large images pass through Atari's three convolutions, and small ones through MinAtar's one. The
    module is called with a batch of observations, or a tuple of that and a batch of actions, and an
    optional dropout key.

    Attributes:
        head: The MLP that computes the output.
        encoder: A module that encodes the whole observation, in place of the convolutions.
        width: The multiplier of each convolution's channel count.
        use_bfloat16: Whether a CPU convolves in bfloat16.
        use_padding: Whether convolutions of large images use "SAME" padding instead of "VALID".
    """

    head: MLP
    encoder: nn.Module | None = None
    width: float = 1.0
    use_bfloat16: bool = False
    use_padding: bool = True

    @nn.compact
    def __call__(self, inputs: Any, key: jax.Array | None = None) -> jax.Array:
        observation, *actions = inputs if isinstance(inputs, tuple) else (inputs,)
        if self.encoder is not None:
            observation = self.encoder(observation)
        parts = [*jax.tree.leaves(observation), *actions]
        features = []
        for index, x in enumerate(parts):
            if x.ndim == 4:  # The prefix is part of the checkpoint keys.
                x = self._convolve_images(x, f"picture_{index}_" if len(parts) > 1 else "")
                if len(parts) > 1:  # Unprojected, image features would dominate the other parts.
                    x = nn.Dense(_IMAGE_FEATURE_SIZE, kernel_init=KERNEL_INIT)(x)
                    x = jnp.tanh(nn.LayerNorm()(x))
            features.append(x)
        return self.head(jnp.concatenate(features, axis=1), key)

    @nn.nowrap
    def _convolve_images(self, images: jax.Array, prefix: str) -> jax.Array:
        is_large = has_large_images([images.shape[1:]])
        padding = "SAME" if self.use_padding and is_large else "VALID"
        layers, in_channels = [], images.shape[-1]
        layout = _ATARI_LAYERS if is_large else _MINATAR_LAYERS
        for index, (channels, size, stride) in enumerate(layout):
            out_channels = max(round(channels * self.width), 1)
            shape = size, size, in_channels, out_channels
            kernel = self.param(f"{prefix}kernel_{index}", KERNEL_INIT, shape)
            bias = self.param(f"{prefix}bias_{index}", nn.initializers.zeros, (out_channels,))
            layers.append(convolution.Layer(kernel, bias, stride, padding))
            in_channels = out_channels
        # ONNX export traces with a symbolic batch size, and needs real convolutions.
        if jax.default_backend() == "cpu" and isinstance(images.shape[0], int):
            return convolution.convolve_with_matmuls(images, layers, self.use_bfloat16)
        return convolution.convolve(images, layers)
