import json
import logging
import re
import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rem_tsrl
from rem_tsrl import agents, errors
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.training import multi_step
from tests import helpers


def test_run_writes_summary_metrics_and_events(tmp_path):
    summary = helpers.train("tsrl", tmp_path, env="Pendulum-v1", eval_episodes=2, log_every=4)
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    assert (summary["algo"], summary["steps"], summary["seeds"]) == ("tsrl", 6, [0])
    rows = Workdir(tmp_path).read_metrics()
    assert [(row["phase"], row["step"]) for row in rows] == [
        ("tdm", 4),
        ("tdm", 6),
        ("policy", 4),
        ("policy", 6),
    ]
    assert {"rec", "ds", "fwd", "rvs", "t_sym", "l1"} <= set(rows[0])
    assert {"critic_loss", "actor_t_sym", "q_mean", "augmented_kept", "data_wait_seconds"} <= set(
        rows[-1]
    )
    assert (
        [rows[-1]["return"]]
        == summary["returns"]
        == rem_tsrl.evaluate(tmp_path, eval_episodes=2)["returns"]
    )

    last_event = (
        EventAccumulator(str(tmp_path / "events/seed_0")).Reload().Scalars("policy/q_mean")[-1]
    )
    assert (last_event.step, last_event.value) == (12, pytest.approx(rows[-1]["q_mean"]))


def test_summary_has_the_checksum_of_the_loaded_policy(tmp_path):
    helpers.train("bc", tmp_path / "run")
    expected = rem_tsrl.load_policy(tmp_path / "run")
    assert Workdir(tmp_path / "run").read_run_summary().policy_checksums == [
        checkpoints.compute_checksum(expected.state)
    ]


def test_metrics_row_is_the_mean_of_its_updates(tmp_path):
    helpers.train("rem", tmp_path / "per_update", log_every=1)
    helpers.train("rem", tmp_path / "averaged")
    (row,) = Workdir(tmp_path / "averaged").read_metrics()
    assert row["loss"] == pytest.approx(
        np.mean([single["loss"] for single in Workdir(tmp_path / "per_update").read_metrics()]),
        rel=1e-5,
    )


@pytest.mark.parametrize(
    ("algo", "data", "settings", "message"),
    [
        (
            "rem",
            helpers.create_arrays(),
            {},
            r"actions continuous \(1,\), but rem needs one discrete action",
        ),
        (
            "tsrl",
            helpers.create_arrays_for("rem"),
            {},
            "actions label of 2, but tsrl needs continuous",
        ),
        (
            "tsrl",
            helpers.create_arrays(observation=(9, 9, 3)),
            {},
            r"\(9, 9, 3\).*needs observations without images",
        ),
        (
            "tsrl",
            helpers.create_arrays(),
            {"env": "d4rl/hopper"},
            r"\(3,\).*d4rl/hopper has.*\(11,\)",
        ),
        (
            "rem",
            helpers.create_arrays(observation=(4,), actions=5, discrete=True),
            {"env": "CartPole-v1"},
            "action 4 occurs, but the task has 2",
        ),
        ("bc", None, {"history": 65}, "history must be from 1 to 64"),
        (
            "bc",
            helpers.create_arrays() | {"rewards": np.where(np.arange(200) == 27, np.nan, 0)},
            {},
            "rewards are not finite at step 2",
        ),
        ("rem", None, {"gama": 0.9}, "Did you mean gamma"),
        ("rem", None, {"gamma": 1.5}, "gamma must be between 0 and 1"),
        ("rem", None, {"steps": 0.5}, "steps must be a whole number"),
        ("rem", None, {"seeds": (1, 1)}, "different numbers"),
        ("bc", None, {"action_low": (0, 0)}, "action_low has 2 numbers"),
    ],
)
def test_invalid_input_is_rejected_before_compilation(
    tmp_path, monkeypatch, algo, data, settings, message
):
    monkeypatch.delattr(multi_step, "initialize_states")
    with pytest.raises(errors.InputError, match=message):
        helpers.train(algo, tmp_path, data, **settings)
    assert not (tmp_path / "config.json").exists()


def test_non_finite_loss_is_reported_and_the_last_checkpoint_is_preserved(tmp_path, monkeypatch):
    class DivergingDqn(agents.AGENTS["dqn"]):
        def update(self, state, batch, key, step):
            reward = batch.reward / (step != 4) * (step != 4)
            return super().update(state, batch._replace(reward=reward), key, step)

    monkeypatch.setitem(agents.AGENTS, "dqn", DivergingDqn)
    with pytest.raises(
        errors.DivergedError, match="step 5 of the policy phase, seed 0: loss.*update 3 is kept"
    ):
        helpers.train("dqn", tmp_path, checkpoint_every=3)
    assert np.isfinite(rem_tsrl.load_policy(tmp_path).q_values(np.zeros((1, 4)))).all()
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.parametrize("algo", ["tsrl", "rem", "bc", "td3_bc", "iql"])
def test_signal_saves_a_checkpoint_that_resumes_bit_identically(tmp_path, monkeypatch, algo):
    settings = {"log_every": 4, "data_memory_gb": 4e-6, "samples_per_frame": 1}
    helpers.train(algo, tmp_path / "uninterrupted", **settings)
    helpers.stop_at_next_update(monkeypatch, signal.SIGINT if algo == "bc" else signal.SIGTERM)
    with pytest.raises(errors.StoppedError, match="saved at step 1 "):
        helpers.train(algo, tmp_path / "resumed", **settings)
    helpers.train(algo, tmp_path / "resumed", **settings)
    helpers.assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_extended_run_keeps_its_original_schedule(tmp_path):
    helpers.train("rem", tmp_path / "extended", log_every=3)
    assert helpers.train("rem", tmp_path / "extended", log_every=3, steps=12)["steps"] == 12
    helpers.train("rem", tmp_path / "direct", log_every=3, steps=12, schedule_steps=6)
    helpers.assert_same_run(tmp_path / "extended", tmp_path / "direct")


def test_finished_run_is_not_modified(tmp_path):
    def read_files():
        return {
            path: path.read_bytes()
            for path in tmp_path.rglob("*")
            if path.is_file() and path.name != ".lock"
        }

    summary, before = helpers.train("rem", tmp_path, gamma=0.9), read_files()
    assert helpers.train("rem", tmp_path, gamma=0.9) == summary
    changed_data = helpers.create_arrays_for("rem")
    changed_data["observations"][100, 2] += 1e-3
    for algo, settings, message in [
        ("rem", {"gamma": 0.8}, "gamma was 0.9, and is now 0.8"),
        ("rem", {}, "gamma was 0.9, and is now 0.99"),
        ("dqn", {"gamma": 0.9}, "algo was 'rem', and is now 'dqn'"),
        ("rem", {"gamma": 0.9, "seeds": (0, 1)}, r"seeds was \[0\]"),
        ("rem", {"gamma": 0.9, "data": changed_data}, "data was"),
        ("rem", {"gamma": 0.9, "steps": 3}, "steps was 6, and is now 3"),
    ]:
        with pytest.raises(errors.InputError, match=message):
            helpers.train(algo, tmp_path, **settings)
    assert read_files() == before


@pytest.mark.parametrize("name", ["config.json", "metrics.csv", "summary.json"])
def test_foreign_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(errors.InputError, match=name):
        helpers.train("rem", tmp_path)
    assert (tmp_path / name).read_text() == "{}"


def test_locked_workdir_is_rejected(tmp_path):
    with Workdir(tmp_path).acquire_lock(), pytest.raises(errors.BusyError):
        helpers.train("rem", tmp_path)


def test_full_disk_is_reported_and_the_last_checkpoint_stays_intact(tmp_path):
    """A limit on file sizes fails writes the way that a full disk does, and needs no privileges."""
    np.savez(tmp_path / "data.npz", **helpers.create_arrays_for("rem"))
    settings = helpers.get_tiny_settings(
        "rem", algo="rem", data=tmp_path / "data.npz", workdir=tmp_path / "run", hidden=(128, 128)
    )
    rem_tsrl.train(**settings)
    before = helpers.load_checkpoint(tmp_path / "run")
    limited = ["sh", "-c", 'ulimit -f 40; JAX_ENABLE_COMPILATION_CACHE=0 exec "$@"', "sh"]
    result = helpers.run_cli(
        "train", *helpers.format_flags(**settings | {"steps": 9}), prefix=limited
    )
    assert result.returncode == 1
    assert "Cannot write" in result.stderr
    assert "File too large" in result.stderr
    assert "Traceback" not in result.stderr
    np.testing.assert_equal(helpers.load_checkpoint(tmp_path / "run"), before)
    assert (
        rem_tsrl.train(**settings | {"steps": 9})["steps"]
        == checkpoints.find_latest_update(Workdir(tmp_path / "run"))
        == 9
    )


def test_seed_is_independent_of_parallel_seeds(tmp_path):
    helpers.train("tsrl", tmp_path / "multi_seed", seeds=(3, 0))
    helpers.train("tsrl", tmp_path / "single_seed")
    multi_seed, single_seed = (
        rem_tsrl.load_policy(tmp_path / name, seed=0) for name in ("multi_seed", "single_seed")
    )
    observations = helpers.create_arrays()["observations"]
    np.testing.assert_allclose(
        multi_seed.act(observations), single_seed.act(observations), atol=1e-5
    )
    assert not np.allclose(
        rem_tsrl.load_policy(tmp_path / "multi_seed").act(observations),
        single_seed.act(observations),
        atol=1e-2,
    )


def test_seeds_update_counts_and_later_runs_share_one_compilation(tmp_path, caplog):
    settings = {"steps": 30, "log_every": 7, "batch_size": 7}  # No other test has this batch size.
    with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):  # It sees all threads.
        for first_seed, seed_count in [(0, 8), (8, 3), (11, 1)]:
            seeds = range(first_seed, first_seed + seed_count)
            helpers.train("rem", tmp_path / str(first_seed), seeds=seeds, **settings)
    assert len(re.findall(r"XLA compilation of jit\(run_updates\)", caplog.text)) == 1


def test_policy_is_invariant_to_units(tmp_path):
    arrays = helpers.create_arrays()
    arrays["observations"][:, 2] = 5
    scaled = arrays | {
        key: 1000 * arrays[key] + offset
        for key, offset in [("observations", 300), ("actions", 300), ("rewards", 0)]
    }
    helpers.train("tsrl", tmp_path / "plain", arrays)
    helpers.train("tsrl", tmp_path / "scaled", scaled)
    plain, rescaled = (rem_tsrl.load_policy(tmp_path / name) for name in ("plain", "scaled"))
    np.testing.assert_allclose(
        (rescaled.act(scaled["observations"]) - 300) / 1000,
        plain.act(arrays["observations"]),
        atol=1e-3,
    )
    np.testing.assert_array_equal(
        plain.act([[0, 0, 5]]), plain.act([[0, 0, 500]])
    )  # The column is constant in the dataset.


def test_policy_respects_action_bounds_and_validates_input(tmp_path):
    helpers.train("bc", tmp_path, action_low=-0.5, action_high=0.25)
    policy = rem_tsrl.load_policy(tmp_path)
    actions = policy.act(np.random.default_rng(0).normal(0, 1e4, (5000, 3)))
    assert actions.shape == (5000, 1)
    assert -0.5 <= actions.min() < -0.25 < 0.1 < actions.max() <= 0.25
    assert policy.act(np.zeros((0, 3))).shape == (0, 1)
    for observations, message in [
        (np.zeros(3), r"shape \(batch, 3\)"),
        ([[0, np.nan, 0]], r"not finite at \[0, 1\]"),
    ]:
        with pytest.raises(errors.InputError, match=message):
            policy.act(observations)
    with pytest.raises(errors.InputError, match=r"no seed 4. It has \[0\]"):
        rem_tsrl.load_policy(tmp_path, seed=4)
