import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rem_tsrl import optimizers


def test_soap_solves_an_ill_conditioned_regression_that_adam_cannot():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(8, 8)))[0]
    inputs = np.float32(rng.normal(size=(256, 8)) * np.geomspace(1, 1e-2, 8) @ rotation)
    solution = np.float32(rng.normal(size=(8, 3)))
    compute_gradients = jax.grad(lambda p: jnp.square(inputs @ (p["kernel"] - solution)).mean())

    def compute_final_error(preconditioner):
        schedule = optax.linear_schedule(0.02, 0, 2000)
        optimizer = optax.chain(preconditioner, optax.scale_by_learning_rate(schedule))

        def update(_, carry):
            params, state = carry
            updates, state = optimizer.update(compute_gradients(params), state)
            return optax.apply_updates(params, updates), state

        params = {"kernel": np.zeros_like(solution)}
        params, _ = jax.lax.fori_loop(0, 2000, update, (params, optimizer.init(params)))
        return np.abs(params["kernel"] - solution).max()

    assert compute_final_error(optimizers.scale_by_soap()) < 0.02
    assert compute_final_error(optax.scale_by_adam()) > 0.2


@pytest.mark.parametrize(("is_step_shared", "cond_count"), [(True, 2), (False, 0)])
def test_a_shared_step_keeps_soaps_conds_under_vmap(is_step_shared, cond_count):
    optimizer = optimizers.scale_by_soap()
    params = {"kernel": jnp.ones((2, 3, 4))}

    def update(gradients, state, step):
        return optimizer.update(gradients, state, step=step if is_step_shared else None)

    arguments = params, jax.vmap(optimizer.init)(params), 0
    jaxpr = jax.make_jaxpr(jax.vmap(update, in_axes=(0, 0, None)))(*arguments)
    assert str(jaxpr).count("cond[") == cond_count


@pytest.mark.parametrize("name", optimizers.OPTIMIZERS)
def test_traced_hyperparameters_give_the_hand_computed_first_update(name):
    params, gradients = jnp.array([1.0, 2.0]), jnp.array([30.0, -40.0])
    state = optimizers.create_optimizer(name).init(params)

    @jax.jit
    def update(learning_rate, **keywords):
        optimizer = optimizers.create_optimizer(name, learning_rate, **keywords)
        return optimizer.update(gradients, state, params)[0]

    # Clipping gives (3, -4). Adam divides by the magnitude plus eps, and SOAP by the magnitude.
    direction = np.array([3 / 4, -4 / 5] if name == "adam" else [1, -1])
    updates = update(0.1, eps=1.0, weight_decay=0.5, max_grad_norm=5.0)
    np.testing.assert_allclose(updates, -0.1 * (direction + [0.5, 1]), atol=1e-5)


def test_an_unknown_optimizer_is_rejected():
    with pytest.raises(ValueError, match="'sgd'"):
        optimizers.create_optimizer("sgd")
