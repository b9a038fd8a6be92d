"""Each primitive's ONNX translation matches JAX, or is rejected by name."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

from rem_tsrl import errors
from rem_tsrl.deployment import onnx_graph

IMAGES = np.random.default_rng(0).normal(size=(3, 7, 6, 4)).astype(np.float32)
ACTIVATIONS = (
    "celu elu gelu glu hard_silu hard_tanh leaky_relu log_sigmoid log_softmax mish relu6 selu silu "
    "soft_sign softmax softplus standardize"
)


def bind_module(module):
    """Returns `module` as a function with random parameters, which are initialized lazily."""

    @functools.cache
    def create_parameters():
        shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), IMAGES))
        rng = np.random.default_rng(0)
        return jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape)), shapes)

    return lambda x: module.apply(create_parameters(), x)


FUNCTIONS = {
    **{name: getattr(jax.nn, name) for name in ACTIVATIONS.split()},
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
    "kernel_dilation": bind_module(nn.Conv(2, (3, 2), kernel_dilation=(2, 3))),
    "input_dilation": bind_module(nn.Conv(2, (3, 3), (2, 1), 1, input_dilation=(3, 2))),
    "negative_padding": bind_module(nn.Conv(2, (2, 2), padding=[(-1, 2), (1, -2)])),
    "feature_groups": bind_module(nn.Conv(6, (3, 3), feature_group_count=2)),
    "conv_1d": bind_module(nn.Conv(2, (3,), padding="CAUSAL", kernel_dilation=2)),
    "conv_transpose": bind_module(nn.ConvTranspose(2, (3, 3), (2, 2))),
    "flipped_conv_transpose": bind_module(
        nn.ConvTranspose(2, (3, 2), (1, 3), "VALID", kernel_dilation=(2, 1), transpose_kernel=True)
    ),
    "group_norm": bind_module(nn.GroupNorm(2)),
    "max_pool": lambda x: nn.max_pool(x, (3, 2), (2, 2), "SAME"),
    "average_pool": lambda x: nn.avg_pool(x, (2, 3), (1, 2), "SAME"),
    "dilated_min_pool": lambda x: lax.reduce_window(
        x, np.inf, lax.min, (1, 3, 2, 1), (1, 2, 1, 2), "VALID", (1, 2, 1, 1), (1, 1, 3, 1)
    ),
    "sum_over_no_axes": lambda x: lax.reduce_sum(x, ()),
    "max_over_no_axes": lambda x: lax.reduce_max(x, ()),
    "any_over_no_axes": lambda x: lax.reduce_or(x > 0, ()),
    "reductions": lambda x: x.min(1) + x.prod(1) + x.argmin(1) + (x > -1).all(1),
    "cumsum": lambda x: lax.cumsum(x, 2, reverse=True),
    "pad": lambda x: lax.pad(x, 5.0, [(0, 0, 0), (1, -2, 2), (-1, 0, 0), (0, 1, 1)]),
    "strided_slice": lambda x: lax.slice_in_dim(x, 1, 6, 2, 1),
    "clamped_dynamic_slice": lambda x: lax.dynamic_slice_in_dim(x, 5, 3, 1),
    "mapped_dynamic_slice": jax.vmap(lambda x: lax.dynamic_slice(x, (1, 5, 0), (2, 3, 4))),
    "split_and_tile": lambda x: jnp.tile(jnp.split(x, [1], axis=1)[1], (1, 2, 1, 1)),
    "unstack_and_stack": lambda x: jnp.stack(jnp.unstack(x, axis=1)[::-1], axis=2),
    "take": lambda x: jnp.take(x, np.array([5, 0, 9, 2]), axis=2, mode="clip"),
    "integer_index": lambda x: jnp.stack([x, -x])[1][:, 2],
    "matrix_index": lambda x: x[:, :, np.array([[5, 0], [-1, 2]])],
    "flip": lambda x: jnp.flip(x, (1, 3)),
    "permuted_reshape": lambda x: lax.reshape(x, (x.shape[0], 168), (0, 3, 1, 2)),
    "batched_einsum": lambda x: jnp.einsum("bhwc,bhvc->bvhw", x, x),
    "one_hot": lambda x: jax.nn.one_hot(x.argmax(axis=1), 7),
    "bitwise": lambda x: ~(x.argmax(1) & 5 | x.argmin(1) ^ 3),
    "bool_select": lambda x: jnp.where(x > 0, x > 1, x < -1),
    "powers": lambda x: jnp.sign(x) * jnp.abs(x) ** 0.3 + x**3 + lax.clamp(-1.0, jnp.ceil(x), 1.0),
    "checkpoint": jax.checkpoint(jnp.tanh),
}


def translate_function(function):
    inputs = {"x": jax.ShapeDtypeStruct(IMAGES.shape[1:], IMAGES.dtype)}
    return onnx_graph.translate_function(lambda x: [function(x)], inputs, ["y"])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_translation_matches_jax(name):
    session = onnxruntime.InferenceSession(translate_function(FUNCTIONS[name]).SerializeToString())
    (actual,) = session.run(None, {"x": IMAGES})
    np.testing.assert_allclose(actual, jax.jit(FUNCTIONS[name])(IMAGES), 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.take(x, np.array([0]), axis=2, mode="fill"), "general gather"),
        (lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1, "clip"), "general gather"),
        (jnp.sort, "uses sort"),
        (lambda x: lax.select_n(jnp.int32(x > 0), x, x, x), "select_n with an integer selector"),
        (lambda x: lax.reduce_or(jnp.int32(x), (1,)), "reduce_or on integers"),
        (lambda x: jnp.ones((x.shape[0] ** 2, 1)), "sizes"),
    ],
)
def test_an_unsupported_operation_is_named(function, message):
    with pytest.raises(errors.InputError, match=message):
        translate_function(function)


def test_a_parameter_without_a_translation_is_rejected(monkeypatch):
    monkeypatch.setattr(onnx_graph, "_IGNORED_PARAMETERS", set())
    with pytest.raises(errors.InputError, match="convert_element_type with new_dtype=int32"):
        translate_function(lambda x: x.astype(jnp.int32))
