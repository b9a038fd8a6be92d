"""Paths on disk or in a bucket. Writes are atomic, and outputs replace only earlier outputs."""

import contextlib
import os
import pathlib
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

from rem_tsrl import buckets, errors
from rem_tsrl.buckets import BucketPath

Path = pathlib.Path | BucketPath
PARTIAL_SUFFIX = ".partial"  # The suffix of a file that is still being written.
SIGNATURE = "rem_tsrl"  # In the metadata of each image and model that this package writes.


def resolve_path(name: str | os.PathLike[str]) -> Path:
    """Returns the path object for a name. URLs other than gs:// are rejected.

    Args:
        name: A local path, in which `~` is expanded, or `gs://BUCKET/NAME`.
    """
    name = os.fspath(name)
    if name.startswith(buckets.SCHEME) and (path := name.removeprefix(buckets.SCHEME).strip("/")):
        return BucketPath(pathlib.PurePosixPath(path))
    if re.match(r"\w+://", name):
        raise errors.InputError(f"{name}: of all URLs, only gs://BUCKET can be opened.")
    return pathlib.Path(os.path.expanduser(name))


def list_children(directory: Path) -> list[Any]:
    """Returns the paths of a directory's entries, sorted by name.

    Args:
        directory: The directory.
    """
    return sorted(directory.iterdir(), key=str)


@contextlib.contextmanager
def open_local_copy(path: Path) -> Iterator[pathlib.Path]:
    """Yields `path` itself if it is local, or else a download that is deleted on exit.

    Args:
        path: A file or a directory.
    """
    if isinstance(path, pathlib.Path):
        yield path
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        copy = pathlib.Path(temporary_directory, "copy")
        for name in [""] if path.is_file() else path.list_files():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            with (path / name).open() as source, open(copy / name, "wb") as target:
                shutil.copyfileobj(source, target)
        yield copy


def validate_output_path(
    name: str | os.PathLike[str], suffixes: tuple[str, ...], signature: str = SIGNATURE
) -> Path:
    """Checks that writing a result to `name` would destroy nothing but an earlier result.

    Args:
        name: The output file.
        suffixes: The allowed suffixes, in lower case.
        signature: Text that every earlier result contains.

    Returns:
        The resolved path.
    """
    path = resolve_path(name)
    if path.suffix.lower() not in suffixes:
        raise errors.InputError(f"The name must end in {' or '.join(suffixes)}, not {path.name!r}.")
    content = path.read_bytes() if path.is_file() else b""
    if path.is_dir() or (content and signature.encode() not in content):
        raise errors.InputError(
            f"{path} is not an earlier result of ours, and would be overwritten. Name another file."
        )
    return path


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file so that readers see either all of `content` or what was there before.

    Args:
        path: The file. Missing parent directories are created.
        content: The bytes to write.
    """
    if isinstance(path, BucketPath):  # Cloud Storage replaces objects atomically.
        path.write_bytes(content)
        return
    # The workers of a sweep share a directory, so each write has a unique temporary name.
    temporary_path = path.parent / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(temporary_path, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise create_write_error(path, error) from error


def create_write_error(path: Path, cause: Exception) -> errors.Error:
    """Returns the error for a failed atomic write.

    Args:
        path: The file that could not be written.
        cause: The underlying exception.
    """
    return errors.Error(f"Cannot write {path}: {cause}. What was saved before is intact.")
