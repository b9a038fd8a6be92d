"""Populations, with an agent that averages the sampled rewards."""

import dataclasses
import functools
import logging
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import agents, errors
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.training import mesh, population
from tests import helpers


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardAverage(agents.Agent):
    def init(self, key):
        return {"mean": jax.random.uniform(key)}

    def update(self, state, batch, key, step):
        error = batch.reward.mean() - state["mean"]
        return {"mean": state["mean"] + self.get_step_size() * error}, {"error": error}

    def get_step_size(self):
        return self.learning_rate

    def act(self, state, observations, key=None):
        return jnp.zeros((len(observations), 1))


class BranchingAverage(RewardAverage):
    def get_step_size(self):
        return 0.5 if self.learning_rate > 0.15 else 0.25


SETTINGS = [{"learning_rate": 0.1, "seeds": (3, 4)}, {"learning_rate": 0.2, "seeds": (3,)}]


def create_run(workdir, algo=RewardAverage, **settings):
    defaults = {"steps": 60, "batch_size": 4, "log_every": 20, "progress": False}
    data = helpers.create_arrays()
    return functools.partial(rem_tsrl.train, algo, data, workdir, **defaults | settings)


def assert_equals_separate_run(workdir, **settings):
    create_run(expected := workdir.with_suffix(".expected"), **settings)()
    actual_mean, expected_mean = (helpers.load_checkpoint(x)["mean"] for x in (workdir, expected))
    np.testing.assert_allclose(actual_mean, expected_mean, rtol=1e-5)
    actual_rows, expected_rows = map(helpers.read_untimed_metrics, (workdir, expected))
    assert actual_rows == [pytest.approx(row, abs=1e-5) for row in expected_rows]


@pytest.mark.parametrize("algo", [RewardAverage, BranchingAverage])
def test_each_run_equals_a_separate_one(tmp_path, monkeypatch, caplog, algo):
    """The CPU maps the seeds with `vmap`, as an accelerator does."""
    with monkeypatch.context() as patch, caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
        patch.setattr(mesh.get_mesh(1), "is_single_cpu", False)
        runs = [create_run(tmp_path / str(i), algo, **SETTINGS[i]) for i in range(2)]
        population.train_together(runs, threading.Event())
    expected_count = 1 if algo is RewardAverage else 2
    assert caplog.text.count("compilation of jit(run_updates)") == expected_count
    for index, settings in enumerate(SETTINGS):
        assert_equals_separate_run(tmp_path / str(index), algo=algo, **settings)


def test_runs_resume_from_different_steps_of_one_stream(tmp_path):
    all_settings = [s | {"data_memory_gb": 4e-6, "schedule_steps": 60} for s in SETTINGS]
    create_run(tmp_path / "1", **all_settings[1], steps=27)()
    assert Workdir(tmp_path / "1").read_run_config().data.streamed
    runs = [create_run(tmp_path / str(i), **all_settings[i]) for i in range(2)]
    population.train_together(runs, threading.Event())
    assert_equals_separate_run(tmp_path / "0", **all_settings[0])
    create_run(tmp_path / "1.expected", **all_settings[1], steps=27)()
    assert_equals_separate_run(tmp_path / "1", **all_settings[1])


def test_a_diverging_run_does_not_stop_the_others(tmp_path):
    runs = [
        create_run(tmp_path / "diverging", learning_rate=1e9, seeds=(0, 1)),
        create_run(tmp_path / "stable", **SETTINGS[1]),
    ]
    with pytest.raises(errors.DivergedError):
        population.train_together(runs, threading.Event())
    assert_equals_separate_run(tmp_path / "stable", **SETTINGS[1])


def test_the_stop_event_saves_every_run(tmp_path):
    stop_event = threading.Event()
    stop_event.set()
    runs = [create_run(tmp_path / str(i), **SETTINGS[i]) for i in range(2)]
    with pytest.raises(errors.StoppedError):
        population.train_together(runs, stop_event)
    assert [helpers.load_checkpoint(tmp_path / name)["updates"] for name in "01"] == [1, 1]
