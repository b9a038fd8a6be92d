import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import rem_tsrl
from rem_tsrl import agents, specs
from rem_tsrl.agents import presets
from rem_tsrl.networks import mixed_precision
from tests import helpers


@pytest.mark.parametrize(("algo", "expected"), [("bc", [50, 50]), ("sac_n", [20, 80])])
def test_only_value_based_agents_improve_on_the_behavior_policy(tmp_path, algo, expected):
    """The tests of policy selection train the other agents on this dataset."""
    settings = {"steps": 1500, "batch_size": 64, "favour_best": 0, "critic_hidden": (32, 32)}
    settings = agents.AGENTS[algo].select_values(settings)
    helpers.train(algo, tmp_path, helpers.create_bandit_arrays(), **settings)
    policy = rem_tsrl.load_policy(tmp_path)
    np.testing.assert_allclose(policy.act([[-1], [1]]).ravel(), expected, atol=8)
    np.testing.assert_array_equal(policy.act([[1]]), policy.act([[1]]))  # Acting has no dropout.


def test_rebrac_penalizes_a_next_action_only_where_one_is_logged():
    agent = helpers.create_agent("rebrac", helpers.create_vector_task(1, 2), target_cloning=0.5)
    batch = specs.Batch(*[None] * 7, np.float32([[1, 0], [1, 0]]), np.float32([1, 0]))
    assert agent.compute_target_bonus(batch, np.float32([[-1, 1], [-1, 1]])).tolist() == [-2.5, 0]


def test_the_penalty_keeps_sac_n_within_the_logged_actions(tmp_path):
    """The reward increases with the action, but only the lowest fifth of its range is logged."""
    data = helpers.create_bandit_arrays()
    data |= {"actions": data["actions"] / 5, "rewards": data["actions"] / 100}
    settings = {"steps": 1000, "batch_size": 64, "critic_hidden": (32, 32), "ensemble_size": 5}
    settings |= {"alpha": presets.NO_CLONING, "favour_best": 0, "action_low": 0, "action_high": 100}
    actions = {}
    for beta in (0, 10):
        helpers.train("sac_n", tmp_path / str(beta), data, beta=beta, **settings)
        actions[beta] = rem_tsrl.load_policy(tmp_path / str(beta)).act([[-1], [1]])
    assert actions[10].max() < 30 < actions[0].min()


def test_discrete_cloning_copies_the_behavior_policy(tmp_path):
    data = helpers.create_arrays(discrete=True)
    data["actions"] = (data["observations"][:, 0] > 0).astype(int)
    helpers.train("bc", tmp_path, data, steps=1000, learning_rate=0.01)
    assert rem_tsrl.load_policy(tmp_path).act([[-1, 0, 0], [1, 0, 0]]).tolist() == [0, 1]


def test_favour_best_samples_episodes_in_proportion_to_their_weights():
    task = helpers.create_vector_task(1)
    agent = helpers.create_agent("bc", task, favour_best=np.log(3), batch_size=100)
    batch = specs.Batch(*[jnp.arange(800) // 400.0] * 7)
    uniform_batch, actor_batch = agent.split_batch(batch, jax.random.key(0))
    assert actor_batch.episode_quality.sum() == 75
    assert uniform_batch.episode_quality.sum() == 50  # It has rows from every host.


@pytest.mark.parametrize("algo", ["td3_bc", "iql", "tsrl"])
def test_critics_reach_the_exact_values_of_a_chain(tmp_path, algo):
    """States 0, 1 and 2 pay 1, 2 and 4, and state 2 is terminal. One episode times out in 1."""
    states = np.array([0, 1, 2, 0, 1, 0, 1, 2])
    data = {
        "observations": np.eye(3)[states],
        "next_observations": np.eye(3)[(states + 1).clip(max=2)],
        "actions": np.zeros((8, 1)),
        "rewards": 2.0**states,
        "terminals": states == 2,
        "timeouts": np.arange(8) == 4,
    }
    settings = {"steps": 2500, "gamma": 0.5, "favour_best": 0, "target_noise": 0, "alpha": 0}
    settings |= {"lambda_t_sym": 0, "tdm_steps": 300, "augmentation": "none"}
    settings |= {"critic_hidden": (32,), "critic_learning_rate": 5e-4, "rewards": "raw"}
    settings = agents.AGENTS[algo].select_values(settings)
    helpers.train(algo, tmp_path, data, action_low=-1, action_high=1, **settings)
    policy = rem_tsrl.load_policy(tmp_path)
    critic = policy.state.critic  # Its target averages out the noise of a constant learning rate.
    state = policy.state._replace(critic=critic._replace(params=critic.target_params))
    q = policy.agent.q_values(state, *policy.encode_inputs(np.eye(3), np.zeros((3, 1))))
    assert q.shape == (3, 3)
    np.testing.assert_allclose(q.mean(axis=1), [3, 4, 4], atol=0.03)


def sample_constant_policy(algo, task, network_name, bias, **settings):
    """Returns the greedy action, and 4,000 samples, of a linear network with only a bias."""
    agent = helpers.create_agent(algo, task, hidden=(), actor_hidden=(), **settings)
    state = jax.eval_shape(agent.init, jax.random.key(0))
    network = getattr(state, network_name)
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), network.params)
    params["params"]["head"]["Dense_0"]["bias"][:] = bias
    state = state._replace(**{network_name: network._replace(params=params)})
    observations = np.zeros((4000, 1), np.float32)
    act = jax.jit(lambda key: agent.act(state, observations, key))
    samples, repeated, reseeded = (np.array(act(jax.random.key(seed))) for seed in (0, 0, 1))
    np.testing.assert_array_equal(samples, repeated)
    assert not np.array_equal(samples, reseeded)
    return act(None)[0], samples


def test_a_key_samples_the_actors_gaussian_and_softmax():
    parts = specs.Part("valve", "continuous"), specs.Part("pump", "switch", (), (0, 1))
    task = dataclasses.replace(helpers.create_vector_task(1), actions=parts)
    bias = [np.arctanh(0.5), 0, np.log(3), np.log(0.1 - np.exp(-3))]  # The bounded std is 0.1.
    greedy, samples = sample_constant_policy("bc", task, "actor", bias, actors=1)
    np.testing.assert_allclose(greedy, [0.5, 0, np.log(3)], atol=1e-6)
    assert samples[:, 0].mean() == pytest.approx(0.5, abs=0.01)
    assert samples[:, 0].std() == pytest.approx(0.1, abs=0.005)
    assert samples[:, 1:].argmax(axis=1).mean() == pytest.approx(0.75, abs=0.03)


def test_sac_n_samples_before_tanh_as_it_does_in_training():
    bias = [1.0, np.log(0.5 - np.exp(-3))]  # The bounded std is 0.5.
    _, samples = sample_constant_policy(
        "sac_n", helpers.create_vector_task(1), "actor", bias, actors=1
    )
    assert np.abs(samples).max() < 1
    assert np.arctanh(samples).mean() == pytest.approx(1, abs=0.03)
    assert np.arctanh(samples).std() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_soap_uses_bfloat16_only_if_the_setting_is_on(bfloat16, bfloat16_cpu):
    task = helpers.create_vector_task(1)
    agent = helpers.create_agent("td3_bc", task, optimizer="soap", bfloat16=bfloat16)
    optimizer, params = agent.create_critic_optimizer(), {"kernel": np.ones((128, 128), "float32")}
    jaxpr = jax.make_jaxpr(lambda p: optimizer.update(p, optimizer.init(p), p))(params)
    assert ("bf16" in str(jaxpr)) == (bfloat16 and mixed_precision.is_available())


def test_discrete_columns_of_different_sizes_get_their_own_softmax():
    parts = [
        ("valve", "continuous"),
        ("pump", "switch", (), (0, 1)),
        ("mode", "label", (), (0, 1, 2)),
    ]
    actions = tuple(specs.Part(*part) for part in parts)
    task = dataclasses.replace(helpers.create_vector_task(1), actions=actions)
    agent = helpers.create_agent("td3_bc", task, learn_noise=False)
    output = jnp.log(jnp.array([[[1.0, 1, 3, 2, 1, 1]]]))  # (1/4, 3/4) and (1/2, 1/4, 1/4).
    loss = agent.compute_cloning_loss(output, jnp.array([[0.5, 1, 0, 1, 0, 0]]))
    assert loss[0] == pytest.approx((0.25 + np.log(4) + np.log(2)) / 3)

    def compute_surrogate(output):  # The value is 16 with the pump on in mode 0, and otherwise 0.
        return agent.compute_choice_surrogate(output, lambda a: 16 * a[:, 2] * a[:, 3]).sum()

    surrogate, gradient = jax.jit(jax.value_and_grad(compute_surrogate))(output)
    assert surrogate == 0
    np.testing.assert_allclose(gradient.ravel(), [0, -3, 3, 4, -2, -2], atol=1e-5)


def test_a_key_follows_one_random_member_of_a_q_ensemble():
    # Action 2 has the best mean, but is no member's best.
    q = np.array([[4, 0, 3.5], [4, 0, 3.5], [4, 0, 3.5], [0, 4, 3.5]])
    task = helpers.create_vector_task(1, 3, discrete=True)
    greedy, samples = sample_constant_policy("rem", task, "q", q.ravel(), ensemble_size=4)
    assert greedy == 2
    np.testing.assert_allclose(np.bincount(samples) / 4000, [0.75, 0.25], atol=0.03)


def test_bfloat16_gradients_approximate_float32_and_acting_uses_float32(tmp_path, bfloat16_cpu):
    settings = dict.fromkeys(("actor_hidden", "critic_hidden"), (128, 128))
    policies = []
    for bfloat16 in (False, True):
        helpers.train("td3_bc", tmp_path / str(bfloat16), **settings, bfloat16=bfloat16, steps=1)
        policies.append(rem_tsrl.load_policy(tmp_path / str(bfloat16)))
    for name in ("actor", "critic"):
        expected, actual = (
            ravel_pytree(optax.tree.get(getattr(policy.state, name).optimizer_state, "mu"))[0]
            for policy in policies
        )
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert (0 < error < 0.1) == mixed_precision.is_available()
    policy, observations = policies[0], np.ones((2, 3))
    swapped = dataclasses.replace(policy, agent=policies[1].agent)
    np.testing.assert_array_equal(swapped.act(observations), policy.act(observations))
    np.testing.assert_array_equal(swapped.q_values(observations), policy.q_values(observations))
