import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rem_tsrl import networks, specs
from rem_tsrl.networks import convolution, mixed_precision
from tests import helpers


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((84, 84, 4), [(8, 4, "SAME"), (4, 2, "SAME"), (3, 1, "SAME")]),
        ((37, 50, 3), [(8, 4, "SAME"), (4, 2, "SAME")]),
        ((10, 10, 7), [(3, 1, "VALID")]),
        ((10, 9, 4), [(3, 1, "VALID")]),
        ((10, 9, 2), [(3, 1, "SAME")]),
    ],
)
@pytest.mark.parametrize("use_bfloat16", [False, True])
def test_convolutions_as_matmuls_match_xlas_values_and_gradients(
    shape, layout, use_bfloat16, bfloat16_cpu
):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(3, *shape)).astype(np.float32)
    weights = [
        (rng.normal(size=(size, size, inputs, 5)) / size, rng.normal(size=5))
        for (size, _, _), inputs in zip(layout, [shape[-1], 5, 5], strict=False)
    ]

    def compute_gradients(convolve):
        def compute_loss(images, weights):
            features = convolve(
                images,
                [
                    convolution.Layer(*params, *geometry[1:])
                    for params, geometry in zip(weights, layout, strict=True)
                ],
            )
            return jnp.square(features).mean(), features

        return jax.jit(jax.grad(compute_loss, argnums=(0, 1), has_aux=True))(images, weights)

    actual = compute_gradients(
        functools.partial(convolution.convolve_with_matmuls, use_bfloat16=use_bfloat16)
    )
    errors = jax.tree.map(
        lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b),
        actual,
        compute_gradients(convolution.convolve),
    )
    # bfloat16 keeps 8 bits. A gradient also changes where a unit changes sign.
    assert max(jax.tree.leaves(errors)) < (0.1 if use_bfloat16 else 1e-5)
    assert (1e-4 < errors[1] < 1e-2) == (use_bfloat16 and mixed_precision.is_available())


def test_the_paper_preset_has_the_papers_sizes():
    agent = helpers.create_agent(
        "rem", specs.create_atari_task(specs.create_discrete_action(9)), "paper"
    )
    params = jax.eval_shape(agent.init, jax.random.key(0)).q.params
    kernels = {leaf.shape for leaf in jax.tree.leaves(params) if leaf.ndim > 1}
    assert kernels == {
        (8, 8, 4, 32),
        (4, 4, 32, 64),
        (3, 3, 64, 64),
        (11 * 11 * 64, 512),
        (512, 200 * 9),
    }


def test_dropout_needs_a_key_and_preserves_the_mean():
    network, x = networks.MLP((1000,), 1, dropout=0.25), jnp.ones((200, 1))
    params = jax.tree.map(jnp.ones_like, network.init(jax.random.key(0), x))
    outputs, dropout_outputs = network.apply(params, x), network.apply(params, x, jax.random.key(1))
    assert (outputs == 2001).all()
    assert dropout_outputs.mean() == pytest.approx(2001, rel=0.005)
    assert dropout_outputs.std() == pytest.approx(2 * (1000 * 0.25 / 0.75) ** 0.5, rel=0.2)
