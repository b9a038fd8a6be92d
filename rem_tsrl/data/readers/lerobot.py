"""LeRobot datasets of versions 2 and 3: Parquet files of frames, and MP4 files for the cameras.

Version 2 has a file for each episode, and version 3 concatenates episodes. The numeric columns
are loaded into memory, and images are decoded one episode at a time.
"""

import dataclasses
import itertools
import json
from typing import Any

import numpy as np

from rem_tsrl import errors, files, specs
from rem_tsrl.data import episode, images, parts
from rem_tsrl.data.dataset import (
    Dataset,
    create_indexed_shards,
    format_count_note,
    wrap_read_errors,
)
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import accounting, resizing, videos

INFO_FILE = "meta/info.json"
_REWARD, _DONE, _TRUNCATED = "next.reward", "next.done", "next.truncated"
_INDEX_KEYS = ("timestamp", "frame_index", "episode_index", "index")

Record = dict[str, Any]  # An episode's entry in `meta/episodes`.


def read_dataset(directory: files.Path, options: DataOptions) -> Dataset:
    """Returns a dataset that decodes one episode at a time.

    Args:
        directory: The directory that holds `meta` and `data`.
        options: Selects the split and the keys, and the size to which images are decoded.
    """
    name, info = str(directory), json.loads((directory / INFO_FILE).read_bytes())
    if not (version := str(info.get("codebase_version"))).startswith(("v2.", "v3.")):
        raise errors.InputError(f"its LeRobot version is {version}, and only 2 and 3 are read")
    features = info["features"]
    observation_keys, action_keys = _select_keys(features, options)
    task = specs.Task(
        tuple(_describe_observation(key, features[key]) for key in observation_keys),
        tuple(
            parts.infer_action_part(
                key if action_keys[1:] else "", features[key]["shape"], features[key]["dtype"]
            )
            for key in action_keys
        ),
        dict_actions=len(action_keys) > 1,
    )
    task = resizing.resize_task(task, options.target_image_size)
    read_keys = [*observation_keys, *action_keys, _REWARD, _DONE, _TRUNCATED, *_INDEX_KEYS]
    column_keys = [key for key in features if key in read_keys and _is_numeric(features[key])]
    records = _read_records(directory, info, options.split)
    columns = _read_columns(directory, info, records, column_keys)
    stubs = list(map(_create_stub, columns))

    def read_observations(index: int, part: specs.Part) -> Any:
        key, record = part.name, records[index]
        if _is_numeric(features[key]):
            return columns[index][key]
        if features[key]["dtype"] == "video":
            path = directory / _format_path(info, record, key)
            start_time = record.get(f"videos/{key}/from_timestamp", 0.0)
            timestamps = start_time + columns[index]["timestamp"].ravel().astype(float)
            return videos.decode_frames(path, timestamps, info["fps"], part.frame_shape)
        row_filter = [("episode_index", "==", record["episode_index"])]
        table = _read_table(directory / _format_path(info, record), [key], row_filter)
        contents = [image["bytes"] for image in table[key].to_pylist()]
        return images.load_images(contents, name, part.frame_shape, resize=task.resized)

    def read_episode(index: int) -> Episode:
        with wrap_read_errors(f"{name}, episode {records[index]['episode_index']}"):
            values = {part.name: read_observations(index, part) for part in task.observations}
            observations = parts.pack_observations(task, values)
            actions = zip(task.actions, action_keys, strict=True)
            return dataclasses.replace(
                stubs[index],
                observations=episode.pad_observations(observations),
                actions=parts.pack_actions(task, {p.name: columns[index][k] for p, k in actions}),
            )

    unread_keys = [key for key in features if key not in read_keys]
    if info.get("total_tasks") == 1 and "task_index" in unread_keys:
        unread_keys.remove("task_index")
    notes = format_count_note("features that are not read", unread_keys)
    if _TRUNCATED not in features:
        description = f"episodes that {_DONE} terminates, although it may also mark a time limit"
        indices = [r["episode_index"] for r, s in zip(records, stubs, strict=True) if s.terminated]
        notes += format_count_note(description, indices, "episode")
    shards = create_indexed_shards(name, len(records), read_episode, info["total_frames"])
    dataset = Dataset(name, shards, task=task, has_rewards=_REWARD in features).add_notes(notes)
    return accounting.audit_episodes(dataset, stubs, options.last_reward)


def _is_numeric(feature: dict[str, Any]) -> bool:
    return feature["dtype"].startswith(("float", "int", "uint", "bool"))


def _select_keys(features: dict[str, Any], options: DataOptions) -> tuple[list[str], list[str]]:
    """Returns the observed and the controlled features. A key also selects those nested in it."""

    def is_readable(feature: dict[str, Any]) -> bool:
        details = feature.get("info") or feature.get("video_info") or {}
        is_depth = details.get("is_depth_map") or details.get("video.is_depth_map")
        return _is_numeric(feature) or (feature["dtype"] in ("image", "video") and not is_depth)

    def match_keys(requested: tuple[str, ...], flag: str) -> list[str]:
        matches = []
        for prefix in requested:
            prefixes = (f"{prefix}.", f"observation.{prefix}.")
            if not (nested := [key for key in keys if f"{key}.".startswith(prefixes)]):
                raise errors.create_unknown_name_error(f"key in --{flag}", prefix, keys)
            matches += nested
        return list(dict.fromkeys(matches))

    keys = sorted(key for key, feature in features.items() if is_readable(feature))
    default_action = ("actions",) if "actions" in keys and "action" not in keys else ("action",)
    action_keys = match_keys(options.action_keys or default_action, "action_keys")
    if "action" in action_keys and not options.action_keys:
        action_keys = ["action"]  # `action.*` then holds other representations of it.
    if options.observation_keys or any(key.startswith("observation") for key in keys):
        requested = options.observation_keys or ("observation",)
        return match_keys(requested, "observation_keys"), action_keys
    excluded = (*action_keys, *_INDEX_KEYS, "task_index")
    return [key for key in keys if key not in excluded and not key.startswith("next.")], action_keys


def _describe_observation(key: str, feature: dict[str, Any]) -> specs.Part:
    shape = tuple(feature["shape"])
    if _is_numeric(feature):
        return parts.infer_observation_part(key, shape, feature["dtype"])
    if shape[0] <= 4 < shape[2]:  # Some datasets declare the channels first, as tensors have them.
        shape = (*shape[1:], shape[0])
    return specs.Part(key, "picture", shape, dtype="uint8")


def _read_records(directory: files.Path, info: dict[str, Any], split: str) -> list[Record]:
    """Returns the metadata of the episodes in `split`, or of all, in the order of their indices."""
    if info["codebase_version"].startswith("v2."):
        lines = (directory / "meta/episodes.jsonl").read_bytes().splitlines()
        records = [json.loads(line) for line in lines if line.strip()]
    else:
        fields = ["episode_index", "length", "data/chunk_index", "data/file_index"] + [
            f"videos/{key}/{field}"
            for key, feature in info["features"].items()
            if feature["dtype"] == "video"
            for field in ("chunk_index", "file_index", "from_timestamp")
        ]
        chunks = (directory / "meta/episodes").iterdir()
        paths = [path for chunk in chunks if chunk.is_dir() for path in chunk.iterdir()]
        tables = [_read_table(path, fields) for path in paths if path.suffix == ".parquet"]
        records = [record for table in tables for record in table.to_pylist()]
    if len(records) != info["total_episodes"]:
        raise errors.InputError(
            f"meta/episodes lists {len(records)} episodes, but {INFO_FILE} says "
            f"{info['total_episodes']}"
        )
    records.sort(key=lambda record: record["episode_index"])
    if not split:
        return records
    if split not in info["splits"]:
        raise errors.create_unknown_name_error("split", split, info["splits"])
    return records[slice(*map(int, info["splits"][split].split(":")))]


def _format_path(info: dict[str, Any], record: Record, video_key: str = "") -> str:
    """Returns the relative path of an episode's Parquet file, or of one of its videos."""
    prefix = f"videos/{video_key}" if video_key else "data"
    return info["video_path" if video_key else "data_path"].format(
        video_key=video_key,
        episode_index=record["episode_index"],
        episode_chunk=record["episode_index"] // info["chunks_size"],
        chunk_index=record.get(f"{prefix}/chunk_index"),
        file_index=record.get(f"{prefix}/file_index"),
    )


def _read_table(path: files.Path, keys: list[str], row_filter: Any = None) -> Any:
    parquet = errors.import_optional("pyarrow.parquet", extra="lerobot")
    with (
        wrap_read_errors(str(path)),
        files.open_local_copy(path) as local_path,
        local_path.open("rb") as file,
    ):
        return parquet.read_table(file, columns=keys, filters=row_filter)


def _read_columns(
    directory: files.Path, info: dict[str, Any], records: list[Record], keys: list[str]
) -> list[dict[str, np.ndarray]]:
    """Returns each episode's numeric features, after checking its length against its record."""
    episodes = []
    for path, file_records in itertools.groupby(records, lambda r: _format_path(info, r)):
        table = _read_table(directory / path, keys)
        table = table.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])
        arrays = {key: _convert_column(table[key], info["features"][key]["shape"]) for key in keys}
        for record in file_records:
            index = record["episode_index"]
            start, stop = np.searchsorted(arrays["episode_index"].ravel(), [index, index + 1])
            if stop - start != record["length"]:
                raise errors.InputError(
                    f"{path} has {stop - start} frames of episode {index}, but meta/episodes says "
                    f"{record['length']}"
                )
            episodes.append({key: values[start:stop] for key, values in arrays.items()})
    return episodes


def _convert_column(column: Any, shape: list[int]) -> np.ndarray:
    """Converts an Arrow column of scalars or nested lists to an array of shape (rows, *shape)."""
    values = column.combine_chunks()
    values = getattr(values, "storage", values)  # Matrices have an extension type.
    while hasattr(values.type, "value_type"):
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(len(column), *shape)


def _create_stub(columns: dict[str, np.ndarray]) -> Episode:
    zeros = np.zeros(len(columns["timestamp"]))
    done, truncated = (episode.convert_flags(columns.get(k, zeros), k) for k in (_DONE, _TRUNCATED))
    rewards = episode.convert_rewards(columns.get(_REWARD, zeros))
    return accounting.create_stub_episode(rewards, done & ~truncated, has_final=False)
