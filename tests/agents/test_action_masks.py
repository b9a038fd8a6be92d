import dataclasses

import jax
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import agents, specs
from tests import helpers

TASK = helpers.create_vector_task(1, 3, discrete=True)
MASKS = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0]], bool)


def create_constant_agent(algo, bias, task=TASK, **settings):
    """Returns a linear agent and a state in which its network, and any target, outputs `bias`."""
    agent = helpers.create_agent(algo, task, hidden=(), actor_hidden=(), actors=1, **settings)
    state = jax.eval_shape(agent.init, jax.random.key(0))

    def fill_leaf(path, leaf):
        is_bias = path[-1] == jax.tree_util.DictKey("bias") and "optimizer" not in str(path)
        return np.float32(np.ravel(bias)) if is_bias else np.zeros(leaf.shape, leaf.dtype)

    return agent, jax.tree.map_with_path(fill_leaf, state)


def compute_loss(agent, state, **masks):
    """Returns the loss of a transition that takes action 0, with a reward of 0."""
    observation, zero, one = np.zeros((1, 1), np.float32), np.float32([0]), np.float32([1])
    batch = specs.Batch(observation, np.int32([0]), zero, one, observation, one, one)
    batch = batch._replace(**{name: mask[None] for name, mask in masks.items()})
    update = jax.jit(lambda: agent.update(state, batch, jax.random.key(0), 0)[1]["loss"])
    return float(update())


@pytest.mark.parametrize("algo", ["dqn", "bc"])
def test_the_best_allowed_action_is_taken(algo):
    agent, state = create_constant_agent(algo, [0, 1, 2])
    actions = jax.jit(agents.act_with_mask)(agent, state, np.zeros((3, 1)), MASKS)
    assert actions.tolist() == [2, 1, 0]


def test_an_allowed_action_beats_a_disallowed_one_even_if_it_was_never_logged():
    agent, state = create_constant_agent(
        "dqn", [0, 1, 2], dataclasses.replace(TASK, never_taken=(1,))
    )
    masks = np.array([[0, 1, 0], [1, 1, 0]], bool)
    assert jax.jit(agents.act_with_mask)(agent, state, np.zeros((2, 1)), masks).tolist() == [1, 0]


def test_targets_and_the_penalty_ignore_disallowed_actions():
    agent, state = create_constant_agent("dqn", [0, 1, 8], gamma=0.5, conservatism=1)
    loss = compute_loss(agent, state, action_mask=MASKS[1], next_action_mask=MASKS[1])
    assert loss == pytest.approx(0.5**2 / 2 + np.log(1 + np.e))


def test_c51_bootstraps_from_the_best_allowed_action_even_if_its_value_is_negative():
    probabilities = np.array([[0.7, 0.5, 0.1], [0.2, 0.3, 0.1], [0.1, 0.2, 0.8]])  # Atoms, actions.
    agent, state = create_constant_agent("c51", np.log(probabilities), atoms=3, gamma=1)
    loss = compute_loss(agent, state, next_action_mask=MASKS[1])
    assert loss == pytest.approx(-probabilities[:, 1] @ np.log(probabilities[:, 0]))


def test_cloning_normalizes_over_the_allowed_actions():
    agent, state = create_constant_agent("bc", [0, 0, 8])
    assert compute_loss(agent, state, action_mask=MASKS[1]) == pytest.approx(np.log(2))


def test_a_run_learns_the_values_of_the_allowed_actions(tmp_path):
    """Action 1 pays 4 where it is allowed. The next observation is equal, but disallows it."""
    data = {
        "observations": np.zeros((3, 1)),
        "actions": np.array([1, 0, 0]),
        "rewards": np.array([4.0, 0, 0]),
        "terminals": np.zeros(3),
        "mask": [[1, 1], [1, 0], [1, 0]],
    }
    settings = {"steps": 1500, "gamma": 0.5, "rewards": "raw", "learning_rate": 0.03, "hidden": ()}
    helpers.train("dqn", tmp_path, data, action_mask_key="mask", **settings)
    np.testing.assert_allclose(rem_tsrl.load_policy(tmp_path).q_values([[0]]), [[0, 4]], atol=0.05)
