"""robomimic's HDF5 files, which hold one group `data/demo_N` for each episode."""

import dataclasses
import re

import h5py
import numpy as np

from rem_tsrl import errors, files, specs
from rem_tsrl.data import episode, parts
from rem_tsrl.data.dataset import (
    Dataset,
    create_indexed_shards,
    format_count_note,
    wrap_read_errors,
)
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import accounting, hdf5


def list_demos(file: h5py.File) -> list[str]:
    """Returns the names of the demonstrations in numeric order, or none for another format.

    Args:
        file: An open HDF5 file.
    """
    names = file["data"] if isinstance(file.get("data"), h5py.Group) else []
    demos = [name for name in names if re.fullmatch(r"demo_\d+", name)]
    return sorted(demos, key=lambda name: (len(name), name))


def read_dataset(path: files.Path, options: DataOptions) -> Dataset:
    """Returns a dataset that reads one demonstration at a time.

    Args:
        path: The HDF5 file.
        options: Selects the keys, and with `split` a filter key such as "train".
    """
    name, file = str(path), hdf5.open_file(path)
    demos = list_demos(file)
    if options.split:
        if options.split not in file.get("mask", ()):
            raise errors.create_unknown_name_error("split", options.split, file.get("mask", ()))
        selected = set(file[f"mask/{options.split}"].asstr()[()])
        demos = [demo for demo in demos if demo in selected]
    first = file["data"][demos[0]]
    # A file that has not passed through `dataset_states_to_obs` has only simulator states.
    root = "obs" if "obs" in first else "states"
    observations = _select_arrays(first[root], options.observation_keys, "observation_keys")
    action_paths = {"": "actions"}
    if options.action_keys:
        action_paths = {p: p for p in _select_arrays(first, options.action_keys, "action_keys")}
    task = specs.Task(
        tuple(
            parts.infer_observation_part(p, a.shape[1:], a.dtype) for p, a in observations.items()
        ),
        tuple(
            parts.infer_action_part(part_name, first[key].shape[1:], first[key].dtype)
            for part_name, key in action_paths.items()
        ),
        dict_actions=bool(options.action_keys),
    )

    def read_stub(demo: str) -> Episode:
        group = file["data"][demo]
        zeros = np.zeros(len(group["actions"]))
        with wrap_read_errors(f"{name}, {demo}"):
            rewards = episode.convert_rewards(group["rewards"] if "rewards" in first else zeros)
            terminal = episode.convert_flags(group.get("dones", zeros), "dones")
            return accounting.create_stub_episode(rewards, terminal, "next_obs" in group)

    def read_episode(index: int) -> Episode:
        group, values = file["data"][demos[index]], {}
        with wrap_read_errors(f"{name}, {demos[index]}"):
            for key in observations:
                array = group[f"{root}/{key}".rstrip("/")][()]
                final = group[f"next_obs/{key}"][-1:] if "next_obs" in group else array[-1:]
                values[key] = np.concatenate([array, final])
            actions = {part_name: group[key][()] for part_name, key in action_paths.items()}
            return dataclasses.replace(
                stubs[index],
                observations=parts.pack_observations(task, values),
                actions=parts.pack_actions(task, actions),
            )

    stubs = [read_stub(demo) for demo in demos]
    shards = create_indexed_shards(name, len(demos), read_episode, path.stat().st_size)
    read_keys = {root, "next_obs", "rewards", "dones", *action_paths.values()}
    notes = format_count_note("entries that are not read", sorted(first.keys() - read_keys))
    dataset = Dataset(name, shards, task=task, has_rewards="rewards" in first).add_notes(notes)
    return accounting.audit_episodes(dataset, stubs, options.last_reward)


def _select_arrays(
    node: h5py.HLObject, keys: tuple[str, ...], flag: str
) -> dict[str, h5py.Dataset]:
    """Returns the numeric arrays under `keys` by path, without loading them."""
    arrays = parts.flatten_mapping(node)
    paths = [path for path, array in arrays.items() if array.dtype.kind in "fiub"]
    return {path: arrays[path] for path in parts.select_paths(paths, keys, flag)}
