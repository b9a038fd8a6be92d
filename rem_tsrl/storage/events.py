"""TensorBoard event files. TensorBoard's writers use a thread that one failed write terminates."""

import os
import time
from collections.abc import Mapping
from typing import Any

from rem_tsrl import files, protos
from rem_tsrl.buckets import BucketPath
from rem_tsrl.data import tfrecord

_SESSION_START = 1  # Makes TensorBoard discard the earlier events from that step on.


class EventWriter:
    """Appends scalars to a local event file, or buffers them for an object in a bucket.

    Args:
        directory: The directory of the new event file.
        first_step: The step from which this file supersedes earlier files in `directory`.
    """

    def __init__(self, directory: files.Path, first_step: int) -> None:
        self._path = directory / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        self._buffered_records: list[bytes] = []
        self._append_event(file_version="brain.Event:2")
        self._append_event(step=first_step, session_log={"status": _SESSION_START})

    def add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Adds one event.

        Args:
            step: The update count.
            scalars: The values by TensorBoard tag.
        """
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._append_event(step=step, summary={"value": values})

    def flush(self) -> None:
        """Replaces the object in a bucket with all events so far. A local file needs no flush."""
        if self._buffered_records:
            self._path.write_bytes(b"".join(self._buffered_records))

    def _append_event(self, **fields: Any) -> None:
        event = protos.get_message_class("Event")(wall_time=time.time(), **fields)
        record = tfrecord.frame_record(event.SerializeToString())
        if isinstance(self._path, BucketPath):
            self._buffered_records.append(record)
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(record)
        except OSError as error:
            raise files.create_write_error(self._path, error) from error
