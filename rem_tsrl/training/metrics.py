"""Averages each update's metrics into rows of metrics.csv and TensorBoard events."""

from collections.abc import Callable, Sequence

import numpy as np

from rem_tsrl import agents, errors
from rem_tsrl.storage.events import EventWriter
from rem_tsrl.storage.workdir import Row, Workdir

Callback = Callable[[Row], object]


class MetricsLog:
    """The metrics of a run, with one row per seed and logging period.

    Args:
        seeds: The run's seeds.
        workdir: Where the events and rows are written, or None to keep the rows in memory only.
        rows: The rows up to the checkpoint that the run resumes from.
        callback: Receives a copy of each new row.

    Attributes:
        rows: All rows so far.
        pending: The sums and the counts of the values since the last row, shaped
            (2, seeds, metrics), or None if there are no such values.
    """

    def __init__(
        self,
        seeds: Sequence[int],
        workdir: Workdir | None,
        rows: list[Row],
        callback: Callback | None,
    ) -> None:
        self.rows, self._seeds, self._workdir, self._callback = rows, seeds, workdir, callback
        self.pending: np.ndarray | None = None
        first_step = rows[-1]["update"] + 1 if rows else 1
        self._event_writers = {
            seed: EventWriter(workdir.path / "events" / f"seed_{seed}", first_step)
            for seed in seeds
            if workdir
        }

    def add(self, phase: str, first_step: int, names: list[str], values: np.ndarray) -> None:
        """Accumulates the metrics of consecutive updates, after `check_finite`.

        Args:
            phase: The phase's name.
            first_step: The phase's update count before these updates.
            names: The names of the metrics.
            values: Their values, shaped (seeds, updates, metrics). `agents.SKIPPED` is not counted.
        """
        check_finite(phase, first_step, names, values, self._seeds)
        is_computed = values != agents.SKIPPED
        sums = np.where(is_computed, values, 0).sum(axis=1, dtype=np.float64)
        totals = np.stack([sums, is_computed.sum(axis=1)])
        self.pending = totals if self.pending is None else self.pending + totals

    def pop_means(self, names: list[str]) -> list[Row]:
        """Returns each seed's means of the pending values, to six digits, and clears the values.

        Args:
            names: The names of the metrics. One that no update computed is omitted.
        """
        assert self.pending is not None
        pending, self.pending = self.pending, None
        return [
            {name: float(f"{sums[i] / counts[i]:.6g}") for i, name in enumerate(names) if counts[i]}
            for sums, counts in zip(*pending, strict=True)
        ]

    def add_rows(self, position: Row, seed_values: list[Row]) -> None:
        """Appends one row per seed, and passes it to the callback and to TensorBoard.

        Args:
            position: The columns that all seeds share, including `phase` and `update`.
            seed_values: Each seed's numeric columns.
        """
        for seed, values in zip(self._seeds, seed_values, strict=True):
            self.rows.append({**position, "seed": seed, **values})
            if self._callback:
                self._callback(dict(self.rows[-1]))
            if self._workdir:
                scalars = {f"{position['phase']}/{name}": value for name, value in values.items()}
                self._event_writers[seed].add_scalars(position["update"], scalars)

    def write_rows(self, row_count: int) -> None:
        """Writes metrics.csv and flushes the events. Another thread may add rows meanwhile.

        Args:
            row_count: The number of leading rows to write.
        """
        assert self._workdir
        self._workdir.write_metrics(self.rows[:row_count])
        for writer in self._event_writers.values():
            writer.flush()


def check_finite(
    phase: str, first_step: int, names: list[str], values: np.ndarray, seeds: Sequence[int]
) -> None:
    """Raises `DivergedError` for the first update with a metric that is not finite.

    Args:
        phase: The phase's name.
        first_step: The phase's update count before these updates.
        names: The names of the metrics.
        values: Their values, shaped (seeds, updates, metrics).
        seeds: The seeds, in the order of the first axis of `values`.
    """
    if not np.isfinite(values).all():
        offset, seed_index, _ = np.argwhere(~np.isfinite(values.swapaxes(0, 1)))[0]
        terms = ", ".join(np.array(names)[~np.isfinite(values[seed_index, offset])])
        raise errors.DivergedError(
            f"Not finite at step {first_step + offset + 1} of the {phase} phase, "
            f"seed {seeds[int(seed_index)]}: {terms}."
        )
