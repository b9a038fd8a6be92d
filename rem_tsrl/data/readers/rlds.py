"""RLDS episodes, from a prepared TFDS directory or from a `tf.data.Dataset`."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pydantic

from rem_tsrl import errors, files, specs
from rem_tsrl.data import images, parts, tfrecord
from rem_tsrl.data.dataset import Dataset, Shard, format_count_note, wrap_read_errors
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import resizing, rl_unplugged, rlds_steps, tf, tfds_directory
from rem_tsrl.data.readers.rlds_steps import EXTENSION_KEY, StepLayout, Steps
from rem_tsrl.data.readers.tfds_directory import Feature

FORMAT_VERSION = 2
UNFINISHED_MARKER = ".unfinished"  # This file exists while `convert` writes.
# Opening a dataset reads this much of it, to see what the last steps hold.
_MAX_SAMPLE_EPISODES, _MAX_SAMPLE_BYTES, _MAX_PIPELINE_SAMPLE_EPISODES = 10_000, 256 << 20, 100


def read_directory(directory: files.Path, options: DataOptions) -> Dataset:
    """Returns a streamed dataset of a prepared TFDS directory, without importing TensorFlow.

    Args:
        directory: The directory that holds dataset_info.json.
        options: Selects the split, and the observation and action keys.
    """
    if (directory / UNFINISHED_MARKER).exists():
        raise errors.InputError("it was left unfinished. Run the same `convert` again")
    info = json.loads((directory / tfds_directory.INFO_FILE).read_bytes())
    metadata = _read_extension_metadata(directory)
    name = info["name"]
    is_atari = name.startswith("rlu_atari")
    features = tfds_directory.read_step_features(directory)
    all_splits = tfds_directory.list_split_files(directory, info)
    splits = _select_splits(all_splits, options.split)

    def read_examples(file: files.Path) -> Iterator[tfrecord.Example]:
        with wrap_read_errors(str(file)):
            yield from tfds_directory.read_examples(file, info.get("fileFormat", "tfrecord"))

    def iterate_examples() -> Iterator[tfrecord.Example]:
        for file in itertools.chain.from_iterable(splits.values()):
            yield from read_examples(file)

    for path, feature in features.items():
        if -1 in feature.shape:  # An image's unknown sizes are those of the first one.
            first_file = next(iterate_examples()).get_bytes(f"steps/{path}")[0]
            sizes = zip(feature.shape, images.read_image_shape(first_file), strict=True)
            shape = tuple(actual if declared < 0 else declared for declared, actual in sizes)
            features[path] = feature._replace(shape=shape)
    layout = StepLayout(features, options, metadata)
    notes = list(layout.notes)
    if not options.split:
        notes += format_count_note("splits that are not read", sorted(all_splits.keys() - splits))
    if is_atari and options.shift_rewards:
        notes.append(rl_unplugged.SHIFT_NOTE)

    def read_steps(example: tfrecord.Example, paths: list[str], origin: str = "") -> Steps:
        steps: Steps = {}
        for path in paths:
            feature, key = features[path], f"steps/{path}"
            if not feature.is_image_file:
                steps[path] = feature.read_values(example, key)
            elif metadata or (is_atari and not layout.task.resized):  # These files are uniform.
                steps[path] = images.EncodedImages(example.get_bytes(key), origin)
            else:
                steps[path] = layout.load_images(path, feature, example.get_bytes(key), origin)
        return steps

    converter = rlds_steps.select_builder_converter(name, info.get("configName", ""), options)
    if f"{EXTENSION_KEY}/terminal" in features:
        converter = rlds_steps.convert_extended_steps
    elif converter is None:
        sample, byte_count = [], 0
        for example in itertools.islice(iterate_examples(), _MAX_SAMPLE_EPISODES):
            sample.append(read_steps(example, layout.scalar_paths))
            if (byte_count := byte_count + example.byte_count) > _MAX_SAMPLE_BYTES:
                break
        is_whole = len(sample) >= sum(sum(split.values()) for split in splits.values())
        converter, step_notes = _create_converter(sample, is_whole, options)
        notes += step_notes

    def read_shard(episode_counts: dict[files.Path, int]) -> Iterator[Episode]:
        count = 0
        for file in episode_counts:
            for example in read_examples(file):
                count += 1
                steps = read_steps(example, layout.paths, f"{file}, record {count}")
                lengths = {path: len(values) for path, values in steps.items()}
                if len(set(lengths.values())) > 1:
                    raise errors.InputError(f"episode {count} has unequal fields: {lengths}")
                yield layout.convert_steps(converter, steps)
        if count != (expected := sum(episode_counts.values())):
            raise errors.InputError(
                f"it holds {count} episodes, but dataset_info.json says {expected}"
            )

    checkpoints = all(split.startswith("checkpoint_") for split in splits)
    single_files = [{file: count} for split in splits.values() for file, count in split.items()]
    shards = [
        Shard(
            str(next(iter(episode_counts))),
            functools.partial(read_shard, episode_counts),
            sum(file.stat().st_size for file in episode_counts),
            sum(episode_counts.values()),
        )
        for episode_counts in (splits.values() if checkpoints else single_files)
        if any(episode_counts.values())
    ]
    clipped_rewards = metadata.get("clipped_rewards", is_atari)
    return Dataset(
        str(directory),
        shards,
        metadata.get("env", ""),
        _restore_task(layout.task, metadata, clipped_rewards),
        has_rewards=metadata.get("has_rewards", "reward" in features),
        clipped_rewards=clipped_rewards,
        checkpoints=checkpoints,
        ordered=metadata.get("ordered", True),
        reward_offset=metadata.get("reward_offset", 0.0),
        notes=tuple(notes),
    )


def read_pipeline(pipeline: Any, options: DataOptions) -> Dataset:
    """Returns a streamed dataset of a tf.data pipeline.

    Args:
        pipeline: A `tf.data.Dataset` that yields the same RLDS episodes on every iteration.
        options: Selects the observation and action keys.
    """
    if not isinstance(pipeline.element_spec, Mapping) or "steps" not in pipeline.element_spec:
        raise errors.InputError("its elements must be RLDS episodes: dicts with `steps`")
    steps_spec = pipeline.element_spec["steps"]
    is_nested = isinstance(steps_spec, tf.import_tensorflow().data.DatasetSpec)
    tensor_specs = parts.flatten_mapping(steps_spec.element_spec if is_nested else steps_spec)

    def iterate_steps(paths: list[str]) -> Iterator[Steps]:
        def select_paths(steps: Any) -> Steps:
            leaves = parts.flatten_mapping(steps)
            return {path: leaves[path] for path in paths}

        for element in pipeline:
            steps = element["steps"]
            chunks = [*steps.map(select_paths).batch(1024)] if is_nested else [select_paths(steps)]
            yield {path: np.concatenate([chunk[path] for chunk in chunks]) for path in paths}

    features = {}
    for path, spec in tensor_specs.items():
        shape = tuple(spec.shape[0 if is_nested else 1 :])
        if None in shape and spec.dtype.is_numeric:  # The first step supplies unknown sizes.
            steps = next(iter(pipeline))["steps"]
            leaf = parts.flatten_mapping(next(iter(steps)) if is_nested else steps)[path]
            shape = tuple(leaf.shape[0 if is_nested else 1 :])
        features[path] = Feature(shape, spec.dtype.as_numpy_dtype)
    layout = StepLayout(features, options, {})
    sample_size = _MAX_PIPELINE_SAMPLE_EPISODES if layout.scalar_paths else 0
    sample = list(itertools.islice(iterate_steps(layout.scalar_paths), sample_size))
    converter, notes = _create_converter(sample, len(sample) < sample_size, options)

    def read_episodes() -> Iterator[Episode]:
        return (layout.convert_steps(converter, steps) for steps in iterate_steps(layout.paths))

    shard = Shard("tf.data.Dataset", read_episodes)
    dataset = Dataset(shard.name, [shard], task=layout.task, has_rewards="reward" in features)
    return dataset.add_notes(layout.notes + notes)


def _create_converter(
    sample: list[Steps], is_whole: bool, options: DataOptions
) -> tuple[rlds_steps.Converter, list[str]]:
    scope = "" if is_whole else f", among the first {len(sample)} episodes"
    return rlds_steps.create_standard_converter(sample, options.last_reward, scope)


def _read_extension_metadata(directory: files.Path) -> dict[str, Any]:
    """Returns the metadata that `convert` wrote, which is empty for other programs' datasets."""
    path = directory / tfds_directory.METADATA_FILE
    metadata = json.loads(path.read_bytes()).get(EXTENSION_KEY, {}) if path.exists() else {}
    if metadata.pop("format_version", 1) > FORMAT_VERSION:
        raise errors.InputError("a newer release of rem_tsrl wrote it")
    if ":" in metadata.get("env", "").partition("?")[0]:  # A file never names code to import.
        metadata["env"] = ""
    if "task" in metadata:
        metadata["task"] = pydantic.TypeAdapter(specs.Task).validate_python(metadata["task"])
    return metadata


def _restore_task(inferred: specs.Task, metadata: dict[str, Any], clipped: bool) -> specs.Task:
    """Returns the stored task of format 2, or `inferred` with the column names of format 1."""
    if "task" in metadata:
        return metadata["task"]
    observation_names, action_names, labels = metadata.get("columns", ((), (), ()))
    if labels := tuple(labels or range(metadata.get("num_actions") or 0)):
        actions: parts.Parts = (specs.Part("".join(action_names), "label", labels=labels),)
    else:
        actions = tuple(specs.Part(name, "continuous") for name in action_names) or inferred.actions
    if clipped or metadata.get("env", "").startswith("atari/"):
        atari_task = specs.create_atari_task(actions)
        return resizing.resize_task(
            atari_task, inferred.images[0].shape[:2] if inferred.resized else None
        )
    observations = tuple(specs.Part(name, "vector") for name in observation_names)
    return dataclasses.replace(
        inferred, observations=observations or inferred.observations, actions=actions
    )


def _select_splits(splits: Mapping[str, Any], requested: str) -> dict[str, Any]:
    """Returns the requested split, or else `train`, or else all of them in numeric order."""
    if requested and requested not in splits:
        raise errors.InputError(f"there is no split {requested!r}. Present: {', '.join(splits)}")
    names = [requested or "train"] if requested or "train" in splits else list(splits)
    return {name: splits[name] for name in sorted(names, key=lambda name: (len(name), name))}
