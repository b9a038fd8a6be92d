"""Writers of third-party dataset formats."""

import gzip
import json
import pathlib

import h5py
import imagecodecs
import numpy as np

from rem_tsrl.data import tfrecord

# Datasets that their formats' own libraries wrote, through `generate.py` in that directory.
SAMPLES = pathlib.Path(__file__).parents[1] / "fixtures/formats"


def create_frames(values):
    return np.asarray(values, np.uint8)[:, None, None] * np.ones((1, 84, 84), np.uint8)


def serialize_atari_episode(
    values, rewards=None, *, terminated=True, schema=("checkpoint_idx", "episode_idx")
):
    """Serializes an episode in which frame t is filled with values[t] and action t is t mod 4."""
    step_count = len(values)
    columns = {
        "observations": [bytes(imagecodecs.png_encode(frame)) for frame in create_frames(values)],
        "actions": np.arange(step_count) % 4,
        "clipped_rewards": np.array(rewards or [0] * step_count, float),
        "discounts": np.append(np.ones(step_count - 1), not terminated),
    }
    return tfrecord.serialize_example(columns | dict.fromkeys(schema, np.array([0])))


def write_shard(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(b"".join(map(tfrecord.frame_record, records))))
    return path


def write_dopamine(directory, number, values, terminal, add_count):
    """Fills each row's frame and reward with its entry of `values`, in which 0 is padding."""
    directory.mkdir(parents=True, exist_ok=True)
    arrays = {
        "$store$_observation": create_frames(values),
        "$store$_action": np.array(values, np.int32) % 4,
        "$store$_reward": np.array(values, np.float32),
        "$store$_terminal": np.isin(values, terminal).astype(np.uint8),
        "add_count": np.array(add_count),
    }
    for name, array in arrays.items():
        with gzip.open(directory / f"{name}_ckpt.{number}.gz", "wb") as file:
            np.save(file, array)


def write_tfds(tfds, directory, name, steps, splits, *, config=None, file_format="tfrecord"):
    """Writes with TFDS's builder. `splits` holds lists of episodes, each a list of steps."""
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name=name,
        version="1.0.0",
        config=config,
        features=tfds.features.FeaturesDict({"steps": tfds.features.Dataset(steps)}),
        split_datasets={
            split: [(index, {"steps": episode}) for index, episode in enumerate(episodes)]
            for split, episodes in splits.items()
        },
        data_dir=directory,
        disable_shuffling=True,
        file_format=file_format,
    )
    return builder.data_dir


def write_minari(directory, metadata, episodes):
    directory.mkdir(parents=True)
    metadata = {key: json.dumps(space) for key, space in metadata.items()}
    counts = {
        "total_episodes": len(episodes),
        "total_steps": sum(len(episode["rewards"]) for episode in episodes),
    }
    (directory / "metadata.json").write_text(
        json.dumps(metadata | counts | {"data_format": "hdf5"})
    )
    with h5py.File(directory / "main_data.hdf5", "w") as file:
        file.update(
            {
                f"episode_{index}/{key}": value
                for index, episode in enumerate(episodes)
                for key, value in episode.items()
            }
        )
