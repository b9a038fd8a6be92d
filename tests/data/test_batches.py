import dataclasses
import itertools
import subprocess
import sys

import jax
import numpy as np
import polars
import pytest

from rem_tsrl import errors, load_dataset, specs
from rem_tsrl.data import Dataset, episode, replay_buffer


def create_counting_arrays(row_count=60):
    """Each observation and reward is its row index. Episodes of 10 steps end in both ways."""
    step = np.arange(row_count)
    return {
        "observations": step[:, None].astype(np.float32),
        "actions": 100.5 + step[:, None].astype(np.float32),
        "rewards": step.astype(np.float32),
        "next_observations": (step + np.where(step % 10 == 9, 0.5, 1))[:, None].astype(np.float32),
        "terminals": step % 20 == 9,
        "timeouts": step % 20 == 19,
    }


def concatenate_batches(batches, count):
    return jax.tree.map(lambda *x: np.concatenate(x), *itertools.islice(batches, count))


def test_to_arrays_returns_the_arrays_that_were_loaded():
    expected = create_counting_arrays()
    arrays = load_dataset(expected).to_arrays()
    assert arrays.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(arrays[name], values, strict=True)


def test_a_table_is_a_matrix_and_a_gap_is_a_timeout():
    level = np.where(np.arange(8) == 4, np.nan, np.arange(8))
    table = polars.DataFrame({"obs_a": level, "obs_b": 1.5, "action": 0.5, "reward": 1.0})
    arrays = dataclasses.replace(load_dataset(table), is_table=True).to_arrays()
    assert arrays["observations"].tolist() == [[t, 1.5] for t in (0, 1, 2, 5, 6)]
    assert arrays["timeouts"].tolist() == [False, False, True, False, True]


@pytest.mark.parametrize("data_memory_gb", [1, 4e-6])
@pytest.mark.parametrize("n_step", [1, 3])
def test_n_step_transitions_are_exact_and_uniform(monkeypatch, n_step, data_memory_gb):
    monkeypatch.setattr(replay_buffer, "_CHUNK_BYTES", 250)
    dataset = load_dataset(create_counting_arrays(200))
    batches = dataset.iterate_batches(20, n_step=n_step, gamma=0.5, data_memory_gb=data_memory_gb)
    batch = concatenate_batches(batches, 880)
    start = batch.observation[:, 0].astype(int)
    lengths = np.minimum(n_step, 10 - start % 10)
    last = start + lengths - 1
    rewards = sum(0.5**k * (start + k) * (k < lengths) for k in range(n_step))
    np.testing.assert_array_equal(batch.reward, rewards)
    np.testing.assert_array_equal(batch.discount, 0.5**lengths * (last % 20 != 9))
    np.testing.assert_array_equal(batch.action[:, 0], 100.5 + start)
    expected = create_counting_arrays(200)["next_observations"][last]
    np.testing.assert_array_equal(batch.next_observation, expected)
    np.testing.assert_allclose(np.bincount(start, minlength=200), 88, rtol=0.5)


def test_batches_depend_only_on_the_seed():
    dataset = load_dataset(create_counting_arrays())
    first, repeat, other = (next(dataset.iterate_batches(32, seed)) for seed in (1, 1, 2))
    np.testing.assert_equal(first, repeat)
    assert first.reward.tolist() != other.reward.tolist()
    assert set(first.discount.tolist()) <= {0, 1}


def test_dicts_and_labels_keep_their_form():
    step = np.arange(12)
    observations = {
        "arm": {"angle": np.stack([step, -step], 1).astype(np.float32)},
        "camera": np.broadcast_to(step[:, None, None, None], (12, 3, 9, 9)).astype(np.uint8),
        "mode": np.array(["heat", "cool"] * 6),
    }
    actions = {"fan": np.array(["low", "mid", "high"] * 4), "valve": step + 0.5}
    source = {"observations": observations, "actions": actions, "rewards": step}
    dataset = load_dataset(source | {"terminals": step == 11})
    arrays, batch = dataset.to_arrays(), next(dataset.iterate_batches(16))
    np.testing.assert_equal([arrays["observations"], arrays["actions"]], [observations, actions])
    expected = jax.tree.map(lambda x: x[batch.reward.astype(int)], (observations, actions))
    np.testing.assert_equal((batch.observation, batch.action), expected)


def test_atari_frames_are_stacked_and_stay_bytes():
    frames = np.broadcast_to(np.arange(1, 6, dtype=np.uint8)[:, None, None], (5, 84, 84))
    episodes = [episode.create_padded_episode(frames, [0] * 5, range(5), terminated=False)]
    dataset = Dataset.from_episodes(episodes, task=specs.create_atari_task())
    arrays, batch = dataset.to_arrays(), next(dataset.iterate_batches(8))
    stacks = [[0, 0, 0, 1], [0, 0, 1, 2], [0, 1, 2, 3], [1, 2, 3, 4], [2, 3, 4, 5]]
    assert arrays["observations"][:, 7, 7].tolist() == stacks[:-1]
    assert arrays["next_observations"][:, 7, 7].tolist() == stacks[1:]
    assert batch.observation.dtype == np.uint8
    for name in ("observation", "next_observation"):
        expected = arrays[f"{name}s"][batch.reward.astype(int)]
        np.testing.assert_array_equal(getattr(batch, name), expected, strict=True)


@pytest.mark.parametrize("argument", [{"batch_size": 0}, {"n_step": 0}, {"gamma": 2}])
def test_invalid_arguments_are_refused_at_the_call(argument):
    with pytest.raises(errors.InputError, match=next(iter(argument))):
        load_dataset(create_counting_arrays()).iterate_batches(**{"batch_size": 4} | argument)


def test_importing_the_data_package_loads_no_jax():
    program = "import sys, rem_tsrl.data; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
