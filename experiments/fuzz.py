"""Fuzzes a reader. Each mutated file must load or raise InputError, within 60 s and 2 GB.

python -m experiments.fuzz --reader npy --seconds 600    # or: csv, tfrecord
"""

import faulthandler
import gzip
import io
import os
import pathlib
import resource
import sys
import tempfile
import time

import imagecodecs
import numpy as np
from absl import app, flags

import rem_tsrl
from rem_tsrl import errors
from rem_tsrl.data import statistics, tfrecord

_READER = flags.DEFINE_enum("reader", "npy", ["npy", "csv", "tfrecord"], "The reader to fuzz.")
_SECONDS = flags.DEFINE_integer("seconds", 600, "The duration of the run.")
_SEED = flags.DEFINE_integer("seed", 0, "The seed of the mutations.")
_TIMEOUT_SECONDS, _MAX_RSS_KB = 60, 2_000_000
_CSV = b"""Boiler 3
time,episode,obs_t,obs_mode,action,action_pump,reward,terminal
2026-01-05 08:00:00,1,"1,250.5",day,0.5,ON,-1,FALSE
2026-01-05 08:01:00,1,1e3,night,.25,OFF,2,FALSE
2026-01-05 08:02:00,1,NA,day,-3,ON,3.5,TRUE
2026-01-05 09:00:00,2,7,day,1,OFF,0,0
2026-01-05 09:01:00,2,8,day,2,ON,1,0
"""
_TOKENS = [
    *(
        b'" , ; \n \r \t \x00 \xef\xbb\xbf - . 1e999 -9999 Total next_obs_t reward ^a$ * [ {'.split(
            b" "
        )
    ),
    *(b"\xff" * 4, b"r\xff\xff\xff\x7f", b"\x8e" + b"\x7f" * 8, b"(" * 999, b"R", b"b", b"\x81"),
    b"cos\nsystem\n(S'exit 7'\ntR",
]


def _create_npy() -> bytes:
    file = io.BytesIO()
    rows = np.arange(6.0)
    arrays = {"observations": {"x": rows}, "actions": rows, "rewards": rows, "terminals": rows == 5}
    np.save(file, np.array([arrays]))
    return file.getvalue()


def _create_tfrecord() -> bytes:
    frame = bytes(imagecodecs.png_encode(np.zeros((84, 84), np.uint8)))
    discounts = np.array([1.0, 0])
    columns = {"actions": np.arange(2), "clipped_rewards": discounts, "discounts": discounts}
    return (
        tfrecord.frame_record(tfrecord.serialize_example({"observations": [frame] * 2, **columns}))
        * 2
    )


def _mutate_bytes(content: bytes, rng: np.random.Generator) -> bytes:
    for _ in range(rng.integers(1, 4)):
        start, source_index = rng.integers(len(content) + 1, size=2)
        size = rng.choice([0, 1, 1, 2, 8, 1000])
        insertions = (
            rng.bytes(int(size) % 9),
            content[source_index : source_index + 20],
            _TOKENS[rng.integers(len(_TOKENS))],
        )
        content = content[:start] + insertions[rng.integers(3)] + content[start + size :]
    return content


def _abort_on_execution(event: str, arguments: object) -> None:
    if event in ("os.system", "os.exec", "os.posix_spawn", "subprocess.Popen"):
        print(f"Reading a file caused {event} {arguments}.", flush=True)
        os._exit(1)


def main(_: list[str]) -> None:
    """Mutates a valid file and reads it, until --seconds have passed."""
    directory = pathlib.Path(tempfile.mkdtemp())
    rng = np.random.default_rng(_SEED.value)
    is_tfrecord = _READER.value == "tfrecord"
    path = directory / ("run_1-00000-of-00001" if is_tfrecord else f"dataset.{_READER.value}")
    valid_content = (
        _create_tfrecord() if is_tfrecord else _create_npy() if _READER.value == "npy" else _CSV
    )
    path.write_bytes(gzip.compress(valid_content) if is_tfrecord else valid_content)
    rem_tsrl.inspect(path)
    sys.addaudithook(_abort_on_execution)
    print(f"After a failure, the input is in {path}.", flush=True)
    loaded_count = rejected_count = 0
    deadline = time.monotonic() + _SECONDS.value
    while time.monotonic() < deadline:
        content = _mutate_bytes(valid_content, rng)
        if is_tfrecord:  # Mutate either the record framing or the gzip stream.
            content = (
                gzip.compress(content)
                if rng.integers(2)
                else _mutate_bytes(gzip.compress(valid_content), rng)
            )
        path.write_bytes(content)
        faulthandler.dump_traceback_later(_TIMEOUT_SECONDS, exit=True)
        try:
            dataset = rem_tsrl.load_dataset(path)
            rem_tsrl.inspect(dataset)
            statistics.compute_statistics(dataset, np.inf)
            loaded_count += 1
        except errors.InputError:
            rejected_count += 1
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < _MAX_RSS_KB
    faulthandler.cancel_dump_traceback_later()
    print(f"{loaded_count} files loaded, and {rejected_count} raised InputError.")


if __name__ == "__main__":
    app.run(main)
