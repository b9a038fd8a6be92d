"""How CQL and EDAC feed their losses, and n-step returns for the continuous agents."""

import jax
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors, specs
from tests import helpers

TASK = helpers.create_vector_task(1, 2)


def compute_penalties(algo, action_slopes, **settings):
    """Returns the penalties of linear critics with the given (members, columns) slopes."""
    agent = helpers.create_agent(
        algo, TASK, actor_hidden=(), critic_hidden=(), ensemble_size=len(action_slopes), **settings
    )
    shapes = jax.eval_shape(agent.init, jax.random.key(0))
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    params = state.critic.params
    params["params"]["head"]["Dense_0"]["kernel"][:, 1:, 0] = action_slopes
    observations, actions = np.zeros((4, 1), np.float32), np.full((4, 2), 0.5, np.float32)
    batch = specs.Batch(observations, actions, None, None, observations, None, None)

    @jax.jit
    def compute_terms(key):
        q = agent.apply_critics(params, (observations, actions))
        return agent.compute_critic_penalties(state, batch, key, params, q)

    return compute_terms(jax.random.key(0))


def test_the_cql_penalty_estimates_the_integral_over_the_action_space():
    slopes = np.array([[1, -0.5], [0.25, 2]])
    terms = compute_penalties("cql", slopes, value_scale=1, conservatism=3, action_samples=2000)
    expected = np.log(2 * np.sinh(slopes) / slopes) - 0.5 * slopes
    assert terms["conservatism_loss"] == pytest.approx(3 * expected.sum(axis=1).mean(), abs=0.1)


def test_the_edac_penalty_compares_each_critics_action_gradient():
    terms = compute_penalties("edac", [[1, 0], [0, 2], [3, 4]], diversity=2)
    assert terms["diversity_loss"] == pytest.approx(2 * (0 + 0.6 + 0.8) / 3, rel=1e-5)


def test_cql_on_discrete_actions_is_discrete_cql(tmp_path):
    data = helpers.create_arrays_for("discrete_cql")
    rem_tsrl.train("cql", data, tmp_path, **helpers.get_tiny_settings("discrete_cql"))
    assert type(rem_tsrl.load_policy(tmp_path).agent).__name__ == "DiscreteCQL"
    with pytest.raises(errors.InputError, match="Unknown cql setting 'hidden'"):
        rem_tsrl.train("cql", helpers.create_arrays(), tmp_path / "continuous", hidden=8)


def test_a_continuous_critic_trains_on_n_step_returns(tmp_path):
    """The critics' outputs are scaled to 0, so their loss is the squared sum of the rewards."""
    data = helpers.create_arrays(rows=5000, length=5000) | {"rewards": np.ones(5000)}
    rows = []
    settings = {"n_step": 3, "gamma": 0.5, "value_scale": 0, "history": 1, "callback": rows.append}
    helpers.train("td3_bc", tmp_path, data, **settings)
    assert rows[-1]["critic_loss"] == pytest.approx(1.75**2)


def test_latent_augmentation_refuses_n_step_returns():
    with pytest.raises(errors.InputError, match="n_step=1, not 2"):
        helpers.create_agent("tsrl", TASK, "paper", n_step=2).init(None)
