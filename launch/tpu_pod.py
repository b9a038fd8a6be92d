"""Runs a sweep, or one `train`, on every host of a Cloud TPU slice. Never run on real hardware.

    python -m launch.tpu_pod all --name rem --zone us-central2-b --accelerator v4-32 --spot \
        -- sweep launch/rem_paper.py --root gs://BUCKET/rem

Actions: create, install, run, watch, delete, or all. `all` creates, installs, runs and deletes, and
restarts on a new slice after a preemption. The job continues if the terminal disconnects: `watch`
polls it again, and the same `all` command also deletes the slice at the end. The arguments after
`--` go to rem-tsrl, in a copy of this checkout's HEAD. Results must go to gs://.
"""

import contextlib
import dataclasses
import itertools
import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from absl import app, flags

from launch import pod_job, shell

_NAME = flags.DEFINE_string("name", None, "The slice's name.")
_ZONE = flags.DEFINE_string("zone", None, "The slice's zone.")
_PROJECT = flags.DEFINE_string("project", "", "The project. The default is gcloud's.")
_ACCELERATOR = flags.DEFINE_string("accelerator", "v4-32", "A type with four chips on each host.")
_RUNTIME = flags.DEFINE_string("runtime", "tpu-ubuntu2204-base", "The TPU runtime version.")
_SPOT = flags.DEFINE_bool("spot", False, "Request preemptible capacity.")
_POLL_SECONDS = flags.DEFINE_float("poll_seconds", 30, "The interval between status queries.", 0)

_ABSENT = "absent"  # gcloud reports NOT_FOUND.
_UNKNOWN = "unknown"  # The query failed.
_PENDING_STATES = ("ACCEPTED", "WAITING_FOR_RESOURCES", "CREATING", "PROVISIONING", _UNKNOWN)
_PREEMPTED_STATES = ("SUSPENDING", "SUSPENDED")
_UNDELETABLE_STATES = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")
_SSH_KEY = "~/.ssh/google_compute_engine"  # gcloud's default, which it creates on first use.
_MAX_ATTEMPTS = 5
_MAX_DELETE_ATTEMPTS = 60


class DetachedExit(SystemExit):
    """Ends the launcher, and leaves the slice and its job running."""


@dataclasses.dataclass
class Pod:
    """A queued resource with one TPU slice. Each action returns whether it succeeded."""

    name: str
    zone: str
    project: str
    accelerator: str
    runtime: str
    spot: bool
    dry_run: bool
    poll_seconds: float
    may_exist: bool = True

    def create_slice(self) -> bool:
        """Requests the slice, or reuses an existing one, and waits until it is active."""
        options = [
            f"--accelerator-type={self.accelerator}",
            f"--runtime-version={self.runtime}",
            f"--node-id={self.name}",
        ]
        if self.spot:
            options.append("--spot")
        self.print_billing_warning()
        # A request can take effect although its call fails, so only the state is checked.
        for _ in range(_MAX_ATTEMPTS):
            self._run_gcloud("queued-resources", "create", self.name, *options, "--async")
            if self.dry_run or self._query_state() not in (_ABSENT, _UNKNOWN):
                break
            time.sleep(self.poll_seconds)
        else:
            sys.exit(f"The slice {self.name} could not be created. gcloud's error is above.")
        while (state := self._query_state()) in _PENDING_STATES:
            time.sleep(self.poll_seconds)
        if state not in ("ACTIVE", *_PREEMPTED_STATES):
            sys.exit(f"The slice {self.name} is in state {state}.")
        return state == "ACTIVE"

    def install_package(self) -> bool:
        """Installs this checkout's HEAD on every host."""
        return self._upload_checkout() and self.run_job(pod_job.INSTALL_SCRIPT)

    def run_job(self, script: str) -> bool:
        """Starts `script` on every host, and waits until it ends."""
        return self._poll_job(pod_job.build_start_command(script))

    def watch_job(self) -> bool:
        """Waits until the current job ends."""
        return self._poll_job(pod_job.STATUS_COMMAND)

    def delete_slice(self) -> bool:
        """Deletes the slice, retrying while it is in a state that forbids deletion."""
        arguments = "queued-resources", "delete", self.name, "--force", "--quiet"
        for _ in range(_MAX_DELETE_ATTEMPTS):
            if (state := self._query_state()) == _ABSENT:
                break
            if state not in _UNDELETABLE_STATES and not self._run_gcloud(*arguments).returncode:
                break
            time.sleep(self.poll_seconds)
        else:
            return False
        self.may_exist = False
        return True

    def run_all_steps(self, script: str) -> bool:
        """Creates, installs, runs `script` and deletes. Repeats these after a preemption."""
        job = f"{pod_job.INSTALL_SCRIPT} && {script}"
        while True:
            self.may_exist = True
            should_delete = True
            try:
                succeeded = self.create_slice() and self._upload_checkout() and self.run_job(job)
                preempted = not succeeded and self._is_preempted()
            except DetachedExit:
                should_delete = False
                raise
            finally:
                deleted = should_delete and self.delete_slice()
            if not (preempted and deleted):
                return succeeded and deleted

    def print_billing_warning(self) -> None:
        """Prints the command that deletes the slice."""
        command = ["python", "-m", "launch.tpu_pod", "delete", f"--name={self.name}"]
        command += self._location_flags
        with contextlib.suppress(OSError):  # The terminal may have disconnected.
            print(f"The slice is billed until you run: {shlex.join(command)}", file=sys.stderr)

    @property
    def _location_flags(self) -> list[str]:
        project_flags = [f"--project={self.project}"] if self.project else []
        return [f"--zone={self.zone}", *project_flags]

    def _upload_checkout(self) -> bool:
        with tempfile.TemporaryDirectory() as directory:
            archive = os.path.join(directory, pod_job.ARCHIVE)
            command = ["git", "archive", f"--output={archive}", "HEAD"]
            shell.run_command(command, dry_run=self.dry_run)
            arguments = "tpu-vm", "scp", archive, f"{self.name}:", "--worker=all"
            return any(not self._run_gcloud(*arguments).returncode for _ in range(_MAX_ATTEMPTS))

    def _poll_job(self, command: str) -> bool:
        """Repeats `command` until the job has ended on every host, or the slice is not active."""
        for iteration in itertools.count():
            result = self._run_on_all_hosts(command, capture=True, echo=iteration == 0)
            status_lines = re.findall(rf"{pod_job.STATUS_PREFIX} ((\w+) .*)", result.stdout)
            print(*(line for line, _ in status_lines), sep="\n", flush=True)
            states = {state for _, state in status_lines}
            if "busy" in states:
                raise DetachedExit("The slice is running another command. Use `watch` to poll it.")
            if self.dry_run or (states and not result.returncode and "running" not in states):
                break
            if result.returncode and self._query_state() not in ("ACTIVE", _UNKNOWN):
                return False
            time.sleep(self.poll_seconds)
        if states - {"done"}:
            self._run_on_all_hosts(pod_job.LOG_COMMAND)
        return states <= {"done"}

    def _is_preempted(self) -> bool:
        time.sleep(2 * self.poll_seconds)  # The hosts are signaled before the state changes.
        states = (self._query_state() for _ in range(_MAX_ATTEMPTS))
        return next((state for state in states if state != _UNKNOWN), "") in _PREEMPTED_STATES

    def _query_state(self) -> str:
        arguments = "queued-resources", "describe", self.name, "--format=value(state.state)"
        result = self._run_gcloud(*arguments, capture=True, echo=self.dry_run)
        if not result.returncode:
            return "ACTIVE" if self.dry_run else result.stdout.strip()
        if "NOT_FOUND" in result.stderr:
            return _ABSENT
        print(result.stderr.strip(), file=sys.stderr)
        return _UNKNOWN

    def _run_on_all_hosts(self, command: str, **options: bool) -> subprocess.CompletedProcess[str]:
        return self._run_gcloud(
            "tpu-vm", "ssh", self.name, "--worker=all", f"--command={command}", **options
        )

    def _run_gcloud(self, *arguments: str, **options: bool) -> subprocess.CompletedProcess[str]:
        command = ["gcloud", "compute", "tpus", *arguments, *self._location_flags]
        return shell.run_command(command, dry_run=self.dry_run, check=False, **options)


_ACTIONS: dict[str, Callable[..., bool]] = {
    "create": Pod.create_slice,
    "install": Pod.install_package,
    "run": Pod.run_job,
    "watch": Pod.watch_job,
    "delete": Pod.delete_slice,
    "all": Pod.run_all_steps,
}


def _disable_agent_without_gcloud_key() -> None:
    """Unsets SSH_AUTH_SOCK for subprocesses, unless the agent holds gcloud's key.

    `gcloud scp` to several workers fails if an agent holds only other keys. Without an agent, it
    reads the key file, as `gcloud ssh` does.
    """
    result = shell.run_command(["ssh-add", "-L"], dry_run=False, check=False, capture=True)
    key_path = pathlib.Path(f"{_SSH_KEY}.pub").expanduser()
    if not (key_path.exists() and key_path.read_text().split()[1] in result.stdout):
        del os.environ["SSH_AUTH_SOCK"]
        print(
            f"ssh-agent is not used, because it does not hold {_SSH_KEY}. If that key has a"
            f" passphrase, run `ssh-add {_SSH_KEY}` first.",
            file=sys.stderr,
        )


def _handle_hangup(*_: object) -> None:
    raise DetachedExit("The terminal disconnected. The job continues. Use `watch` to poll it.")


def main(argv: list[str]) -> None:
    """Runs the action `argv[1]`. The remaining arguments are those of rem-tsrl."""
    action, *arguments = argv[1:] or [""]
    if action not in _ACTIONS or not (_NAME.value and _ZONE.value):
        raise app.UsageError(f"Give --name, --zone, and one of: {', '.join(_ACTIONS)}.")
    action_arguments = [pod_job.build_job_script(arguments)] if action in ("run", "all") else []
    pod = Pod(
        name=_NAME.value,
        zone=_ZONE.value,
        project=_PROJECT.value,
        accelerator=_ACCELERATOR.value,
        runtime=_RUNTIME.value,
        spot=_SPOT.value,
        dry_run=shell.DRY_RUN.value,
        poll_seconds=_POLL_SECONDS.value,
    )
    if action in ("install", "all") and "SSH_AUTH_SOCK" in os.environ and not pod.dry_run:
        _disable_agent_without_gcloud_key()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _handle_hangup)
    try:
        if not _ACTIONS[action](pod, *action_arguments):
            sys.exit(f"`{action}` failed. The output is above.")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    finally:
        if pod.may_exist:
            pod.print_billing_warning()


if __name__ == "__main__":
    flags.adopt_module_key_flags(shell)
    app.run(main)
