"""A stack of ReLU convolutions that is fast inside a compiled loop on a CPU too.

XLA's CPU convolutions, above all their gradients, are many times slower in a loop than a matmul.
`convolve_with_matmuls` therefore keeps the batch axis innermost, folds each stride into the
channels, and multiplies the whole image by every tap of the kernel at once. The convolution is the
sum of shifted slices of that product.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rem_tsrl.networks import mixed_precision


class Layer(NamedTuple):
    """One convolution, followed by a ReLU.

    Attributes:
        kernel: Shape (size, size, input channels, output channels). `stride` must divide the size.
        bias: Shape (output channels,).
        stride: The stride along both image axes.
        padding: "SAME" or "VALID".
    """

    kernel: jax.Array
    bias: jax.Array
    stride: int
    padding: str


def convolve(images: jax.Array, layers: Sequence[Layer]) -> jax.Array:
    """Applies the layers with XLA's convolution.

    Args:
        images: Shape (batch, height, width, channels).
        layers: The layers, in order.

    Returns:
        The last layer's output, flattened channel by channel to (batch, features).
    """
    for kernel, bias, stride, padding in layers:
        images = jax.lax.conv_general_dilated(
            images, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        images = jax.nn.relu(images + bias[None, None, None])
    return images.transpose(0, 3, 1, 2).reshape(images.shape[0], -1)


def convolve_with_matmuls(
    images: jax.Array, layers: Sequence[Layer], use_bfloat16: bool = False
) -> jax.Array:
    """Computes the same function as `convolve`, with one matmul for each layer.

    Args:
        images: Shape (batch, height, width, channels).
        layers: The layers, in order.
        use_bfloat16: Whether to multiply in bfloat16, if the CPU supports it.

    Returns:
        The last layer's output, flattened channel by channel to (batch, features).
    """
    x = images.transpose(3, 1, 2, 0)
    use_bfloat16 = use_bfloat16 and mixed_precision.is_available()
    for kernel, bias, stride, padding in layers:
        size, _, in_channels, out_channels = kernel.shape
        # With few channels, whole patches of the input are smaller than the taps' products.
        patch_size = size if stride == 1 and in_channels < out_channels else stride
        taps = size // patch_size
        pads = jax.lax.padtype_to_pads(x.shape[1:3], (size, size), (stride, stride), padding)
        if patch_size > 1:
            x = _fold_patches(jnp.pad(x, [(0, 0), *pads, (0, 0)]), patch_size, stride)
        margin = 0 if patch_size > 1 else int(pads[0][0])
        kernel = kernel.reshape(taps, patch_size, taps, patch_size, in_channels, out_channels)
        kernel = kernel.transpose(0, 2, 5, 1, 3, 4).reshape(taps * taps * out_channels, -1)
        x = _convolve_taps(x, kernel, taps, margin, use_bfloat16)
        x = jax.nn.relu(x + bias[:, None, None, None])
    return x.reshape(-1, len(images)).T


def _fold_patches(x: jax.Array, patch_size: int, stride: int) -> jax.Array:
    """Turns each square patch of pixels into the channels of one pixel."""
    channels, height, width, batch = x.shape
    bounds = (
        ((0, i, j, 0), (channels, height - patch_size + 1 + i, width - patch_size + 1 + j, batch))
        for i, j in _list_offsets(patch_size)
    )
    return jnp.concatenate([jax.lax.slice(x, *pair, (1, stride, stride, 1)) for pair in bounds])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _convolve_taps(x: Any, kernel: Any, taps: int, margin: int, use_bfloat16: bool) -> jax.Array:
    """Convolves at stride 1. It pads the products by `margin`, so no zeros are multiplied."""
    return _run_forward(x, kernel, taps, margin, use_bfloat16)[0]


def _run_forward(x: Any, kernel: Any, taps: int, margin: int, use_bfloat16: bool) -> Any:
    channels, height, width, batch = x.shape
    pack = mixed_precision.pack_bfloat16 if use_bfloat16 else jnp.asarray
    x = pack(x)
    products = mixed_precision.multiply_packed(pack(kernel), x.reshape(channels, -1))
    products = products.reshape(taps, taps, -1, height, width, batch)
    rows, columns = (size + 2 * margin - taps + 1 for size in (height, width))
    shifted = (
        _pad_images(products[i, j], margin)[:, i : i + rows, j : j + columns]
        for i, j in _list_offsets(taps)
    )
    return functools.reduce(jnp.add, shifted), (x, kernel)


def _run_backward(taps: int, margin: int, use_bfloat16: bool, residuals: Any, grad: Any) -> Any:
    """Replaces autodiff, which would pad each tap's gradient to the size of all of them."""
    x, kernel = residuals
    channels, height, width, _ = x.shape
    pack = mixed_precision.pack_bfloat16 if use_bfloat16 else jnp.asarray
    grad = _pad_images(pack(grad), taps - 1 - margin)
    shifted = [grad[:, i : i + height, j : j + width] for i, j in reversed(_list_offsets(taps))]
    products = jnp.concatenate(shifted).reshape(len(kernel), -1)
    return (
        mixed_precision.multiply_packed(pack(kernel.T), products).reshape(x.shape),
        mixed_precision.multiply_packed(products, x.reshape(channels, -1), axis=1),
    )


def _pad_images(x: jax.Array, margin: int) -> jax.Array:
    return jnp.pad(x, [(0, 0), (margin, margin), (margin, margin), (0, 0)])


def _list_offsets(size: int) -> list[tuple[int, ...]]:
    return list(itertools.product(range(size), repeat=2))


_convolve_taps.defvjp(_run_forward, _run_backward)
