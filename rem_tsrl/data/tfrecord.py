"""TFRecord framing and `tf.train.Example` serialization, without TensorFlow."""

import itertools
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import google_crc32c
import numpy as np

from rem_tsrl import errors, protos

type Column = np.ndarray | list[bytes]
_HEADER = struct.Struct("<QI")  # The record's length, and the checksum of that length.
_MAX_RECORD_BYTES = 1 << 31  # The size limit of a protocol buffer.


def frame_record(record: bytes) -> bytes:
    """Returns a record with the length and checksums that surround it in a TFRecord file.

    Args:
        record: The payload.
    """
    length = struct.pack("<Q", len(record))
    return b"".join([length, _compute_checksum(length), record, _compute_checksum(record)])


def read_records(file: Any) -> Iterator[bytes]:
    """Yields the payload of each record, after verifying its checksums.

    Args:
        file: A binary stream of an uncompressed TFRecord file.
    """
    for number in itertools.count(1):
        if not (header := file.read(_HEADER.size)):
            return
        if len(header) < _HEADER.size:
            raise errors.InputError(f"it is truncated in record {number}")
        length, _ = _HEADER.unpack(header)
        if header[8:] != _compute_checksum(header[:8]) or length > _MAX_RECORD_BYTES:
            raise errors.InputError(f"record {number} is corrupted, or this is no TFRecord file")
        record, checksum = file.read(length), file.read(4)
        if len(checksum) < 4:
            raise errors.InputError(f"it is truncated in record {number}")
        if checksum != _compute_checksum(record):
            raise errors.InputError(f"record {number} is corrupted")
        yield record


def _compute_checksum(content: bytes) -> bytes:
    """Returns TFRecord's masked CRC-32C of `content`."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class Example:
    """A parsed `tf.train.Example`. An absent feature reads as empty.

    Attributes:
        byte_count: The size of its serialized form.
    """

    def __init__(self, record: bytes) -> None:
        self.byte_count = len(record)
        entries = protos.get_message_class("Example").FromString(record).features.feature
        self._features = {entry.key: entry.value for entry in entries}

    def get_bytes(self, key: str) -> list[bytes]:
        """Returns the entries of a bytes feature.

        Args:
            key: The feature's name.
        """
        return list(self._get_values(key, "strings"))

    def get_floats(self, key: str) -> np.ndarray:
        """Returns a float feature as float32, shape (N,).

        Args:
            key: The feature's name.
        """
        return np.frombuffer(bytearray().join(self._get_values(key, "floats")), "<f4")

    def get_integers(self, key: str) -> np.ndarray:
        """Returns an integer feature as int64, shape (N,).

        Args:
            key: The feature's name.
        """
        return np.array(list(self._get_values(key, "integers")), np.int64)

    def _get_values(self, key: str, list_type: str) -> Any:
        return getattr(self._features[key], list_type).value if key in self._features else []


def serialize_example(columns: Mapping[str, Column]) -> bytes:
    """Returns a serialized `tf.train.Example`.

    Args:
        columns: Each feature by name. Arrays are flattened, and stored as float32 or int64.
    """
    example = protos.get_message_class("Example")()
    for key, values in columns.items():
        feature = example.features.feature.add(key=key).value
        if isinstance(values, list):
            feature.strings.value.extend(values)
        elif values.dtype.kind == "f":
            feature.floats.value.append(values.astype("<f4").tobytes())
        else:
            feature.integers.value.extend(values.ravel().astype(np.int64).tolist())
    return example.SerializeToString()
