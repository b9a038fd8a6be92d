"""One writer at a time in a directory: a file lock on disk, and a lease in a bucket.

A lease is an object that holds its owner's random token, and that the owner rewrites every few
seconds. The owner also holds a local file lock named after the token, so a process on the same
machine detects the owner's death without waiting for the lease to expire.
"""

import contextlib
import hashlib
import pathlib
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock

from rem_tsrl import errors
from rem_tsrl.buckets import BucketPath

LOCK_FILE_NAME = ".lock"
_RENEWAL_SECONDS, _LEASE_SECONDS = 5.0, 90.0
_BUSY_MESSAGE = "Another process is already running in {}."


@contextlib.contextmanager
def acquire_lock(directory: pathlib.Path | BucketPath) -> Iterator[Callable[[], None]]:
    """Locks a directory for writing, or raises `BusyError` if another process holds it.

    Args:
        directory: The directory, which is created if it is absent.

    Yields:
        A function that raises `BusyError` if another process has since taken over the lock.
    """
    if isinstance(directory, BucketPath):
        yield from _hold_lease(directory / LOCK_FILE_NAME)
        return
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / LOCK_FILE_NAME).acquire(timeout=1)
    except filelock.Timeout:
        raise errors.BusyError(_BUSY_MESSAGE.format(directory)) from None
    with lock:
        yield lambda: None


def is_locked(directory: pathlib.Path | BucketPath) -> bool:
    """Returns whether a live process, which may be this one, holds a directory's lock.

    Args:
        directory: The directory.
    """
    lock = directory / LOCK_FILE_NAME
    if isinstance(lock, pathlib.Path):
        return lock.exists() and _is_file_locked(lock)
    try:
        local_lock, age = _get_local_lock(lock.read_bytes()), time.time() - lock.stat().st_mtime
    except FileNotFoundError:
        return False
    return _is_file_locked(local_lock) if local_lock.exists() else age < _LEASE_SECONDS


def _hold_lease(lease: BucketPath) -> Iterator[Callable[[], None]]:
    """Implements `acquire_lock` for a bucket."""
    token, released = uuid.uuid4().hex.encode(), threading.Event()

    def confirm_ownership() -> None:
        if _read_token(lease) != token:
            raise errors.BusyError(f"Another process has taken over {lease.parent}.")

    def renew_lease() -> None:
        while not released.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(errors.Error, OSError):  # The owner's next write reports it.
                generation = lease.stat().generation
                confirm_ownership()
                lease.write_bytes(token, generation)

    with contextlib.ExitStack() as stack:
        stack.callback(_get_local_lock(token).unlink, missing_ok=True)
        stack.enter_context(filelock.FileLock(_get_local_lock(token)))
        expired_generation = _wait_for_expiry(lease)
        with contextlib.suppress(errors.BusyError):  # A retry can conflict with its first attempt.
            lease.write_bytes(token, expired_generation)
        if _read_token(lease) != token:
            raise errors.BusyError(_BUSY_MESSAGE.format(lease.parent))
        (renewal_thread := threading.Thread(target=renew_lease, daemon=True)).start()
        reachable = True
        try:
            yield confirm_ownership
        except errors.BucketError:
            reachable = False
            raise
        finally:
            released.set()
            if reachable:
                renewal_thread.join()
                if _read_token(lease) == token:
                    lease.unlink()


def _wait_for_expiry(lease: BucketPath) -> int:
    """Returns the expired lease's generation, or 0 for none. Raises if its owner is alive."""
    generation = _read_generation(lease)
    while is_locked(lease.parent):
        is_local = _get_local_lock(_read_token(lease)).exists()
        if is_local or _read_generation(lease) not in (0, generation):
            raise errors.BusyError(_BUSY_MESSAGE.format(lease.parent))
        time.sleep(_RENEWAL_SECONDS / 5)
    return generation if _read_generation(lease) else 0


def _read_generation(lease: BucketPath) -> int:
    with contextlib.suppress(FileNotFoundError):
        return lease.stat().generation
    return 0


def _read_token(lease: BucketPath) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return lease.read_bytes()
    return b""


def _get_local_lock(token: bytes) -> pathlib.Path:
    return pathlib.Path(tempfile.gettempdir(), f"rem_tsrl_{hashlib.sha256(token).hexdigest()}")


def _is_file_locked(path: pathlib.Path) -> bool:
    """Opens `path` anew, so that a lock held by this process counts too."""
    with contextlib.suppress(filelock.Timeout), filelock.FileLock(path, timeout=0):
        return False
    return True
