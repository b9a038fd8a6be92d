import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import losses, specs
from rem_tsrl.networks import mixed_precision
from rem_tsrl.storage.workdir import Workdir
from tests import helpers

# A chain of three states. Leaving it to the left pays 0.85, and leaving it to the right pays 1.
Q_STAR = [[0.85, 0.81], [0.765, 0.9], [0.81, 1.0]]
LEARNING_SETTINGS = {"learning_rate": 1e-2, "hidden": (16,), "target_period": 20}


def create_chain_arrays():
    state, action = np.repeat(np.arange(3), 2), np.tile([0, 1], 3)
    next_state = state + 2 * action - 1
    return {
        "observations": np.eye(3)[state],
        "actions": action,
        "rewards": 0.85 * (next_state < 0) + 1.0 * (next_state > 2),
        "terminals": (next_state < 0) | (next_state > 2),
        "next_observations": np.eye(3)[next_state.clip(0, 2)],
    }


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn", {}),
        ("qr_dqn", {}),
        ("ensemble_dqn", {"beta": 0.5, "spread": "variance"}),
        ("averaged_ensemble_dqn", {}),
        ("rem", {}),
        ("rem", {"separate_networks": True}),
    ],
)
def test_converges_to_the_exact_q_star(tmp_path, algo, settings):
    settings = LEARNING_SETTINGS | settings
    helpers.train(algo, tmp_path, create_chain_arrays(), steps=4000, gamma=0.9, **settings)
    policy = rem_tsrl.load_policy(tmp_path)
    np.testing.assert_allclose(policy.q_values(np.eye(3)), Q_STAR, atol=2e-3)
    assert policy.act(np.eye(3)).tolist() == [0, 1, 1]


def test_n_step_targets_give_the_exact_values_of_one_episode(tmp_path):
    data = {
        "observations": np.eye(5),
        "actions": [0] * 5,
        "rewards": [1, 0, 2, 0, 4],
        "terminals": [0] * 4 + [1],
    }
    helpers.train("dqn", tmp_path, data, gamma=0.5, n_step=3, steps=3000, **LEARNING_SETTINGS)
    values = rem_tsrl.load_policy(tmp_path).q_values(np.eye(5))
    np.testing.assert_allclose(values[:, 0], [1.75, 1.5, 3, 2, 4], atol=0.01)


@pytest.mark.parametrize("algo", ["rem", "qr_dqn"])
@pytest.mark.parametrize(("conservatism", "action"), [(0, 1), (1, 0)])
def test_conservatism_avoids_an_action_with_one_high_reward(tmp_path, algo, conservatism, action):
    is_rare = np.arange(20) == 0
    data = {
        "observations": [0] * 20,
        "actions": 1 * is_rare,
        "rewards": 1 + 0.2 * is_rare,
        "terminals": [1] * 20,
    }
    helpers.train(algo, tmp_path, data, steps=1500, learning_rate=0.02, conservatism=conservatism)
    assert rem_tsrl.load_policy(tmp_path).act([[0]]) == [action]


@pytest.mark.parametrize("settings", [{}, {"separate_networks": True}, {"seeds": (0, 1)}])
def test_bfloat16_training_approximates_float32_and_acting_uses_float32(
    tmp_path, settings, bfloat16_cpu
):
    data = helpers.create_arrays(rows=50, observation=(32, 32, 3), actions=3, discrete=True)
    for use_bfloat16 in (False, True):
        helpers.train(
            "rem", tmp_path / str(use_bfloat16), data, bfloat16=use_bfloat16, steps=1, **settings
        )
    float32_policy, bfloat16_policy = (
        rem_tsrl.load_policy(tmp_path / str(use_bfloat16)) for use_bfloat16 in (False, True)
    )
    loss, bfloat16_loss = (
        Workdir(tmp_path / name).read_metrics()[0]["loss"] for name in ("False", "True")
    )
    assert bfloat16_loss == pytest.approx(loss, rel=0.02)
    assert (bfloat16_loss != loss) == mixed_precision.is_available()
    q = float32_policy.q_values(data["observations"])
    swapped = dataclasses.replace(float32_policy, agent=bfloat16_policy.agent)
    np.testing.assert_array_equal(swapped.q_values(data["observations"]), q)


def test_the_auxiliary_head_clones_without_biasing_the_values(tmp_path):
    data = {
        name: np.concatenate([rows, rows[1::2]]) for name, rows in create_chain_arrays().items()
    }
    helpers.train("rem", tmp_path, data, gamma=0.9, imitation=0.1, steps=4000, **LEARNING_SETTINGS)
    policy = rem_tsrl.load_policy(tmp_path)
    np.testing.assert_allclose(policy.q_values(np.eye(3)), Q_STAR, atol=0.02)
    observations = policy.encode_inputs(np.eye(3))[0]
    _, logits = policy.agent._apply_network(policy.state.q.params, observations)
    # The dataset has action 1 twice as often as action 0.
    np.testing.assert_allclose(np.diff(logits[0]), np.log(2), atol=0.1)


@pytest.mark.parametrize(("transition_count", "n_step"), [(500_000, 5), (50_000_000, 1)])
def test_a_full_size_atari_dataset_gets_the_papers_settings(transition_count, n_step):
    task = specs.create_atari_task(specs.create_discrete_action(6))
    agent = helpers.create_agent("rem", task, "default", transition_count)
    assert (agent.n_step, agent == helpers.create_agent("rem", task, "paper")) == (
        n_step,
        n_step == 1,
    )


def test_the_target_is_copied_on_its_period_only(tmp_path):
    for steps, is_copied in [(3, False), (4, True), (5, False)]:
        helpers.train("rem", tmp_path, steps=steps, target_period=4)
        saved, kernel = helpers.load_checkpoint(tmp_path), "params.head.Dense_0.kernel"
        assert np.array_equal(saved[f"q.params.{kernel}"], saved[f"q.target.{kernel}"]) == is_copied


@pytest.mark.parametrize(("beta", "action"), [(0.0, 0), (1.0, 1)])
def test_the_penalty_prefers_actions_on_which_members_agree(monkeypatch, beta, action):
    agent = helpers.create_agent("rem", helpers.create_vector_task(1, 2, discrete=True), beta=beta)
    monkeypatch.setattr(type(agent), "q_values", lambda *_: jnp.array([[[0.0, 1.0], [4.0, 1.0]]]))
    assert agent.act({}, None).tolist() == [action]


def test_qr_dqn_rejects_beta(tmp_path):
    with pytest.raises(rem_tsrl.errors.InputError, match="qr_dqn setting 'beta'"):
        helpers.train("qr_dqn", tmp_path, beta=1)


@pytest.mark.long
def test_the_paper_preset_trains_on_real_frames_and_is_scored_in_the_real_game(tmp_path, real_data):
    data = real_data / "rl_unplugged/atari_episodes_ordered/Asterix"
    summary = rem_tsrl.train(
        "rem", data, tmp_path, preset="paper", steps=2, env="atari/Asterix", eval_episodes=1
    )
    # Asterix pays 50 points an object, so clipped rewards would not give a positive multiple of 50.
    (game_return,) = summary["returns"]
    assert game_return in range(50, 1500, 50)

    policy = rem_tsrl.load_policy(tmp_path)
    frames = next(rem_tsrl.load_dataset(data).iterate_batches(2, data_memory_gb=0.2)).observation
    q = policy.q_values(frames)
    assert q.shape == policy.uncertainty(frames).shape == (2, 9)
    assert np.abs(q[0] - q[1]).max() > 0  # The values depend on the frames.
    saved = helpers.load_checkpoint(tmp_path)
    assert saved["q.adam.count"] == [2]
    # The target still has the initial weights, and each Adam step moves one by at most 5e-5.
    change = saved["q.params.params.kernel_0"] - saved["q.target.params.kernel_0"]
    assert 1e-6 < np.abs(change).max() < 1.01e-4


@pytest.mark.parametrize("algo", ["dqn", "ensemble_dqn", "averaged_ensemble_dqn", "rem", "qr_dqn"])
def test_each_agent_minimizes_its_public_batch_loss(algo):
    task = helpers.create_vector_task(3, 2, discrete=True)
    agent = helpers.create_agent(algo, task, hidden=(), ensemble_size=3, gamma=0.5)
    states, ones = jnp.eye(3), jnp.ones(3)
    batch = specs.Batch(states, jnp.array([0, 1, 1]), ones, ones, states[::-1], ones, ones)

    @jax.jit
    def compute_losses(key):
        state = agent.init(key)
        q = agent.q_values(state, states)
        q = q[:, 0] if algo == "dqn" else q
        arguments = [q, q[::-1], batch._replace(discount=ones / 2)]
        expected = getattr(losses, f"{algo}_loss")(*arguments, *([key] if algo == "rem" else []))
        return agent.update(state, batch, key, 0)[1]["loss"], expected

    np.testing.assert_allclose(*compute_losses(jax.random.key(0)), rtol=1e-6)
