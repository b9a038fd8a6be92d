"""Times `auto` and a backtest on the tank with dead time, as commands and from Python."""

import os
import resource
import tempfile

import numpy as np
from absl import app, flags

from experiments import plants
from experiments.benchmarks import commands, output

_ROWS = flags.DEFINE_list("rows", ["10000", "100000"], "The sizes of the datasets.")


def main(_: list[str]) -> None:
    """Prints selection_times.csv."""
    output.print_row(
        "rows",
        "`auto`, empty cache (s)",
        "peak memory (GB)",
        "`auto` from Python (s)",
        "backtest (s)",
        "backtest from Python (s)",
    )
    for row_count in map(int, _ROWS.value):
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            os.environ["REM_TSRL_CACHE"] = directory
            plant = plants.process.Tank(delay=5)
            plant.dataset_episodes = row_count // plant.episode_length
            np.savez("tank.npz", allow_pickle=False, **plants.record_dataset(plant))
            train, retrain, backtest = (
                commands.Case(command, "", {"data": "tank.npz", "workdir": workdir})
                for command, workdir in [("train", "run"), ("train", "rerun"), ("evaluate", "run")]
            )
            cells = [f"{commands.time_case(commands.run_command, train):.0f}"]
            cells.append(f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.1f}")
            for runner, case in [
                (commands.call_function, retrain),
                (commands.run_command, backtest),
                (commands.call_function, backtest),
            ]:
                cells.append(f"{commands.time_case(runner, case):.0f}")
            output.print_row(f"{row_count:,}", *cells)


if __name__ == "__main__":
    app.run(main)
