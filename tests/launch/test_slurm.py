"""Two tests need a cluster, which `tests/launch/cluster.sh` starts on this machine."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

import rem_tsrl
from launch import slurm
from rem_tsrl.storage.workdir import Workdir
from tests import helpers

UNSAFE_ARGUMENT = 'it\'s $(touch ran); `x` "y"'
CPU_DEFAULT, MEMORY_DEFAULT = "--cpus-per-task=2", "--mem-per-cpu=4G"
needs_cluster = pytest.mark.skipif(
    "REM_TSRL_TEST_CLUSTER" not in os.environ, reason="run it by tests/launch/cluster.sh"
)


@pytest.mark.parametrize(
    ("variables", "expected_srun_options"),
    [({"SLURM_CPUS_PER_TASK": "5"}, ["--cpus-per-task=5"]), ({"SLURM_CPUS_PER_GPU": "5"}, [])],
)
def test_array_task_gets_its_cpu_count_and_unchanged_arguments(
    tmp_path, variables, expected_srun_options
):
    (srun := tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    srun.chmod(0o755)
    arguments = ["sweep", "plan.py", "--root", UNSAFE_ARGUMENT]
    *options, wrap = slurm.build_sbatch_command(arguments, 3, [])
    assert {"--array=0-2", "--requeue"} <= set(options)
    output = subprocess.check_output(
        ["/bin/sh", "-c", wrap.removeprefix("--wrap=")],
        cwd=tmp_path,
        env={"PATH": tmp_path, "SLURM_ARRAY_TASK_ID": "2", **variables},
        text=True,
    )
    program = [sys.executable, "-m", "rem_tsrl", *arguments, "--workers=3", "--worker=2"]
    assert output.splitlines() == [*expected_srun_options, *program]


@pytest.mark.parametrize(("command", "task_count"), [("sweep", 1), ("train", 3)])
@pytest.mark.parametrize(
    ("options", "variable", "expected_defaults"),
    [
        ([], None, [CPU_DEFAULT, MEMORY_DEFAULT]),
        (["--gpus-per-task=1", "--mem-bind=local"], None, [CPU_DEFAULT, MEMORY_DEFAULT]),
        (["--tres-per-task=gres/gpu=1"], None, [CPU_DEFAULT, MEMORY_DEFAULT]),
        (["--gpus=3", "--cpus-per-gpu=8"], None, [MEMORY_DEFAULT]),
        (["--tres-per-task=gres/gpu=1,cpu=8"], None, [MEMORY_DEFAULT]),
        ([], "SBATCH_CPUS_PER_GPU", [MEMORY_DEFAULT]),
        (["--mem=9G"], None, [CPU_DEFAULT]),
        (["--mem-per-gpu", "9G"], None, [CPU_DEFAULT]),
        ([], "SBATCH_MEM_PER_NODE", [CPU_DEFAULT]),
    ],
)
def test_sbatch_gets_a_task_count_and_no_default_that_conflicts_with_a_request(
    monkeypatch, command, task_count, options, variable, expected_defaults
):
    monkeypatch.setattr(os, "environ", {variable: "8"} if variable else {})
    sbatch = slurm.build_sbatch_command([command], 3, options)
    assert [
        option for option in sbatch if option in (CPU_DEFAULT, MEMORY_DEFAULT)
    ] == expected_defaults
    assert f"--ntasks={task_count}" in sbatch
    assert sbatch[-1 - len(options) : -1] == options  # A later option overrides an earlier one.


def submit_job(tmp_path, *arguments):
    sbatch_flags = ["--sbatch=--cpus-per-task=1", f"--sbatch=--output={tmp_path}/%j.log"]
    launcher = [sys.executable, "-m", "launch.slurm", "--tasks=2", *sbatch_flags, "--"]
    return subprocess.check_output([*launcher, *arguments], text=True).split()[-1]


def wait_until_queue_is_empty():
    while pending := subprocess.check_output(["squeue", "-h", "-o", "%i %T"], text=True):
        for job in (line.split()[0] for line in pending.splitlines() if "PENDING" in line):
            subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"])
        time.sleep(1)


@needs_cluster
def test_requeued_sweep_runs_every_trial_once(tmp_path):
    np.savez(data := tmp_path / "dataset.npz", **helpers.create_arrays_for("dqn"))
    settings = helpers.get_tiny_settings("dqn", algo="dqn", data=str(data), checkpoint_every=1000)
    trials = [settings | {"steps": steps} for steps in (60_000, 7, 8, 9)]
    (tmp_path / "plan.py").write_text(f"TRIALS = {trials}")
    job = submit_job(tmp_path, "sweep", tmp_path / "plan.py", f"--root={tmp_path}/root")
    while not list(tmp_path.glob("root/*/checkpoints/*000")):
        time.sleep(0.05)
    subprocess.run(["scontrol", "requeue", f"{job}_0"], check=True)
    wait_until_queue_is_empty()

    assert "Stopped and saved" in "".join(file.read_text() for file in tmp_path.glob("*.log"))
    statuses = rem_tsrl.sweep(trials, tmp_path / "root", dry_run=True)
    assert [trial["status"] for trial in statuses] == ["done"] * 4
    assert len(list(tmp_path.glob("root/*/"))) == 4
    rem_tsrl.train(**trials[0], workdir=tmp_path / "uninterrupted")
    helpers.assert_same_run(tmp_path / "root" / statuses[0]["trial"], tmp_path / "uninterrupted")


@needs_cluster
def test_two_tasks_train_one_run(tmp_path):
    np.savez(data := tmp_path / "dataset.npz", **helpers.create_arrays_for("dqn"))
    settings = helpers.get_tiny_settings(
        "dqn", algo="dqn", data=data, workdir=tmp_path / "run", seeds=(0, 1)
    )
    submit_job(tmp_path, "train", *helpers.format_flags(**settings))
    wait_until_queue_is_empty()
    assert Workdir(tmp_path / "run").read_run_summary().seeds == [0, 1]
    assert next(tmp_path.glob("*.log")).read_text().count("algo  ") == 2


@pytest.mark.parametrize(
    ("name", "trial_count"),
    [("rem_paper", 5 * (46 * (5 + 5 + 2) + 6 * (8 + 1))), ("tsrl_paper", 12 * 5 + 3 * 3)],
)
def test_the_papers_sweeps_are_valid(tmp_path, name, trial_count):
    assert len(rem_tsrl.sweep(f"launch/{name}.py", tmp_path, dry_run=True)) == trial_count
