"""Identifies the format of a file or directory, and calls its reader."""

import functools
import re
from collections.abc import Callable

import h5py
import numpy as np

from rem_tsrl import errors, files
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import (
    d3rlpy,
    dqn_replay,
    hdf5,
    lerobot,
    minari,
    pickled_npy,
    rl_unplugged,
    rlds,
    robomimic,
    rows,
)

NOT_FOUND = "there is no such file or directory"
_IGNORED_DIRECTORY = re.compile(r"\.|__MACOSX$|downloads$")  # TFDS creates `downloads`.
_FORMATS = (
    ".hdf5, .h5, .npz, .npy, .csv, .tsv, .xlsx, .parquet, Minari, RLDS, LeRobot, RL Unplugged, "
    "DQN Replay"
)


def read_path(path: files.Path, options: DataOptions) -> Dataset:
    """Returns the dataset at a path, in any format but a table.

    Args:
        path: A file, a directory, or `run_N` in a directory of RL Unplugged shards.
        options: Passed to the reader.
    """
    if path.is_dir():
        if read_directory := find_directory_reader(path):
            return read_directory(options)
        names = sorted(child.name for child in path.iterdir())
        listing = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
        raise errors.InputError(
            f"it is not one dataset ({_FORMATS}). It holds: {listing or 'nothing'}"
        )
    if (match := re.fullmatch(r"run_(\d+)", path.name)) and path.parent.is_dir():
        return rl_unplugged.read_run(path.parent, int(match[1]), options)
    if not path.exists():
        raise errors.InputError(NOT_FOUND)
    name, suffix = str(path), path.suffix.lower()
    if rl_unplugged.SHARD_FILE.fullmatch(path.name):
        return rl_unplugged.read_shards(name, [path], options)
    if path.name == "main_data.hdf5":
        return minari.read_dataset(path.parent, options)
    if suffix not in (".hdf5", ".h5", ".hdf", ".npz", ".npy"):
        raise errors.InputError(f"its name matches no known format ({_FORMATS})")
    with files.open_local_copy(path) as local_path, local_path.open("rb") as file:
        if suffix == ".npz":
            return rows.read_dataset(name, np.lib.npyio.NpzFile(file, allow_pickle=False), options)
        if suffix == ".npy":
            return pickled_npy.read_dataset(name, file, options)
        with h5py.File(local_path) as root:
            if "columns" in root:
                return d3rlpy.read_dataset(name, root, options)
            if robomimic.list_demos(root):
                return robomimic.read_dataset(path, options)
            return rows.read_dataset(name, hdf5.ArrayGroup(root), options)


def find_directory_reader(directory: files.Path) -> Callable[[DataOptions], Dataset] | None:
    """Returns the reader for a directory, or None unless it holds exactly one dataset.

    Args:
        directory: The dataset's directory, or an ancestor that leads only to it.
    """
    names = sorted(child.name for child in directory.iterdir())
    if "dataset_info.json" in names or rlds.UNFINISHED_MARKER in names:
        return functools.partial(rlds.read_directory, directory)
    if "main_data.hdf5" in names or {"metadata.json", "0"} <= set(names):
        return functools.partial(minari.read_dataset, directory)
    if "meta" in names and (directory / lerobot.INFO_FILE).exists():
        return functools.partial(lerobot.read_dataset, directory)
    if any(map(rl_unplugged.SHARD_FILE.fullmatch, names)):
        return functools.partial(rl_unplugged.read_run, directory, None)
    if any(map(dqn_replay.CHECKPOINT_FILE.fullmatch, names)):
        return lambda _: dqn_replay.read_dataset(directory, names)
    # Users name the parent of a TFDS version, of Minari's `data` or of Dopamine's `replay_logs`.
    children = [n for n in names if (directory / n).is_dir() and not _IGNORED_DIRECTORY.match(n)]
    children = [name for name in children if name in ("data", "replay_logs")] or children
    return find_directory_reader(directory / children[0]) if len(children) == 1 else None
