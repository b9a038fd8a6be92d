"""Submits a sweep as a job array, or one `train` over several devices.

    python -m launch.slurm --tasks 20 -- sweep launch/rem_paper.py --root runs/rem
    python -m launch.slurm --tasks 4 --sbatch=--gpus-per-node=4 -- train --algo rem ...

Everything after `--` goes to rem-tsrl, which runs on this Python, from this directory. Slurm
requeues a preempted job. After a time limit, submit the same command again. Each task asks for two
CPUs with 4 GB each, unless --sbatch says otherwise.
"""

import os
import re
import shlex
import sys

from absl import app, flags

from launch import shell

_TASKS = flags.DEFINE_integer("tasks", 1, "Workers of a sweep, or devices of one run.", 1)
_SBATCH = flags.DEFINE_multi_string("sbatch", [], "An option for sbatch. May be repeated.")

# Some Slurm releases, from 22.05, do not pass --cpus-per-task on to srun. The variable is unset
# under --cpus-per-gpu, which srun does inherit.
_SRUN = 'srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}'
# The job step gets SIGTERM a minute before the time limit, so that it can save a checkpoint.
_RESUME_OPTIONS = ["--requeue", "--open-mode=append", "--signal=TERM@60"]
# Each default is omitted if an option or the name of an environment variable matches its pattern.
# sbatch rejects two different options for one resource, and an option overrides a variable.
_RESOURCE_DEFAULTS = {
    "--cpus-per-task=2": r"--cpus-per-gpu|--tres-per-task=.*\bcpu\b|SBATCH_CPUS_PER_GPU$",
    "--mem-per-cpu=4G": r"--mem(-per-[cg]pu)?(=|$)|SBATCH_MEM_PER_(CPU|GPU|NODE)$",
}


def build_sbatch_command(arguments: list[str], task_count: int, options: list[str]) -> list[str]:
    """Returns the command that submits `rem-tsrl ARGUMENTS`, with the sbatch `options`."""
    program = shlex.join([sys.executable, "-m", "rem_tsrl", *arguments])
    if arguments[:1] == ["sweep"]:
        # --gpus-per-task is rejected without an explicit task count.
        task_options = [f"--array=0-{task_count - 1}", "--ntasks=1"]
        script = f'{_SRUN} {program} --workers={task_count} --worker="$SLURM_ARRAY_TASK_ID"'
    elif arguments[:1] == ["train"]:
        task_options = [f"--ntasks={task_count}"]  # Under Slurm, JAX gives each process one device.
        script = f"{_SRUN} {program} --coordinator=auto"
    else:
        raise app.UsageError("After `--`, give `sweep ...` or `train ...`.")
    requests = [*options, *(name for name, value in os.environ.items() if value)]
    task_options += [
        default
        for default, pattern in _RESOURCE_DEFAULTS.items()
        if not any(re.match(pattern, request) for request in requests)
    ]
    return [
        "sbatch",
        "--job-name=rem-tsrl",
        *task_options,
        *_RESUME_OPTIONS,
        *options,
        f"--wrap={script}",
    ]


def main(argv: list[str]) -> None:
    """Submits `rem-tsrl` with the arguments `argv[1:]`."""
    command = build_sbatch_command(argv[1:], _TASKS.value, _SBATCH.value)
    shell.run_command(command, dry_run=shell.DRY_RUN.value)


if __name__ == "__main__":
    flags.adopt_module_key_flags(shell)
    app.run(main)
