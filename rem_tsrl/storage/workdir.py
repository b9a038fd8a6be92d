"""A work directory, local or on gs://. Reading one needs no JAX and executes nothing."""

import contextlib
import csv
import functools
import hashlib
import importlib.metadata
import io
import json
import operator
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rem_tsrl import errors, files, locks
from rem_tsrl.data.dataset import wrap_read_errors
from rem_tsrl.storage import migrations
from rem_tsrl.storage.records import RunConfig, Summary

CONFIG, SUMMARY, METRICS = "config.json", "summary.json", "metrics.csv"
ESTIMATE, EVIDENCE = "estimate.json", "evidence.json"
SAMPLE, _MAX_SAMPLE_ROWS, _MAX_SAMPLE_BYTES = "sample.npy", 64, 1 << 18
_RECORDED_PACKAGES = ("rem_tsrl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_NON_FLOAT_COLUMNS: dict[str, type] = {"phase": str, "step": int, "update": int, "seed": int}

Row = dict[str, Any]


class Workdir:
    """Reads and atomically writes the files of one directory.

    Args:
        path: A local path or a gs:// URL, which need not exist.

    Attributes:
        path: The absolute path.
        local: Whether the directory is on a file system rather than in a bucket.
        checkpoints: The path of the checkpoint directory.
        confirm_lock: Raises an error if this process held the directory's lock and has lost it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise errors.InputError("The work directory needs a name.")
        self.path = files.resolve_path(path)
        self.local = isinstance(self.path, pathlib.Path)
        if self.local:
            self.path = pathlib.Path(os.path.abspath(self.path))
        self.checkpoints = self.path / "checkpoints"
        self.confirm_lock: Callable[[], None] = lambda: None

    def __str__(self) -> str:
        return str(self.path)

    def has_file(self, name: str) -> bool:
        """Returns whether a file or subdirectory exists.

        Args:
            name: Its path relative to the directory.
        """
        return (self.path / name).exists()

    def read_run_config(self) -> RunConfig:
        """Returns the content of config.json, verified and converted to the current format."""
        if not self.has_file(CONFIG):
            raise errors.InputError(f"{self} is not a work directory: it has no {CONFIG}.")
        with self._read_text(CONFIG) as text:
            stored, path = json.loads(text), self.path / CONFIG
            if not isinstance(stored, dict) or "format_version" not in stored:
                raise errors.InputError(f"{path} belongs to another program.")
            if stored["format_version"] > migrations.FORMAT_VERSION:
                raise errors.InputError(f"A newer release of rem_tsrl wrote {self}. Upgrade it.")
            has_checksum = stored["format_version"] >= migrations.FIRST_FORMAT_WITH_CHECKSUMS
            if has_checksum and stored.pop("checksum", None) != _hash_json(stored):
                raise errors.InputError(f"{path} is damaged, or was edited: its checksum is wrong.")
            return migrations.migrate_config(stored)

    def write_run_config(self, config: RunConfig) -> None:
        """Writes config.json, with the format version, the package versions and a checksum.

        Args:
            config: The run's config.
        """
        stored = {"format_version": migrations.FORMAT_VERSION, **config.model_dump()}
        stored["versions"] = {name: _get_package_version(name) for name in _RECORDED_PACKAGES}
        self.write_json(CONFIG, stored | {"checksum": _hash_json(stored)})

    def read_run_summary(self) -> Summary | None:
        """Returns the content of summary.json, or None if the run is unfinished or extended."""
        if not (self.has_file(SUMMARY) and self.has_file(CONFIG)):
            return None
        with self._read_text(SUMMARY) as text:
            summary = Summary.model_validate(json.loads(text))
        return summary if summary.steps == self.read_run_config().steps else None

    def read_current_result(self, name: str) -> dict[str, Any]:
        """Reads a stored off-policy evaluation, if it is about the run's final policies.

        Args:
            name: `ESTIMATE` or `EVIDENCE`.

        Returns:
            The file's content, whose first `by_seed` entry is the run's first seed. It is empty if
            the file is absent, or if the run has been extended or has selected again since.
        """
        if not (self.has_file(name) and (summary := self.read_run_summary())):
            return {}
        with self._read_text(name) as text:
            result = json.loads(text)
            entries = result["by_seed"]
            is_current = (result["steps"], entries[0]["seed"]) == (summary.steps, summary.seeds[0])
            matches = (
                summary.has_policy(row["seed"], row.get("policy_checksum")) for row in entries
            )
            return result if is_current and all(matches) else {}

    def read_outcome(self, seed: int, policy_checksum: str) -> str | None:
        """Reads the latest verdict on one policy.

        Args:
            seed: The policy's seed.
            policy_checksum: `checkpoints.compute_checksum` of the policy's state.

        Returns:
            The `outcome` of the stored evaluation or else of policy selection, or None if neither
            has a verdict on this policy.
        """
        summary = self.read_run_summary()
        if not (summary and summary.has_policy(seed, policy_checksum)):
            return None
        for entry in self.read_current_result(ESTIMATE).get("by_seed", []):
            if entry["seed"] == seed and entry.get("policy_checksum") in (None, policy_checksum):
                return entry.get("outcome")
        if not summary.chosen:
            return None
        index = summary.seeds.index(seed)
        outcomes = {row["name"]: row.get("outcome") for row in summary.candidates[index]}
        return outcomes[summary.chosen[index]]

    def read_sample(self) -> np.ndarray | None:
        """Returns training observations in stored form, shaped (steps, ...), or None if absent."""
        if not self.has_file(SAMPLE):
            return None
        with wrap_read_errors(f"{self.path / SAMPLE} is damaged"):
            return np.load(io.BytesIO((self.path / SAMPLE).read_bytes()), allow_pickle=False)

    def write_sample(self, observations: Any) -> None:
        """Stores the first observations of an episode, on which `export` verifies its file.

        Args:
            observations: `Episode.observations`, which may be encoded images.
        """
        row_count = np.clip(_MAX_SAMPLE_BYTES // observations[0].nbytes, 2, _MAX_SAMPLE_ROWS)
        np.save(content := io.BytesIO(), np.asarray(observations[:row_count]), allow_pickle=False)
        self.confirm_lock()
        files.write_atomically(self.path / SAMPLE, content.getvalue())

    def read_metrics(self) -> list[Row]:
        """Returns the rows of metrics.csv in update order, without their empty cells."""
        if not self.has_file(METRICS):
            return []
        with self._read_text(METRICS) as text:
            rows = [
                {key: _NON_FLOAT_COLUMNS.get(key, float)(cell) for key, cell in row.items() if cell}
                for row in csv.DictReader(text.splitlines())
                if any(row.values())
            ]
            return sorted(rows, key=operator.itemgetter("update"))

    def write_metrics(self, rows: list[Row]) -> None:
        """Replaces metrics.csv.

        Args:
            rows: All rows so far. If there are none, nothing is written.
        """
        if rows:
            self.write_text(METRICS, format_csv(rows))

    def read_json(self, name: str) -> Any:
        """Returns the parsed content of a JSON file.

        Args:
            name: The file's path relative to the directory.
        """
        with self._read_text(name) as text:
            return json.loads(text)

    def write_json(self, name: str, content: Any) -> None:
        """Replaces a JSON file atomically.

        Args:
            name: The file's path relative to the directory.
            content: Any value that `json.dumps` accepts.
        """
        self.write_text(name, json.dumps(content, indent=1) + "\n")

    def write_text(self, name: str, text: str) -> None:
        """Replaces a text file atomically, unless this process has lost the directory's lock.

        Args:
            name: The file's path relative to the directory.
            text: The content, which is encoded as UTF-8.
        """
        self.confirm_lock()
        files.write_atomically(self.path / name, text.encode())

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Returns a context that holds the directory's lock, or raises `BusyError` on entry."""
        previous_check = self.confirm_lock
        try:
            with locks.acquire_lock(self.path) as self.confirm_lock:
                yield
        finally:
            self.confirm_lock = previous_check

    @contextlib.contextmanager
    def _read_text(self, name: str) -> Iterator[str]:
        """Yields a file's text, and adds the file's path to the caller's parse errors."""
        try:
            yield (self.path / name).read_bytes().decode("utf-8-sig")
        except errors.Error:
            raise
        except (ValueError, LookupError, TypeError, csv.Error) as error:
            raise errors.InputError(f"{self.path / name} is damaged: {error!r:.200}") from error


def format_csv(rows: list[Row]) -> str:
    """Returns rows as CSV text, with a column for each key that any row has.

    Args:
        rows: The cell values of each row, by column name.
    """
    text = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _hash_json(content: dict[str, Any]) -> str:
    """Returns a digest that does not depend on the file's whitespace or key order."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@functools.cache
def _get_package_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
