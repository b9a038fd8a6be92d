"""The research API of a trained policy: its Q-values and its dynamics model."""

import numpy as np
import pandas as pd
import pytest

import rem_tsrl
from rem_tsrl import errors
from tests import helpers

RNG = np.random.default_rng(0)
LEVELS, VALVES = RNG.uniform(900, 1100, 1000), RNG.uniform(0, 100, 1000)
OBSERVATIONS = np.column_stack([np.full(1000, 480), LEVELS])  # The first column is constant.
NEXT_OBSERVATIONS = np.column_stack([np.full(1000, 480), LEVELS + (VALVES - 50) / 2])


@pytest.fixture(scope="module")
def tsrl_policy(tmp_path_factory):
    """Returns a policy for a tank whose valve moves the level and earns 10 for each unit."""
    arrays = {"observations": OBSERVATIONS, "next_observations": NEXT_OBSERVATIONS}
    arrays |= {"actions": VALVES, "rewards": 10 * VALVES, "terminals": np.ones(1000)}
    settings = {"steps": 600, "batch_size": 64, "gamma": 0, "critic_hidden": (32,)}
    settings |= {"tdm_steps": 1500, "tdm_batch_size": 64, "tdm_learning_rate": 0.02}
    workdir = tmp_path_factory.mktemp("run")
    helpers.train("tsrl", workdir, arrays, critic_learning_rate=0.005, **settings)
    return rem_tsrl.load_policy(workdir)


def test_continuous_q_values_are_in_reward_units(tsrl_policy):
    values = tsrl_policy.q_values(OBSERVATIONS, actions=VALVES)
    assert values.shape == (1000,)
    assert np.abs(values - 10 * VALVES).mean() < 40
    assert 0 < tsrl_policy.uncertainty(OBSERVATIONS, actions=VALVES).mean() < 40
    expected = tsrl_policy.q_values(OBSERVATIONS, actions=tsrl_policy.act(OBSERVATIONS))
    np.testing.assert_array_equal(tsrl_policy.q_values(OBSERVATIONS), expected)


def test_the_tdm_predicts_and_reconstructs_in_the_datasets_units(tsrl_policy):
    tdm = tsrl_policy.tdm
    predictions = tdm.predict_next_observation(OBSERVATIONS, VALVES)
    assert np.abs(predictions - NEXT_OBSERVATIONS).mean() < 1  # "No change" scores 6.
    observations, actions = tdm.decode(*tdm.encode(OBSERVATIONS, VALVES))
    assert np.abs(observations - OBSERVATIONS).mean() < 2
    assert np.abs(actions[:, 0] - VALVES).mean() < 2


def test_t_symmetry_composes_the_forward_and_reverse_dynamics(tsrl_policy):
    tdm = tsrl_policy.tdm
    z_s, z_a = tdm.encode(OBSERVATIONS, VALVES)
    change = tdm.forward(z_s, z_a)
    expected = np.square(change + tdm.reverse(z_s + change, z_a)).sum(axis=1)
    for compute_scores in (tdm.compute_t_symmetry, tsrl_policy.ood_score):
        np.testing.assert_allclose(compute_scores(OBSERVATIONS, VALVES), expected, 1e-2, 1e-7)
    with pytest.raises(errors.InputError, match=r"shapes \(batch, 2\) and \(batch, 1\)"):
        tdm.forward(z_a, z_s)


@pytest.mark.long
def test_the_tdm_takes_a_table_with_categories_and_a_history(tmp_path):
    table = pd.DataFrame({"obs_mode": ["day", "night"] * 25, "obs_level": LEVELS[:50]})
    helpers.train("tsrl", tmp_path, table.assign(action=VALVES[:50], reward=0), history=3)
    policy = rem_tsrl.load_policy(tmp_path)
    _, memory = policy.step(table, policy.start(50))
    predictions = policy.tdm.predict_next_observation(table, VALVES[:50], memory)
    assert set(predictions[:, 0]) <= {0, 1}
    np.testing.assert_allclose(predictions[:, 1], LEVELS[:50], rtol=0.3)


def test_discrete_q_values_select_the_given_actions(tmp_path):
    helpers.train("rem", tmp_path)
    policy, observations = rem_tsrl.load_policy(tmp_path), RNG.normal(size=(3, 4))
    expected = policy.q_values(observations, policy.start(3))[[0, 1, 2], [1, 0, 1]]
    np.testing.assert_array_equal(policy.q_values(observations, actions=[1, 0, 1]), expected)
    with pytest.raises(errors.InputError, match="dynamics model, and REM has none"):
        _ = policy.tdm
