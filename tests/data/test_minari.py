import json
import shutil

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

import rem_tsrl
from rem_tsrl import errors, load_dataset
from tests import helpers
from tests.data import formats

DISCRETE_SPACE = {"type": "Discrete", "dtype": "int64", "start": 0, "n": 5}
NESTED_SPACE = {
    "type": "Dict",
    "subspaces": {
        "b": {"type": "Box", "shape": [2]},
        "a": {"type": "Tuple", "subspaces": [DISCRETE_SPACE | {"n": 12}]},
    },
}


def list_expected_transitions(index):
    return [
        ([index, 0, 1], 3, 5, False, [index, 2, 3]),
        ([index, 2, 3], 1, 6, index % 2 == 1, [index, 4, 5]),
    ]


def write_hdf5(directory):
    episodes = [
        {
            "observations/b": np.arange(6.0).reshape(3, 2),
            "observations/a/_index_0": [index] * 3,
            "actions": [3, 1],
            "rewards": [5.0, 6.0],
            "terminations": [False, index % 2 == 1],
        }
        for index in range(12)
    ]
    formats.write_minari(
        directory / "data",
        {"observation_space": NESTED_SPACE, "action_space": DISCRETE_SPACE},
        episodes,
    )


def test_hdf5_episodes_are_in_numeric_order_with_every_transition(tmp_path):
    write_hdf5(tmp_path / "toy-v0")
    dataset = load_dataset(tmp_path / "toy-v0")
    assert helpers.list_transitions(dataset) == [
        step for index in range(12) for step in list_expected_transitions(index)
    ]
    assert dataset.task.action_levels == (5,)
    assert dataset.task.observation_levels == (12, 0, 0)


def write_arrow(directory, jpeg=False):
    pairs = pa.FixedSizeListArray.from_arrays(np.arange(6.0), 2)
    observations = pa.StructArray.from_arrays([pa.array([{"0": 0}] * 3), pairs], ["a", "b"])
    images = [bytes(imagecodecs.jpeg8_encode(np.full((32, 32, 3), 100, np.uint8)))] * 3
    table = {
        "observations": images if jpeg else observations,
        "actions": [3, 1, 99],
        "rewards": [5.0, 6, 99],
        "terminations": [False, False, True],
    }
    (directory / "0").mkdir(parents=True)
    pa.feather.write_feather(pa.table(table), directory / "0/part-0.arrow")
    spaces = {
        "observation_space": {"type": "Box", "shape": [32, 32, 3]} if jpeg else NESTED_SPACE,
        "action_space": DISCRETE_SPACE,
    }
    metadata = {"data_format": "arrow", "total_episodes": 1, "total_steps": 2}
    (directory / "metadata.json").write_text(
        json.dumps(metadata | {k: json.dumps(v) for k, v in spaces.items()})
    )


@pytest.mark.parametrize("jpeg", [False, True])
def test_arrow_drops_its_padding_row(tmp_path, jpeg):
    write_arrow(tmp_path, jpeg)
    (episode,) = load_dataset(tmp_path)
    if jpeg:
        np.testing.assert_allclose(episode.observations[:], np.full((3, 32, 32, 3), 100), atol=1)
    else:
        assert helpers.list_transitions([episode]) == list_expected_transitions(0)


def write_scalar_episodes(directory, observation_counts, terminated=False):
    """Writes episodes of three steps, whose rewards are 1, 2 and 3."""
    steps = {"actions": [0, 1, 2], "rewards": [1, 2, 3], "terminations": [False, False, terminated]}
    spaces = {"observation_space": {"type": "Box", "shape": []}, "action_space": DISCRETE_SPACE}
    episodes = [
        steps | {"observations": np.arange(count, dtype=float)} for count in observation_counts
    ]
    formats.write_minari(directory, spaces, episodes)
    return directory


@pytest.mark.parametrize("terminated", [False, True])
def test_episode_without_a_final_observation_keeps_its_reward_and_is_reported(tmp_path, terminated):
    dataset = load_dataset(write_scalar_episodes(tmp_path / "data", [4, 3, 4], terminated))
    assert [episode.total_reward for episode in dataset] == [6, 6, 6]
    assert [episode.usable.sum() for episode in dataset] == [3, 2 + terminated, 3]
    assert dataset.notes[0] == "episodes without a final observation: 1 (episode 1)"
    assert any("sum to 3" in note for note in dataset.notes) != terminated


@pytest.mark.parametrize("observation_count", [2, 5])
def test_episode_with_any_other_number_of_observations_is_rejected(tmp_path, observation_count):
    with pytest.raises(errors.InputError, match=f"episode 1: .*{observation_count} observations"):
        list(load_dataset(write_scalar_episodes(tmp_path / "data", [4, observation_count])))


def test_hdf5_and_arrow_samples_give_the_same_episodes_and_environment():
    hdf5, arrow = (load_dataset(formats.SAMPLES / f"minari/{n}-v0") for n in ("hdf5", "arrow"))
    helpers.assert_same_episodes(hdf5, arrow)
    assert [episode.actions.ravel().tolist() for episode in hdf5] == [[0, 0.25, 0.5, 0.75, 1]] * 2
    assert hdf5.env == arrow.env
    assert hdf5.env.startswith("Pendulum-v1?g=4.0&max_episode_steps=5&reference_returns=")
    assert hdf5.notes == arrow.notes == ()


def test_run_is_scored_in_the_recorded_environment_against_its_reference_returns(tmp_path):
    summary = helpers.train("bc", tmp_path, formats.SAMPLES / "minari/hdf5-v0", eval_episodes=2)
    assert summary["env"] == "Pendulum-v1"
    for result in (summary, rem_tsrl.evaluate(tmp_path)):
        (mean_return,) = result["returns"]
        assert -16.3 * 5 < mean_return < 0  # Five steps, not the default 200.
        assert result["normalized_scores"] == pytest.approx([100 * (mean_return + 50) / 40])


@pytest.mark.parametrize(
    ("change", "expected_env"),
    [
        ({"entry_point": "payload:Env", "kwargs": {"render_mode": "human"}}, "Pendulum-v1"),
        ({"id": "payload:Pendulum-v1"}, ""),
        ({"additional_wrappers": [{"name": "Custom", "entry_point": "payload:Custom"}]}, ""),
    ],
)
def test_env_spec_never_names_code(tmp_path, change, expected_env):
    directory = shutil.copytree(formats.SAMPLES / "minari/hdf5-v0/data", tmp_path / "data")
    metadata = json.loads((directory / "metadata.json").read_text())
    metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | change)
    (directory / "metadata.json").write_text(json.dumps(metadata))
    dataset = load_dataset(directory)
    assert dataset.env.partition("?")[0] == expected_env
    assert "payload" not in dataset.env
    assert "render_mode" not in dataset.env
    assert ["needs --env" in note for note in dataset.notes] == ([] if expected_env else [True])
