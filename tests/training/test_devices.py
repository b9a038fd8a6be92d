import os
import re
import socket
import subprocess
import threading

import jax
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import losses
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.training import programs, self_test
from tests import helpers


def create_environment(count):
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(count)}


def create_settings(algo, tmp_path, **settings):
    np.savez(tmp_path / "data.npz", **helpers.create_arrays_for(algo))
    return helpers.get_tiny_settings(algo, algo=algo, data=tmp_path / "data.npz", **settings)


def assert_checkpoints_close(left, right):
    actual, expected = helpers.load_checkpoint(left), helpers.load_checkpoint(right)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=2e-5, err_msg=name)


def train_on_two_hosts(**settings):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        *helpers.CLI,
        "train",
        *helpers.format_flags(**settings, coordinator=address, hosts=2),
    ]
    hosts = [
        subprocess.Popen([*command, f"--host={i}"], env=create_environment(2)) for i in range(2)
    ]
    try:
        assert [host.wait(240) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.parametrize(
    ("algo", "seeds"), [("rem", (0,)), pytest.param("tsrl", (0, 1), marks=pytest.mark.long)]
)
def test_eight_devices_equal_one_and_their_checkpoint_resumes_on_one(tmp_path, algo, seeds):
    settings = create_settings(algo, tmp_path, seeds=seeds)
    result = helpers.run_cli(
        "train",
        *helpers.format_flags(**settings, workdir=tmp_path / "eight"),
        env=create_environment(8),
    )
    assert result.returncode == 0, result.stderr
    for name in ("one", "eight"):
        rem_tsrl.train(**settings | {"steps": 9, "schedule_steps": 6}, workdir=tmp_path / name)
    assert_checkpoints_close(tmp_path / "eight", tmp_path / "one")


@pytest.mark.long
def test_two_processes_equal_one(tmp_path):
    settings = create_settings("rem", tmp_path, seeds=(0, 1), env="CartPole-v1", eval_episodes=1)
    train_on_two_hosts(**settings, workdir=tmp_path / "two")
    rem_tsrl.train(**settings, workdir=tmp_path / "one")
    assert_checkpoints_close(tmp_path / "two", tmp_path / "one")
    actual, expected = (  # The weights, and so their checksums, differ by rounding.
        Workdir(tmp_path / name).read_run_summary().model_dump(exclude={"policy_checksums"})
        for name in ("two", "one")
    )
    assert actual == expected


@pytest.mark.long
def test_each_process_streams_its_own_shards(tmp_path):
    """Each episode is a shard, and the two hosts' episodes pay 0 and 1: Q must converge to 0.5."""
    data = helpers.create_arrays_for("rem")
    data |= {"rewards": np.arange(200) // 25 % 2, "observations": np.ones((200, 4))}
    np.savez(
        tmp_path / "data.npz",
        **data | {"terminals": np.zeros(200), "timeouts": np.arange(200) % 25 == 24},
    )
    settings = {"steps": 150, "gamma": 0, "learning_rate": 0.02, "layer_norm": False}
    train_on_two_hosts(
        **helpers.get_tiny_settings(
            "dqn",
            algo="dqn",
            data=tmp_path / "data.npz",
            workdir=tmp_path / "run",
            data_memory_gb=4e-6,
            **settings,
        )
    )
    np.testing.assert_allclose(
        rem_tsrl.load_policy(tmp_path / "run").q_values(np.ones((1, 4))), 0.5, atol=0.05
    )


@pytest.mark.parametrize("algo", ["rem", "td3_bc"])
def test_accelerator_programs_have_static_control_flow_and_match_the_cpu(
    tmp_path, monkeypatch, algo
):
    """The CPU reports itself as a GPU. A loop of a fixed length is a `scan`."""
    settings = {"steps": 37} | ({"policy_delay": 2} if algo == "td3_bc" else {})
    helpers.train(algo, tmp_path / "cpu", **settings)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jaxprs, call = [], programs.Program.__call__

    def record_jaxpr(program, *arguments):
        traced = program.call_with(lambda jitted, *values: jitted.trace(*values), *arguments)
        jaxprs.append(str(traced.jaxpr))
        return call(program, *arguments)

    monkeypatch.setattr(programs.Program, "__call__", record_jaxpr)
    helpers.train(algo, tmp_path / "gpu", **settings)
    assert_checkpoints_close(tmp_path / "gpu", tmp_path / "cpu")
    assert "scan[" in jaxprs[-1]
    assert not re.search(r"\b(while|cond)\[", jaxprs[-1])


def test_training_continues_during_a_save(tmp_path, monkeypatch):
    save, progress_event, has_progressed = checkpoints.save_checkpoint, threading.Event(), []

    def save_after_progress(*arguments):
        has_progressed.append(progress_event.wait(30))
        save(*arguments)

    monkeypatch.setattr(checkpoints, "save_checkpoint", save_after_progress)
    periods = {"checkpoint_every": 3, "log_every": 1}
    helpers.train(
        "dqn", tmp_path, **periods, callback=lambda row: row["step"] > 4 and progress_event.set()
    )
    assert has_progressed == [True, True]


@pytest.mark.long
def test_check_detects_gradients_that_differ_from_the_cpus(monkeypatch, xla_optimizations):
    monkeypatch.setattr(self_test, "_TIMED_SECONDS", 0)
    result = rem_tsrl.check(["td3_bc"])
    assert result["agrees"]
    assert (
        min(result["updates_per_second"]["td3_bc policy"], result["streamed_frames_per_second"]) > 0
    )
    monkeypatch.setattr(self_test, "_measure_streaming_rate", lambda: 1)
    loss = losses.critic_loss
    monkeypatch.setattr(losses, "critic_loss", lambda *args, **kwargs: 1.3 * loss(*args, **kwargs))
    assert not rem_tsrl.check(["td3_bc"])["agrees"]
