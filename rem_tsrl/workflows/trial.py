"""The child process that runs a sweep's trials, so that a crash does not stop the sweep."""

import functools
import gc
import json
import pathlib
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from typing import Any

from rem_tsrl import errors
from rem_tsrl.storage import sweep_plan
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.training import cores, population, stopping
from rem_tsrl.workflows.train import train

Keywords = dict[str, Any]  # The arguments of `train`, including `workdir`, as JSON values.

_PROCESS_LIFETIME_SECONDS = 120  # After this, a restart is relatively cheap and releases memory.


class TrialRunner:
    """Runs trials in a child process. Short trials share one, with its compiled programs.

    Args:
        core_subset: The CPU cores that the child process may use.
    """

    def __init__(self, core_subset: list[int]) -> None:
        self._core_subset = core_subset
        self._process: Any = None
        self._process_start_time = 0.0

    def run_trials(self, trials: list[Keywords], stop_event: threading.Event) -> list[Keywords]:
        """Runs trials to their end. A failure is recorded in a work directory, not raised.

        Args:
            trials: One trial, or several that train as a population.
            stop_event: Once set, makes the trials save a checkpoint and stop.

        Returns:
            The trials that failed because the process died.
        """
        if not self._process or self._process.poll() is not None:
            self.close()
            command = [sys.executable, "-m", __name__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
            cores.set_process_affinity(self._process.pid, self._core_subset)
            self._process_start_time = time.monotonic()
        with tempfile.TemporaryDirectory() as temporary_directory:
            done_marker = pathlib.Path(temporary_directory, "done")
            self._process.stdin.write(json.dumps([trials, str(done_marker)]).encode() + b"\n")
            start_time = time.monotonic()
            while (exit_code := self._process.poll()) is None and not done_marker.exists():
                # The interval grows, because frequent polling costs a few percent of a core.
                if stop_event.wait(min(0.01 + (time.monotonic() - start_time) / 100, 1)):
                    self.close()
                    return []
        crashed, is_done = [], True
        for trial in trials:
            workdir = Workdir(trial["workdir"])
            status, _ = sweep_plan.get_status(workdir)
            is_done &= status == "done"
            if exit_code and not stop_event.is_set() and status != "failed":
                _record_failure(workdir, f"The process died with status {exit_code}.")
                crashed.append(trial)
        is_expired = time.monotonic() - self._process_start_time > _PROCESS_LIFETIME_SECONDS
        if is_expired or exit_code is not None or not is_done:
            self.close()
        return crashed

    def close(self) -> None:
        """Stops the child process. A running trial saves a checkpoint first."""
        if self._process:
            self._process.stdin.close()
            self._process.wait()
            self._process = None


def _record_failure(workdir: Workdir, cause: str) -> None:
    print(cause, file=sys.stderr)
    workdir.write_text(sweep_plan.FAILURE, cause)


def _read_jobs(jobs: queue.SimpleQueue[bytes]) -> None:
    """Queues the lines of standard input. When the parent closes it or dies, stops the trial."""
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:
        for line in lines:
            jobs.put(line)
    jobs.put(b"")
    signal.raise_signal(signal.SIGTERM)


def _run_trial(keywords: Keywords) -> None:
    try:
        train(**keywords)
    except (errors.StoppedError, errors.BusyError, KeyboardInterrupt) as error:
        print(error, file=sys.stderr)
    except Exception as error:  # The sweep's status shows any other error.
        cause = str(error) if isinstance(error, errors.Error) else traceback.format_exc()
        _record_failure(Workdir(keywords["workdir"]), cause)


def _run_jobs() -> None:
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_jobs, args=(jobs,), daemon=True).start()
    gc.freeze()  # Garbage collections then skip the imported modules.
    for line in iter(jobs.get, b""):
        trials, done_marker = json.loads(line)
        if len(trials) == 1:
            _run_trial(*trials)
        else:
            with stopping.catch_stop_signals() as stop_event:
                runs = [functools.partial(_run_trial, trial) for trial in trials]
                population.train_together(runs, stop_event)
        sys.stdout.flush()
        pathlib.Path(done_marker).touch()
        gc.collect()  # Releases the trial's device memory.


if __name__ == "__main__":
    _run_jobs()
