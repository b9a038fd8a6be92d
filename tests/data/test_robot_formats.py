"""OGBench, robomimic and LeRobot, on samples that `tests/fixtures/formats/generate.py` made.

Each sample has episodes of 5, 4 and 6 steps, whose state is (episode, step).
"""

import json
import shutil

import h5py
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors, load_dataset
from rem_tsrl.data import parts
from tests import helpers
from tests.data.formats import SAMPLES

LENGTHS = (5, 4, 6)


def assert_colors_equal(frames, episode_index, tolerance=0):
    """Checks that frame t has the color that encodes its episode and step t."""
    colors = np.array([[80 * episode_index, 40 * step % 256, 128] for step in range(len(frames))])
    expected = np.broadcast_to(colors[:, None, None], frames.shape)
    np.testing.assert_allclose(frames, expected, atol=tolerance)


@pytest.mark.parametrize("layout", ["raw", "regular", "compact"])
def test_ogbench_layouts_give_the_transitions_of_its_loader(layout):
    dataset, arrays = (
        load_dataset(SAMPLES / f"ogbench_{layout}.npz"),
        np.load(SAMPLES / "ogbench_regular.npz"),
    )
    has_rewards = layout != "raw"
    rewards, terminal = arrays["rewards"], arrays["masks"] == 0
    assert terminal.sum() == 2
    if not has_rewards:
        rewards, terminal = np.zeros_like(rewards), np.zeros_like(terminal)
    columns = (
        arrays["observations"],
        arrays["actions"],
        rewards,
        terminal,
        arrays["next_observations"],
    )
    expected = list(zip(*(column.tolist() for column in columns), strict=True))
    assert helpers.list_transitions(dataset) == expected
    assert (dataset.has_rewards, len(list(dataset))) == (has_rewards, 3)


def test_robomimic_demos_are_read_in_numeric_order_with_their_final_observations():
    dataset = load_dataset(SAMPLES / "robomimic.hdf5")
    for index, (episode, length) in enumerate(zip(dataset, LENGTHS, strict=True)):
        observations = parts.unpack_observations(dataset.task, episode.observations)
        assert observations["position"].tolist() == [[index, step] for step in range(length + 1)]
        assert_colors_equal(observations["camera_image"], index)
        assert episode.actions.tolist() == [[step / 4, -index] for step in range(length)]
        successes = [index == 0 and step >= 3 for step in range(length)]
        assert episode.terminal.tolist() == episode.rewards.tolist() == successes
        assert episode.has_successor.all()
    assert dataset.notes == ("entries that are not read: 1 (states)",)


def test_robomimic_filter_keys_are_splits():
    dataset = load_dataset(SAMPLES / "robomimic.hdf5", split="train", observation_keys="position")
    assert [episode.observations[0].tolist() for episode in dataset] == [[0, 0], [2, 0]]
    with pytest.raises(errors.InputError, match="Unknown split 'valid'.*train"):
        load_dataset(SAMPLES / "robomimic.hdf5", split="valid")


def test_robomimic_file_of_simulator_states_has_no_rewards(tmp_path):
    path = shutil.copy(SAMPLES / "robomimic.hdf5", tmp_path)
    with h5py.File(path, "a") as file:
        for demo in file["data"].values():
            for key in ("obs", "next_obs", "rewards", "dones"):
                del demo[key]
    dataset = load_dataset(path)
    assert not dataset.has_rewards
    assert helpers.list_transitions(dataset)[4] == ([1, 0], [0, -1], 0, False, [1, 1])


def test_robomimic_demo_with_unequal_arrays_is_named(tmp_path):
    path = shutil.copy(SAMPLES / "robomimic.hdf5", tmp_path)
    with h5py.File(path, "a") as file:
        del file["data/demo_2/rewards"]
        file["data/demo_2/rewards"] = [0.0]
    with pytest.raises(errors.InputError, match="demo_2: .*1 rewards"):
        load_dataset(path)


@pytest.mark.parametrize("version", [2, 3])
def test_lerobot_frames_match_their_rows(version):
    dataset = load_dataset(SAMPLES / f"lerobot_v{version}")
    assert dataset.has_rewards == (version == 3)
    for index, (episode, length) in enumerate(zip(dataset, LENGTHS, strict=True)):
        observations = parts.unpack_observations(dataset.task, episode.observations[:-1])
        assert observations["observation.state"].tolist() == [[index, t] for t in range(length)]
        assert_colors_equal(observations["observation.images.top"], index, tolerance=8)  # AV1.
        assert_colors_equal(observations["observation.images.wrist"], index)
        assert episode.actions.tolist() == [[step / 4, -index] for step in range(length)]
        if version == 3:
            assert episode.rewards.tolist() == [10 * index + step for step in range(length)]
            assert episode.terminated == (index == 1)
    assert dataset.notes[-1].endswith("2 (episode 0, 2)" if version == 3 else "(episode 0, 1, 2)")


@pytest.mark.parametrize(
    ("key", "shapes"),
    [("state", [(2,)]), ("observation.images.top", [(64, 64, 3)]), ("images.wrist", [(16, 16, 3)])],
)
def test_lerobot_features_are_selected_by_key(key, shapes):
    dataset = load_dataset(SAMPLES / "lerobot_v3", observation_keys=key)
    assert [episode.observations.shape[1:] for episode in dataset] == shapes * 3


def test_lerobot_episode_with_missing_rows_or_frames_is_named(tmp_path):
    directory = shutil.copytree(SAMPLES / "lerobot_v2", tmp_path / "sample")
    videos = sorted(directory.rglob("*.mp4"))
    shutil.copy(videos[1], videos[2])
    with pytest.raises(errors.InputError, match="episode 2: .*000002.mp4 has no frame at 0.133 s"):
        list(load_dataset(directory))
    records = directory / "meta/episodes.jsonl"
    records.write_text(records.read_text().replace('"length": 4', '"length": 7'))
    with pytest.raises(errors.InputError, match="has 4 frames of episode 1, but .* says 7"):
        load_dataset(directory)
    (directory / "meta/info.json").write_text(json.dumps({"codebase_version": "v1.6"}))
    with pytest.raises(errors.InputError, match="version is v1.6"):
        load_dataset(directory)


@pytest.mark.parametrize("name", ["lerobot_v2", "lerobot_v3", "robomimic.hdf5"])
def test_image_size_resizes_every_camera_and_survives_convert(tmp_path, name):
    dataset = load_dataset(SAMPLES / name, image_size=(10, 8))
    assert {part.shape for part in dataset.task.images} == {(10, 8, 3)}
    for index, episode in enumerate(dataset):
        for frames in parts.split_fields(episode.observations[:-1])[1:]:
            assert_colors_equal(frames, index, tolerance=8)
    converted = load_dataset(rem_tsrl.convert(dataset, tmp_path))
    helpers.assert_same_episodes(converted, dataset)
    assert (converted.task, converted.has_rewards) == (dataset.task, dataset.has_rewards)
