"""Opens any source of data: expands patterns and catalogue names, and calls the readers."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rem_tsrl import errors, files
from rem_tsrl.data import alignment, catalogue, outliers, subsets
from rem_tsrl.data.dataset import Dataset, wrap_read_errors
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import detection, resizing, rlds, rows
from rem_tsrl.data.tables import reader

_TABLE_OPTIONS = ("reward", "keep", "time_zone", "interval")


def load_dataset(source: Any, *, require_table_reward: bool = True, **options: Any) -> Dataset:
    """Opens a dataset.

    Args:
        source: A path, a glob pattern, a `gs://` URL, a catalogue name, a dict of arrays, a
            DataFrame, a `tf.data.Dataset` of RLDS episodes, a list of `Episode`s, a `Dataset`, or
            a list of sources.
        require_table_reward: Whether a table without a reward column or formula is an error.
            If not, it loads with `has_rewards` false, as other formats do.
        **options: The fields of `DataOptions`.

    Returns:
        The dataset. Iterating over it yields its episodes.
    """
    dataset = open_unchecked(source, DataOptions.parse(options))
    absent_roles = dict(dataset.table_report.missing_roles)
    if not require_table_reward and absent_roles.pop("reward", False):
        dataset = dataclasses.replace(dataset, has_rewards=False)
    raise_problems(dataset, [*dataset.table_report.problems, *absent_roles.values()])
    return dataset


def open_unchecked(source: Any, options: DataOptions) -> Dataset:
    """Returns a dataset, and leaves any problems with its tables in `Dataset.table_report`.

    Args:
        source: Any source that `load_dataset` accepts.
        options: How to read it.
    """
    reader.check_options(options)
    is_list = isinstance(source, list | tuple) and not _is_episode_list(source)
    items = source if is_list else [source]
    sources = [expanded for item in items for expanded in _expand_source(item)]
    # All tables are read together, at the position of the first, because they may be merged.
    tables = list(filter(reader.is_table, sources))
    datasets = []
    for item in sources:
        if not reader.is_table(item):
            datasets.append(_open_source(item, options))
        elif tables:
            datasets += reader.read_sources(tables, options)
            tables = []
    dataset = alignment.concatenate_datasets(datasets) if len(datasets) > 1 else datasets[0]
    if _is_path(source) and _get_name(sources[0]) != _get_name(source):
        dataset = dataclasses.replace(dataset, name=_get_name(source))
    if options.outliers != "refuse":
        dataset = dataclasses.replace(dataset, outliers=options.outliers)
    _check_metadata_read(dataset, options)
    return subsets.select_subset(_apply_reward_offset(dataset, options), options)


def raise_problems(dataset: Dataset, problems: list[str], details: Sequence[str] = ()) -> None:
    """Raises one `InputError` that lists every problem, if there are any.

    Args:
        dataset: The dataset that the error names.
        problems: One message for each problem.
        details: Further messages, which are appended but do not cause an error.
    """
    if problems:
        lines = [*problems, *(f"Also: {detail}" for detail in details)]
        with wrap_read_errors(dataset.name):
            raise errors.InputError("\n  ".join(["", *lines]) if len(lines) > 1 else lines[0])


def _check_metadata_read(dataset: Dataset, options: DataOptions) -> None:
    """Raises `InputError` if an option names a field that the source's format does not have."""
    if dataset.is_table:  # Its reader names a missing column, and reports other problems later.
        return
    for flag, field in [("propensity_key", "propensities"), ("action_mask_key", "action_masks")]:
        episode = next(filter(len, dataset), None) if getattr(options, flag) else None
        if episode and getattr(episode, field) is None:
            raise errors.InputError(
                f"{dataset.name}: --{flag} is for arrays, tables, Minari and RLDS, and this source "
                "has no such field"
            )


def _apply_reward_offset(dataset: Dataset, options: DataOptions) -> Dataset:
    """Applies `reward_offset`, in place of any offset that the dataset already includes."""
    offset = options.reward_offset
    if offset in (0, dataset.reward_offset):
        return dataset
    if dataset.reward:
        raise errors.InputError(
            "Give --reward or --reward_offset, not both: add it in the formula."
        )
    change = np.float32(offset - dataset.reward_offset)

    def add_offset(episode: Episode) -> Episode:
        return dataclasses.replace(episode, rewards=episode.rewards + change)

    shifted = dataset.map_episodes(add_offset, dataset.task)
    return dataclasses.replace(shifted, reward_offset=offset)


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_episode_list(source: Any) -> bool:
    return isinstance(source, Sequence) and all(isinstance(item, Episode) for item in source)


def _get_name(source: Any) -> str:
    return os.fspath(source) if _is_path(source) else type(source).__name__


def _expand_source(source: Any) -> list[Any]:
    """Returns the files of a glob pattern or of a directory of tables, or else `[source]`."""
    if not _is_path(source):
        return [source]
    with wrap_read_errors(name := _get_name(source)):
        if (path := files.resolve_path(source)).is_dir():
            tables = list(filter(reader.is_table, _list_visible(path.iterdir())))
            if tables and not detection.find_directory_reader(path):
                return [table for table in tables if table.suffix.lower() != ".txt"] or tables
        elif re.search(r"[*?[]", name) and "://" not in name and not path.exists():
            matches = _list_visible(map(files.resolve_path, glob.glob(str(path), recursive=True)))
            if not matches:
                raise errors.InputError("there is no such file, and none matches it as a pattern")
            return matches
    return [source]


def _list_visible(paths: Iterable[files.Path]) -> list[files.Path]:
    """Sorts `paths`, and omits hidden files and Excel's lock files."""
    return sorted((path for path in paths if not path.name.startswith((".", "~$"))), key=str)


def _open_source(source: Any, options: DataOptions) -> Dataset:
    """Opens one source that is not a table."""
    with wrap_read_errors(name := _get_name(source)):
        is_name = _is_path(source) and catalogue.is_catalogue_name(name)
        for option in _TABLE_OPTIONS:
            if getattr(options, option) not in ("", getattr(source, option, "")):
                if _is_path(source) and not (is_name or files.resolve_path(name).exists()):
                    raise errors.InputError(detection.NOT_FOUND)
                raise errors.InputError(
                    f"--{option} is for tables, and this is no table or directory of tables"
                )
        if is_name and not os.path.exists(name):
            location, env = catalogue.resolve_name(name, options.data_root)
            dataset = detection.read_path(files.resolve_path(location), options)
            dataset = dataclasses.replace(dataset, name=name, env=env or dataset.env)
        else:
            dataset = _read_source(source, options)
        if size := options.target_image_size:
            dataset = resizing.resize_dataset(dataset, size)
        if not options.missing:
            return dataset
        return dataset.apply_transform(lambda d: outliers.drop_missing_values(d, options.missing))


def _read_source(source: Any, options: DataOptions) -> Dataset:
    if _is_path(source):
        return detection.read_path(files.resolve_path(source), options)
    if isinstance(source, Dataset):
        return source
    if isinstance(source, Mapping):
        return rows.read_dataset("arrays", source, options)
    if _is_episode_list(source):
        return Dataset.from_episodes(source)
    if hasattr(source, "element_spec"):
        return rlds.read_pipeline(source, options)
    raise errors.InputError("it is not a path, a dict of arrays, a DataFrame or a tf.data.Dataset")
