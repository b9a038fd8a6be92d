import csv
import os
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors
from rem_tsrl.training import cores
from rem_tsrl.training.sweep import grid
from rem_tsrl.workflows import scheduling
from rem_tsrl.workflows.trial import TrialRunner
from tests import helpers


def test_lists_are_axes_and_tuples_are_values():
    assert grid(algo=["a", "b"], seeds=(0, 1)) == [
        {"algo": "a", "seeds": (0, 1)},
        {"algo": "b", "seeds": (0, 1)},
    ]


def test_dry_run_validates_settings_and_writes_nothing(tmp_path):
    trials = rem_tsrl.sweep(
        grid(algo=["rem", "dqn", "bc"], data="dataset"), tmp_path / "root", workers=2, dry_run=True
    )
    assert [(trial["worker"], trial["status"]) for trial in trials] == [
        (0, "missing"),
        (1, "missing"),
        (0, "missing"),
    ]
    assert not (tmp_path / "root").exists()
    with pytest.raises(errors.InputError, match="Did you mean gamma"):
        rem_tsrl.sweep(grid(algo="rem", data="dataset", gama=0.5), tmp_path, dry_run=True)


def test_populations_differ_only_in_seeds_and_traced_settings():
    differences = [
        {"learning_rate": 0.1},
        {"learning_rate": 0.2, "seeds": [1, 2]},
        {"batch_size": 7},
        {"steps": 9},
        {"data": "other"},
        {"dropout": 0},  # Its code is omitted at 0.
        {"dropout": 0.3},
        {"alpha": 1},
        {"algo": "auto"},
        {"algo": "auto", "seeds": [1]},
    ]
    shared = {"data": "dataset", "seeds": [0]}
    agent = {"algo": "td3_bc", "alpha": 2, "learning_rate": 0.3, "dropout": 0.1, "steps": 5}
    trials = [
        shared | ({} if "algo" in values else agent) | values | {"workdir": index}
        for index, values in enumerate(differences)
    ]
    groups = [[entry["workdir"] for entry in group] for group in scheduling.group_trials(trials, 3)]
    assert groups == [[0, 1, 6], [7], [2], [3], [4], [5], [8], [9]]


@pytest.mark.parametrize(
    ("platform", "settings", "expected"),
    [
        ("cpu", {"data_memory_gb": 0.1}, 8),
        ("cpu", {}, 3),
        ("cpu", {"data_memory_gb": 100}, 1),
        ("cpu", {"init_from": "earlier"}, 1),
        ("cuda", {}, 1),
    ],
)
def test_default_parallelism_fits_cores_and_memory(monkeypatch, platform, settings, expected):
    monkeypatch.setenv("JAX_PLATFORMS", platform)
    monkeypatch.setattr(cores, "list_cores", lambda: list(range(8)))
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 4000, "SC_PHYS_PAGES": 4_000_000}.get)
    assert scheduling.compute_default_parallelism([settings]) == expected


def test_processes_get_separate_cores_and_a_crashed_trial_is_repeated_alone(tmp_path, monkeypatch):
    barrier, calls = threading.Barrier(2, timeout=60), []

    def run_trials(runner, trials, stop_event):
        calls.append((trials[0]["name"], runner._core_subset))
        if len(runner._core_subset) == 2:
            barrier.wait()  # Both trials run at once.
        return trials if trials[0]["name"] == "crashing" else []

    monkeypatch.setattr(cores, "list_cores", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(TrialRunner, "run_trials", run_trials)
    trials = [{"name": name, "workdir": str(tmp_path / name)} for name in ("crashing", "valid")]
    scheduling.run_trials(trials, 2, threading.Event())
    assert sorted(core_subset for _, core_subset in calls[:2]) == [[0, 2], [1, 3]]
    assert calls[2:] == [("crashing", [0, 1, 2, 3])]


@pytest.mark.long
@pytest.mark.parametrize("has_accelerator", [False, True])
def test_parallel_trials_equal_separate_runs(tmp_path, monkeypatch, has_accelerator):
    monkeypatch.setattr(scheduling, "has_accelerator", lambda: has_accelerator)
    np.savez(tmp_path / "data.npz", **helpers.create_arrays_for("dqn"))
    settings = helpers.get_tiny_settings("dqn", algo="dqn", data=tmp_path / "data.npz")
    trials = grid(**settings, learning_rate=[0.01, 0.03, 1e30])
    results = rem_tsrl.sweep(trials, tmp_path / "root", parallel=3)
    assert [result["status"] for result in results] == ["done", "done", "failed"]
    rem_tsrl.train(**trials[1], workdir=tmp_path / "separate")
    actual = helpers.load_checkpoint(tmp_path / "root" / results[1]["trial"])
    for key, expected in helpers.load_checkpoint(tmp_path / "separate").items():
        np.testing.assert_allclose(actual[key], expected, atol=1e-5, err_msg=key)


@pytest.mark.long
def test_rerun_completes_failed_and_killed_trials(tmp_path):
    valid_path, missing_path = tmp_path / "valid.npz", tmp_path / "missing.npz"
    np.savez(valid_path, **helpers.create_arrays_for("dqn"))
    shared_settings = helpers.get_tiny_settings(
        "dqn", algo="dqn", env="CartPole-v1", eval_episodes=1, checkpoint_every=100
    )
    shared_settings["schedule_steps"] = 3000  # All trials then share one compiled program.
    trial_specs = [(valid_path, 3000), (missing_path, 5), (valid_path, 7), (valid_path, 8)]
    trials = [shared_settings | {"data": str(data), "steps": steps} for data, steps in trial_specs]
    (tmp_path / "plan.py").write_text(f"TRIALS = {trials}")
    root = tmp_path / "root"
    command = [*helpers.CLI, "sweep", tmp_path / "plan.py", f"--root={root}", "--workers=2"]

    def read_status():
        return rem_tsrl.sweep(trials, root, dry_run=True)

    killed_worker, other_worker = (subprocess.Popen([*command, f"--worker={i}"]) for i in range(2))
    first_workdir = root / read_status()[0]["trial"]
    while killed_worker.poll() is None and not list(first_workdir.glob("checkpoints/*0")):
        time.sleep(0.01)
    assert read_status()[0]["status"] == "running"
    killed_worker.kill()
    assert (killed_worker.wait(), other_worker.wait()) == (-signal.SIGKILL, 1)
    while read_status()[0]["status"] == "running":  # The child process saves and exits.
        time.sleep(0.2)
    assert [trial["status"] for trial in read_status()] == ["stopped", "failed", "missing", "done"]
    assert "missing.npz: there is no such file" in read_status()[1]["cause"]

    missing_path.write_bytes(valid_path.read_bytes())
    summary_path = root / read_status()[3]["trial"] / "summary.json"
    modification_time = summary_path.stat().st_mtime_ns
    assert [
        worker.wait()
        for worker in [subprocess.Popen([*command, f"--worker={i}"]) for i in range(2)]
    ] == [0, 0]
    assert summary_path.stat().st_mtime_ns == modification_time
    rem_tsrl.report(root, out=tmp_path / "report.html")
    rows = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert [(row["status"], int(row["steps"])) for row in rows] == [
        ("done", steps) for _, steps in trial_specs
    ]
