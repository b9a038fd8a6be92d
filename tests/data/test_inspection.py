import dataclasses

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors
from rem_tsrl.data import statistics
from rem_tsrl.data.normalizer import Normalizer
from tests import helpers


def test_faults_are_reported_with_their_locations(tmp_path):
    arrays = helpers.create_arrays(rows=100, length=50)
    arrays["terminals"][49] = True
    assert rem_tsrl.inspect(arrays)["warnings"] == []
    arrays["observations"] = np.cumsum(arrays["observations"], axis=0)
    arrays["observations"][31:] += 100
    arrays["observations"][:, 1] = 7
    arrays["rewards"][60] = np.nan
    summary = rem_tsrl.inspect(arrays, plot=tmp_path / "returns.png")
    assert sorted(summary["warnings"]) == [
        "constant columns in observations: 1",
        "jumps that no flag marks (1): episode 0 step 30",
        "non-finite rewards (1): episode 1 step 10",
    ]
    assert (tmp_path / "returns.png").read_bytes().startswith(b"\x89PNG")


def test_clean_real_datasets_have_no_jumps(real_data):
    for path in [*real_data.glob("d4rl_hdf5/*-v2.hdf5"), *real_data.glob("d4rl_10k/*.npy")]:
        warnings = rem_tsrl.inspect(path, roles=False)["warnings"]
        assert not [warning for warning in warnings if "jumps" in warning], path.name


def test_rewards_that_are_not_trained_on_are_summed_separately():
    summary = rem_tsrl.inspect(helpers.create_arrays(100) | {"rewards": np.ones(100)})
    assert (summary["reward_sum"], summary["reward_sum_trained"]) == (100, 98)


def test_a_dataset_without_rewards_has_no_returns_and_finite_statistics(tmp_path):
    source = rem_tsrl.load_dataset(helpers.create_arrays() | {"rewards": np.zeros(200)})
    dataset = dataclasses.replace(source, has_rewards=False)
    summary = rem_tsrl.inspect(dataset)
    assert not [key for key in summary if key.startswith(("reward", "return"))]
    assert "it has no rewards" in summary["warnings"][-1]
    with pytest.raises(errors.InputError, match="it has no rewards"):
        rem_tsrl.inspect(dataset, plot=tmp_path / "returns.png")
    assert "rewards" not in dataset.to_arrays()
    combined = statistics.compute_statistics(rem_tsrl.load_dataset([source, dataset]), 1e9)
    assert not combined.has_rewards
    assert Normalizer.fit(combined, "scale").compute_episode_quality(0, 25, True) == 1
