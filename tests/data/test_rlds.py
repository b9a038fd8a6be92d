import dataclasses
import io
import json
import pathlib

import hypothesis
import hypothesis.strategies as st
import imagecodecs
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors, load_dataset
from rem_tsrl.data import Episode, tfrecord
from tests import helpers
from tests.data import formats

FLAG_FEATURES = dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_)
SCALAR_FEATURES = {
    "observation": np.float32,
    "action": np.int64,
    "reward": np.float32,
    "discount": np.float32,
} | FLAG_FEATURES


def create_steps(observations, terminated):
    count = len(observations)
    return [
        {
            "observation": observation,
            "action": 99 if t == count - 1 else 10 + t,
            "reward": 99.0 if t == count - 1 else 1.0 + t,
            "discount": 0.0,
            "is_first": t == 0,
            "is_last": t == count - 1,
            "is_terminal": terminated and t == count - 1,
        }
        for t, observation in enumerate(observations)
    ]


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_padding_is_dropped_and_only_is_terminal_stops_the_bootstrap(tmp_path, tfds, file_format):
    episodes = [
        create_steps([0, 1, 2], False),
        create_steps([0, 1, 2], True),
        create_steps([5], False),
    ]
    formats.write_tfds(
        tfds, tmp_path, "toy", SCALAR_FEATURES, {"train": episodes}, file_format=file_format
    )
    first_transition = (0, 10, 1, False, 1)
    expected = [first_transition, (1, 11, 2, False, 2), first_transition, (1, 11, 2, True, None)]
    assert helpers.list_transitions(load_dataset(tmp_path / "toy")) == expected
    assert rem_tsrl.inspect(tmp_path)["reward_sum"] == 6


def test_a_pipeline_gives_the_transitions_of_the_rlds_package(tmp_path, tfds):
    rlds = pytest.importorskip("rlds")
    episodes = [create_steps(range(10 * n, 11 * n), n % 2 == 0) for n in range(2, 6)]
    directory = formats.write_tfds(tfds, tmp_path, "toy", SCALAR_FEATURES, {"train": episodes})
    stored = tfds.builder_from_directory(directory).as_dataset(split="train")
    pairs = stored.flat_map(
        lambda e: rlds.transformations.batch(e["steps"], 2, shift=1, drop_remainder=True)
    )
    expected = [
        (
            pair["observation"][0],
            pair["action"][0],
            pair["reward"][0],
            pair["is_terminal"][1],
            None if pair["is_terminal"][1] else pair["observation"][1],
        )
        for pair in pairs.as_numpy_iterator()
    ]
    assert (
        helpers.list_transitions(load_dataset(directory))
        == helpers.list_transitions(load_dataset(stored))
        == expected
    )
    doubled = rlds.transformations.map_nested_steps(
        stored, lambda step: step | {"reward": 2 * step["reward"]}
    )
    assert rem_tsrl.inspect(doubled)["reward_sum"] == 2 * sum(t[2] for t in expected)


def test_nested_observations_are_selected_by_key(tmp_path, tfds):
    features = tfds.features
    nested = {
        "arm": {"x": features.Tensor(shape=(2,), dtype=np.float64, encoding="zlib"), "y": np.int64},
        "camera": features.Image(shape=(12, 12, 3)),
        "text": features.Text(),
    }
    observations = [
        {
            "arm": {"x": np.array([t, 0.5]), "y": -t},
            "camera": np.full((12, 12, 3), t, np.uint8),
            "text": "go",
        }
        for t in range(3)
    ]
    directory = formats.write_tfds(
        tfds,
        tmp_path,
        "toy",
        SCALAR_FEATURES | {"observation": nested},
        {"train": [create_steps(observations, False)]},
    )
    (arm,), (camera,) = (load_dataset(directory, observation_keys=key) for key in ("arm", "camera"))
    assert arm.observations[2].tolist() == [2, 0.5, -2]
    np.testing.assert_array_equal(camera.observations[2], observations[2]["camera"])
    (combined,) = load_dataset(directory)
    np.testing.assert_equal(
        combined.observations[2].item(), (arm.observations[2], camera.observations[2])
    )
    with pytest.raises(errors.InputError, match="Did you mean camera"):
        load_dataset(directory, observation_keys="camra")


@pytest.mark.parametrize("legacy", [False, True])
def test_every_feature_type_is_read_as_tfds_reads_it(tmp_path, tfds, legacy):
    feature_types, rng = tfds.features, np.random.default_rng(0)

    def create_tensor(dtype, encoding="none"):
        feature = feature_types.Tensor(shape=(2, 3), dtype=dtype, encoding=encoding)
        return feature, (rng.normal(size=(2, 3)).clip(-3, 3) * 40).astype(dtype)

    cases = {
        "bool": create_tensor(np.bool_),
        "bytes": create_tensor(np.int16, "bytes"),
        "depth": (
            feature_types.Image(shape=(3, 4, 1), dtype=np.float32),
            rng.random((3, 4, 1), "f"),
        ),
        "double": create_tensor(np.float64),
        "int": create_tensor(np.int32),
        "label": (feature_types.ClassLabel(num_classes=5), 3),
        "scalar": (feature_types.Scalar(np.float32), 1.5),
        "sequence": (feature_types.Sequence(np.float32, length=2), [4, 5]),
        "text": (feature_types.Text(), "go"),
        "varying": (feature_types.Sequence(np.int64), [1]),
        "wide": (
            feature_types.Image(shape=(3, 4, 1), dtype=np.uint16),
            np.full((3, 4, 1), 999, np.uint16),
        ),
    }
    features, values = ({name: case[i] for name, case in cases.items()} for i in range(2))
    splits = {"train": [create_steps([values] * 2, False)]}
    directory = formats.write_tfds(
        tfds, tmp_path, "t", SCALAR_FEATURES | {"observation": features}, splits
    )
    if legacy:  # As releases before 4.5 wrote it. TFDS still reads that.
        features_path = pathlib.Path(directory, "features.json")
        features_path.write_text(
            json.dumps(convert_to_legacy_json(json.loads(features_path.read_text())))
        )
        assert "steps" in tfds.builder_from_directory(directory).info.features
    for name in cases.keys() - {"text", "varying"}:
        (episode,) = load_dataset(directory, observation_keys=name)
        np.testing.assert_allclose(np.ravel(episode.observations[1]), np.ravel(values[name]), 1e-6)
    assert "observation/text, observation/varying" in load_dataset(directory).notes[0]


def convert_to_legacy_json(feature):
    class_name = feature.pop("pythonClassName").replace("scalar.Scalar", "tensor_feature.Tensor")
    ((key, content),) = feature.items()
    if key == "featuresDict":
        content = {
            name: convert_to_legacy_json(child) for name, child in content["features"].items()
        }
    elif key == "sequence":
        length = int(content["length"])
        content = {
            "feature": convert_to_legacy_json(content["feature"]),
            "length": max(length, 0) or None,
        }
    elif key == "classLabel":
        content = {"num_classes": 5}
    elif key != "text":
        content |= {"shape": list(map(int, content["shape"].get("dimensions", [])))}
        content |= {"encoding_format": "png"} if key == "image" else {}
    return {"type": class_name, "content": content}


def test_tfds_reads_the_images_and_packed_tensors_that_convert_writes(tmp_path, tfds):
    arrays = helpers.create_arrays(10, (12, 12, 3))
    arrays["observations"] = {"camera": arrays["observations"], "grid": arrays["observations"] > 99}
    (converted,) = load_dataset(rem_tsrl.convert(arrays, tmp_path))
    (episode,) = tfds.as_numpy(tfds.builder_from_directory(tmp_path).as_dataset(split="train"))
    observation = list(episode["steps"])[3]["observation"]
    np.testing.assert_equal(
        tuple(observation[key] for key in sorted(observation)), converted.observations[3].item()
    )


@pytest.mark.parametrize(
    ("config", "expected", "reward_sum"),
    [
        # v2 ends each episode with the file's last observation. v0 adds no step to a timeout.
        ("v2-medium", [(0, 10, 1, False, 1)], 3),
        ("v0-medium", [(0, 10, 1, False, 1), (1, 11, 2, False, 77)], 102),
    ],
)
def test_false_final_observations_of_the_d4rl_builders_are_dropped(
    tmp_path, tfds, config, expected, reward_sum
):
    formats.write_tfds(
        tfds,
        tmp_path,
        "d4rl_mujoco_hopper",
        SCALAR_FEATURES,
        {"train": [create_steps([0, 1, 77], False)]},
        config=config,
    )
    assert helpers.list_transitions(load_dataset(tmp_path)) == expected
    assert rem_tsrl.inspect(tmp_path)["reward_sum"] == reward_sum


def test_the_atari_builders_read_like_the_shards_that_they_copy(tmp_path, tfds):
    features = SCALAR_FEATURES | {
        "observation": tfds.features.Image(shape=(84, 84, 1), encoding_format="png")
    }
    steps = [
        s | {"action": t}
        for t, s in enumerate(create_steps(formats.create_frames([5, 6, 7])[..., None], True))
    ]
    splits = {"checkpoint_00": [steps], "checkpoint_01": [steps]}
    formats.write_tfds(tfds, tmp_path / "tfds", "rlu_atari_checkpoints", features, splits)
    shard = formats.write_shard(
        tmp_path / "run_1-00000-of-00001", [formats.serialize_atari_episode([5, 6, 7], [1, 2, 99])]
    )
    helpers.assert_same_episodes(
        load_dataset(tmp_path / "tfds", data_checkpoints=1), load_dataset(shard)
    )
    with pytest.raises(errors.InputError, match="Present: checkpoint_00, checkpoint_01"):
        load_dataset(tmp_path / "tfds", split="checkpoint_02")


def test_real_bridge_sample_gives_the_counts_of_tfds(real_data, tfds):
    directory = real_data / "rlds_bridge/1.0.0"
    episodes = [
        list(e["steps"])
        for e in tfds.as_numpy(tfds.builder_from_directory(directory).as_dataset(split="train"))
    ]
    summary = rem_tsrl.inspect(directory.parent, observation_keys="state")
    assert (summary["episodes"], summary["transitions"]) == (
        len(episodes),
        sum(len(steps) - 1 for steps in episodes),
    )
    assert rem_tsrl.inspect(directory.parent)["transitions"] == summary["transitions"]


@st.composite
def generate_episodes(draw):
    shape, dtype = draw(
        st.sampled_from(
            [((3,), np.float32), ((84, 84), np.uint8), ((5, 5, 2), np.bool_), ((6, 7, 3), np.uint8)]
        )
    )
    discrete, rng = draw(st.booleans()), np.random.default_rng(0)
    step_flags = st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=4)
    return [
        Episode(
            (rng.random((len(flags) + 1, *shape)) * 255 // (1 + 127 * (dtype == np.bool_))).astype(
                dtype
            ),
            rng.integers(5, size=len(flags), dtype=np.int32)
            if discrete
            else rng.random((len(flags), 2), np.float32),
            rng.random(len(flags), np.float32),
            *np.array(flags).T,
        )
        for flags in draw(st.lists(step_flags, min_size=1, max_size=3))
    ]


@hypothesis.given(episodes=generate_episodes())
def test_convert_round_trips_any_episodes(tmp_path_factory, episodes):
    helpers.assert_same_episodes(
        load_dataset(rem_tsrl.convert(episodes, tmp_path_factory.mktemp("out"))), episodes
    )


@pytest.mark.parametrize("terminated", [True, False])
@pytest.mark.parametrize("successor", [{}, {"next_observations": [[2.0]]}])
def test_a_one_step_episode_survives_convert_and_tfds_sees_no_padding(
    tmp_path, tfds, terminated, successor
):
    arrays = {
        "observations": [[1.0]],
        "actions": [3],
        "rewards": [4.0],
        "terminals": [terminated],
    } | successor
    rem_tsrl.convert(arrays, tmp_path)
    helpers.assert_same_episodes(load_dataset(tmp_path), load_dataset(arrays))
    (episode,) = tfds.as_numpy(tfds.builder_from_directory(tmp_path).as_dataset(split="train"))
    steps = list(episode["steps"])
    assert len(steps) == (2 if terminated or successor else 1)
    assert (steps[0]["reward"], steps[0]["discount"], steps[-1]["is_terminal"]) == (
        4,
        not terminated,
        terminated,
    )


def test_convert_round_trips_every_real_format(tmp_path, real_data):
    names = [
        "d4rl_10k/antmaze-umaze-v0-ratio-100.npy",
        "d4rl_hdf5/pen-human-v1.hdf5",
        "rl_unplugged/atari_episodes_2021",
        "rlds_bridge",
    ]
    for i, name in enumerate(names):
        original = load_dataset(real_data / name, observation_keys="state")
        copy = load_dataset(rem_tsrl.convert(original, tmp_path / str(i)))
        helpers.assert_same_episodes(copy, original)
        assert (copy.clipped_rewards, copy.checkpoints) == (
            original.clipped_rewards,
            original.checkpoints,
        )


def test_convert_overwrites_nothing_and_leaves_nothing_when_it_fails(tmp_path):
    source = formats.write_shard(
        tmp_path / "run_1-00000-of-00002", [formats.serialize_atari_episode([1, 2])]
    )
    with pytest.raises(errors.InputError, match="not empty"):
        rem_tsrl.convert(source, tmp_path)
    (tmp_path / "run_1-00001-of-00002").write_bytes(source.read_bytes()[:100])
    with pytest.raises(errors.InputError, match="run_1-00001"):
        rem_tsrl.convert(tmp_path, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_shard_with_missing_episodes_is_rejected(tmp_path):
    rem_tsrl.convert(helpers.create_arrays(), tmp_path)
    (path,) = tmp_path.glob("*.tfrecord-*")
    first_record = next(tfrecord.read_records(io.BytesIO(path.read_bytes())))
    path.write_bytes(path.read_bytes()[: len(first_record) + 16])
    with pytest.raises(errors.InputError, match="holds 1 episodes, but dataset_info.json says 8"):
        list(load_dataset(tmp_path))


def test_stored_environment_never_names_code(tmp_path):
    dataset = dataclasses.replace(load_dataset(helpers.create_arrays()), env="payload:Env-v0")
    assert load_dataset(rem_tsrl.convert(dataset, tmp_path)).env == ""


def write_scalar_episodes(tfds, directory, **columns):
    """Writes an episode for each row of the `columns`, which are its only scalar features."""
    features = {key: SCALAR_FEATURES[key] for key in ("observation", "action", *columns)}
    episodes = [
        [
            {"observation": step, "action": 0, **dict(zip(columns, values, strict=True))}
            for step, values in enumerate(zip(*rows, strict=True))
        ]
        for rows in zip(*columns.values(), strict=True)
    ]
    return formats.write_tfds(tfds, directory, "toy", features, {"train": episodes})


def list_rewards(dataset):
    return [episode.rewards[episode.usable].tolist() for episode in dataset]


@pytest.mark.parametrize("as_pipeline", [False, True])
@pytest.mark.parametrize("step_reward", [0, -1])
def test_reward_only_on_the_last_step_is_trained_on(tmp_path, tfds, step_reward, as_pipeline):
    rewards = [[step_reward, step_reward, last] for last in (1, 0, 1)]
    source = write_scalar_episodes(tfds, tmp_path, reward=rewards)
    if as_pipeline:
        source = tfds.builder_from_directory(source).as_dataset(split="train")
    dataset = load_dataset(source)
    assert list_rewards(dataset) == [[step_reward, step_reward + last] for last in (1, 0, 1)]
    assert dataset.notes == (
        "rewards of is_last steps, which sum to 2, added to the last transition "
        "(--last_reward ignore drops them): 2 (episode 0, 2)",
    )
    assert list_rewards(load_dataset(source, last_reward="ignore")) == [[step_reward] * 2] * 3


def test_last_reward_beside_other_rewards_is_reported_as_padding(tmp_path, tfds):
    directory = write_scalar_episodes(tfds, tmp_path, reward=[[1, 2, 0], [1, 2, 7], [5]])
    dataset = load_dataset(directory)
    assert list_rewards(dataset) == [[1, 2], [1, 2], []]
    assert "sum to 12, dropped as padding (--last_reward train" in dataset.notes[0]
    assert list_rewards(load_dataset(directory, last_reward="train")) == [[1, 2], [1, 9], [5]]


def test_last_reward_after_the_sampled_episodes_is_trained_on(tmp_path, tfds, monkeypatch):
    monkeypatch.setattr("rem_tsrl.data.readers.rlds._MAX_SAMPLE_EPISODES", 2)
    directory = write_scalar_episodes(tfds, tmp_path, reward=[[0, 0], [0, 0], [0, 1]])
    assert list_rewards(load_dataset(directory)) == [[0], [0], [1]]


@pytest.mark.parametrize(
    ("discounts", "expected", "note"),
    [
        ([[1, 0, 0], [1, 1, 0]], [True, False], "terminates, as is_terminal is absent: 1"),
        ([[1, 1, 0], [1, 1, 1]], [True, False], "terminates, as is_terminal is absent: 1"),
        ([[1, 1, 0], [1, 1, 0]], [False, False], "only the padding step has a discount of 0: 2"),
    ],
)
def test_zero_discount_terminates_without_is_terminal(tmp_path, tfds, discounts, expected, note):
    dataset = load_dataset(write_scalar_episodes(tfds, tmp_path, discount=discounts))
    assert [episode.terminal.tolist() for episode in dataset] == [[False, end] for end in expected]
    assert note in dataset.notes[0]
    assert not dataset.has_rewards


def write_image_episodes(tfds, directory, declared_shape, frames):
    """Writes an episode for each frame, from PNG files, which TFDS stores as they are."""
    features = SCALAR_FEATURES | {"observation": tfds.features.Image(shape=declared_shape)}
    episodes = [
        create_steps([io.BytesIO(imagecodecs.png_encode(frame)) for _ in range(2)], False)
        for frame in frames
    ]
    return formats.write_tfds(tfds, directory, "toy", features, {"train": episodes})


@pytest.mark.parametrize("declared_shape", [(None, None, 3), (12, 14, 3), (None, None, 1)])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_images_are_decoded_as_tfds_decodes_them(tmp_path, tfds, declared_shape, channel_count):
    frame = np.random.default_rng(0).integers(256, size=(12, 14, channel_count), dtype=np.uint8)
    directory = write_image_episodes(tfds, tmp_path, declared_shape, [frame])
    pipeline = tfds.builder_from_directory(directory).as_dataset(split="train")
    expected = next(iter(next(iter(pipeline))["steps"]))["observation"].numpy()
    for source in (directory, pipeline):
        dataset = load_dataset(source)
        assert dataset.task.field_shapes == (expected.shape,)
        actual = next(iter(dataset)).observations[0].reshape(expected.shape)
        np.testing.assert_allclose(actual, expected.astype(int), atol=1)


def test_images_of_several_sizes_need_image_size(tmp_path, tfds):
    frames = [np.full((side, side, 3), side, np.uint8) for side in (12, 20)]
    directory = write_image_episodes(tfds, tmp_path, (None, None, 3), frames)
    with pytest.raises(errors.InputError, match=r"record 2: .*\(20, 20\).*--image_size"):
        list(load_dataset(directory))
    for source in (directory, tfds.builder_from_directory(directory).as_dataset(split="train")):
        actual = [episode.observations[0] for episode in load_dataset(source, image_size=10)]
        np.testing.assert_array_equal(actual, [np.full((10, 10, 3), side) for side in (12, 20)])
