"""The `rem-tsrl` program. It dispatches to one command, and imports only that command's module."""

import gc
import importlib
import io
import os
import sys

import rem_tsrl
from rem_tsrl import cache, errors

COMMANDS = {
    "inspect": "Summarize a dataset, and list its likely faults.",
    "train": "Train a policy on a dataset, or resume a run.",
    "evaluate": "Evaluate a policy in an environment, or off-policy on a dataset.",
    "export": "Write a trained policy as one ONNX file.",
    "convert": "Write any dataset as RLDS.",
    "collect": "Record an online DQN, a random policy or a saved one, as RLDS.",
    "sweep": "Run a grid of trials, on one machine or many.",
    "check": "Benchmark this machine, and compare its results with its CPU's.",
    "report": "Compare runs in one HTML page, with confidence intervals.",
}


def cache_compilations() -> None:
    """Sets the environment variables that JAX reads on import, here and in a sweep's trials."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.fspath(cache.prepare_compilation_cache())
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.02")


def main(argv: list[str] | None = None) -> None:
    """Runs a command.

    Args:
        argv: The command's name and its arguments. By default, those of this process.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack symbols and column names.
        sys.stdout.reconfigure(errors="backslashreplace")
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("--help", "-h", "help"):
        listing = "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items())
        print(f"Offline reinforcement learning.\n\nUsage: rem-tsrl COMMAND [--help]\n\n{listing}")
    elif command == "--version":
        print(rem_tsrl.__version__)
    elif command in COMMANDS:
        cache_compilations()
        gc.disable()  # Collections would only rescan JAX's modules, which delays every command.
        module = importlib.import_module(f"{__name__}.{command}")
        if argv is None:  # The process is ours, so later collections can skip all of it.
            gc.freeze()
        gc.enable()
        module.COMMAND.run(arguments)
    else:
        sys.exit(str(errors.create_unknown_name_error("command", command, COMMANDS)))
