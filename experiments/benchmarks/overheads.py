"""Times what is not an update: startup, checkpoints and metrics, batched seeds, and inference."""

import cProfile
import os
import pstats
import tempfile
import timeit

import numpy as np
import onnxruntime
from absl import app

import rem_tsrl
from experiments.benchmarks import commands, output, updates

_BOOKKEEPING_FUNCTIONS = ("_copy_finite_states", "_store_states", "_save_checkpoint", "_log_rows")
_LOOP_FUNCTION = "_run_phase"


def _measure_bookkeeping_fraction(dataset_path: str) -> float:
    """Returns the fraction of a TSRL run in checkpoints and metrics. Profiling inflates it."""
    with cProfile.Profile() as profile:
        rem_tsrl.train("tsrl", dataset_path, "profiled", alpha=2.5, progress=False)
    functions = pstats.Stats(profile).get_stats_profile().func_profiles
    seconds = sum(functions[name].cumtime for name in _BOOKKEEPING_FUNCTIONS)
    return seconds / functions[_LOOP_FUNCTION].cumtime


def main(_: list[str]) -> None:
    """Prints overheads.csv."""
    output.print_row("measurement", "value")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["REM_TSRL_CACHE"] = directory
        path = commands.write_random_dataset("dataset.hdf5", 10_000, 17, 6)
        keywords = {"algo": "tsrl", "data": path, "steps": 1, "tdm_steps": 1, "alpha": 2.5}
        for cache_state in ("cold", "warm"):
            case = commands.Case("train", "", keywords | {"workdir": cache_state})
            seconds = commands.time_case(commands.run_command, case)
            label = f"`train` of TSRL with one update per phase, {cache_state} cache"
            output.print_row(label, f"{seconds:.1f} s")

        observation = np.zeros((1, 17), np.float32)
        policy = rem_tsrl.load_policy("cold")
        session = onnxruntime.InferenceSession(rem_tsrl.export("cold", "policy.onnx"))
        for runtime, infer_action in {
            "`policy.act`": lambda: policy.act(observation),
            "onnxruntime": lambda: session.run(None, {"observations": observation}),
        }.items():
            milliseconds = min(timeit.repeat(infer_action, number=1000, repeat=3))
            output.print_row(f"one observation through {runtime}", f"{milliseconds:.3f} ms")
        fraction = _measure_bookkeeping_fraction(path)
        output.print_row("checkpoints and metrics in a TSRL run", f"{fraction:.1%}")

    single_seconds, batched_seconds = (
        min(map(updates.create_update_timer("td3_bc", seed_count), [200] * 3))
        for seed_count in (1, 8)
    )
    ratio = batched_seconds / (8 * single_seconds)
    output.print_row("time of 8 batched seeds of TD3+BC / 8 sequential ones", f"{ratio:.2f}")


if __name__ == "__main__":
    app.run(main)
