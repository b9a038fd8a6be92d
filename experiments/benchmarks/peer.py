"""The client of d3rlpy_peer.py, which runs in a subprocess while this process is idle."""

import functools
import json
import pathlib
import subprocess
from typing import Any

from absl import flags

_PYTHON = flags.DEFINE_string(
    "peer_python", "", "A Python executable with d3rlpy. Without it, d3rlpy is not timed."
)


def measure_seconds(**request: Any) -> float:
    """Returns d3rlpy's seconds per call for `request`, or NaN without --peer_python."""
    return float(send_request(**request))


def send_request(**request: Any) -> str:
    """Returns the response to `request`, or "nan" without --peer_python."""
    if not _PYTHON.value:
        return "nan"
    process = _start_process()
    print(json.dumps(request), file=process.stdin, flush=True)
    return next(line.split()[1] for line in process.stdout if line.startswith("response"))


@functools.cache
def _start_process() -> Any:
    return subprocess.Popen(
        [_PYTHON.value, pathlib.Path(__file__).with_name("d3rlpy_peer.py")],
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
