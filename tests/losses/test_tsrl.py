import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rem_tsrl import losses, networks, specs


class Model:
    """A TDM whose outputs can be computed by hand."""

    def encode(self, state, action):
        return state**2 + action, 2 * action

    def decode_state(self, z, delta):
        return z - 1 + 3 * delta

    def decode_action(self, z_a):
        return z_a

    def forward(self, z_s, z_a):
        return z_s + z_a

    def reverse(self, z_s, z_a):
        return -z_s

    def get_dynamics_kernels(self):
        return [create_vector(60_000, -40_000)]


def create_vector(*values):
    return jnp.array(values, jnp.float32)


def test_tdm_terms():
    # s = (1, 2), a = (1, 1), s' = (3, 2): z_s = (2, 5), z_a = (2, 2), f = (4, 7), z_s' = (10, 5).
    terms = losses.tdm_terms(Model(), create_vector(1, 2), create_vector(1, 1), create_vector(3, 2))
    assert terms.rec == (0 + 2**2) + (1 + 1)
    assert terms.ds == (2 - 6) ** 2 + (0 - 9) ** 2
    assert terms.fwd == (2 * 1 * 2 - 4) ** 2 + (0 - 7) ** 2
    assert terms.rvs == (2 * 3 * -2 + 10) ** 2 + (0 + 5) ** 2
    assert terms.t_sym == 2**2 + 5**2


@pytest.mark.parametrize("term", ["fwd", "rvs"])
def test_jvp_terms_and_their_gradients_equal_the_full_jacobian_form(term):
    tdm = networks.Tdm(4, 2, (8,), (8,), "silu")
    state, action, next_state = jnp.split(jax.random.normal(jax.random.key(1), (10,)), [4, 6])

    def compute_with_jvp(params):
        return getattr(
            losses.tdm_terms(networks.BoundTdm(tdm, params), state, action, next_state), term
        )

    def compute_with_jacobian(params):
        model = networks.BoundTdm(tdm, params)
        start, end, step = (
            (state, next_state, model.forward)
            if term == "fwd"
            else (next_state, state, model.reverse)
        )
        jacobian = jax.jacrev(lambda s: model.encode(s, action)[0])(start)
        return jnp.sum((jacobian @ (end - start) - step(*model.encode(start, action))) ** 2)

    params = jax.jit(tdm.init)(jax.random.key(0))
    actual, expected = (
        jax.jit(jax.value_and_grad(f))(params) for f in (compute_with_jvp, compute_with_jacobian)
    )
    assert all(leaf.any() for leaf in jax.tree.leaves(actual[1]["encoder"]))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


def test_l1():
    assert losses.l1({"f": create_vector(1, -2), "g": [create_vector(-0.5)]}) == 3.5


def test_critic_regresses_to_the_smaller_target_which_takes_no_gradient():
    arguments = create_vector(1, 4), 1.0, 0.5, create_vector(6, 2)
    assert losses.tsrl_critic(*arguments) == ((1 - 2) ** 2 + (4 - 2) ** 2) / 2
    assert losses.tsrl_critic(*arguments, beta=0) == ((1 - 3) ** 2 + (4 - 3) ** 2) / 2
    assert not jax.grad(losses.tsrl_critic, argnums=3)(*arguments).any()


def test_actor_constraints_are_means_over_dimensions():
    terms = losses.tsrl_actor(
        Model(), 4.0, (create_vector(1, 3), create_vector(2, 2)), create_vector(1, 5), 0.5
    )
    assert terms == (-2, 100 * (1 + 9) / 2, 100 * (1 + 9) / 2)


@pytest.mark.parametrize(("threshold", "is_accepted"), [(8.1, True), (8.0, False)])
def test_augmentation_steps_from_the_perturbed_latent(threshold, is_accepted):
    start, end, keep = losses.tsrl_augment(
        Model(), create_vector(1, 3), create_vector(1, 0), create_vector(1, -1), threshold
    )
    assert (start.tolist(), end.tolist(), keep) == (
        [2, 2],
        [5, 4],
        is_accepted,
    )  # T-sym is 2² + 2².


def test_t_symmetry():
    # f = (2, 3), and g = -(z_s + f) = (-3, -6).
    assert losses.t_symmetry(Model(), create_vector(1, 3), create_vector(1, 0)) == 1 + 9


def test_tdm_loss_has_the_papers_weights_and_masks_missing_successors():
    # Both rows are the transition of `test_tdm_terms`, but the second has no successor.
    transitions = jnp.float32([[[1, 2], [1, 2]], [[1, 1], [1, 1]], [[3, 2], [99, 99]]])
    loss, terms = losses.tdm_loss(Model(), *transitions, create_vector(1, 0))
    assert terms == {"rec": 6, "ds": 97, "fwd": 49, "rvs": 29, "t_sym": 29, "l1": 100_000}
    assert loss == pytest.approx(6 + 97 + 4.9 + 2.9 + 2.9 + 1)
    weights = {"rec": 1, "ds": 2, "fwd": 3, "rvs": 4, "t_sym": 5, "l1_weight": 0}
    loss, _ = losses.tdm_loss(Model(), *transitions[:, :1], **weights)
    assert loss == 6 + 2 * 97 + 3 * 49 + 4 * 29 + 5 * 29


def test_critic_loss_is_a_weighted_mean():
    # The targets are 1 + 0.5 * 2 and 3, so the rows' losses are 2.5 and 0.5.
    q, q_next = jnp.float32([[[1, 4], [3, 4]], [[6, 2], [6, 2]]])
    batch = specs.Transitions(None, None, create_vector(1, 3), create_vector(0.5, 0), None)
    assert losses.critic_loss(q, q_next, batch) == 1.5
    assert losses.critic_loss(q, q_next, batch, create_vector(3, 1)) == 2


def test_tsrl_actor_loss_has_the_papers_weights_and_ignores_rows_of_weight_zero():
    # Row 0 is that of `test_actor_constraints_are_means_over_dimensions`, with α = 2.5 / 4.
    z_s, z_a_policy, z_a = jnp.float32([[[1, 3], [9, 9]], [[2, 2], [9, 9]], [[1, 5], [0, 0]]])
    arguments = Model(), create_vector(4, 99), (z_s, z_a_policy), z_a, create_vector(1, 0)
    loss, terms = losses.tsrl_actor_loss(*arguments)
    assert (loss, terms) == (997.5, {"value": -2.5, "latent_action": 500, "t_sym": 500})
