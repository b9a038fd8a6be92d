"""The metadata, feature types and record files of a prepared TFDS directory."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from zlib_ng import zlib_ng

from rem_tsrl import errors, files
from rem_tsrl.data import tfrecord

INFO_FILE, FEATURES_FILE, METADATA_FILE = "dataset_info.json", "features.json", "metadata.json"
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_NUMERIC_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_FEATURE_TYPES = {  # The key in features.json for each feature class.
    "FeaturesDict": "featuresDict",
    "Dataset": "sequence",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "ClassLabel": "classLabel",
}


class Feature(NamedTuple):
    """One leaf of a step's feature tree.

    Attributes:
        shape: The shape for one step. Only a uint8 image may have -1 for an unknown size.
        dtype: The element type, or `object` unless the feature is numeric with a fixed shape.
        encoding: "none", "bytes", "zlib" or "image".
        ragged: Whether the values are stored as a nested sequence.
    """

    shape: tuple[int, ...] = ()
    dtype: Any = np.dtype(object)
    encoding: str = "none"
    ragged: bool = False

    @property
    def is_image_file(self) -> bool:
        """Whether each step stores an ordinary 8-bit image file."""
        return self.encoding == "image" and self.dtype == np.uint8

    def read_values(self, example: tfrecord.Example, key: str) -> np.ndarray:
        """Returns the values for all T steps of an episode, shape (T, *shape).

        Args:
            example: The episode's record.
            key: The feature's path in the record.
        """
        if self.ragged:
            key += "/ragged_flat_values"
        if self.encoding == "none":
            flat = example.get_floats(key) if self.dtype.kind == "f" else example.get_integers(key)
            return flat.astype(self.dtype, copy=False).reshape(-1, *self.shape)
        content = bytearray().join(map(self._decode_step, example.get_bytes(key)))
        return np.frombuffer(content, self.dtype).reshape(-1, *self.shape)

    def _decode_step(self, content: bytes) -> bytes:
        if self.encoding == "image":  # A float32 pixel is stored as four 8-bit channels.
            return imagecodecs.png_decode(content).tobytes()
        return zlib_ng.decompress(content) if self.encoding == "zlib" else content


def read_step_features(directory: files.Path) -> dict[str, Feature]:
    """Returns the leaves of a step's feature tree by path, such as "observation/image".

    Args:
        directory: The directory that holds features.json.
    """
    _, features = _parse_node(json.loads((directory / FEATURES_FILE).read_bytes()))
    if "steps" not in features:
        raise errors.InputError(f"it has no `steps`, so it is not RLDS. Found: {list(features)}")
    return _flatten_features(_parse_node(features["steps"])[1]["feature"])


def list_split_files(directory: files.Path, info: Any) -> dict[str, dict[files.Path, int]]:
    """Returns the number of episodes in each file of each split.

    Args:
        directory: The directory that holds the files.
        info: The content of dataset_info.json.
    """

    def format_path(split: dict[str, Any], index: int) -> files.Path:
        shard_count = len(split["shardLengths"])
        width = max(len(str(shard_count)), 5)
        variables = {
            "DATASET": info["name"],
            "SPLIT": split["name"],
            "FILEFORMAT": info.get("fileFormat", "tfrecord"),
            "SHARD_INDEX": f"{index:0{width}}",
            "NUM_SHARDS": f"{shard_count:0{width}}",
            "SHARD_X_OF_Y": f"{index:0{width}}-of-{shard_count:0{width}}",
        }
        template = split.get("filepathTemplate", _DEFAULT_TEMPLATE)
        return directory / re.sub(r"\{(\w+)\}", lambda match: variables[match[1]], template)

    return {
        split["name"]: {
            format_path(split, index): int(length)
            for index, length in enumerate(split.get("shardLengths", []))
        }
        for split in info.get("splits", [])
    }


def read_examples(path: files.Path, file_format: str) -> Iterator[tfrecord.Example]:
    """Yields the records of one shard.

    Args:
        path: The shard's file.
        file_format: The `fileFormat` of dataset_info.json.
    """
    if file_format == "tfrecord":
        with path.open("rb") as file:
            yield from map(tfrecord.Example, tfrecord.read_records(file))
    elif file_format == "array_record":
        module = errors.import_optional(
            "array_record.python.array_record_data_source", extra="rlds"
        )
        with files.open_local_copy(path) as local_path:
            records = module.ArrayRecordDataSource(str(local_path))
            yield from (tfrecord.Example(records[index]) for index in range(len(records)))
    else:
        raise errors.InputError(f"its files are {file_format}, not tfrecord or array_record")


def _parse_node(node: dict[str, Any]) -> tuple[str, Any]:
    """Returns a feature's type and content. Before 4.5, TFDS wrote `type` and `content` keys."""
    if "type" in node:
        feature_type = _FEATURE_TYPES.get(node["type"].rpartition(".")[2], "")
        if not isinstance(node["content"], str):
            return feature_type, node["content"]
        node = {feature_type: json.loads(node["content"])}
    feature_type = next((key for key in _FEATURE_TYPES.values() if key in node), "")
    content = node.get(feature_type, {})
    return feature_type, content.get("features", {}) if feature_type == "featuresDict" else content


def _flatten_features(node: dict[str, Any], prefix: str = "") -> dict[str, Feature]:
    feature_type, content = _parse_node(node)
    if feature_type == "featuresDict":
        children = (_flatten_features(content[key], f"{prefix}{key}/") for key in sorted(content))
        return {path: feature for child in children for path, feature in child.items()}
    if feature_type == "sequence":
        length = int(content.get("length") or -1)
        return {
            path: feature._replace(shape=(length, *feature.shape), ragged=True)
            if length > 0 and feature.encoding != "image"
            else Feature()
            for path, feature in _flatten_features(content["feature"], prefix).items()
        }
    dtype = content.get("dtype", "int64" if feature_type == "classLabel" else "")
    sizes = content.get("shape", [])
    sizes = sizes.get("dimensions", []) if isinstance(sizes, dict) else sizes
    shape = tuple(-1 if size is None else int(size) for size in sizes)
    is_fixed = -1 not in shape or (feature_type, dtype) == ("image", "uint8")
    if not (feature_type and _NUMERIC_DTYPE.fullmatch(dtype) and is_fixed):
        return {prefix.rstrip("/"): Feature()}
    encoding = "image" if feature_type == "image" else content.get("encoding", "none")
    return {prefix.rstrip("/"): Feature(shape, np.dtype(dtype), encoding)}
