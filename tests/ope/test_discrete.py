"""The estimators for a discrete action, on problems whose values are known exactly."""

import dataclasses
import functools

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors, ope
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.data.statistics import compute_statistics, iterate_episodes
from rem_tsrl.deployment import verification
from rem_tsrl.deployment.export import _translate_policy
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.model_based.lookup_policy import LookupPolicy
from rem_tsrl.ope import controllers, model_free
from rem_tsrl.ope.discrete.dataset import TrainingRows
from rem_tsrl.storage.options import RunOptions

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
CORRIDOR_LENGTH, TIME_LIMIT, FALL_PROBABILITIES = 6, 30, np.array([0.3, 0.02, 0.0])


@functools.cache
def simulate_corridor(episode_count=400, probabilities=(0.3, 0.4, 0.3)):
    """Actions 0 and 1 advance or fall, and 2 waits. The end of the corridor pays 1."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(episode_count):
        state = 0
        for step in range(TIME_LIMIT):
            action = rng.choice(3, p=probabilities)
            next_state, falls = state + (action < 2), rng.random() < FALL_PROBABILITIES[action]
            is_done = falls or next_state == CORRIDOR_LENGTH
            timeout = step == TIME_LIMIT - 1 and not is_done
            rows.append((state, action, is_done and not falls, next_state, is_done, timeout))
            state = next_state
            if is_done:
                break
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    data = dict(zip(keys, np.array(rows, float).T, strict=True))
    return data | {"actions": data["actions"].astype(int)}


def simulate_bandit(row_count=2000, signal=1.0):
    """Action 1 pays where the first column is positive. The behavior follows the second column."""
    rng = np.random.default_rng(0)
    states = rng.normal(size=(row_count, 2)).astype(np.float32)
    probability = 0.15 + 0.7 / (1 + np.exp(-2 * states[:, 1]))
    actions = (rng.random(row_count) < probability).astype(int)
    rewards = signal * ((actions == (states[:, 0] > 0)) + states[:, 1])
    return {
        "observations": states,
        "actions": actions,
        "rewards": rewards + rng.normal(0, 0.3, row_count),
        "terminals": np.ones(row_count),
        "probability": np.where(actions, probability, 1 - probability),
    }


def fit_evaluator(data, training_rows=TrainingRows.NONE, gamma=0.99, **data_options):
    dataset = rem_tsrl.load_dataset(data, **data_options)
    statistics = compute_statistics(dataset, np.inf)
    return model_free.fit_evaluator(
        dataset, statistics, RunOptions(), gamma=gamma, training_rows=training_rows
    )


def evaluate_function(evaluator, function):
    limits = np.array([[-np.inf], [np.inf]])
    return evaluator.evaluate_policy(
        controllers.load_controller(function, evaluator.data.task, limits)
    )


def create_constant(action):
    return lambda observations: np.full(len(observations), action)


@pytest.mark.parametrize("training_rows", TrainingRows)
@pytest.mark.parametrize(("action", "outcome"), [(0, "worse"), (1, "better"), (2, "worse")])
def test_counts_find_the_value_under_random_terminations(training_rows, action, outcome):
    evaluator = fit_evaluator(simulate_corridor(1000), training_rows)
    assert (evaluator.estimator_names, evaluator.is_sufficient) == (["tabular"], True)
    verdict = evaluate_function(evaluator, create_constant(action))
    success = (action < 2) * (1 - FALL_PROBABILITIES[action]) ** CORRIDOR_LENGTH
    assert verdict.policy.low <= success * 0.99 ** (CORRIDOR_LENGTH - 1) <= verdict.policy.high
    assert verdict.outcome == outcome


def test_intervals_shrink_as_the_data_grows():
    widths = []
    for episode_count in (100, 1600):
        verdict = evaluate_function(
            fit_evaluator(simulate_corridor(episode_count)), create_constant(1)
        )
        widths.append(verdict.difference.high - verdict.difference.low)
    assert widths[1] < widths[0] / 2.5


def test_an_action_that_was_never_logged_in_a_state_leaves_the_data():
    data = simulate_corridor()
    actions = np.where((data["observations"] == 3) & (data["actions"] == 1), 0, data["actions"])
    verdict = evaluate_function(fit_evaluator(data | {"actions": actions}), create_constant(1))
    assert (verdict.outcome, verdict.difference.low) == ("leaves_log", None)
    assert "never logged" in verdict.estimate.objection


def test_counts_are_not_valid_if_the_state_hides_what_the_previous_step_shows():
    actions = np.random.default_rng(0).integers(2, size=4000)
    data = {"observations": np.arange(4000) % 2, "actions": actions, "rewards": np.roll(actions, 1)}
    ends = {"terminals": np.zeros(4000), "timeouts": np.arange(4000) % 50 == 49}
    report = fit_evaluator(data | ends).validate_estimator("tabular")
    assert not report.is_valid
    assert "the previous step explains" in report.reason


def test_a_gain_in_the_discounted_return_alone_is_not_better():
    """The quick action wins 3 times in 4, at once. The other always wins, but late."""
    rng, rows = np.random.default_rng(0), []
    for is_quick in rng.random(800) < 0.5:
        late = [(state, 1, state == 9, state + 1, state == 9) for state in range(10)]
        rows += [(0, 0, rng.random() < 0.75, 0, 1)] if is_quick else late
    keys = "observations", "actions", "rewards", "next_observations", "terminals"
    data = dict(zip(keys, np.array(rows, int).T, strict=True))
    verdict = evaluate_function(fit_evaluator(data, gamma=0.8), create_constant(0))
    assert verdict.difference.low > 0 > verdict.step_difference.high
    assert verdict.outcome == "unknown"


@pytest.mark.parametrize("propensity_key", ["", "probability"])
def test_estimators_of_a_bandit_stand_side_by_side(propensity_key):
    result = rem_tsrl.evaluate(
        policy=lambda observations: (observations[:, 0] > 0).astype(int),
        data=simulate_bandit(),
        propensity_key=propensity_key,
    )
    assert list(result["by_estimator"]) == ["doubly_robust", "importance_sampling", "fitted_q"]
    for entry in result["by_estimator"].values():
        assert 0.3 < entry["low"] < 0.5 < entry["high"] < 0.7
    assert (result["outcome"], result["returns_from"]) == ("better", "episode_start")
    assert not result["estimators"]["tabular"]["is_valid"]
    assert ("logged" in result["estimators"]["doubly_robust"]["reason"]) == bool(propensity_key)


def test_wrong_logged_propensities_are_not_valid():
    data = simulate_bandit()
    evaluator = fit_evaluator(data | {"p": data["probability"] / 2}, propensity_key="p")
    assert evaluator.estimator_names == ["fitted_q"]


@pytest.mark.parametrize("training_rows", TrainingRows)
def test_a_policy_that_memorized_the_rewards_is_better_only_if_nothing_is_held_out(training_rows):
    evaluator = fit_evaluator(simulate_bandit(signal=0.0), training_rows)
    data, steps = evaluator.data, evaluator.data.transitions
    is_known = ~data.is_evaluated | (training_rows != TrainingRows.ALL_BUT_HELD_OUT)
    lucky_actions = is_known * np.where(steps.reward > 0, steps.action, 1 - steps.action)
    table = dict(zip(map(bytes, data.observations[steps.state]), lucky_actions, strict=True))
    verdict = evaluate_function(evaluator, lambda rows: np.array([table[bytes(x)] for x in rows]))
    assert (verdict.outcome == "better") == (training_rows == TrainingRows.NONE)


def test_training_sees_exactly_the_rows_that_are_not_held_out():
    dataset = rem_tsrl.load_dataset(simulate_corridor())
    episodes = list(iterate_episodes(dataset, compute_statistics(dataset, np.inf)))
    evaluator = fit_evaluator(simulate_corridor(), TrainingRows.ALL_BUT_HELD_OUT)
    masked = list(evaluator.mask_held_out(episodes))
    is_usable = np.concatenate([episode.usable for episode in masked])
    np.testing.assert_array_equal(is_usable, ~evaluator.data.is_evaluated)
    assert sum(episode.usable.any() for episode in masked) == 300


def test_one_long_episode_is_cut_into_windows():
    actions = np.random.default_rng(0).integers(2, size=4001)
    data = {"observations": np.roll(actions, 1), "actions": actions, "terminals": 0 * actions}
    evaluator = fit_evaluator(data | {"rewards": data["observations"]}, gamma=0.9)
    assert evaluator.data.windows.horizon == 100
    verdict = evaluate_function(evaluator, create_constant(1))
    assert verdict.step_difference.low < 0.5 < verdict.step_difference.high < 0.56


def test_dynamic_programming_gives_a_policy_for_integer_coded_states():
    evaluator = fit_evaluator(simulate_corridor(), TrainingRows.ALL_BUT_HELD_OUT)
    statistics = compute_statistics(rem_tsrl.load_dataset(simulate_corridor()), np.inf)
    normalizer = Normalizer.fit(statistics, "raw")
    agent = LookupPolicy(task=statistics.task, **evaluator.lookup_settings)
    policy = Policy(agent, evaluator.create_lookup_state(agent, normalizer), normalizer)
    assert policy.act(np.arange(CORRIDOR_LENGTH)).tolist() == [1] * CORRIDOR_LENGTH
    assert evaluator.evaluate_policy(policy).outcome == "better"
    varied = dataclasses.replace(
        policy, state=policy.state._replace(actions=np.tile(np.eye(3, dtype="f"), (2, 1)))
    )
    model = _translate_policy(varied, has_mask=False)
    verification.verify_model(model.SerializeToString(), varied, None)


def test_a_policy_whose_memory_matters_is_not_judged_by_counts():
    class Alternator:
        def start(self, episodes):
            return np.zeros(episodes, int)

        def step(self, observations, memory):
            return 1 + memory % 2, memory + 1

    verdict = evaluate_function(fit_evaluator(simulate_corridor()), Alternator())
    assert (verdict.outcome, verdict.difference.low) == ("unknown", None)
    assert "memory" in verdict.estimate.objection


def test_a_policy_gets_the_logged_action_masks():
    data = simulate_bandit()
    allowed = np.eye(3, dtype=bool)[2 - 2 * (np.arange(2000) % 2)] | [False, True, False]
    actions = np.where(data["actions"], 1, allowed.argmax(axis=1) * 2)
    result = rem_tsrl.evaluate(
        policy=lambda _, action_mask: 2 * action_mask[:, 2],
        data=data | {"actions": actions, "rewards": 1.0 * (actions != 1), "allowed": allowed},
        action_mask_key="allowed",
        estimator="doubly_robust",
    )
    assert (result["outcome"], result["value"]) == ("better", pytest.approx(1, abs=0.01))


def test_images_with_a_discrete_action_are_evaluated():
    data = simulate_bandit(600)
    images = np.random.default_rng(1).integers(60, size=(600, 20, 20, 1), dtype=np.uint8)
    images[data["observations"][:, 0] > 0, :10] += 150
    rewards = 1.0 * (data["actions"] == (data["observations"][:, 0] > 0))
    evaluate = functools.partial(
        rem_tsrl.evaluate, data=data | {"observations": images, "rewards": rewards}
    )
    result = evaluate(policy=lambda images: (images[:, 0, 0, 0] > 100).astype(int))
    assert result["outcome"] == "better"
    assert result["low"] < 1 < result["high"]
    with pytest.raises(errors.NoEstimatorError, match="it has images"):
        evaluate(policy=create_constant(0), estimator="model_based")


def test_a_table_needs_randomized_actions_and_a_constraint_is_checked(tmp_path):
    data = simulate_corridor()
    ends = np.logical_or(data["terminals"], data["timeouts"])
    columns = [np.cumsum(ends) - ends, *map(data.get, ("observations", "actions", "rewards")), ends]
    header = "episode,obs_cell,action,reward,terminal"
    np.savetxt(tmp_path / "a.csv", np.c_[*columns], "%d", ",", header=header, comments="")
    evaluate = functools.partial(
        rem_tsrl.evaluate,
        policy=create_constant(1),
        data=tmp_path / "a.csv",
        action_type="discrete",
    )
    assert evaluate()["outcome"] == "better_if_randomized"
    assert evaluate(randomized="all", keep="action <> 0")["outcome"] == "better"
    result = evaluate(randomized="all", keep="obs_cell < 5")
    assert result["outcome"] == "unknown"
    assert result["broken"]["value"] == pytest.approx(0.16, abs=0.02)


def test_estimators_that_disagree_give_no_verdict():
    evaluator = fit_evaluator(simulate_corridor())
    better, worse = (evaluate_function(evaluator, create_constant(a)).estimate for a in (1, 0))
    decide = functools.partial(ope.decide_outcome, thresholds=evaluator.thresholds)
    assert decide([better, worse]) == "unknown"
    assert decide([worse._replace(is_valid=False, objection="a reason"), better]) == "better"
    vague = better._replace(bias=0.1, estimator="vague")
    assert ope.create_verdict([vague, better], evaluator.thresholds).estimate.estimator == "tabular"


def test_nothing_is_read_for_a_continuous_action():
    dataset = rem_tsrl.load_dataset(simulate_bandit() | {"actions": np.linspace(0, 1, 2000)})
    statistics = dataclasses.replace(compute_statistics(dataset, np.inf), episodes=[None])
    evaluator = model_free.fit_evaluator(dataset, statistics, RunOptions())
    assert not any([evaluator.is_valid, evaluator.is_sufficient, evaluator.lookup_settings])
    assert evaluator.reason == "it needs one discrete action"
