import numpy as np
import pytest

from rem_tsrl import ope
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.selection import candidates, ranking, skip_rules
from tests.dynamics import support
from tests.ope.test_decision import THRESHOLDS, create_estimate


@pytest.fixture(scope="module")
def dataset():
    return support.analyze_data(support.simulate_lag(rows=600))


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ({"far": (80, 1)}, "clone far"),
        ({"far": (60, 1)}, "clone far further near"),
        ({"far": (20, 1)}, "clone far further near critic best_episodes"),
        ({"far": (80, 25)}, "clone far further"),
        ({"far": (80, 55), "further": (78, 1)}, "clone far further"),
        ({}, "clone far further near critic best_episodes"),
        (
            {"clone": (-10, 1), "best_episodes": (-10, 1)},
            "clone far further near critic best_episodes large_clone",
        ),
    ],
)
def test_auto_skips_candidates_that_earlier_verdicts_make_unnecessary(dataset, gains, expected):
    """The behavior policy's value is 100, and no policy's exceeds 200."""
    records = candidates.list_auto_candidates(candidates.Auto(task=dataset.task), dataset)
    records = [record for record in records if record.algo != "linear_controller"]
    progress = skip_rules.SearchProgress(records, verdicts := {}, max_return=200)
    for index, record in enumerate(records):
        if not progress.should_skip(record):
            estimate = create_estimate(*gains.get(record.name, (0, 1)))
            verdicts[index] = ope.create_verdict([estimate], THRESHOLDS)
    assert [records[index].name for index in verdicts] == expected.split()


@pytest.mark.parametrize(("linear_gain", "expected"), [(59, "linear"), (50, "far")])
def test_a_linear_controller_wins_a_near_tie(dataset, linear_gain, expected):
    records = candidates.list_auto_candidates(candidates.Auto(task=dataset.task), dataset)
    gains = {"linear": linear_gain, "far": 60}
    verdicts = {
        index: ope.create_verdict([create_estimate(gains.get(record.name, 0))], THRESHOLDS)
        for index, record in enumerate(records)
    }
    assert records[ranking.find_best_gain(records, verdicts, 0)].name == expected


def test_a_tiny_dataset_gets_fewer_updates(dataset):
    auto = candidates.Auto(task=dataset.task)
    tiny, full, larger = (
        auto.resolve_settings("bc", count, {})["steps"] for count in (500, 4000, 40_000)
    )
    assert 2 * tiny < full == larger


class LastActionAgent(support.LinearAgent):
    def act(self, state, observations):
        return state[0] * observations[:, 2:3]


@pytest.mark.parametrize(("persistence", "expected"), [(0.7, 1), (0.99, 0)])
def test_an_unvalidated_history_clone_must_be_far_more_accurate(persistence, expected):
    actions = [0.0]

    def compute_action(_, rng):
        actions.append(persistence * actions[-1] + rng.normal(0, 0.1))
        return actions[-1]

    dataset = support.analyze_data(support.simulate_lag(compute_action, rows=600))
    agent = LastActionAgent(dataset.task.replace_history(2))
    copying_clone = Policy(agent, np.float32([persistence]), dataset.normalizer)
    clones = {0: copying_clone, 1: support.create_policy(dataset, 0, 0)}
    assert ranking.choose_unvalidated_clone(clones, dataset) == expected
