"""The CPU cores that this process may use."""

import os


def list_cores() -> list[int]:
    """Returns the indices of the cores in this process's affinity mask, or of all cores."""
    if hasattr(os, "sched_getaffinity"):  # Only Linux has it.
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def set_process_affinity(process_id: int, cores: list[int]) -> None:
    """Restricts a process to some cores, on Linux. XLA then starts as many threads.

    Args:
        process_id: A process that has not yet started other threads.
        cores: A subset of `list_cores()`.
    """
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(process_id, cores)
