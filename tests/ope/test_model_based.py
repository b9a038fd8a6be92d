import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import rem_tsrl
from rem_tsrl import cli, errors
from rem_tsrl.ope import decision, returns, tails
from tests import helpers
from tests.dynamics import support

GAMMA = 0.9
pytestmark = pytest.mark.usefixtures("module_xla_optimizations")


def create_evaluator(data, gamma=GAMMA, steps=300, agent_class=support.LinearAgent):
    """Returns a function from a linear policy's gain and offset to its verdict."""
    dataset = support.analyze_data(data, randomized="all")
    estimator = support.fit_estimator(dataset, gamma=gamma, steps=steps)
    return lambda gain, offset: support.evaluate_policy(
        estimator, dataset, support.create_policy(dataset, gain, offset, agent_class)
    )


def test_values_match_the_exact_ones_and_give_each_outcome():
    arrays = support.simulate_lag(length=30)
    evaluate, start = create_evaluator(arrays, steps=0), arrays["rewards"].mean() - 5
    for target, outcome in [(0.3, "better"), (0.0, "same"), (-0.3, "worse")]:
        verdict = evaluate(0, target)
        expected = (5 + target) / (1 - GAMMA) + (start - target) / (1 - 0.9 * GAMMA)
        assert verdict.outcome == outcome
        assert verdict.policy.low < expected < verdict.policy.high
        assert verdict.policy.value == pytest.approx(expected, abs=0.15)
    verdict = evaluate(0, 1.0)  # It is truly the best, but the dataset has never been there.
    assert (verdict.outcome, verdict.policy.low, verdict.difference.value) == (
        "leaves_log",
        None,
        0,
    )


def test_a_gain_from_staying_where_the_dataset_only_passed_through_is_not_validated():
    """Episodes start at a level of 1, which pays a little more. Staying there was never tried."""
    rng = np.random.default_rng(0)
    actions, levels = rng.uniform(-1, 1, (30, 200)), [np.ones(30)]
    for action in actions.T:
        levels.append(levels[-1] + 0.1 * (action - levels[-1]))
    level = np.transpose(levels[:-1]).ravel()
    arrays = {"observations": level, "actions": actions.ravel(), "terminals": 0 * level}
    arrays |= {"rewards": level + rng.normal(0, 1, 6000), "timeouts": np.arange(6000) % 200 == 199}
    evaluate = create_evaluator(arrays, 0.99)
    assert evaluate(0, 0.15).outcome == "better"
    verdict = evaluate(0, 0.95)
    assert (verdict.estimate.diagnostics.out_of_range_fraction, verdict.outcome) == (0, "unknown")
    assert verdict.difference.low < 0 < 50 < verdict.difference.value


def test_tail_occupancy_is_the_fraction_of_steps_in_a_tail_beyond_the_allowance():
    logged = np.column_stack([np.linspace(0, 100, 1001), np.arange(1001) % 2])

    def measure_occupancy(states, weights, column_count=2):
        boundaries = tails.find_tail_boundaries(logged[:, :column_count])
        return tails.measure_tail_occupancy(boundaries, np.array(states), np.array(weights), 20)

    assert measure_occupancy(logged, np.ones(1001)) == 0
    assert measure_occupancy([[90, 1], [10, 1]], [1, 1]) == 0
    assert measure_occupancy([[99.3, 0], [99.3, 1]], [1, 1]) == pytest.approx(0.8)
    assert measure_occupancy([[-1, 0], [50, 1]], [3, 1]) == pytest.approx(0.7)
    assert measure_occupancy(logged[:, :0], np.ones(1001), 0) == 0


class LatchingAgent(support.LinearAgent):
    def act(self, state, observations):
        return jnp.where(observations[:, :1] > 2, 1.0, 0.0)


def test_a_policy_that_diverges_from_a_few_states_gets_no_lower_bound():
    verdict = create_evaluator(support.simulate_lag(), agent_class=LatchingAgent)(0, 0)
    assert 0 < verdict.estimate.diagnostics.out_of_range_fraction < 0.05
    assert (verdict.outcome, verdict.difference.low) == ("leaves_log", None)


def test_a_policy_that_violates_a_constraint_more_often_than_the_dataset_is_not_better():
    arrays = support.simulate_lag()
    frame = pd.DataFrame({"level": arrays["observations"], "action": arrays["actions"]})
    evaluate = create_evaluator(rem_tsrl.load_dataset(frame, reward='"level"', keep='"level" < 72'))
    within, beyond = evaluate(0, 0.12), evaluate(0, 0.3)
    assert (within.outcome, beyond.outcome) == ("better", "unknown")
    assert within.violation_rate.value < 0.02 < 0.8 < beyond.violation_rate.value
    assert beyond.difference.low > within.difference.low


def test_a_behavior_policy_without_excitation_validates_no_other_policy():
    verdict = create_evaluator(support.simulate_lag(lambda level, _: -3 * level))(0, 0.2)
    assert (verdict.outcome, verdict.difference.low) == ("leaves_log", None)


def test_nothing_is_earned_after_a_termination():
    arrays = helpers.create_arrays(rows=1000) | {
        "terminals": np.ones(1000),
        "timeouts": np.zeros(1000),
    }
    verdict = create_evaluator(arrays | {"rewards": 3 + arrays["actions"][:, 0]}, 0.99)(0, 0.5)
    assert (verdict.policy.value, verdict.behavior.value) == pytest.approx((4, 3), abs=0.15)


class ConstantAgent(support.LinearAgent):
    def act(self, state, observations):
        return jnp.full(len(observations), state[1], int)


def test_a_time_limit_that_is_marked_as_terminal_ends_rollouts_where_it_ended_episodes():
    """Observations are noise, and action 6 pays 1. A state has 10.5 steps left on average."""
    rng = np.random.default_rng(0)
    actions = rng.choice([5, 6, 9], 2000)
    arrays = {"observations": rng.normal(size=2000), "actions": actions, "rewards": actions == 6}
    arrays["terminals"] = np.arange(2000) % 20 == 19
    verdict = create_evaluator(arrays, 0.9999, agent_class=ConstantAgent)(0, 6)
    assert verdict.outcome == "better"
    assert verdict.policy.value == pytest.approx(10.5, abs=0.5)


def test_a_censored_rollout_passes_its_weight_to_those_still_running():
    survival = np.array([[1, 1, 1, 1], [0, 1, 1, 1]], bool)
    is_uncensored = np.array([[1, 1, 1, 1], [1, 0, 1, 1]], bool)
    weights = returns.redistribute_weights(np.ones((1, 4)), survival, is_uncensored)
    np.testing.assert_allclose(weights[0], [[1 / 4] * 4, [1 / 4, 0, 3 / 8, 3 / 8]])


def create_valve_table(seed=0):
    """The state is the last action, and pays 1000 times itself. The valve opens half the time."""
    is_open = np.random.default_rng(seed).integers(2, size=3000)
    level, action = np.append(0, is_open[:-1]), np.where(is_open, "open", "shut")
    return pd.DataFrame(
        {"obs_level": level, "obs_other": 7, "action": action, "reward": 1000 * level}
    )


@pytest.mark.long
def test_the_command_reads_columns_by_name_and_feeds_the_report(tmp_path, capsys):
    settings = {"steps": 1500, "gamma": 0.5, "learning_rate": 0.01, "conservatism": 0, "history": 2}
    helpers.train("rem", tmp_path / "run", create_valve_table(), model_steps=600, **settings)
    other = create_valve_table(seed=1)
    other[other.columns[::-1]].to_csv(tmp_path / "data.csv", index=False)
    command = [
        "evaluate",
        f"--workdir={tmp_path}/run",
        f"--data={tmp_path}/data.csv",
        "--gamma=0.9",
    ]
    command.append("--randomized=action")
    cli.main([*command, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["low"] <= result["value"] == pytest.approx(9500, rel=0.01)
    assert (result["outcome"], 0 <= result["outside_data"] < 0.2) == ("better", True)
    assert result["thresholds"]["gain_margin"] == 0.15
    cli.main(command)
    assert capsys.readouterr().out.endswith(f"\n{decision.DESCRIPTIONS['better']}\n")
    page = rem_tsrl.report(tmp_path / "run", out=tmp_path / "report.html")
    assert decision.DESCRIPTIONS["better"] in page
    with pytest.raises(errors.InputError, match="lacks.*obs_other"):
        rem_tsrl.evaluate(tmp_path / "run", data=other.drop(columns="obs_other"))
    with pytest.raises(errors.InputError, match="fewer than 200 transitions"):
        rem_tsrl.evaluate(tmp_path / "run", data=other[:50])
