"""What `train` requires of a dataset, and what it takes from it: rewards, limits, environment."""

import dataclasses
import sys

import numpy as np
import pandas as pd
import pytest

import rem_tsrl
from rem_tsrl import errors
from rem_tsrl.data import statistics
from rem_tsrl.storage.workdir import Workdir
from tests import helpers


def create_dataset(**fields):
    """Returns a dataset with the shapes of Pendulum-v1 and with zero rewards."""
    arrays = helpers.create_arrays() | {"rewards": np.zeros(200)}
    return dataclasses.replace(rem_tsrl.load_dataset(arrays), **fields)


def test_dataset_without_rewards_trains_bc_and_has_no_behavior_score(tmp_path):
    dataset = create_dataset(has_rewards=False, env="Pendulum-v1")
    summary = helpers.train("bc", tmp_path, dataset, favour_best=None, eval_episodes=1)
    assert np.isfinite(summary["returns"]).all()
    assert "logger_return" not in summary
    with pytest.raises(errors.NoEstimatorError, match="has no rewards"):
        rem_tsrl.evaluate(tmp_path, data=dataset)


def test_table_without_a_reward_trains_only_bc(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["level", "valve"])
    with pytest.raises(errors.InputError, match="--reward"):
        helpers.train("iql", tmp_path, table, action_keys="valve")
    helpers.train("bc", tmp_path, table, action_keys="valve", favour_best=None)
    assert np.isfinite(rem_tsrl.load_policy(tmp_path).act(table)).all()


@pytest.mark.parametrize(
    ("algo", "settings", "requirer"),
    [("auto", {}, "auto"), ("iql", {}, "iql"), ("bc", {"favour_best": 2}, "favour_best")],
)
def test_missing_rewards_are_named(tmp_path, algo, settings, requirer):
    with pytest.raises(errors.InputError, match=f"has no rewards, which {requirer} needs"):
        rem_tsrl.train(algo, create_dataset(has_rewards=False), tmp_path, **settings)


def test_dataset_never_names_code_to_import(tmp_path, monkeypatch, capsys):
    (tmp_path / "named_by_data.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    summary = helpers.train("bc", tmp_path / "run", create_dataset(env="named_by_data:Env-v0"))
    assert "returns" not in summary
    assert "named_by_data" not in sys.modules
    assert "cannot name code" in capsys.readouterr().err


def test_run_that_began_without_an_environment_resumes_without_one(tmp_path):
    helpers.train("bc", tmp_path, create_dataset())
    assert "returns" not in helpers.train(
        "bc", tmp_path, create_dataset(env="Pendulum-v1"), steps=9
    )


def test_actions_outside_the_environments_bounds_are_rejected_before_training(tmp_path):
    arrays = helpers.create_arrays()
    with pytest.raises(errors.InputError, match="Pendulum-v1"):
        helpers.train(
            "bc", tmp_path, arrays | {"actions": 50 + 25 * arrays["actions"]}, env="Pendulum-v1"
        )
    assert not (tmp_path / "config.json").exists()


def test_history_past_the_input_limit_is_rejected_before_the_dataset_is_summarized(
    tmp_path, monkeypatch
):
    monkeypatch.delattr(statistics, "compute_statistics")
    with pytest.raises(errors.InputError, match="the limit is 20,000"):
        helpers.train("bc", tmp_path, helpers.create_arrays(observation=(400,)), history=64)


def test_run_stores_its_first_observations(tmp_path):
    arrays = helpers.create_arrays(length=100)
    helpers.train("bc", tmp_path, arrays)
    np.testing.assert_array_equal(Workdir(tmp_path).read_sample(), arrays["observations"][:64])
