"""Every reward of a source is trained on, or reported with a count and a location."""

import dataclasses

import numpy as np
import pytest

from rem_tsrl import errors, load_dataset
from tests import helpers
from tests.data import recordings
from tests.data import test_every_format as writers

WRITERS = [
    writers.write_npz,
    writers.write_csv,
    writers.write_minari_hdf5,
    writers.write_minari_arrow,
    writers.write_d3rlpy,
    writers.write_robomimic,
    writers.write_lerobot_3,
]


def create_truncated_episodes(step_reward):
    """Returns 12 truncated episodes with a last reward of 5, and else `step_reward` or noise."""
    episodes = []
    for episode in recordings.generate_episodes(seed=0):
        rewards = episode.rewards if step_reward is None else np.full(len(episode), step_reward)
        rewards = np.append(rewards[:-1], 5).astype(np.float32)
        terminal = np.zeros(len(episode), bool)
        episodes.append(dataclasses.replace(episode, rewards=rewards, terminal=terminal))
    return episodes


def count_last_rewards(dataset):
    return sum(transition[2:4] == (5, True) for transition in helpers.list_transitions(dataset))


@pytest.mark.parametrize("step_reward", [0, -1])
@pytest.mark.parametrize("write", WRITERS)
def test_rewards_only_on_last_steps_are_trained_on(tmp_path, write, step_reward):
    source = write(tmp_path, create_truncated_episodes(step_reward), False)
    dataset = load_dataset(source)
    assert count_last_rewards(dataset) == 12
    assert any("made terminal" in note and ": 12 (" in note for note in dataset.notes)
    ignoring = load_dataset(source, last_reward="ignore")
    assert count_last_rewards(ignoring) == 0
    assert any("sum to 60: 12 (" in note for note in ignoring.notes)


@pytest.mark.parametrize("write", WRITERS)
def test_last_rewards_beside_other_rewards_are_reported(tmp_path, write):
    source = write(tmp_path, create_truncated_episodes(step_reward=None), False)
    dataset = load_dataset(source)
    assert count_last_rewards(dataset) == 0
    assert any("sum to 60 (--last_reward train" in note for note in dataset.notes)
    assert count_last_rewards(load_dataset(source, last_reward="train")) == 12


@pytest.mark.parametrize(("last_reward", "note_count"), [(3, 0), (100, 1)])
def test_end_of_one_long_recording_is_reported_only_for_a_large_reward(last_reward, note_count):
    arrays = helpers.create_arrays(4) | {"rewards": [1, 2, 1, last_reward]}
    assert len(load_dataset(arrays).notes) == note_count


def test_table_without_a_reward_loads_only_on_request():
    table = writers.create_table(recordings.generate_episodes(seed=0), has_final=True)
    with pytest.raises(errors.InputError, match="--reward_key"):
        load_dataset(table.drop("reward"))
    dataset = load_dataset(table.drop("reward"), require_table_reward=False)
    assert not dataset.has_rewards
    assert len(helpers.list_transitions(dataset)) == len(table)
    assert load_dataset(table, require_table_reward=False).has_rewards


def test_table_with_only_an_episode_column_trains_on_its_last_rewards(tmp_path):
    lines = [f"{row // 5},{row % 7},{row % 3 / 2},{3 * (row % 5 == 4)}" for row in range(1000)]
    lines[9] = "1,2,,3"  # A step that lacks its action cannot be trained on.
    (tmp_path / "data.csv").write_text("\n".join(["episode,obs,action,reward", *lines]))
    dataset = load_dataset(tmp_path / "data.csv")
    assert sum(transition[2] for transition in helpers.list_transitions(dataset)) == 3 * 199
    assert "steps that are not trained on, whose rewards sum to 3: 1 (line 11)" in dataset.notes
