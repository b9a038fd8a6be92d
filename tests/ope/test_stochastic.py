"""The stochastic network model, where states do not repeat."""

import dataclasses

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.data.statistics import compute_statistics
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.model_based.lookup_policy import LookupPolicy, LookupState
from rem_tsrl.ope.discrete.reward_model import RewardModel
from tests.ope import test_discrete

TIME_LIMIT = 40


def simulate_walk(choose_actions, episode_count):
    """Action 1 walks to the goal at 1. Action 0 runs, but may fall, and action 2 waits."""
    rng, steps = np.random.default_rng(0), []
    episodes, positions = np.arange(episode_count), rng.uniform(0, 0.1, episode_count)
    for step in range(TIME_LIMIT):
        actions = choose_actions(rng, len(episodes))
        following = (
            positions + np.array([0.15, 0.1, 0])[actions] + rng.normal(0, 0.01, len(actions))
        )
        falls = (actions == 0) & (rng.random(len(actions)) < 0.2)
        rewards, terminal = (following > 1) & ~falls, (following > 1) | falls
        timeout = ~terminal & (step == TIME_LIMIT - 1)
        steps.append((episodes, positions, actions, 1.0 * rewards, following, terminal, timeout))
        episodes, positions = episodes[~terminal], following[~terminal]
    episodes, *columns = map(np.concatenate, zip(*steps, strict=True))
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return {k: v[np.argsort(episodes, kind="stable")] for k, v in zip(keys, columns, strict=True)}


@pytest.mark.long
@pytest.mark.usefixtures("xla_optimizations")
def test_the_model_finds_values_under_random_terminations():
    data = simulate_walk(lambda rng, count: rng.integers(3, size=count), 1000)
    evaluator = test_discrete.fit_evaluator(data, gamma=1.0)
    assert "stochastic_model" in evaluator.estimator_names, evaluator.reason
    assert evaluator.is_sufficient
    evaluator = dataclasses.replace(evaluator, names=["stochastic_model"])
    # A walker that waits drifts below 0, where the dataset has few states.
    for action, outcome in [(0, "worse"), (1, "better"), (2, "unknown")]:
        value = simulate_walk(lambda _, count, a=action: np.full(count, a), 4000)["rewards"].sum()
        result = test_discrete.evaluate_function(evaluator, test_discrete.create_constant(action))
        assert result.policy.low < value / 4000 < result.policy.high
        assert result.outcome == outcome
    statistics = compute_statistics(rem_tsrl.load_dataset(data), np.inf)
    state = LookupState(np.zeros((1, 1), "f"), np.float32([[0, 1, 0]]), np.ones(1, "f"))
    walker = Policy(LookupPolicy(task=statistics.task), state, Normalizer.fit(statistics, "raw"))
    assert evaluator.evaluate_policy(walker).outcome == "better"


@pytest.mark.parametrize(("final_rewards", "expected"), [((-100, 100), True), ((0, 0), False)])
def test_only_terminal_rewards_that_vary_rule_out_additive_residuals(final_rewards, expected):
    data = simulate_walk(lambda rng, count: rng.integers(3, size=count), 100)
    rewards = np.where(data["terminals"], np.take(final_rewards, data["rewards"] > 0), -1.0)
    evaluator = test_discrete.fit_evaluator(data | {"rewards": rewards})
    assert evaluator.data.has_outcome_rewards == expected


def test_no_network_is_trained_for_one_step_episodes():
    with pytest.raises(errors.NoEstimatorError, match="transitions continue an episode"):
        rem_tsrl.evaluate(
            policy=test_discrete.create_constant(0),
            data=test_discrete.simulate_bandit(),
            estimator="stochastic_model",
        )


def test_a_shaped_reward_adds_up_to_its_fuel_cost_at_rest():
    rng = np.random.default_rng(0)
    states = np.float32(rng.normal(0, 0.1, (4001, 2)).cumsum(axis=0) % 2)
    actions = np.eye(2, dtype=np.float32)[rng.integers(2, size=4000)]
    rewards = -10 * np.diff(np.linalg.norm(states, axis=1)) - 0.3 * actions[:, 1]
    model = RewardModel((states[:-1], states[1:], actions, rewards), np.arange(4000) >= 3000, 0)
    at_rest = model.predict(states[:100], states[:100], actions[:100])
    np.testing.assert_allclose(at_rest, -0.3 * actions[:100, 1], atol=0.01)
