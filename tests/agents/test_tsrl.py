import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rem_tsrl
from experiments import behavior_policies
from rem_tsrl import specs
from rem_tsrl.agents.tsrl import TSRL
from rem_tsrl.storage.workdir import Workdir
from tests import helpers

run_update = jax.jit(lambda agent, state, batch: agent.update(state, batch, jax.random.key(0), 0))


@pytest.fixture(scope="module")
def pendulum_workdir(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("pendulum")
    settings = {
        "batch_size": 64,
        "tdm_steps": 3000,
        "tdm_batch_size": 64,
        "tdm_encoder_hidden": (32,),
        "tdm_dynamics_hidden": (32, 32),
    }
    episodes = behavior_policies.record_episodes("Pendulum-v1", 4000)
    helpers.train("tsrl", workdir, episodes, **settings)
    return workdir


@pytest.fixture(scope="module")
def policy(pendulum_workdir):
    return rem_tsrl.load_policy(pendulum_workdir)


@pytest.fixture(scope="module")
def batch(policy):
    """Held-out transitions, in normalized units."""
    episodes = behavior_policies.record_episodes("Pendulum-v1", 1000, seed=1)
    arrays = rem_tsrl.load_dataset(episodes).to_arrays()
    states, actions = policy.encode_inputs(arrays["observations"], arrays["actions"])
    next_states, _ = policy.encode_inputs(arrays["next_observations"])
    ones = np.ones(1000, np.float32)
    return specs.Batch(states, actions, ones, ones, next_states, ones, ones)


def replace_threshold(state, threshold):
    return state._replace(calibration=state.calibration._replace(threshold=np.float32(threshold)))


def test_the_tdm_predicts_held_out_differences_and_is_t_symmetric(policy, batch):
    model = policy.agent.bind_tdm(policy.state)
    change = batch.next_observation - batch.observation
    step = model.forward(*model.encode(batch.observation, batch.action))
    assert np.mean((model.decode_state(step, 1.0) - change) ** 2) < 0.02 * np.mean(change**2)
    t_sym = policy.agent.ood_score(policy.state, batch.observation, batch.action)
    assert t_sym.mean() < 0.02 * np.mean(np.sum(step**2, axis=1))


def test_t_symmetry_flags_physically_impossible_states(policy):
    possible, impossible = policy.ood_score([[-1, 0, 0.5], [3, 3, 20]], [[0], [0]])
    assert impossible > 100 * possible


def test_the_fraction_of_accepted_synthetic_samples_is_logged(pendulum_workdir):
    assert 0.3 < Workdir(pendulum_workdir).read_metrics()[-1]["augmented_kept"] < 1


@pytest.mark.parametrize("augmentation", ["latent", "anchored"])
def test_augmentation_has_zero_mean_noise_and_filters_each_sample(policy, batch, augmentation):
    agent = dataclasses.replace(
        policy.agent, augmentation=augmentation, augmentation_noise=0.01, augmentation_quantile=0.7
    )
    data = agent.augment(agent.calibrate(policy.state, batch), batch, jax.random.key(0), 0.01)
    logged, synthetic = np.split(np.asarray(data.latents[0]), 2)
    noise = synthetic - logged
    assert (np.abs(noise.mean(axis=0)) < 0.15 * noise.std(axis=0)).all()
    assert data.weights[1000:].mean() == pytest.approx(0.7, abs=0.05)
    assert set(data.weights[1000:].tolist()) == {0, 1}
    assert np.abs(data.batch.next_observation[1000:] - batch.next_observation).mean() < 0.1


def test_both_critic_and_actor_learn_from_accepted_samples_only(policy, batch):
    def compute_losses(noise, threshold):
        agent = dataclasses.replace(
            policy.agent, augmentation="latent", favour_best=0, augmentation_noise=noise
        )
        _, metrics = run_update(agent, replace_threshold(policy.state, threshold), batch)
        return np.array([metrics["critic_loss"], metrics["actor_latent_action"]])

    assert (compute_losses(0.1, np.inf) != compute_losses(0.5, np.inf)).all()
    np.testing.assert_allclose(compute_losses(0.1, 0), compute_losses(0.5, 0), rtol=1e-6)


def test_the_actor_does_not_clone_the_augmentations_action_noise(policy, batch):
    def compute_cloning_loss(noise):
        agent = dataclasses.replace(policy.agent, favour_best=0, augmentation_action_noise=noise)
        _, metrics = run_update(agent, replace_threshold(policy.state, np.inf), batch)
        return float(metrics["actor_clone"])

    assert compute_cloning_loss(0.0) == pytest.approx(compute_cloning_loss(1.0), rel=1e-5)


def test_the_tdm_ignores_placeholder_successors(policy, batch):
    has_successor, update = np.arange(1000) % 2.0, jax.jit(policy.agent.update_tdm)

    def compute_metrics(placeholder):
        successors = np.where(has_successor[:, None], batch.next_observation, placeholder)
        masked_batch = batch._replace(has_successor=has_successor, next_observation=successors)
        return update(policy.state, masked_batch, None, 500)[1]

    assert compute_metrics(0) == compute_metrics(9)


def test_a_subclass_adds_a_term_to_the_tdm_loss(policy, batch):
    class ShrinkingTSRL(TSRL):
        def compute_tdm_loss(self, model, batch, step):
            loss, terms = super().compute_tdm_loss(model, batch, step)
            norm = jnp.square(model.encode(batch.observation, batch.action)[0]).mean()
            return loss + 100 * norm, terms | {"latent_norm": norm}

    update = jax.jit(ShrinkingTSRL(task=policy.task, **policy.agent.values()).update_tdm)
    state, first_metrics = update(policy.state, batch, None, 500)
    for _ in range(20):
        state, metrics = update(state, batch, None, 500)
    assert metrics["latent_norm"] < 0.5 * first_metrics["latent_norm"]


def test_the_tdm_is_frozen_while_the_policy_learns_and_can_be_reused(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    helpers.train("tsrl", first)
    helpers.train("tsrl", second, tdm_from=first)
    np.testing.assert_equal(helpers.load_checkpoint(first), helpers.load_checkpoint(second))
    assert {row["phase"] for row in Workdir(second).read_metrics()} == {"policy"}
    assert helpers.load_checkpoint(second)["tdm.adam.count"] == [6]
    with pytest.raises(rem_tsrl.errors.InputError, match="does not fit: data was"):
        helpers.train("tsrl", tmp_path / "third", helpers.create_arrays(seed=1), tdm_from=first)


def test_the_paper_preset_delays_the_actor(tmp_path):
    helpers.train("tsrl", tmp_path, preset="paper", log_every=1)
    checkpoint, rows = helpers.load_checkpoint(tmp_path), Workdir(tmp_path).read_metrics()[-6:]
    assert (checkpoint["actor.adam.count"], checkpoint["critic.adam.count"]) == ([3], [6])
    assert ["actor_loss" in row for row in rows] == [False, True] * 3
