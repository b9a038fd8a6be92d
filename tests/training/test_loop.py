"""The loop's stages, results and local mode, with a trainable that fits a mean."""

import contextlib
import dataclasses
import logging
import threading
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rem_tsrl import agents, errors, specs
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.training import cores
from rem_tsrl.training.loop import Loop, create_local_loop
from rem_tsrl.training.mesh import get_mesh


class State(NamedTuple):
    mean: jax.Array
    noise: jax.Array


@dataclasses.dataclass(frozen=True)
class MeanEstimator:
    """Each update halves the distance to the data's mean."""

    task: specs.Task = dataclasses.field(default_factory=specs.Task)

    def init(self, key):
        return State(jnp.zeros(()), jax.random.normal(key))

    def phases(self):
        return [agents.Phase("fit", 3, 0, self.update)]

    def update(self, state, values, key, step):
        error = values.mean() - state.mean
        return State(state.mean + error / 2, state.noise + jax.random.normal(key)), {"error": error}


def train_mean(loop, initial_arrays=None):
    data = loop.put_resident(np.float32([6, 10]))
    return loop.train("model", MeanEstimator(), lambda: data, initial_arrays)


def open_loop(workdir, arrays=None, **options):
    loop = Loop((5,), get_mesh(1), RunOptions(progress=False, **options), workdir, arrays=arrays)
    return contextlib.closing(loop)


def test_local_loop_writes_nothing_and_accepts_a_seed_outside_the_range_of_runs(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    state = train_mean(create_local_loop(2**31), {"mean": np.float32([16])})
    assert state.mean.tolist() == [9]
    assert state.noise != train_mean(create_local_loop(0)).noise
    assert not list(tmp_path.iterdir())


def test_local_loop_matches_a_checkpointed_loop(tmp_path):
    with open_loop(Workdir(tmp_path)) as loop:
        train_mean(loop)
    stored = checkpoints.select_stage("model", checkpoints.load_checkpoint(Workdir(tmp_path)))
    state = train_mean(create_local_loop(5))
    assert (stored["mean"], stored["noise"], stored["updates"]) == (7, state.noise, 3)


def test_a_stage_that_is_compiled_ahead_is_compiled_once_on_another_thread(monkeypatch, caplog):
    is_tracing = threading.Event()

    class SignalingEstimator(MeanEstimator):
        def update(self, *arguments):
            is_tracing.set()
            return super().update(*arguments)

    monkeypatch.setattr(cores, "list_cores", lambda: [0, 1])
    caplog.set_level(logging.DEBUG, "jax._src.dispatch")
    loop = create_local_loop(0)
    data = loop.put_resident(np.float32([6, 10]))
    loop.compile_ahead(SignalingEstimator(), data)
    assert is_tracing.wait(60)
    assert loop.train("model", SignalingEstimator(), lambda: data).mean.tolist() == [7]
    (record,) = (r for r in caplog.records if "compilation of jit(run_updates)" in r.getMessage())
    assert record.thread != threading.get_ident()


@pytest.mark.parametrize("core_count", [1, 2, 8])
def test_seeds_on_any_number_of_cores_equal_separate_runs(monkeypatch, core_count):
    monkeypatch.setattr(cores, "list_cores", lambda: list(range(core_count)))
    loop = Loop(range(5), get_mesh(5), RunOptions(progress=False))
    state = train_mean(loop, {"mean": np.float32([0, 8, 16, 24, 32])})
    assert state.mean.tolist() == [7, 8, 9, 10, 11]
    assert state.noise.tolist() == [train_mean(create_local_loop(i)).noise for i in range(5)]
    assert [row["error"] for row in loop.log.rows] == pytest.approx(
        np.array([8, 0, -8, -16, -24]) * 7 / 12, rel=1e-5
    )


@pytest.mark.parametrize(("keep_checkpoints", "expected_counts"), [(False, [3]), (True, [2, 3])])
def test_earlier_checkpoints_are_kept_on_request(tmp_path, keep_checkpoints, expected_counts):
    workdir = Workdir(tmp_path)
    with open_loop(workdir, checkpoint_every=2, keep_checkpoints=keep_checkpoints) as loop:
        train_mean(loop)
    assert checkpoints.list_update_counts(workdir) == expected_counts
    for count in expected_counts:
        assert checkpoints.load_checkpoint(workdir, count)["model.mean"] == 8 - 8 / 2**count
    with pytest.raises(errors.InputError, match=r"no checkpoint at update 1\. It has \[.*3\]"):
        checkpoints.load_checkpoint(workdir, 1)


@pytest.mark.parametrize(("second_index", "expected_updates"), [(0, [3, 4]), (1, [3, 4, 5])])
def test_resumed_loop_records_a_result_again_only_if_it_differs(
    tmp_path, second_index, expected_updates
):
    workdir, arrays = Workdir(tmp_path), None
    for index in (0, second_index):
        with open_loop(workdir, arrays) as loop:
            train_mean(loop)
            loop.record_result("result", {"index": np.array([index])}, lambda: [{"step": 0}])
        arrays = checkpoints.load_checkpoint(workdir)
    assert [row["update"] for row in workdir.read_metrics()] == expected_updates
    assert arrays["index"].tolist() == [second_index]
