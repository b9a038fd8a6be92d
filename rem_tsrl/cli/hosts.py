"""Connects the hosts of one distributed run."""

import os

import jax

from rem_tsrl import errors


def join_hosts(coordinator: str, host_count: int, host_index: int) -> None:
    """Initializes JAX's distributed runtime.

    Args:
        coordinator: Host 0's ADDRESS:PORT, or "auto" to query the TPU runtime or Slurm.
        host_count: With an address, the number of processes.
        host_index: With an address, the index of this process.
    """
    if coordinator == "auto":
        # JAX selects GPU number SLURM_LOCALID, but a task's only visible GPU has number 0.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        has_one_gpu = "SLURM_LOCALID" in os.environ and visible and "," not in visible
        jax.distributed.initialize(local_device_ids=[0] if has_one_gpu else None)
    elif not 0 <= host_index < host_count:
        raise errors.InputError("With --coordinator ADDRESS, give --hosts N and a --host below N.")
    else:
        jax.distributed.initialize(
            coordinator, host_count, host_index, cluster_detection_method="deactivate"
        )
