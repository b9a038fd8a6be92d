"""Times an update at the papers' layer sizes, sampling included, interleaved with d3rlpy.

It needs neither TensorFlow nor a simulator.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import app, flags

from experiments.benchmarks import output, peer
from rem_tsrl.training import multi_step, self_test

# Maps ALGORITHM[:PHASE] to the d3rlpy algorithm that it is compared with.
CASES = {
    "rem": "qr_dqn",
    "qr_dqn": "qr_dqn",
    "ensemble_dqn": "qr_dqn",
    "averaged_ensemble_dqn": "qr_dqn",
    "dqn": "dqn",
    "td3_bc": "td3_bc",
    "tsrl:tdm": "td3_bc",
    "tsrl": "td3_bc",
}
_CASES = flags.DEFINE_list("cases", list(CASES), "The updates to time.")
_SEEDS = flags.DEFINE_integer("seeds", 1, "The number of seeds that train together.")
_PADDED = flags.DEFINE_bool("padded", False, "Use the REM paper's larger network, not d3rlpy's.")
_REPETITIONS = 5
_WARMUP_UPDATES = 10  # d3rlpy builds a CUDA graph at a network's third update.


def create_update_timer(case: str, seed_count: int, **settings: Any) -> Callable[[int], float]:
    """Returns a compiled function from an update count to the seconds per update."""
    algo, _, phase = case.partition(":")
    benchmark = self_test.UpdateBenchmark(algo, phase or "policy", seed_count, **settings)
    benchmark.time_updates(2)
    return benchmark.time_updates


def _measure_matmul_gflops(size: int = 2048) -> float:
    matrix = jax.numpy.ones((size, size))
    multiply = jax.jit(jax.numpy.matmul)
    min_seconds = np.inf
    for _ in range(8):
        start_time = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        min_seconds = min(min_seconds, time.perf_counter() - start_time)
    return 2 * size**3 / min_seconds / 1e9


def main(_: list[str]) -> None:
    """Prints updates_cpu.csv or updates_gpu.csv, and describes the devices on standard error."""
    peer_device = peer.send_request(get_device=("dqn", False))
    print(
        f"{jax.devices()[0].device_kind}: {_measure_matmul_gflops():.0f} GFLOP/s in a float32"
        f" matmul. d3rlpy's device: {peer_device}.",
        file=sys.stderr,
    )
    peer_columns = {"d3rlpy (ms)": False}
    if "cuda" in peer_device:  # `compile_graph` has no effect on a CPU.
        peer_columns["with `compile_graph` (ms)"] = True
    output.print_row("update", "rem_tsrl (ms)", "d3rlpy's algorithm", *peer_columns, "speedup")
    for case in _CASES.value:
        time_updates = create_update_timer(case, _SEEDS.value, conv_padding=_PADDED.value)
        update_count = 2 * int(np.clip(0.25 / time_updates(4), 10, multi_step.MAX_UPDATE_COUNT / 2))
        requests = [(CASES[case], compile_graph) for compile_graph in peer_columns.values()]
        for request in requests:
            peer.measure_seconds(update_agent=request, count=_WARMUP_UPDATES)
        samples = []
        for _repetition in range(_REPETITIONS):
            peer_seconds = (
                peer.measure_seconds(update_agent=request, count=min(update_count, 100))
                for request in requests
            )
            samples.append([time_updates(update_count), *peer_seconds])
        milliseconds, *peer_milliseconds = 1e3 * np.median(samples, axis=0)
        speedup = min(peer_milliseconds) / milliseconds
        cells = (f"{value:.3g}" for value in (*peer_milliseconds, speedup))
        output.print_row(f"`{case}`", f"{milliseconds:.3g}", CASES[case], *cells)


if __name__ == "__main__":
    app.run(main)
