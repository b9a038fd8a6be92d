import dataclasses
import types

import numpy as np
import onnxruntime
import pytest

import rem_tsrl
from rem_tsrl import dynamics
from rem_tsrl.reporting.statistics import Estimate
from rem_tsrl.selection import candidates, staged_search
from rem_tsrl.storage.workdir import Workdir
from tests import helpers

MODEL = "tests.dynamics.support:NarrowDeepEnsemble"


def simulate_point(act, episodes, seed=0, gain=0.3):
    """A point on a line, which pays for its distance from zero, in episodes of 20 steps."""
    rng, steps = np.random.default_rng(seed), []
    position = rng.uniform(-2, 2, (episodes, 1))
    for _ in range(20):
        action = np.clip(act(position, rng), -1, 1)
        steps.append((position, action, -(position**2), position := position + gain * action))
    names = "observations", "actions", "rewards", "next_observations"
    arrays = dict(zip(names, np.transpose(steps, (1, 2, 0, 3)).reshape(4, -1, 1), strict=True))
    return arrays | {
        "timeouts": np.arange(20 * episodes) % 20 == 19,
        "terminals": np.zeros(20 * episodes),
    }


def act_sluggishly(position, rng):
    return rng.normal(-0.1 * position, 0.4)


ARRAYS = simulate_point(act_sluggishly, 300)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    path = tmp_path_factory.mktemp("staged")
    narrow = {"actor_hidden": (32,), "critic_hidden": (64, 64), "batch_size": 64}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staged_search, "_ALPHAS", staged_search._ALPHAS[:1])
        patch.setattr(staged_search, "STAGE_SETTINGS", staged_search.STAGE_SETTINGS | narrow)
        patch.setattr(
            candidates,
            "_get_large_clone_settings",
            lambda _: narrow | {"actors": 1, "favour_best": 0},
        )
        patch.setattr(dynamics.DeepEnsemble, "choose_step_count", lambda _: 1000)
        rem_tsrl.train(
            "auto", ARRAYS, path, steps=1000, model_steps=200, dynamics_models=MODEL, progress=False
        )
    return path


def test_auto_runs_the_staged_search_in_a_deep_ensemble(workdir):
    (rows,), policy = Workdir(workdir).read_run_summary().candidates, rem_tsrl.load_policy(workdir)
    outcomes = {row["name"]: row["outcome"] for row in rows}
    assert [*outcomes][:-1] == ["alpha_5", "penalised"]
    assert [*outcomes][-1].endswith("_longer")
    assert outcomes["alpha_5"] == "better"
    rewards = simulate_point(lambda position, _: policy.act(position), 300)["rewards"]
    assert rewards.sum() / ARRAYS["rewards"].sum() < 0.3

    rem_tsrl.export(workdir, workdir / "policy.onnx")
    session, positions = (
        onnxruntime.InferenceSession(workdir / "policy.onnx"),
        np.float32([[0.1], [-1]]),
    )
    exported = session.run(None, {"observations": positions, "memory": policy.start(2)})[0]
    np.testing.assert_allclose(exported, policy.act(positions), atol=1e-4)


@pytest.mark.long
def test_a_later_dataset_is_evaluated_in_a_deep_ensemble_too(workdir):
    same, changed = (
        rem_tsrl.evaluate(
            workdir, data=simulate_point(act_sluggishly, 300, 1, gain), dynamics_models=MODEL
        )
        for gain in (0.3, -0.1)
    )
    assert (same["outcome"], same["drifted"]) == ("better", [])
    assert changed["outcome"] != "better"
    assert changed["drifted"]


def list_stages(algo, transition_count, **settings):
    task = helpers.create_vector_task(2)
    agent = (
        candidates.Auto(task=task)
        if algo == "auto"
        else helpers.create_agent(algo, task, **settings)
    )
    return staged_search.list_stages(algo, agent, settings, transition_count)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([1, 3, 2, 2, 0, 0], "5 10 20 40 penalised 10_longer"),
        ([1, 2, 1, 3, 4, 5, 9], "5 10 20 40 80 320 penalised penalised_longer"),
        ([1, None, None], "5 10 20 penalised 5_longer"),
    ],
)
def test_the_search_stops_once_it_stops_improving_and_only_the_leader_continues(gains, expected):
    stages, verdicts = list_stages("auto", 10**6), {}
    for index in range(len(stages)):
        if staged_search.should_train(index, stages, verdicts):
            gain = [*gains, *[0] * len(stages)][index]  # Without a lower bound, no gain counts.
            verdicts[index] = types.SimpleNamespace(
                difference=Estimate(gain or 0, gain, 99),
                raw_difference=99 if gain is None else gain,
            )
    assert [stages[index].name.removeprefix("alpha_") for index in verdicts] == expected.split()


def test_budgets_grow_with_the_dataset_and_never_override_the_user():
    small, large = (list_stages("td3_bc", size)[0].settings["steps"] for size in (10**5, 10**6))
    assert large > 3 * small
    clones = [
        helpers.create_agent("bc", helpers.create_vector_task(2), "default", 10**n)
        for n in (4, 5, 6)
    ]
    assert clones[0] == clones[1] == dataclasses.replace(clones[2], steps=6000, schedule_steps=6000)
    assert clones[2].steps > 3 * 6000
    for stage in list_stages("td3_bc", 10**6, steps=7, tau=0.5):
        assert not stage.settings.keys() & {"steps", "schedule_steps", "tau"}
    assert list_stages("iql", 10**6) == []
