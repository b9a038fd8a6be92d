"""Times loading a million rows from a file into the replay buffer, interleaved with d3rlpy.

With --historian, measures reading a year of one-minute rows with 200 tags, and its statistics.
"""

import concurrent.futures
import multiprocessing
import pathlib
import resource
import tempfile
import time

import h5py
import numpy as np
import polars
from absl import app, flags

import rem_tsrl
from experiments.benchmarks import output, peer
from rem_tsrl.data import replay_buffer, statistics
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.training import self_test

_ROWS = flags.DEFINE_integer("rows", 1_000_000, "The number of rows in the dataset.")
_HISTORIAN = flags.DEFINE_bool("historian", False, "Time a historian's export instead.")
_MINUTES_PER_DAY = 1440
_TAG_COUNT = 200
_REPETITIONS = 3


def _time_loading(path: pathlib.Path) -> float:
    start_time = time.perf_counter()
    dataset = rem_tsrl.load_dataset(path)
    stats = statistics.compute_statistics(dataset, np.inf)
    Normalizer.fit(stats, "scale")
    replay_buffer.ReplayBuffer(dataset.interleave_episodes, stats, stats.task, np.inf).advance(0)
    return time.perf_counter() - start_time


def _write_export(path: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    start_time = np.datetime64("2026-01-01", "ms")
    tags = [f"TAG{index}" for index in range(_TAG_COUNT)]
    with path.open("wb") as file:
        for day in range(365):
            minutes = day * _MINUTES_PER_DAY + np.arange(_MINUTES_PER_DAY)
            values = rng.normal(100, 20, (_MINUTES_PER_DAY, _TAG_COUNT)).round(2)
            values[rng.random(values.shape) < 1e-5] = np.nan
            frame = polars.DataFrame(values, tags, nan_to_null=True)
            frame.insert_column(0, polars.Series("Timestamp", start_time + 60_000 * minutes))
            frame.write_csv(file, include_header=not day, null_value="Bad", datetime_format="%F %T")


def _measure_export_reading(path: pathlib.Path) -> str:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    dataset = rem_tsrl.load_dataset(path, action_keys="TAG0,TAG1", reward='-"next_TAG2" * "TAG3"')
    stats = statistics.compute_statistics(dataset, np.inf)
    return (
        f"{stats.transitions:,} transitions in {time.perf_counter() - start_time:.1f} s "
        f"({time.process_time() - start_cpu_time:.1f} CPU s), with a peak memory of "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    )


def _benchmark_historian(directory: pathlib.Path) -> None:
    _write_export(path := directory / "year.csv")
    # A new process, so that the peak memory excludes writing the file.
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        print(executor.submit(_measure_export_reading, path).result())


def _benchmark_formats(directory: pathlib.Path) -> None:
    arrays = {
        key: values if values.dtype == bool else values.astype(np.float32)
        for key, values in self_test.create_random_dataset(_ROWS.value, pixels=False).items()
    }
    arrays["timeouts"] = np.zeros_like(arrays["terminals"])
    arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0)
    output.print_row("format", "rows", "rem_tsrl (s)", "d3rlpy (s)")
    for compression in ("gzip", None):  # D4RL's files use gzip.
        with h5py.File(path := directory / "dataset.hdf5", "w") as file:
            for key, values in arrays.items():
                file.create_dataset(key, data=values, compression=compression)
        samples = [
            (_time_loading(path), peer.measure_seconds(load_dataset=str(path)))
            for _ in range(_REPETITIONS)
        ]
        cells = (f"{seconds:.2f}" for seconds in np.median(samples, axis=0))
        output.print_row(f"HDF5, {compression or 'uncompressed'}", f"{_ROWS.value:,}", *cells)
    columns = {
        f"{name}_{index}": column
        for name in ("observation", "action")
        for index, column in enumerate(arrays[f"{name}s"].T)
    }
    columns |= {"reward": arrays["rewards"], "terminal": arrays["terminals"]}
    frame = polars.DataFrame(columns)
    for row_count in (len(frame) // 10, len(frame)):
        frame[:row_count].write_csv(path := directory / "dataset.csv", float_precision=5)
        seconds = np.median([_time_loading(path) for _ in range(_REPETITIONS)])
        output.print_row("CSV", f"{row_count:,}", f"{seconds:.2f}", "")


def main(_: list[str]) -> None:
    """Prints loading.csv, or one line for --historian."""
    benchmark = _benchmark_historian if _HISTORIAN.value else _benchmark_formats
    with tempfile.TemporaryDirectory() as directory:
        benchmark(pathlib.Path(directory))


if __name__ == "__main__":
    app.run(main)
