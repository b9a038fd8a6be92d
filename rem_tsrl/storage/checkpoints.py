"""Orbax checkpoints of named NumPy arrays, which restore onto any number of devices."""

import contextlib
import functools
import hashlib
import os
import pathlib
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from rem_tsrl import errors, files
from rem_tsrl.buckets import BucketPath
from rem_tsrl.checkpoint_keys import list_keys
from rem_tsrl.data.dataset import wrap_read_errors
from rem_tsrl.storage import migrations
from rem_tsrl.storage.workdir import Workdir

Arrays = dict[str, np.ndarray]
_CHECKSUM_KEY = "checksum"
_COMMIT_FILE = "commit_success.txt"  # Orbax's marker, because a bucket cannot rename a directory.
_ORBAX_LOCK = threading.Lock()  # Orbax numbers its operations with a process-wide counter.
_METADATA_BYTES = 1 << 19  # An upper bound on what Orbax writes besides the arrays.


def list_update_counts(workdir: Workdir) -> list[int]:
    """Returns the update counts of the complete checkpoints, in ascending order.

    Args:
        workdir: The run's work directory.
    """
    paths: Any = workdir.checkpoints.iterdir() if workdir.checkpoints.exists() else []
    return [
        count
        for count in sorted(int(path.name) for path in paths if path.name.isdecimal())
        if workdir.local or workdir.has_file(f"checkpoints/{count}/{_COMMIT_FILE}")
    ]


def find_latest_update(workdir: Workdir) -> int | None:
    """Finds the latest complete checkpoint.

    Args:
        workdir: The run's work directory.

    Returns:
        The checkpoint's update count over all stages and phases, or None if there is no checkpoint.
    """
    return max(list_update_counts(workdir), default=None)


def save_checkpoint(
    workdir: Workdir, update_count: int, arrays: Arrays, keep_earlier: bool = False
) -> None:
    """Saves a checkpoint with a checksum, and then deletes the other ones, complete or not.

    Args:
        workdir: The run's work directory.
        update_count: The number of updates so far, which names the checkpoint.
        arrays: The arrays by checkpoint key. Empty arrays are omitted, as Orbax rejects them.
        keep_earlier: Whether to keep the checkpoints with fewer updates.
    """
    arrays = {key: np.asarray(array) for key, array in arrays.items() if np.size(array)}
    arrays[_CHECKSUM_KEY] = _hash_arrays(arrays)
    target = workdir.checkpoints / str(update_count)
    if isinstance(target, BucketPath):
        with tempfile.TemporaryDirectory() as temporary_directory:
            local_copy = pathlib.Path(temporary_directory, target.name)
            _write_arrays(local_copy, arrays)
            workdir.confirm_lock()
            _remove_checkpoint(target)
            for file in local_copy.rglob("*"):
                if file.is_file() and file.name != _COMMIT_FILE:
                    relative_path = file.relative_to(local_copy).as_posix()
                    (target / relative_path).write_bytes(file.read_bytes())
        workdir.confirm_lock()
        (target / _COMMIT_FILE).write_bytes(b"")
    else:
        _write_arrays(target, arrays)
    for path in workdir.checkpoints.iterdir():
        is_retained = keep_earlier and path.name.isdecimal() and int(path.name) < update_count
        if path != target and path.name.partition(".")[0].isdigit() and not is_retained:
            _remove_checkpoint(path)


def load_checkpoint(workdir: Workdir, update_count: int | None = None) -> Arrays:
    """Loads a complete checkpoint, and verifies its checksum.

    Args:
        workdir: The run's work directory.
        update_count: The checkpoint's update count, or None for the latest checkpoint.

    Returns:
        The arrays by checkpoint key, converted to the current format.
    """
    if not (counts := list_update_counts(workdir)):
        raise errors.InputError(f"{workdir} has no checkpoint yet.")
    if update_count not in (None, *counts):
        raise errors.InputError(
            f"{workdir} has no checkpoint at update {update_count}. It has {counts}."
        )
    path = workdir.checkpoints / str(counts[-1] if update_count is None else update_count)
    with (
        files.open_local_copy(path) as local_copy,
        wrap_read_errors(f"{path} is damaged"),
        _escape_path(local_copy) as escaped_path,
        _ORBAX_LOCK,
    ):
        try:
            arrays = _create_checkpointer().restore(escaped_path)
        except Exception:
            sys.unraisablehook = functools.partial(_ignore_closed_event_loop, sys.unraisablehook)
            raise
    checksum = arrays.pop(_CHECKSUM_KEY, None)
    if checksum is None and migrations.allows_missing_checksum(workdir.read_run_config()):
        arrays = migrations.migrate_format_1_checkpoint(arrays)
    elif not np.array_equal(checksum, _hash_arrays(arrays)):
        raise errors.InputError(f"{path} is damaged: its checksum is wrong.")
    return migrations.migrate_checkpoint(arrays)


def compute_checksum(state: Any) -> str:
    """Computes the checksum that identifies a policy in stored verdicts and exported files.

    Args:
        state: One seed's agent state, such as `policy.state`.

    Returns:
        The hexadecimal SHA-256 digest of the state's checkpoint keys and arrays.
    """
    return _hash_arrays(flatten_state(state)).tobytes().hex()


def flatten_state(state: Any) -> Arrays:
    """Returns the leaves of a pytree by checkpoint key.

    Args:
        state: Any pytree.
    """
    return dict(zip(list_keys(state), jax.tree.leaves(state), strict=True))


def unflatten_state(template: Any, arrays: Arrays) -> Any:
    """Inverts `flatten_state`.

    Args:
        template: A pytree of arrays or of `jax.ShapeDtypeStruct`.
        arrays: An array for the key of each non-empty leaf of `template`. Other keys are ignored.

    Returns:
        A pytree with the structure of `template`.
    """
    leaves = [
        arrays[key] if leaf.size else np.zeros(leaf.shape, leaf.dtype)
        for key, leaf in flatten_state(template).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def select_stage(stage: str, arrays: Arrays) -> Arrays:
    """Returns the arrays of one stage, without the stage's key prefix.

    Args:
        stage: The name of a candidate or dynamics model, or "" for all arrays.
        arrays: The arrays of a whole checkpoint.
    """
    prefix = f"{stage}." if stage else ""
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def add_stage_prefix(stage: str, arrays: Arrays) -> Arrays:
    """Returns one stage's arrays under their keys in a whole checkpoint.

    Args:
        stage: The name of a candidate or dynamics model, or "" for no prefix.
        arrays: The arrays of that stage.
    """
    return {f"{stage}.{key}" if stage else key: array for key, array in arrays.items()}


def _write_arrays(target: pathlib.Path, arrays: Arrays) -> None:
    try:
        target.parent.mkdir(exist_ok=True)
        # Probes for free space first: on a full disk, Orbax prints many unrelated tracebacks.
        with tempfile.TemporaryFile(dir=target.parent) as probe:
            probe.write(bytes(sum(array.nbytes for array in arrays.values()) + _METADATA_BYTES))
        with _escape_path(target) as escaped_path, _ORBAX_LOCK:
            _create_checkpointer().save(escaped_path, arrays, force=True)
    except (OSError, ValueError) as error:  # Orbax reports a failed write as a ValueError.
        raise files.create_write_error(target.parent, error) from error


def _remove_checkpoint(path: files.Path) -> None:
    if isinstance(path, BucketPath):
        (path / _COMMIT_FILE).unlink()
        path.rmtree()
    else:
        shutil.rmtree(path)


def _ignore_closed_event_loop(previous_hook: Callable[[Any], object], unraisable: Any) -> None:
    """Filters the errors of reads that complete after another array's failure stopped Orbax."""
    if str(unraisable.exc_value) != "Event loop is closed":
        previous_hook(unraisable)


def _hash_arrays(arrays: Arrays) -> np.ndarray:
    digest = hashlib.sha256()
    for key in sorted(arrays):
        array = np.ascontiguousarray(arrays[key])
        digest.update(f"{key} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


@contextlib.contextmanager
def _escape_path(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields `path`, through a symbolic link if Orbax would parse it as a glob pattern or URL."""
    if not re.search(r"[][*?#%|]", str(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as link_directory:
        os.symlink(path.parent, link := pathlib.Path(link_directory, "checkpoints"))
        yield link / path.name


def _create_checkpointer() -> ocp.Checkpointer:
    """Creates a single-host checkpointer. Orbax's default one waits for every host."""
    host = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)
