import dataclasses
import functools
import signal

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import rem_tsrl
from experiments import plants
from experiments.plants import process
from rem_tsrl import dynamics, errors, model_based, ope
from rem_tsrl.deployment import loading
from rem_tsrl.selection import ranking
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.workdir import Workdir
from tests import helpers
from tests.dynamics import support

SHORT_ROLLOUTS = "tests.dynamics.support:ShortRolloutEnsemble"
QUICK = {"steps": 4, "model_steps": 5, "progress": False, "dynamics_models": SHORT_ROLLOUTS}


@pytest.fixture
def small_rollout_batches(monkeypatch):
    monkeypatch.setattr(ope.model_based, "_START_COUNT", 32)
    for policy_class, horizon in [
        (model_based.TrustRegionPolicy, 4),
        (model_based.SetPointPolicy, 8),
    ]:
        preset = policy_class.get_preset("default", None, 0) | {"horizon": horizon}
        monkeypatch.setattr(policy_class, "get_preset", lambda *_, preset=preset: preset)


def train_by_command(directory, arrays, *flags):
    np.savez(data := directory / "data.npz", **arrays)
    result = helpers.run_cli(
        "train", f"--data={data}", f"--workdir={directory}/run", *flags, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return Workdir(directory / "run").read_run_summary(), rem_tsrl.load_policy(directory / "run")


def test_auto_as_it_ships_beats_a_good_controller_and_says_why(tmp_path, default_xla_flags):
    plant = process.Thermostat()
    summary, policy = train_by_command(tmp_path, plants.record_dataset(plant))
    logged, learned = (
        plants.run_episodes(plant, 200, 1, actor).rewards.sum() for actor in (None, policy)
    )
    assert learned / logged < 0.6
    assert [row["name"] for row in summary.candidates[0]] == ["clone", "linear", "far"]
    assert summary.chosen == ["linear"]  # It is as good as the network.
    assert "in models that it was not trained on" in summary.reasons[0]
    assert summary.thresholds == dataclasses.asdict(ope.SafetyThresholds())
    np.testing.assert_array_equal(policy.act([[21, 0]]), policy.act([[21, 99]]))  # It is noise.


@pytest.mark.parametrize("algo", ["tsrl", "td3_bc", "iql", "rem"])
def test_each_default_as_it_ships_follows_validated_critics(tmp_path, default_xla_flags, algo):
    arrays, expected = helpers.create_bandit_arrays(), [20, 80]
    if algo == "rem":
        arrays["actions"], expected = (arrays["actions"] // 20).astype(int), [0.5, 3.5]
    summary, policy = train_by_command(tmp_path, arrays, f"--algo={algo}")
    assert summary.chosen in (["bold"], ["mild"])
    actions = policy.act([[-1], [1]]).ravel()
    np.testing.assert_allclose(
        actions, expected, atol=expected[1] / 5.5
    )  # Half of a clone's error.


def test_no_default_deviates_from_a_behavior_policy_without_excitation(
    tmp_path, small_rollout_batches
):
    arrays = helpers.create_bandit_arrays()
    arrays |= {"actions": 50 + 10 * arrays["observations"], "rewards": arrays["observations"]}
    settings = QUICK | {
        "steps": 300,
        "model_steps": 100,
        "batch_size": 32,
        "alpha": None,
        "favour_best": None,
    }
    train_td3_bc = functools.partial(
        helpers.train, "td3_bc", tmp_path / "td3_bc", arrays, **settings
    )
    summary = train_td3_bc()
    assert summary["chosen"] == ["conservative"]
    assert "nothing that is fit to deploy" in summary["reasons"][0]
    assert summary["settings"][0]["alpha"] == rem_tsrl.load_policy(tmp_path / "td3_bc").agent.alpha
    helpers.train("bc", tmp_path / "bc", arrays, **settings)
    actions = [rem_tsrl.load_policy(tmp_path / name).act([[-1], [1]]) for name in ("td3_bc", "bc")]
    np.testing.assert_allclose(*actions, atol=0.2)  # 1% of the actions' range.

    assert train_td3_bc(steps=310)["steps"] == 310
    with pytest.raises(errors.InputError, match="holds a different run"):
        train_td3_bc(steps=310, alpha=2.5)
    assert "chosen" not in helpers.train("td3_bc", tmp_path / "fixed", arrays, alpha=2.5)


@pytest.mark.long
def test_a_noiseless_loop_gets_the_cheapest_set_point_that_satisfies_the_constraint(
    tmp_path, monkeypatch, small_rollout_batches
):
    monkeypatch.setattr(support.ShortRolloutEnsemble, "rollout_length", 60)
    rng, levels, actions = np.random.default_rng(0), [50.0], []
    for target in (targets := np.repeat(rng.uniform(42, 58, 60), 30)):
        actions.append(50 + 2 * (target - levels[-1]))
        levels.append(levels[-1] + 0.2 * (actions[-1] - levels[-1]) + rng.normal(0, 0.02))
    table = pd.DataFrame({"level": levels[:-1], "target": targets, "action": actions})
    settings = QUICK | {
        "reward": "-action",
        "keep": "level > 47",
        "endogenous": "level",
        "steps": 100,
    }
    assert rem_tsrl.train(data=table, workdir=tmp_path, **settings)["chosen"] == ["set_points"]
    policy = rem_tsrl.load_policy(tmp_path)
    assert (
        45.5 < (set_point := policy.set_points["target"]) < 48
    )  # At 45.5 the level settles at 47.
    actions, _ = policy.step(np.array([[49.0, 46], [49, 56]]), policy.start(2))
    np.testing.assert_allclose(actions.ravel(), 50 + 2 * (set_point - 49), atol=0.2)

    monkeypatch.setattr(ranking, "is_deployable", lambda _: False)  # As a stricter release might.
    (tmp_path / "summary.json").unlink()
    assert rem_tsrl.train(data=table, workdir=tmp_path, **settings)["chosen"] != ["set_points"]
    assert not rem_tsrl.load_policy(tmp_path).set_points


def create_mixed_arrays():
    """A pump that acts one step late, beside a valve."""
    rng = np.random.default_rng(0)
    pump, valve = rng.random(600) < 0.5, rng.uniform(-1, 1, 600)
    level = np.roll(pump, 2) + np.roll(valve, 1)
    arrays = {"observations": level, "actions": {"pump": pump, "valve": valve}, "rewards": level}
    return arrays | {"terminals": np.zeros(600)}


@pytest.mark.long
def test_auto_resumes_exactly_from_any_stage_and_exports_its_memory(
    tmp_path, small_rollout_batches
):
    settings = QUICK | {"data": create_mixed_arrays(), "seeds": (0, 1), "log_every": 3}
    summary = rem_tsrl.train(workdir=tmp_path / "uninterrupted", **settings)
    workdir, phases = (
        tmp_path / "interrupted",
        ["models/behavior", "far/policy", "critic/policy"],
    )

    def interrupt_phase(row):
        if phases[:1] == [row["phase"]]:
            phases.pop(0)
            signal.raise_signal(signal.SIGTERM)

    for phase in list(phases):
        with pytest.raises(errors.StoppedError, match=phase):
            rem_tsrl.train(workdir=workdir, callback=interrupt_phase, **settings)
    with pytest.raises(errors.InputError, match="has not (chosen|selected)"):
        rem_tsrl.load_policy(workdir)
    assert rem_tsrl.train(workdir=workdir, **settings) == summary
    (workdir / "summary.json").unlink()
    assert rem_tsrl.train(workdir=workdir, **settings) == summary
    helpers.assert_same_run(workdir, tmp_path / "uninterrupted")

    names = [candidate.name for candidate in Workdir(workdir).read_run_config().candidates]
    arrays = helpers.load_checkpoint(workdir) | {"chosen": np.array([names.index("far")] * 2)}
    checkpoints.save_checkpoint(Workdir(workdir), 999, arrays)
    policy = loading.load_policy(workdir)
    session = onnxruntime.InferenceSession(rem_tsrl.export(workdir, tmp_path / "policy.onnx"))
    assert policy.task.history == 2
    memory = policy.start(3)
    for levels in np.float32(create_mixed_arrays()["observations"][:12].reshape(4, 3, 1)):
        exported, *_ = session.run(None, {"observations": levels, "memory": memory})
        actions, memory = policy.step(levels, memory)
        np.testing.assert_allclose(exported.T, [actions["pump"], actions["valve"]], atol=1e-5)


@pytest.mark.long
def test_auto_trains_in_a_users_model_after_rejecting_a_bad_one(
    tmp_path, monkeypatch, small_rollout_batches
):
    monkeypatch.setitem(dynamics.MODELS, "reversed", support.ReversedModel)
    arrays = support.simulate_lag()
    arrays["rewards"] = -np.square(arrays["rewards"] - 5.2)
    table = pd.DataFrame({"level": arrays["observations"], "action": arrays["actions"]})
    settings = {
        "steps": 100,
        "model_steps": 300,
        "dynamics_models": "reversed,linear_model:LinearModel",
    }
    dataset = rem_tsrl.load_dataset(table, reward="-POWER(level - 70, 2)")
    monkeypatch.setattr("rem_tsrl.workflows.evaluate.evaluate_on_dataset", lambda *_, **__: None)
    for randomized, outcome in [(None, "better_if_randomized"), ("action", "better")]:
        summary = rem_tsrl.train(
            data=dataset, workdir=tmp_path, progress=False, randomized=randomized, **settings
        )
        assert {row["name"]: row["outcome"] for row in summary["candidates"][0]}["far"] == outcome
        if not randomized:
            with pytest.raises(errors.UnverifiedPolicyError, match="--randomized"):
                rem_tsrl.export(tmp_path, tmp_path / "policy.onnx")
    below, above = rem_tsrl.load_policy(tmp_path).act([[50], [90]]).ravel()
    assert below > 0.2 > above  # The level settles at 70 with an action of 0.2.


def test_without_a_validated_model_auto_clones_the_best_episodes(tmp_path, small_rollout_batches):
    arrays = support.simulate_chaos()
    quality = np.repeat(np.arange(30) % 2, 100)
    arrays |= {
        "rewards": arrays["actions"][:, 0] + quality,
        "actions": arrays["actions"] + quality[:, None],
    }
    summary = rem_tsrl.train(data=arrays, workdir=tmp_path, **QUICK)
    assert summary["chosen"] == ["large_clone"]
    assert "no model of this dataset was validated (residual_ensemble: " in summary["reasons"][0]
    assert rem_tsrl.load_policy(tmp_path).agent.favour_best > 10


def test_a_dataset_too_small_for_an_estimator_gets_a_clone_and_a_note(tmp_path, capsys):
    summary = rem_tsrl.train(
        data=helpers.create_arrays(), workdir=tmp_path / "auto", env="Pendulum-v1", **QUICK
    )
    assert (summary["chosen"], len(summary["returns"])) == (["clone"], 1)
    assert "fewer than 500 transitions" in summary["reasons"][0]
    assert "auto" in rem_tsrl.report(tmp_path / "auto", out=tmp_path / "report.html")
    helpers.train("iql", tmp_path / "iql", advantage_weight=None)
    assert rem_tsrl.load_policy(tmp_path / "iql").agent.advantage_weight == 0.1
    assert "without --advantage_weight, it takes its most conservative value" in " ".join(
        capsys.readouterr().err.split()
    )
