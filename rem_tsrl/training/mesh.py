"""The layout of a run over hosts and devices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec


class Mesh:
    """A device mesh with the axes "host", "seed" and "batch".

    Devices take different seeds as far as the seeds divide evenly, and otherwise split each batch.
    Hosts that stream each hold a part of the data, so they always split the batch.

    Args:
        seed_count: The number of seeds that train at once.
        streamed: Whether each host streams a different part of the dataset.
        local: Whether to use only this host's first device, and never wait for another host.

    Attributes:
        host_count: The number of processes.
        host_index: This process's index.
        is_single_cpu: Whether the mesh is one CPU device, which has all of the process's cores.
        replicated: The sharding that copies an array to every device.
        by_seed: The sharding that splits axis 0 over the seeds.
        by_host: The sharding that splits axis 0 over the streaming hosts.
    """

    def __init__(self, seed_count: int, *, streamed: bool = False, local: bool = False) -> None:
        self.host_count = 1 if local else jax.process_count()
        self.host_index = 0 if local else jax.process_index()
        devices = jax.local_devices()[:1] if local else jax.devices()
        devices = sorted(devices, key=lambda device: (device.process_index, device.id))
        reader_count = self.host_count if streamed else 1
        shape = reader_count, math.gcd(seed_count, len(devices) // reader_count), -1
        mesh = jax.sharding.Mesh(np.array(devices).reshape(shape), ("host", "seed", "batch"))
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.by_seed = NamedSharding(mesh, PartitionSpec("seed"))
        self.by_host = NamedSharding(mesh, PartitionSpec("host"))
        self._by_example = NamedSharding(mesh, PartitionSpec(("host", "batch")))
        self.is_single_cpu = len(devices) == 1 and devices[0].platform == "cpu"

    def map_seeds(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `function` mapped over axis 0 of all its arguments.

        Args:
            function: A function of one seed's pytrees.
        """
        if self.is_single_cpu:  # A sequential map keeps each seed's weights in the CPU cache.
            return lambda *arguments: jax.lax.map(lambda row: function(*row), arguments)
        return jax.vmap(function, spmd_axis_name="seed")

    def shard_batch(self, batch: Any) -> Any:
        """Returns `batch`, constrained to be split over the devices of one seed.

        Args:
            batch: A traced pytree whose axis 0 is the batch axis.
        """
        if self.is_single_cpu:
            return batch
        return jax.lax.with_sharding_constraint(batch, self._by_example)

    def put_on_devices(self, tree: Any, sharding: NamedSharding) -> Any:
        """Returns `tree` as global device arrays.

        Args:
            tree: A pytree of NumPy arrays, which every host holds in full.
            sharding: One of this mesh's shardings.
        """
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
        )

    def copy_to_host(self, tree: Any) -> Any:
        """Returns a NumPy copy of `tree`, which stays valid when an update reuses its buffers.

        Args:
            tree: A pytree of device arrays. Every host must make the same call.
        """
        if self.host_count > 1:
            tree = jax.jit(lambda x: x, out_shardings=self.replicated)(tree)
        return jax.tree.map(np.array, tree)

    def reduce_max(self, *values: float) -> list[float]:
        """Returns each value's maximum over the hosts, so that all make the same decisions.

        Args:
            *values: This host's values.
        """
        if self.host_count == 1:
            return list(values)
        return multihost_utils.process_allgather(np.array(values, np.float32)).max(axis=0).tolist()


def get_mesh(seed_count: int, *, streamed: bool = False, local: bool = False) -> Mesh:
    """Returns one object for each layout, because only runs on the same mesh share programs.

    Args:
        seed_count: See `Mesh`.
        streamed: See `Mesh`.
        local: See `Mesh`.
    """
    device_count = jax.device_count()
    return _create_mesh(
        math.gcd(seed_count, device_count),
        streamed=streamed and jax.process_count() > 1,
        local=local and device_count > 1,
    )


_create_mesh = functools.cache(Mesh)
