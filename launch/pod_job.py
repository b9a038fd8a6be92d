"""Shell commands that start a job on each host of a slice, and print its status.

gcloud repeats a command when its connection drops, so each command is idempotent.
"""

import os
import shlex
import uuid

from absl import app

from rem_tsrl.envs.atari_roms import ROM_DIRECTORY_VARIABLE as ROMS_VARIABLE

ARCHIVE = "rem_tsrl.tar"
STATUS_PREFIX = "rem-tsrl:"  # Starts each host's status line.
# The image's Python is too old, so uv downloads a newer one.
INSTALL_SCRIPT = (
    "rm -rf rem_tsrl_checkout && mkdir rem_tsrl_checkout && (cd rem_tsrl_checkout"
    f" && tar xf ../{ARCHIVE} && python3 -m pip install --user uv"
    " && python3 -m uv venv --python 3.14"
    " && python3 -m uv pip install --python .venv '.[all]' 'jax[tpu]')"
)
# In a sweep, each host uses only its four local chips, so that hosts never synchronize.
_SINGLE_HOST_VARIABLES = (
    "TPU_PROCESS_BOUNDS=1,1,1 TPU_CHIPS_PER_PROCESS_BOUNDS=2,2,1 TPU_VISIBLE_CHIPS=0,1,2,3"
)
_READ_METADATA = "curl -fsS --retry 5 -H Metadata-Flavor:Google http://metadata.google.internal/computeMetadata/v1/instance/attributes"

# A job holds the file `lock` while it runs, and writes the file `status` when it exits.
_OPEN_JOB_DIRECTORY = (
    "mkdir -p rem_tsrl_job && cd rem_tsrl_job && touch log id script && exec 9>lock || exit 1"
)
_PRINT_STATUS = f'echo "{STATUS_PREFIX} $state on $(hostname): $(tail -n 1 log | cut -c -200)"'
_READ_EXIT_STATE = 'state="$(cat status 2>/dev/null || echo lost)"'
STATUS_COMMAND = f"""{_OPEN_JOB_DIRECTORY}
if flock -w 1 9; then {_READ_EXIT_STATE}; else state=running; fi
{_PRINT_STATUS}"""
LOG_COMMAND = "tail -n 30 rem_tsrl_job/log"


def build_start_command(script: str) -> str:
    """Returns a command that starts `script` detached. Repeating it only prints the status."""
    job_id = uuid.uuid4().hex
    quoted_script = shlex.quote(script)
    wrapper = "(cd .. && sh rem_tsrl_job/script) 9>&- && s=done || s=failed; echo $s > status"
    return f"""{_OPEN_JOB_DIRECTORY}
if ! flock -w 1 9; then
  if [ "$(cat script)" = {quoted_script} ]; then state=running; echo {job_id} > id
  else state=busy; fi
elif [ "$(cat id)" = {job_id} ] && [ -s status ]; then
  {_READ_EXIT_STATE}
else
  rm -f status; printf %s {quoted_script} > script; echo {job_id} > id; state=running
  setsid -f sh -c {shlex.quote(wrapper)} >> log 2>&1 < /dev/null
fi
{_PRINT_STATUS}"""


def build_job_script(arguments: list[str]) -> str:
    """Returns the script with which each host runs `rem-tsrl ARGUMENTS`."""
    output_flag = {"sweep": "--root", "train": "--workdir"}.get("".join(arguments[:1]))
    if not output_flag:
        raise app.UsageError("After `--`, give `sweep ...` or `train ...`.")
    if f"{output_flag}=gs://" not in "=".join(arguments):
        raise app.UsageError(
            f"{output_flag} must be on gs://, or the results are deleted with the slice."
        )
    program = shlex.join([".venv/bin/rem-tsrl", *arguments])
    if (roms_path := os.environ.get(ROMS_VARIABLE, "")).startswith("gs://"):
        program = f"{ROMS_VARIABLE}={shlex.quote(roms_path)} {program}"
    if arguments[0] == "train":
        return f"cd rem_tsrl_checkout && {program} --coordinator=auto"
    worker_count = f"$({_READ_METADATA}/worker-network-endpoints | tr , '\\n' | grep -c .)"
    worker_index = f"$({_READ_METADATA}/agent-worker-number)"
    worker_flags = f'--workers="{worker_count}" --worker="{worker_index}"'
    return f"cd rem_tsrl_checkout && {_SINGLE_HOST_VARIABLES} {program} {worker_flags}"
