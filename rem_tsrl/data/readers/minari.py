"""Minari datasets in HDF5, Arrow or Parquet. An episode of T steps stores T + 1 observations."""

import dataclasses
import json
import urllib.parse
from typing import Any

import numpy as np

from rem_tsrl import errors, files, specs
from rem_tsrl.data import action_metadata, episode, parts
from rem_tsrl.data.dataset import (
    Dataset,
    create_indexed_shards,
    format_count_note,
    wrap_read_errors,
)
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.images import EncodedImages
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import accounting
from rem_tsrl.data.readers.minari_storage import ArrowStorage, Hdf5Storage

_PASSIVE_WRAPPERS = (
    "RecordEpisodeStatistics",
    "RecordVideo",
    "PassiveEnvChecker",
    "OrderEnforcing",
)

Space = dict[str, Any]  # A Gymnasium space as Minari serializes it.


def read_dataset(directory: files.Path, options: DataOptions) -> Dataset:
    """Returns a dataset that reads one episode at a time.

    Args:
        directory: The dataset's `data` directory.
        options: Selects the observation and action keys, and supplies `last_reward`.
    """
    is_hdf5 = (directory / "main_data.hdf5").exists()
    storage = Hdf5Storage(directory) if is_hdf5 else ArrowStorage(directory)
    name, metadata, tuple_key = str(directory), storage.metadata, storage.tuple_key
    observation_spaces, text_observations = _select_spaces(
        metadata, "observation", options.observation_keys, tuple_key
    )
    action_spaces, text_actions = _select_spaces(metadata, "action", options.action_keys, tuple_key)
    task = specs.Task(
        tuple(parts.convert_space(*item, action=False) for item in observation_spaces.items()),
        tuple(parts.convert_space(*item, action=True) for item in action_spaces.items()),
    )

    def read_field(index: int, field: str, spaces: dict[str, Space], stop: int | None) -> Any:
        arrays = {}
        for path, space in spaces.items():
            values = storage.read_column(index, f"{field}/{path}".rstrip("/"))[:stop]
            arrays[path] = _restore_shape(values, space, f"{name}, episode {index}")
        return arrays if len(arrays) > 1 else arrays.popitem()[1]

    if options.action_mask_key:
        task = action_metadata.enable_action_masks(task, task.action_size)

    def read_metadata(index: int, flag: str) -> np.ndarray | None:
        key = getattr(options, flag)
        try:
            return parts.flatten_rows(storage.read_column(index, key)) if key else None
        except KeyError:
            raise errors.InputError(
                f"it has no {key!r}. --{flag} takes a path such as infos/NAME or observations/NAME"
            ) from None

    def read_stub(index: int) -> Episode:
        step_count, observation_count = row_counts[index]
        rewards, terminations = (
            storage.read_column(index, key)[:step_count] for key in ("rewards", "terminations")
        )
        return accounting.create_stub_episode(
            episode.convert_rewards(rewards),
            episode.convert_flags(terminations, "terminations"),
            has_final=observation_count > step_count,
        )

    def read_episode(index: int) -> Episode:
        with wrap_read_errors(f"{name}, episode {index}"):
            stub = read_stub(index)
            observations = read_field(index, "observations", observation_spaces, None)
            observations = parts.pack_observations(task, observations)
            if len(observations) == len(stub):
                observations = episode.pad_observations(observations)
            actions = read_field(index, "actions", action_spaces, None if is_hdf5 else len(stub))
            actions = parts.pack_actions(task, actions)
            result = dataclasses.replace(stub, observations=observations, actions=actions)
            propensities = read_metadata(index, "propensity_key")
            if propensities is not None and propensities.shape == (len(stub) + 1, 1):
                propensities = propensities[1:]  # The first info is the reset's, without an action.
            masks = read_metadata(index, "action_mask_key")
            return action_metadata.attach_metadata(result, task, propensities, masks)

    indices = range(int(metadata["total_episodes"]))
    observation_path = f"observations/{next(iter(observation_spaces))}".rstrip("/")
    row_counts = [storage.count_rows(index, observation_path) for index in indices]
    unfinished = [index for index in indices if row_counts[index][0] == row_counts[index][1]]
    env, notes = _format_env(metadata)
    notes += format_count_note("text fields that are not read", text_observations + text_actions)
    notes += format_count_note("episodes without a final observation", unfinished, "episode")
    total_steps = int(metadata["total_steps"])
    if (step_count := sum(steps for steps, _ in row_counts)) != total_steps:
        notes.append(f"its episodes have {step_count} steps, but its metadata says {total_steps}")
    shards = create_indexed_shards(name, len(indices), read_episode, total_steps)
    dataset = Dataset(name, shards, env, task).add_notes(notes)
    stubs = list(map(read_stub, indices)) if unfinished else []
    return accounting.audit_episodes(dataset, stubs, options.last_reward)


def _format_env(metadata: Any) -> tuple[str, list[str]]:
    """Returns the evaluation environment as `ID?KEY=JSON&...`, or a note on why there is none.

    Only a registered ID and its arguments are used, never an entry point, which names code.
    """
    spec = json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "null")
    if not spec:
        return "", []
    wrappers = [wrapper["name"] for wrapper in spec.get("additional_wrappers") or ()]
    if wrappers := [wrapper for wrapper in wrappers if not wrapper.startswith(_PASSIVE_WRAPPERS)]:
        return "", [f"its environment has the wrappers {wrappers}, so scoring needs --env"]
    if {":", "?"} & set(spec["id"]):
        return "", [f"its environment {spec['id']!r} is no plain ID, so scoring needs --env"]
    arguments = dict(spec.get("kwargs") or {})
    arguments.pop("render_mode", None)
    if spec.get("max_episode_steps"):
        arguments["max_episode_steps"] = spec["max_episode_steps"]
    references = [metadata.get("ref_min_score"), metadata.get("ref_max_score")]
    if None not in references:
        arguments["reference_returns"] = list(map(float, references))
    query = urllib.parse.urlencode({key: json.dumps(value) for key, value in arguments.items()})
    return f"{spec['id']}?{query}".removesuffix("?"), []


def _select_spaces(
    metadata: Any, field: str, keys: tuple[str, ...], tuple_key: str
) -> tuple[dict[str, Space], list[str]]:
    """Returns the numeric leaf spaces of `field` under `keys` by path, and its text paths."""
    leaves = parts.flatten_mapping(_expand_space(json.loads(metadata[f"{field}_space"]), tuple_key))
    numeric = {path: space for path, (space,) in leaves.items() if space["type"] != "Text"}
    selected_paths = parts.select_paths(list(numeric), keys, f"{field}_keys")
    text_paths = [f"{field}s/{path}" for path in leaves if path not in numeric]
    return {path: numeric[path] for path in selected_paths}, text_paths


def _expand_space(space: Space, tuple_key: str) -> Any:
    """Returns nested dicts of spaces. Each leaf is in a tuple, because a space is itself a dict."""
    if space["type"] == "Dict":
        return {key: _expand_space(child, tuple_key) for key, child in space["subspaces"].items()}
    if space["type"] == "Tuple":
        children = enumerate(space["subspaces"])
        return {tuple_key.format(i): _expand_space(child, tuple_key) for i, child in children}
    return (space,)


def _restore_shape(values: np.ndarray, space: Space, origin: str) -> np.ndarray | EncodedImages:
    """Gives a Box column its space's shape, or wraps it if it holds JPEG files."""
    if space["type"] != "Box":
        return values
    if values.dtype == object or values.size != len(values) * np.prod(space["shape"]):
        return EncodedImages([bytes(file) for file in values], origin)
    return values.reshape(len(values), *space["shape"])
