import jax
import numpy as np
import onnxruntime
import pytest

import rem_tsrl
from rem_tsrl import errors, specs
from rem_tsrl.networks.mixture import GaussianMixture
from tests import helpers


def create_mixtures(weights, means, stds):
    """Returns a batch of mixtures over one action column."""
    return GaussianMixture(np.log(weights), np.array(means)[..., None], np.log(stds)[..., None])


def test_only_a_gap_between_the_mean_and_the_best_mode_counts():
    cases = [
        ([0.55, 0.44, 0.01], [-0.8, 0.8, 0.8], [0.05] * 3, -0.8),  # Two modes.
        ([0.4, 0.35, 0.25], [-0.8, 0.8, 0], [0.05] * 3, -0.8),  # A minor mode at the mean.
        ([0.4, 0.3, 0.3], [-0.8, 0.8, 0.8], [0.05] * 3, 0.8),  # Two components share a mode.
        ([0.25, 0.25, 0.5], [-0.8, 0.8, 0], [0.05] * 3, None),  # The best mode is at the mean.
        ([0.4, 0.3, 0.3], [-0.67, 0, 0.67], [0.2] * 3, None),  # Nearly uniform.
        ([0.6, 0.2, 0.2], [1, 0.5, 0], [0.05, 0.3, 0.3], None),  # A saturated action.
    ]
    *fields, expected = zip(*cases, strict=True)
    select = jax.jit(lambda mixture: (mixture.is_multimodal(), mixture.select_mode()[:, 0]))
    is_multimodal, modes = select(create_mixtures(*fields))
    actual = [
        mode if flag else None for flag, mode in zip(is_multimodal, modes.tolist(), strict=True)
    ]
    assert actual == pytest.approx(expected)


def test_samples_follow_the_weights_and_deviations():
    mixtures = create_mixtures(*(np.tile(x, (4000, 1)) for x in ([1, 3], [-0.5, 0.5], [0.05, 0.1])))
    samples = np.ravel(jax.jit(GaussianMixture.sample_actions)(mixtures, jax.random.key(0)))
    assert np.mean(samples > 0) == pytest.approx(0.75, abs=0.03)
    assert samples[samples > 0].std() == pytest.approx(0.1, abs=0.01)


def test_cloning_and_its_onnx_export_take_a_mode_where_there_are_two(tmp_path):
    """In state 1, the behavior policy takes -8 or, more often, 8. In state -1, it is uniform."""
    rng = np.random.default_rng(0)
    states = rng.choice([-1.0, 1.0], (2000, 1))
    modes = rng.choice([-8, 8], (2000, 1), p=[0.4, 0.6]) + rng.normal(0, 0.3, (2000, 1))
    actions = np.where(states > 0, modes, rng.uniform(-10, 10, (2000, 1)))
    data = {"observations": states, "actions": actions, "terminals": np.ones(2000)}
    data["rewards"] = np.zeros(2000)
    helpers.train("bc", tmp_path, data, steps=1500, batch_size=64, favour_best=0, history=1)
    observations = np.float32([[-1], [1]])
    expected = rem_tsrl.load_policy(tmp_path).act(observations)
    np.testing.assert_allclose(expected.ravel(), [0, 8], atol=0.7)
    session = onnxruntime.InferenceSession(rem_tsrl.export(tmp_path, tmp_path / "policy.onnx"))
    exported = session.run(None, {"observations": observations})[0]
    np.testing.assert_allclose(exported, expected, atol=1e-4)


def test_the_mixture_does_not_change_how_the_actors_train():
    batch = specs.Batch(np.float32([[0.5], [-1]]), np.float32([[0.8], [-0.3]]), *[None] * 5)

    def train_actors(component_count):
        agent = helpers.create_agent(
            "bc",
            helpers.create_vector_task(1),
            actor_hidden=(4,),
            mixture_components=component_count,
        )
        key = jax.random.key(0)
        return jax.jit(lambda: agent.update(agent.init(key), batch, key, 0)[0].actor.params)()

    plain, with_mixture = train_actors(1), train_actors(4)
    assert with_mixture.keys() == {"params", "mixture"}
    jax.tree.map(np.testing.assert_allclose, plain["params"], with_mixture["params"])


def test_a_soft_actor_critic_refuses_a_mixture():
    agent = helpers.create_agent("sac_n", helpers.create_vector_task(1), mixture_components=2)
    with pytest.raises(errors.InputError, match="mixture_components=1, not 2"):
        agent.init(None)
