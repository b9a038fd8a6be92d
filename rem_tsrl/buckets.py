"""Cloud Storage through google-cloud-storage, with the subset of `pathlib.Path` that we use.

No other library is given a gs:// path, so STORAGE_EMULATOR_HOST redirects every request.
"""

import contextlib
import dataclasses
import functools
import gzip
import io
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, override

from rem_tsrl import errors

SCHEME = "gs://"
# How long a request is retried, before and after the process's first successful request.
_FIRST_TIMEOUT_SECONDS, _TIMEOUT_SECONDS = 60, 600
_MAX_BACKOFF_SECONDS = 4
_BLOCK_BYTES = 4 << 20  # Each open file buffers one block, and a stream keeps 50 files open.
_has_connected = threading.Event()


class Stat(NamedTuple):
    """An object's metadata.

    Attributes:
        st_size: Its stored size in bytes, which is the compressed size if `is_gzipped`.
        st_mtime: The time of its last update, in seconds since the epoch.
        generation: The version number that Cloud Storage changes at each write.
        is_gzipped: Whether it has `Content-Encoding: gzip`. Reading it then decompresses it.
    """

    st_size: int
    st_mtime: float
    generation: int
    is_gzipped: bool


@dataclasses.dataclass(frozen=True)
class BucketPath:
    """A gs:// path. A directory exists as long as any object has its name as a prefix.

    Attributes:
        path: The bucket's name, followed by the object's.
    """

    path: pathlib.PurePosixPath

    def __fspath__(self) -> str:
        return f"{SCHEME}{self.path}"

    __str__ = __fspath__

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self.path / name)

    @property
    def name(self) -> str:
        """The last component."""
        return self.path.name

    @property
    def suffix(self) -> str:
        """The last component's extension, with its dot."""
        return self.path.suffix

    @property
    def parent(self) -> "BucketPath":
        """The containing directory."""
        return BucketPath(self.path.parent)

    def with_suffix(self, suffix: str) -> "BucketPath":
        """Returns the path with another extension.

        Args:
            suffix: The extension, with its dot.
        """
        return BucketPath(self.path.with_suffix(suffix))

    def is_file(self) -> bool:
        """Returns whether an object has exactly this name."""
        return bool(self._key) and self._send_request(self._get_blob().exists)

    def is_dir(self) -> bool:
        """Returns whether objects exist under this path, and none has exactly its name."""
        return not self.is_file() and bool(self._list_names(max_results=1))

    def exists(self) -> bool:
        """Returns whether this is a file or a directory."""
        return self.is_file() or bool(self._list_names(max_results=1))

    def stat(self) -> Stat:
        """Returns the object's metadata, or raises `FileNotFoundError`."""
        blob = self._get_blob()
        self._send_request(blob.reload)
        is_gzipped = blob.content_encoding == "gzip"
        return Stat(blob.size, blob.updated.timestamp(), blob.generation, is_gzipped)

    def iterdir(self) -> Iterator["BucketPath"]:
        """Returns the directory's files and subdirectories, sorted by name."""
        names = {name.rstrip("/") for name in self._list_names(delimiter="/")}
        return (self / name for name in sorted(names - {""}))

    def list_files(self) -> list[str]:
        """Returns the relative names of files at any depth, except those with `..` or `//`."""
        return [name for name in self._list_names() if not {"", ".."} & set(name.split("/"))]

    def open(self, mode: str = "rb") -> io.BufferedIOBase:
        """Returns a sequential reader of the object's current generation.

        Args:
            mode: Must be "rb".
        """
        stat = self.stat()
        stored = io.BufferedReader(_BlockReader(self, stat), _BLOCK_BYTES)
        return gzip.GzipFile(fileobj=stored) if stat.is_gzipped else stored

    def read_bytes(self, **options: Any) -> bytes:
        """Returns the object's content.

        Args:
            **options: Keyword arguments of `Blob.download_as_bytes`, such as a byte range.
        """
        return self._send_request(self._get_blob().download_as_bytes, **options)

    def read_text(self) -> str:
        """Returns the object's content, decoded as UTF-8."""
        return self.read_bytes().decode()

    def write_bytes(self, content: bytes, generation: int | None = None) -> None:
        """Creates or replaces the object.

        Args:
            content: The bytes to write.
            generation: If given, `BusyError` is raised unless the object has this generation.
                0 requires that it does not exist.
        """
        options = {"content_type": "application/octet-stream", "if_generation_match": generation}
        self._send_request(self._get_blob().upload_from_string, data=content, **options)

    def unlink(self, missing_ok: bool = False) -> None:
        """Deletes the object.

        Args:
            missing_ok: Ignored. A retry cannot tell an absent object from one that it deleted.
        """
        self._delete_object(self._key)

    def rmtree(self) -> None:
        """Deletes every object under this path."""
        for name in self._list_names():
            self._delete_object(f"{self._key}/{name}")

    @property
    def _key(self) -> str:
        return "/".join(self.path.parts[1:])

    @property
    def _bucket(self) -> Any:
        try:
            return _get_client(os.environ.get("STORAGE_EMULATOR_HOST")).bucket(self.path.parts[0])
        except (OSError, ValueError) as error:  # An invalid bucket name, or no default project.
            raise errors.BucketError(f"{self}: {error}") from error

    def _get_blob(self) -> Any:
        return self._bucket.blob(self._key)

    def _delete_object(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._send_request(self._bucket.blob(key).delete)

    def _list_names(self, **options: Any) -> list[str]:
        def fetch_pages(**arguments: Any) -> list[str]:
            blobs = self._bucket.list_blobs(**arguments)
            return [blob.name for blob in blobs] + list(blobs.prefixes)

        prefix = f"{self._key}/" if self._key else ""
        try:
            names = self._send_request(fetch_pages, prefix=prefix, **options)
        except FileNotFoundError:
            raise errors.BucketError(f"{self}: there is no such bucket.") from None
        return [name.removeprefix(prefix) for name in names]

    def _send_request(self, method: Callable[..., Any], **arguments: Any) -> Any:
        """Calls a client method under our retry policy, and converts its exceptions to ours."""
        retry = errors.import_optional("google.cloud.storage.retry", extra="gcs").DEFAULT_RETRY
        timeout = _TIMEOUT_SECONDS if _has_connected.is_set() else _FIRST_TIMEOUT_SECONDS
        failures = []

        def report_failure(error: Exception) -> None:
            failures.append(type(error).__name__)
            if len(failures) == 3:
                print(f"{self}: {failures[-1]}. Retrying for {timeout} s.", file=sys.stderr)

        retry = retry.with_timeout(timeout).with_delay(0.2, _MAX_BACKOFF_SECONDS)
        try:
            result = retry(method, report_failure)(retry=None, **arguments)
        except Exception as error:  # The client, google-auth and requests share no base class.
            raise self._convert_error(error, timeout) from error
        _has_connected.set()
        return result

    def _convert_error(self, error: Exception, timeout: int) -> Exception:
        status, cause = getattr(error, "code", None), getattr(error, "cause", None)
        detail = " ".join(str(cause or error).split())[:400]
        if status == 404:
            return FileNotFoundError(f"{self}: there is no such object.")
        if status == 412:
            return errors.BusyError(f"{self}: another process has changed it.")
        if status in (401, 403):
            advice = "Check your permissions, or run `gcloud auth application-default login`."
            return errors.BucketError(f"{self}: access is denied ({detail}). {advice}")
        detail = f"no response for {timeout} s: {detail}" if cause else detail
        return errors.BucketError(f"{self}: {detail}")


class _BlockReader(io.RawIOBase):
    """Downloads stored bytes in ranges, so that a failed request repeats only one block."""

    def __init__(self, path: BucketPath, stat: Stat) -> None:
        self._path, self._stat, self._offset = path, stat, 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Any) -> int:
        block = self._read_block(len(buffer))
        buffer[: len(block)] = block
        return len(block)

    @override
    def readall(self) -> bytes:
        return self._read_block(self._stat.st_size)

    def _read_block(self, max_bytes: int) -> bytes:
        if not (count := min(max_bytes, self._stat.st_size - self._offset)):
            return b""
        byte_range = {"start": self._offset, "end": self._offset + count - 1, "checksum": None}
        options = {"if_generation_match": self._stat.generation, "raw_download": True}
        block = self._path.read_bytes(**byte_range, **options)
        self._offset += len(block)
        return block


@functools.cache
def _get_client(emulator_host: str | None) -> Any:
    """Falls back to an anonymous client without credentials, which can read public buckets."""
    storage = errors.import_optional("google.cloud.storage", extra="gcs")
    if not emulator_host:
        with contextlib.suppress(sys.modules["google.auth.exceptions"].DefaultCredentialsError):
            return storage.Client(project=None)
    return storage.Client.create_anonymous_client()
