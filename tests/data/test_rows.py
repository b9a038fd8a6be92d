import os
import pickle
import subprocess
import sys
import threading

import h5py
import numpy as np
import polars
import pytest

import rem_tsrl
from rem_tsrl import errors, load_dataset
from rem_tsrl.data.readers import hdf5
from tests import helpers

SIX_ROWS = {
    "observations": [0, 1, 2, 10, 11, 12],
    "next_observations": [1, 2, 3, 11, 12, 13],
    "actions": [0] * 6,
    "rewards": [0] * 6,
    "terminals": [0, 0, 1, 0, 0, 0],
    "timeouts": [0, 0, 0, 0, 0, 1],
}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def test_stored_successors_are_kept_at_terminals_and_timeouts():
    transitions = helpers.list_transitions(load_dataset(SIX_ROWS))
    assert len(transitions) == 6
    assert transitions[2] == (2, 0, 0, True, 3)
    assert transitions[5] == (12, 0, 0, False, 13)


def test_a_terminal_row_that_leads_to_the_next_start_has_no_successor():
    transitions = helpers.list_transitions(
        load_dataset(SIX_ROWS | {"next_observations": [1, 2, 10, 11, 12, 13]})
    )
    assert transitions[2] == (2, 0, 0, True, None)


def test_a_timeout_without_a_successor_loses_its_transition_but_not_its_reward():
    step = np.arange(15)
    arrays = {
        "observations": step,
        "actions": step,
        "rewards": step // 5 + 1,
        "terminals": step < 0,
        "timeouts": step % 5 == 4,
    }
    dataset = load_dataset(arrays)
    assert [episode.total_reward for episode in dataset] == [5, 10, 15]
    assert [(t[0], t[4]) for t in helpers.list_transitions(dataset)] == [
        (i, i + 1) for i in step if i % 5 < 4
    ]


def test_hdf5_npz_and_pickled_npy_give_the_same_episodes(tmp_path):
    arrays = helpers.create_arrays()
    np.savez(tmp_path / "data.npz", **arrays)
    np.save(
        tmp_path / "data.npy", arrays | {"observations": np.asfortranarray(arrays["observations"])}
    )
    write_hdf5(
        tmp_path / "data.hdf5",
        arrays
        | {
            "rewards": arrays["rewards"][:, None],
            "terminals": 1.0 * arrays["terminals"],
            "metadata/algorithm": b"SAC",
        },
    )
    for path in tmp_path.iterdir():
        helpers.assert_same_episodes(load_dataset(path), load_dataset(arrays))


@pytest.mark.parametrize("shuffle", [False, True])
def test_gzipped_hdf5_with_ragged_and_unwritten_chunks(tmp_path, shuffle):
    arrays = helpers.create_arrays()
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        for key, values in arrays.items():
            stored = file.create_dataset(
                key,
                values.shape,
                values.dtype,
                chunks=(64, 2)[: values.ndim] if key != "actions" else (64, 1),
                compression="gzip",
                shuffle=shuffle,
            )
            written = slice(64 if key == "rewards" else None)
            stored[written] = values[written]
    arrays["rewards"][64:] = 0
    helpers.assert_same_episodes(load_dataset(tmp_path / "data.hdf5"), load_dataset(arrays))


def test_hdf5_is_called_from_one_thread_while_chunks_are_decompressed(tmp_path, monkeypatch):
    """Concurrent calls corrupt the library's state, though too rarely for a test to observe."""
    expected, thread_ids = np.arange(1000.0), set()

    def get_id(array):
        thread_ids.add(threading.get_ident())
        return array._id

    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file.create_dataset("values", data=expected, chunks=(10,), compression="gzip")
    monkeypatch.setattr(h5py.Dataset, "id", property(get_id))
    with h5py.File(tmp_path / "data.hdf5") as file:
        np.testing.assert_array_equal(hdf5.ArrayGroup(file)["values"], expected)
    assert thread_ids == {threading.get_ident()}


@pytest.mark.parametrize("key", ["masks", "discounts", "not_dones"])
def test_masks_stop_bootstrapping_and_terminals_then_end_trajectories(key):
    arrays = SIX_ROWS | {"terminals": [0, 0, 1, 0, 0, 1], key: [1, 0, 1, 1, 1, 0]}
    del arrays["timeouts"]
    dataset = load_dataset(arrays)
    assert [episode.terminal.tolist() for episode in dataset] == [[0, 1, 0], [0, 0, 1]]
    assert all(episode.has_successor.all() for episode in dataset)


def test_constant_discounts_do_not_override_terminals():
    dataset = load_dataset(SIX_ROWS | {"discounts": [0.99] * 6})
    helpers.assert_same_episodes(dataset, load_dataset(SIX_ROWS))


def test_done_without_terminated_is_a_timeout():
    arrays = {"obs": [0, 1, 10, 11, 20], "action": [0] * 5, "reward": [1, 2, 3, 4, 5]}
    dataset = load_dataset(arrays | {"terminated": [0, 0, 0, 1, 0], "done": [0, 1, 0, 1, 0]})
    assert [(t[0], t[4]) for t in helpers.list_transitions(dataset)] == [
        (0, 1),
        (10, 11),
        (11, None),
    ]


def test_flat_files_need_neither_tensorflow_nor_jax(tmp_path):
    np.savez(tmp_path / "data.npz", **SIX_ROWS)
    write_hdf5(tmp_path / "data.h5", SIX_ROWS)
    code = "import rem_tsrl, sys; [rem_tsrl.inspect(f) for f in ('data.npz', 'data.h5')]"
    code += "; print({'tensorflow', 'jax'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "set()\n"
    )


def test_a_pickle_is_never_executed(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    np.save(tmp_path / "data.npy", [{"observations": Payload()}])
    np.savez(tmp_path / "data.npz", **SIX_ROWS | {"observations": [Payload()]})
    (tmp_path / "bare.npy").write_bytes(pickle.dumps(Payload()))
    for name, cause in [
        ("data.npy", "mkdir"),
        ("data.npz", "Object arrays"),
        ("bare.npy", "magic"),
    ]:
        with pytest.raises(errors.InputError, match=f"{name}.*{cause}"):
            load_dataset(tmp_path / name)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("name", ["data.hdf5", "data.npz", "data.npy"])
def test_truncated_file_is_rejected_by_name(tmp_path, name):
    path, arrays = tmp_path / name, helpers.create_arrays()
    {".hdf5": write_hdf5, ".npz": lambda path, arrays: np.savez(path, **arrays), ".npy": np.save}[
        path.suffix
    ](path, arrays)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(errors.InputError, match=f"{name}: .*(truncated|not a zip)"):
        load_dataset(path)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"rewards": [0] * 5}, "one row a step.*'rewards': 5"),
        ({"terminals": [0, 0, 0.5, 0, 0, 0]}, "terminals must be 0 or 1, but row 2 has 0.5"),
        ({"rewards": np.zeros((6, 2))}, r"one number a step, not shape \(6, 2\)"),
        ({"rewards": list("abcdef")}, "rewards must be an array of numbers"),
        ({"terminals": None, "dones": [0] * 6}, "no array called terminals.*dones"),
        ({"valids": [1, 1, 1, 1, 0, 0]}, "valids is 0 in row 4"),
    ],
)
def test_malformed_arrays_name_the_cause(overrides, cause):
    with pytest.raises(errors.InputError, match=cause):
        load_dataset(
            {key: value for key, value in (SIX_ROWS | overrides).items() if value is not None}
        )


def test_d3rlpy_file_gives_its_transitions(tmp_path):
    file = {"columns": ["observations"], "num_episodes": 2, "version": "2.1"}
    for i, terminated in enumerate([True, False]):
        file |= {
            f"observations_{i}_0": [[1.0], [2.0]],
            f"observations_{i}_1": [[3.0], [4.0]],
            f"actions_{i}": [[0.0], [2.0]],
            f"rewards_{i}": [[5.0], [6.0]],
            f"terminated_{i}": terminated,
        }
    first = ([1, 3], 0, 5, False, [2, 4])
    dataset = load_dataset(write_hdf5(tmp_path / "data.h5", file))
    assert helpers.list_transitions(dataset) == [first, ([2, 4], 2, 6, True, None), first]
    assert rem_tsrl.inspect(dataset)["num_actions"] == 3


def test_every_real_hdf5_file_gives_the_counts_of_its_arrays(real_data):
    for path in sorted((real_data / "d4rl_hdf5").glob("*.hdf5")):
        with h5py.File(path) as file:
            terminals, timeouts = file["terminals"][:] > 0, file["timeouts"][:] > 0
            dropped_count = 0 if "next_observations" in file else (timeouts & ~terminals).sum()
            expected = {
                "episodes": (terminals | timeouts).sum(),
                "transitions": len(terminals) - dropped_count,
                "terminals": terminals.sum(),
                "reward_sum": file["rewards"][:].sum(dtype=float),
            }
        summary = rem_tsrl.inspect(path)
        assert {key: summary[key] for key in expected} == pytest.approx(expected, rel=1e-5), (
            path.name
        )


def test_every_real_subset_keeps_all_rows_and_no_false_successor(real_data):
    for path in sorted((real_data / "d4rl_10k").glob("*.npy")):
        (arrays,), episodes = np.load(path, allow_pickle=True), list(load_dataset(path))
        has_successor = np.concatenate([e.has_successor for e in episodes])
        np.testing.assert_array_equal(
            np.concatenate([e.observations[1:] for e in episodes]), arrays["next_observations"]
        )
        np.testing.assert_array_equal(
            np.concatenate([e.terminal for e in episodes]), arrays["terminals"]
        )
        np.testing.assert_array_equal(
            has_successor, ~arrays["terminals"] | ("antmaze" in path.name)
        )


def test_the_reset_that_antmaze_does_not_flag_is_never_trained_on(real_data):
    dataset = load_dataset(real_data / "d4rl_hdf5/antmaze-umaze-diverse-v0.hdf5")
    assert [len(episode) for episode in dataset] == [1001, 997]
    assert (
        max(np.hypot(*np.subtract(t[4], t[0])[:2]) for t in helpers.list_transitions(dataset)) < 0.5
    )


def test_antmaze_goal_steps_are_terminal_inside_their_episode():
    at_goal = np.arange(6) >= 2
    arrays = {
        "observations": np.ones((6, 29)),
        "actions": np.zeros((6, 8)),
        "rewards": at_goal,
        "terminals": at_goal,
    }
    (episode,) = load_dataset(arrays)
    assert (episode.terminal.sum(), episode.has_successor.sum(), episode.total_reward) == (4, 5, 4)


@pytest.mark.parametrize("as_table", [False, True])
def test_successors_that_were_made_by_rolling_are_dropped_at_episode_ends(as_table):
    states = np.array([0, 1, 10, 11, 20, 21])
    arrays = {
        "obs": states,
        "next_obs": np.roll(states, -1),
        "action": states / 9,
        "reward": states,
    }
    arrays |= {"terminal": states == 11, "timeout": np.isin(states, [1, 21])}
    dataset = load_dataset(polars.DataFrame(arrays) if as_table else arrays)
    transitions = [(t[0], t[4]) for t in helpers.list_transitions(dataset)]
    assert transitions == [(0, 1), (10, 11), (11, None), (20, 21)]
    assert dataset.notes == (
        "false successors, which are not used: 3 (row 1, 3, 5)",
        "steps that are not trained on, whose rewards sum to 22 (--last_reward train makes each "
        "episode's last step terminal): 2 (row 1, 5)",
    )


def test_shuffled_rows_are_reordered():
    arrays = helpers.create_arrays(rows=300, length=5)
    ends = (arrays["terminals"] | arrays["timeouts"])[:, None]
    arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0) + 100 * ends
    order = np.random.default_rng(0).permutation(300)
    shuffled = load_dataset({name: values[order] for name, values in arrays.items()})
    episodes = (
        sorted(dataset, key=lambda e: e.rewards[0]) for dataset in (shuffled, load_dataset(arrays))
    )
    helpers.assert_same_episodes(*episodes)


def test_rows_that_cannot_be_reordered_are_independent_transitions(tmp_path):
    arrays = helpers.create_arrays() | {
        "next_observations": helpers.create_arrays(seed=1)["observations"]
    }
    assert not load_dataset(arrays).ordered
    for settings in ({"history": 2, "favour_best": 0}, {"favour_best": 1}):
        with pytest.raises(errors.InputError, match="out of order"):
            helpers.train("bc", tmp_path, arrays, **settings)
    helpers.train("td3_bc", tmp_path, arrays, favour_best=None, alpha=None)
    assert rem_tsrl.load_policy(tmp_path).normalizer.compute_episode_quality(-9, 1, True) == 1
    with pytest.raises(errors.InputError, match="order"):
        rem_tsrl.evaluate(tmp_path, data=arrays)
