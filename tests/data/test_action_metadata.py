"""Propensities, action masks and the reward offset, in every format that has them."""

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors, load_dataset
from rem_tsrl.data import alignment, chunks, statistics
from tests.data import formats
from tests.data.test_minari import DISCRETE_SPACE

MASKS = np.array([[1, 1, 0, 0], [0, 1, 1, 0], [1, 0, 1, 0], [1, 0, 0, 1], [0, 0, 1, 1]])
PROPENSITIES = np.float32([0.5, 0.25, 0.125, 1, 0.75])
KEYS = {"propensity_key": "probability", "action_mask_key": "mask"}


def create_arrays(**changes):
    """Returns an episode that terminates after two steps, and one that times out after three."""
    return {
        "observations": np.float32([[0], [1], [10], [11], [12]]),
        "next_observations": np.float32([[1], [2], [11], [12], [13]]),
        "actions": np.array([0, 1, 2, 0, 2]),
        "rewards": np.arange(1.0, 6),
        "terminals": np.arange(5) == 1,
        "timeouts": np.arange(5) == 4,
        "probability": PROPENSITIES,
        "mask": MASKS,
    } | changes


def list_metadata(dataset):
    """Returns each usable step's propensity, mask and, unless it is terminal, next mask."""
    return [
        (
            episode.propensities[t],
            episode.action_masks[t].tolist(),
            None if episode.terminal[t] else episode.action_masks[t + 1].tolist(),
        )
        for episode in dataset
        for t in np.flatnonzero(episode.usable)
    ]


def list_expected_metadata(final_mask=None):
    masks = [*MASKS.tolist(), final_mask]
    steps = range(4 if final_mask is None else 5)
    return [(PROPENSITIES[t], masks[t], None if t == 1 else masks[t + 1]) for t in steps]


def test_a_step_whose_successor_has_no_mask_is_not_trained_on(tmp_path):
    np.savez(tmp_path / "data.npz", **create_arrays())
    dataset = load_dataset(tmp_path / "data.npz", **KEYS)
    assert list_metadata(dataset) == list_expected_metadata()
    assert (dataset.task.has_action_masks, dataset.task.action_size) == (True, 4)
    assert not any("not read" in note for note in dataset.notes)


def test_masks_in_nested_observations_include_the_final_one():
    arrays = create_arrays()
    final_masks = np.vstack([MASKS[1:], [0, 1, 0, 0]])
    for name, masks in [("observations", MASKS), ("next_observations", final_masks)]:
        arrays[name] = {"state": arrays[name], "mask": masks}
    dataset = load_dataset(arrays, **KEYS | {"action_mask_key": "observations/mask"})
    assert list_metadata(dataset) == list_expected_metadata([0, 1, 0, 0])


def test_masks_may_have_a_row_for_each_final_observation():
    arrays = create_arrays(observations=np.float32([0, 1, 2, 10, 11, 12, 13])[:, None])
    arrays["mask"] = np.insert(MASKS, [2, 5], [[0, 0, 0, 0], [0, 1, 0, 0]], axis=0)
    del arrays["next_observations"]
    assert list_metadata(load_dataset(arrays, **KEYS)) == list_expected_metadata([0, 1, 0, 0])


def test_columns_belong_to_action_values_that_the_dataset_skips():
    actions = np.array([0, 2, 2, 0, 2])
    matrix = np.eye(4)[actions] * PROPENSITIES[:, None]
    arrays = create_arrays(actions={"gear": actions}, probability=matrix)
    dataset = load_dataset(arrays, **KEYS)
    assert list_metadata(dataset) == list_expected_metadata()
    assert dataset.to_arrays()["actions"]["gear"].tolist() == [0, 2, 2, 0]
    episodes = load_dataset(arrays, propensity_key="probability")
    assert np.concatenate([e.propensities for e in episodes]).tolist() == PROPENSITIES.tolist()


@pytest.mark.parametrize("next_masks", [{}, {"next_mask": np.roll(MASKS, -1, axis=0)}])
def test_convert_and_missing_values_preserve_the_metadata(tmp_path, next_masks):
    arrays = create_arrays(**next_masks)
    rem_tsrl.convert(arrays, str(tmp_path / "rlds"), missing="-999", reward_offset=-1, **KEYS)
    dataset = load_dataset(tmp_path / "rlds")
    expected = list_expected_metadata(MASKS[0].tolist() if next_masks else None)
    assert list_metadata(dataset) == expected
    assert (dataset.task.has_action_masks, dataset.reward_offset) == (True, -1)


def test_minari_infos_align_with_observations_and_with_steps(tmp_path):
    episode = {
        "observations": np.float32([[0], [1], [2]]),
        "actions": [0, 1],
        "rewards": [1.0, 2],
        "terminations": [False, False],
        "infos/mask": MASKS[:3],
        "infos/probability": [0, 0.5, 0.25],
    }
    spaces = {"observation_space": {"type": "Box", "shape": [1]}}
    spaces["action_space"] = DISCRETE_SPACE | {"n": 4}
    formats.write_minari(tmp_path / "data", spaces, [episode])
    dataset = load_dataset(tmp_path, **{flag: f"infos/{key}" for flag, key in KEYS.items()})
    masks = MASKS.tolist()
    assert list_metadata(dataset) == [(0.5, masks[0], masks[1]), (0.25, masks[1], masks[2])]
    with pytest.raises(errors.InputError, match="episode 0: it has no 'mask'"):
        load_dataset(tmp_path, action_mask_key="mask")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"probability": [1, 1, 0, 1, 1]}, "logged action in row 2 has 0"),
        ({"probability": [1, np.nan, 1, 1, 1]}, "logged action in row 1 has nan"),
        ({"probability": [50, 1, 1, 1, 1]}, "logged action in row 0 has 50"),
        ({"probability": list("abcde")}, "must hold numbers"),
        ({"probability": PROPENSITIES[:4]}, "one row a step"),
        ({"mask": 1 - MASKS}, "does not allow the action that row 0 takes"),
        ({"mask": np.where(MASKS, 0, -np.inf)}, "but row 0 has -inf"),
        ({"mask": np.ones((5, 2))}, "has 2, and row 2 takes action 2"),
        ({"next_mask": np.ones((5, 3))}, "differ in shape"),
        ({"actions": np.linspace(0, 1, 5)}, "needs one discrete action"),
    ],
)
def test_invalid_metadata_is_named(changes, message):
    with pytest.raises(errors.InputError, match=message):
        load_dataset(create_arrays(**changes), **KEYS)


def test_an_absent_field_is_named():
    with pytest.raises(errors.InputError, match="Did you mean probability"):
        load_dataset(create_arrays(), propensity_key="probabilty")
    with pytest.raises(errors.InputError, match="has no such field"):
        load_dataset(list(load_dataset(create_arrays())), propensity_key="probability")


def test_alignment_moves_mask_columns_with_their_labels():
    arrays = create_arrays(actions=np.array(list("bcdbd")), mask=MASKS[:, :3])
    dataset = load_dataset(arrays, **KEYS)
    task = load_dataset(
        create_arrays(actions=np.array(list("abcdd")), mask=np.ones((5, 4))), **KEYS
    ).task
    episode = next(iter(alignment.align_with_task(dataset, task)))
    assert episode.actions.tolist() == [1, 2]
    assert episode.action_masks[:2].tolist() == [[0, 1, 1, 0], [0, 0, 1, 1]]


def test_a_chunk_has_the_mask_of_every_observation():
    episodes = list(load_dataset(create_arrays(), **KEYS))
    chunk = list(chunks.iterate_chunks(episodes, chunks.Layout(4)))[1]
    assert chunk.frames[0][:2].ravel().tolist() == [11, 12]
    assert chunk.action_mask[:2].tolist() == MASKS[3:].tolist()


def test_only_masks_change_the_fingerprint():
    plain, with_propensities, with_masks = (
        statistics.compute_statistics(load_dataset(create_arrays(), **options), 1e9).fingerprint
        for options in ({}, {"propensity_key": "probability"}, KEYS)
    )
    assert plain == with_propensities != with_masks


def test_the_reward_offset_applies_once_and_is_absent_from_the_behavior_return():
    dataset = load_dataset(load_dataset(create_arrays(), reward_offset=-1), reward_offset=-1)
    assert dataset.to_arrays()["rewards"].tolist() == [0, 1, 2, 3, 4]
    summary = statistics.compute_statistics(dataset, 1e9)
    assert statistics.compute_mean_return(dataset, summary) == 7.5
