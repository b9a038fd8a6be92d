"""Lazy access to the arrays of an HDF5 file, with parallel decompression of gzipped chunks."""

import concurrent.futures
import math
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np
from h5py import _objects
from zlib_ng import zlib_ng

from rem_tsrl import files


def open_file(path: files.Path) -> h5py.File:
    """Returns an open HDF5 file, which stays readable for as long as it is referenced.

    Args:
        path: A local file, or an object in a bucket, which is copied to a temporary file.
    """
    with files.open_local_copy(path) as local_path:  # The handle outlives a temporary copy.
        return h5py.File(local_path.open("rb"))


class ArrayGroup(Mapping[str, Any]):
    """A read-only view of an HDF5 group. Indexing loads an array or returns a nested view."""

    def __init__(self, group: h5py.Group) -> None:
        self._group = group

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)

    def __contains__(self, name: object) -> bool:
        return name in self._group

    def __getitem__(self, name: str) -> Any:
        node = self._group[name]
        if isinstance(node, h5py.Group):
            return ArrayGroup(node)
        return _decompress_chunks(node) if _is_plain_gzip(node) else node[()]


def _is_plain_gzip(array: h5py.Dataset) -> bool:
    """Returns whether `array` holds floats, has gzip as its only filter, and has every chunk."""
    if array.compression != "gzip" or array.dtype.kind != "f" or not array.size:
        return False
    chunk_count = np.ceil(np.divide(array.shape, array.chunks)).prod()
    filter_count = array.id.get_create_plist().get_nfilters()
    return filter_count == 1 and array.id.get_num_chunks() == chunk_count


def _decompress_chunks(array: h5py.Dataset) -> np.ndarray:
    """Loads `array` on all cores, where the HDF5 library would use one."""
    result = np.empty(array.shape, array.dtype)

    chunk_shape, regions = array.chunks, list(array.iter_chunks())

    def read_chunk(region: tuple[slice, ...]) -> tuple[int, bytes]:
        # HDF5 is not thread-safe, and this is one of the few calls that h5py does not lock.
        with _objects.phil:
            return array.id.read_direct_chunk(tuple(axis.start for axis in region))

    def decompress_chunk(region: tuple[slice, ...], stored: tuple[int, bytes]) -> None:
        filter_mask, content = stored
        if not filter_mask:
            content = zlib_ng.decompress(content, bufsize=math.prod(chunk_shape) * result.itemsize)
        chunk = np.frombuffer(content, result.dtype).reshape(chunk_shape)
        result[region] = chunk[tuple(map(slice, result[region].shape))]

    with concurrent.futures.ThreadPoolExecutor() as pool:  # Only this thread calls HDF5.
        list(pool.map(decompress_chunk, regions, map(read_chunk, regions)))
    return result
