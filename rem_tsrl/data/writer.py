"""Writes episodes as an RLDS dataset that `tfds.builder_from_directory` opens."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import imagecodecs
import numpy as np

from rem_tsrl import errors, files, locks, progress
from rem_tsrl.data import parts, tfrecord
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.images import EncodedImages
from rem_tsrl.data.readers.rlds import FORMAT_VERSION, UNFINISHED_MARKER
from rem_tsrl.data.readers.rlds_steps import EXTENSION_KEY
from rem_tsrl.data.readers.tfds_directory import FEATURES_FILE, INFO_FILE, METADATA_FILE
from rem_tsrl.data.sources import load_dataset

_DATASET_NAME = "episodes"
_FILE_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"
_SHARD_BYTES = 128 << 20


def convert(data: Any, out: str, **options: Any) -> str:
    """Writes any source as an RLDS dataset. A replay buffer's checkpoints become splits.

    Args:
        data: Any source that `load_dataset` accepts.
        out: The output directory, which must be absent or empty.
        **options: The options of `load_dataset`.

    Returns:
        The path of the output directory.
    """
    dataset = load_dataset(data, **options)
    dataset.print_notes()
    if (sample := next(filter(len, dataset), None)) is None:
        raise errors.InputError(f"{dataset.name}: there is no episode with a step in it")
    splits: dict[str, Iterator[Episode]] = {"train": iter(dataset)}
    if dataset.checkpoints:
        splits = {format_checkpoint_name(i): shard() for i, shard in enumerate(dataset.shards)}
    directory = files.resolve_path(out)
    with _acquire_directory(directory) as confirm_lock:
        writer = Writer(directory, dataset, sample, confirm_lock)
        shard_lengths = {}
        for split, episodes in splits.items():
            progress_bar = progress.create_progress_bar(episodes, split, unit=" episodes", delay=2)
            shard_lengths[split] = writer.write(split, progress_bar)
        writer.publish(shard_lengths)
    return str(directory)


@contextlib.contextmanager
def _acquire_directory(directory: files.Path) -> Iterator[Callable[[], None]]:
    """Locks `directory` and marks it unfinished, so readers reject it and a rerun may clear it."""
    marker = directory / UNFINISHED_MARKER

    def remove_partial_output() -> None:
        confirm_lock()
        for path in directory.iterdir():
            is_temporary = path.suffix == files.PARTIAL_SUFFIX and path.name.startswith(".")
            is_metadata = path.name in (FEATURES_FILE, METADATA_FILE, INFO_FILE)
            if is_temporary or is_metadata or path.name.startswith(f"{_DATASET_NAME}-"):
                path.unlink()

    if not marker.exists():
        check_directory_unused(directory)
    with locks.acquire_lock(directory) as confirm_lock:
        if not marker.exists():  # The lock's previous holder may have finished in the meantime.
            check_directory_unused(directory)
        marker.write_bytes(b"")
        remove_partial_output()
        try:
            yield confirm_lock
        except BaseException:
            remove_partial_output()
            raise
        finally:
            confirm_lock()
            marker.unlink()
            (directory / locks.LOCK_FILE_NAME).unlink(missing_ok=True)


def check_directory_unused(directory: files.Path) -> None:
    """Raises `InputError` if a directory holds anything but hidden files.

    Args:
        directory: The output directory, which need not exist.
    """
    if directory.exists() and any(not path.name.startswith(".") for path in directory.iterdir()):
        raise errors.InputError(
            f"{directory} is not empty. Nothing is overwritten; name a new one."
        )


def format_checkpoint_name(index: int) -> str:
    """Returns the name of the split that holds a replay buffer checkpoint.

    Args:
        index: The checkpoint's index, from 0.
    """
    return f"checkpoint_{index:02d}"


class Writer:
    """Writes the shards of an RLDS dataset, which become readable after `publish`.

    Args:
        directory: The output directory.
        dataset: Supplies the task and the other metadata. Its episodes are not read.
        sample: An episode with the shapes and dtypes of all that will be written.
        confirm_lock: Raises if this process no longer holds the directory's lock.
    """

    def __init__(
        self,
        directory: files.Path,
        dataset: Dataset,
        sample: Episode,
        confirm_lock: Callable[[], None],
    ) -> None:
        self._directory = directory
        self._confirm_lock = confirm_lock
        self._split_bytes: dict[str, int] = {}
        fields = parts.split_fields(sample.observations)
        encodings, features = zip(*map(_describe_observation, fields), strict=True)
        if len(fields) == 1:
            self._encodings, observation = {"observation": encodings[0]}, features[0]
        else:
            names = [f"field_{index:02d}" for index in range(len(fields))]
            paths = [f"observation/{name}" for name in names]
            self._encodings = dict(zip(paths, encodings, strict=True))
            observation = _describe_dict(dict(zip(names, features, strict=True)))
        scalar, flag = _describe_tensor((), np.float32), _describe_tensor((), np.bool_)
        extension = dict.fromkeys(("terminal", "has_successor", "has_action"), flag)
        self._optional_names = _list_optional_fields(sample).keys()
        for name, values in _list_optional_fields(sample).items():
            extension[name] = _describe_tensor(values.shape[1:], values.dtype)
        step = {
            "observation": observation,
            "action": _describe_tensor(sample.actions.shape[1:], sample.actions.dtype),
            **dict.fromkeys(("reward", "discount"), scalar),
            **dict.fromkeys(("is_first", "is_last", "is_terminal"), flag),
            EXTENSION_KEY: _describe_dict(extension),
        }
        sequence = {"feature": _describe_dict(step), "length": "-1"}
        steps = _describe_feature("dataset_feature.Dataset", sequence=sequence)
        keys = ("env", "has_rewards", "clipped_rewards", "ordered", "reward_offset")
        metadata = {key: getattr(dataset, key) for key in keys}
        metadata["task"] = dataclasses.asdict(dataset.infer_task(sample))
        self._pending_files = {
            FEATURES_FILE: _describe_dict({"steps": steps}),
            METADATA_FILE: {EXTENSION_KEY: metadata | {"format_version": FORMAT_VERSION}},
        }

    def write(self, split: str, episodes: Iterable[Episode]) -> list[int]:
        """Writes one split, and starts a new shard whenever one exceeds 128 MiB.

        Args:
            split: The split's name.
            episodes: Its episodes.

        Returns:
            The number of episodes in each shard.
        """
        records = map(tfrecord.frame_record, map(self._serialize_episode, episodes))
        shard_lengths: list[int] = []
        for first_record in records:
            content, episode_count = bytearray(first_record), 1
            while len(content) < _SHARD_BYTES and (record := next(records, None)):
                content += record
                episode_count += 1
            self._confirm_lock()
            files.write_atomically(self._get_shard_path(split, len(shard_lengths)), bytes(content))
            shard_lengths.append(episode_count)
        return shard_lengths

    def publish(self, shard_lengths: dict[str, list[int]]) -> None:
        """Writes the metadata files. It may be called again after more splits are written.

        Args:
            shard_lengths: The result of `write` for every split so far.
        """
        for split in shard_lengths.keys() - self._split_bytes.keys():
            paths = (self._get_shard_path(split, i) for i in range(len(shard_lengths[split])))
            self._split_bytes[split] = sum(path.stat().st_size for path in paths)
        splits = [
            {
                "name": split,
                "shardLengths": list(map(str, lengths)),
                "numBytes": str(self._split_bytes[split]),
                "filepathTemplate": _FILE_TEMPLATE,
            }
            for split, lengths in shard_lengths.items()
            if lengths
        ]
        info = {"name": _DATASET_NAME, "version": "1.0.0", "fileFormat": "tfrecord"}
        # Readers look for this file, so it is written last.
        self._pending_files[INFO_FILE] = info | {"splits": splits, "disableShuffling": True}
        self._confirm_lock()
        for name, content in self._pending_files.items():
            files.write_atomically(self._directory / name, json.dumps(content, indent=1).encode())
        self._pending_files.clear()

    def _get_shard_path(self, split: str, index: int) -> files.Path:
        return self._directory / f"{_DATASET_NAME}-{split}.tfrecord-{index:05d}"

    def _serialize_episode(self, episode: Episode) -> bytes:
        # A truncated episode without its final observation gets no final step, because other
        # readers would bootstrap from the padding. Its last step holds a valid action instead.
        padding_rows = int(not len(episode) or episode.usable[-1])
        steps = np.arange(len(episode) + padding_rows)

        def pad_column(values: np.ndarray) -> np.ndarray:
            return np.pad(values, [(0, padding_rows)] + [(0, 0)] * (values.ndim - 1))

        fields = zip(self._encodings.items(), parts.split_fields(episode.observations), strict=True)
        columns = {
            **{key: _encode_field(field, codec, len(steps)) for (key, codec), field in fields},
            "action": pad_column(episode.actions),
            "reward": pad_column(episode.rewards),
            "discount": pad_column(~episode.terminal).astype(np.float32),
            "is_first": steps == 0,
            "is_last": steps == steps[-1],
            "is_terminal": (steps == steps[-1]) & episode.terminated,
            f"{EXTENSION_KEY}/terminal": pad_column(episode.terminal),
            f"{EXTENSION_KEY}/has_successor": pad_column(episode.has_successor),
            f"{EXTENSION_KEY}/has_action": steps < len(episode),
        }
        optional_fields = _list_optional_fields(episode)
        if differences := sorted(optional_fields.keys() ^ self._optional_names):
            raise errors.InputError(f"only some of the episodes have the field {differences[0]}")
        for name, values in optional_fields.items():
            columns[f"{EXTENSION_KEY}/{name}"] = pad_column(values)[: len(steps)]
        return tfrecord.serialize_example({f"steps/{key}": columns[key] for key in columns})


def _list_optional_fields(episode: Episode) -> dict[str, np.ndarray]:
    fields = {"propensity": episode.propensities, "action_mask": episode.action_masks}
    return {name: values for name, values in fields.items() if values is not None}


def _describe_observation(values: np.ndarray | EncodedImages) -> tuple[str, Any]:
    """Returns the encoding of an observation field, and its entry in features.json."""
    shape = values.shape[1:]
    if values.dtype == np.uint8 and len(shape) > 1 and shape[2:] in [(), (3,)]:
        image = _describe_array((*shape, 1)[:3], np.uint8) | {"encodingFormat": "png"}
        return "png", _describe_feature("image_feature.Image", image=image)
    encoding = "none" if values.dtype == np.float32 else "zlib"
    return encoding, _describe_tensor(shape, values.dtype, encoding)


def _describe_tensor(shape: tuple[int, ...], dtype: Any, encoding: str = "none") -> dict[str, Any]:
    tensor = _describe_array(shape, dtype) | {"encoding": encoding}
    return _describe_feature("tensor_feature.Tensor", tensor=tensor)


def _describe_array(shape: tuple[int, ...], dtype: Any) -> dict[str, Any]:
    return {"shape": {"dimensions": list(map(str, shape))}, "dtype": np.dtype(dtype).name}


def _describe_dict(features: dict[str, Any]) -> dict[str, Any]:
    return _describe_feature("features_dict.FeaturesDict", featuresDict={"features": features})


def _describe_feature(class_name: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{class_name}", **content}


def _encode_field(values: np.ndarray | EncodedImages, encoding: str, stop: int) -> tfrecord.Column:
    """Encodes the first `stop` rows of an observation field. PNG files are copied unchanged."""
    if encoding == "none":
        return values[:stop]
    if encoding == "png" and isinstance(values, EncodedImages) and values.is_png:
        return list(values.files[:stop])
    encode: Any = imagecodecs.png_encode if encoding == "png" else imagecodecs.zlib_encode
    return [bytes(encode(np.ascontiguousarray(frame))) for frame in values[:stop]]
