"""The HDF5 files of d3rlpy 2. Those of d3rlpy 1 hold flat arrays, which `rows` reads."""

import itertools

import h5py
import numpy as np

from rem_tsrl import specs
from rem_tsrl.data import episode, parts
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import accounting


def read_dataset(name: str, file: h5py.File, options: DataOptions) -> Dataset:
    """Returns the episodes of a d3rlpy 2 file, loaded into memory.

    Args:
        name: The dataset's name in messages.
        file: The open file.
        options: Supplies `last_reward`.
    """
    indices = range(int(file["num_episodes"][()]))
    actions = [file[f"actions_{index}"][()] for index in indices]
    # As in d3rlpy, scalar actions that are all non-negative integers are discrete in any dtype.
    is_scalar = all(values.size == len(values) for values in actions)
    if is_scalar and all(np.array_equal(values, np.abs(np.round(values))) for values in actions):
        actions = [values.astype(np.int32) for values in actions]
    task = specs.Task(parts.describe_observations(_read_observations(file, 0)))
    episodes = [
        episode.create_padded_episode(
            parts.pack_observations(task, _read_observations(file, index)),
            actions[index],
            file[f"rewards_{index}"][()],
            terminated=bool(file[f"terminated_{index}"][()]),
        )
        for index in indices
    ]
    dataset = Dataset.from_episodes(episodes, name, task=task)
    return accounting.audit_episodes(dataset, episodes, options.last_reward)


def _read_observations(file: h5py.File, index: int) -> dict[str, np.ndarray]:
    """Returns episode `index`'s observations: one unnamed array, or a tuple's numbered members."""
    if (key := f"observations_{index}") in file:
        return {"": file[key][()]}
    members = itertools.takewhile(lambda member: f"{key}_{member}" in file, itertools.count())
    return {str(member): file[f"{key}_{member}"][()] for member in members}
