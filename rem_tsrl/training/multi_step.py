"""Compiled programs that initialize and update all seeds, batch sampling included."""

import concurrent.futures
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import agents
from rem_tsrl.data import replay_buffer
from rem_tsrl.storage import checkpoints
from rem_tsrl.training import cores
from rem_tsrl.training.mesh import Mesh
from rem_tsrl.training.programs import Program, SeedSettings, Static, unwrap_trainable

MAX_UPDATE_COUNT = 1000  # The most updates that one program makes on a CPU.
_ACCELERATOR_LOOP_LENGTH = 25


class MultiStepUpdate:
    """The updates of one phase, for all seeds.

    One compiled program serves any number of updates, any dataset of the same shapes, and every
    agent that differs only in traced settings. Randomness is a function of seed, phase and step,
    so the result does not depend on how the updates are divided into calls.

    On one CPU device, the program is that of a single seed, and each core runs it for one seed at a
    time. On a GPU, a loop with a traced length synchronizes with the host at each iteration. On
    accelerators the length is therefore fixed, surplus iterations leave the state unchanged, and a
    call queues as many programs as it needs.

    Args:
        trainable: An agent or a dynamics model.
        phase_number: The phase, counted from 1.
        mesh: The devices.
        seed_settings: Each seed's own values of the agent's traced settings, if they differ.

    Attributes:
        phase_number: The argument of that name.
        metric_names: The names of the metrics that the last call returned.
    """

    def __init__(
        self,
        trainable: agents.Trainable,
        phase_number: int,
        mesh: Mesh,
        seed_settings: SeedSettings | None = None,
    ) -> None:
        self.metric_names: list[str] = []
        self.phase_number, self._mesh = phase_number, mesh
        self._uses_threads = mesh.is_single_cpu and not seed_settings
        self._init = Program(_create_init_program, trainable, mesh)
        self._has_fixed_length = jax.default_backend() != "cpu"
        self._update = Program(
            _create_update_program,
            seed_settings or trainable,
            mesh,
            phase_number,
            self._has_fixed_length,
        )
        self._begin = Program(_create_begin_program, trainable, mesh, phase_number)

    @property
    def is_traced(self) -> bool:
        """False once a call has shown that the agent's settings cannot be traced."""
        return self._update.is_traced

    def __call__(
        self, states: Any, seeds: Any, start: int, count: int, arrays: Any, normalizer: Any
    ) -> tuple[Any, np.ndarray]:
        """Makes `count` updates from step `start`, and donates `states`.

        Args:
            states: Every seed's state, stacked on axis 0.
            seeds: The seeds, shape (seeds,).
            start: The number of earlier updates in this phase.
            count: The number of updates to make.
            arrays: The replay buffer's arrays or, for a `WHOLE_DATASET` phase, its data.
            normalizer: The `Normalizer` for sampled batches. A `WHOLE_DATASET` phase ignores it.

        Returns:
            The new states, and the metrics, shape (seeds, count, len(`metric_names`)).
        """
        if self._uses_threads and len(seeds) > 1:
            return self._run_seeds_in_threads(states, seeds, start, count, arrays, normalizer)
        loop_length = _ACCELERATOR_LOOP_LENGTH if self._has_fixed_length else MAX_UPDATE_COUNT
        metrics = []
        for offset in range(0, count, loop_length):
            bounds = np.int32(start + offset), np.int32(min(count - offset, loop_length))
            states, (rows, names) = self._update(states, seeds, *bounds, arrays, normalizer)
            metrics.append(rows)
        self.metric_names = list(names.value)
        return states, np.concatenate(jax.device_get(metrics), axis=1)[:, :count]

    def compile(self, arrays: Any, normalizer: Any) -> None:
        """Compiles the program for one CPU device, ahead of the first call.

        Args:
            arrays: As in a call, or their shapes and shardings.
            normalizer: As in a call.
        """
        sharding = self._mesh.by_seed
        seeds = jax.ShapeDtypeStruct((1,), np.uint32, sharding=sharding)
        states = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            self._init.call_with(jax.eval_shape, seeds),
        )
        self._update.compile(states, seeds, np.int32(0), np.int32(0), arrays, normalizer)

    def begin_phase(self, states: Any, batch: Any) -> Any:
        """Returns the states after the phase's `begin` function.

        Args:
            states: Every seed's state, stacked on axis 0.
            batch: Transitions that represent the dataset.
        """
        return self._begin(states, batch)

    def round_update_count(self, update_count: float) -> int:
        """Returns `update_count` rounded down so that no iteration of the compiled loop is wasted.

        Args:
            update_count: The desired count. The result is from 1 to `MAX_UPDATE_COUNT`.
        """
        unit = _ACCELERATOR_LOOP_LENGTH if self._has_fixed_length else 1
        return int(np.clip(update_count // unit * unit, unit, MAX_UPDATE_COUNT))

    def _run_seeds_in_threads(self, states: Any, seeds: Any, *arguments: Any) -> Any:
        mesh, stacked = self._mesh, jax.tree.map(np.asarray, (states, seeds))

        def run_seed(index: int) -> Any:
            inputs = jax.tree.map(lambda x: x[index : index + 1], stacked)
            return self(*mesh.put_on_devices(inputs, mesh.by_seed), *arguments)

        # Leftover seeds get extra threads, because a last round would leave cores idle.
        round_count = max(len(seeds) // len(cores.list_cores()), 1)
        with concurrent.futures.ThreadPoolExecutor(math.ceil(len(seeds) / round_count)) as pool:
            results = list(pool.map(run_seed, range(len(seeds))))
        states, metrics = jax.tree.map(lambda *rows: np.concatenate(rows), *results)
        return mesh.put_on_devices(states, mesh.by_seed), metrics


def initialize_states(
    trainable: agents.Trainable, seeds: Any, mesh: Mesh, checkpoint: checkpoints.Arrays
) -> agents.State:
    """Puts a checkpoint's arrays on the devices, and initializes any that it lacks.

    Args:
        trainable: An agent or a dynamics model.
        seeds: The seeds, shape (seeds,).
        mesh: The devices.
        checkpoint: Arrays by checkpoint key. It may be empty.

    Returns:
        Every seed's state, stacked on axis 0.
    """
    init = Program(_create_init_program, trainable, mesh)
    shapes = init.call_with(jax.eval_shape, seeds)
    if not checkpoints.flatten_state(shapes).keys() <= checkpoint.keys():
        checkpoint = checkpoints.flatten_state(mesh.copy_to_host(init(seeds))) | checkpoint
    return mesh.put_on_devices(checkpoints.unflatten_state(shapes, checkpoint), mesh.by_seed)


def _create_init_program(mesh: Mesh) -> Any:
    def init_states(trainable: Any, seeds: Any) -> Any:
        return mesh.map_seeds(lambda seed: unwrap_trainable(trainable).init(_derive_key(seed, 0)))(
            seeds
        )

    # It runs only once, so optimizing it would cost seconds and gain nothing.
    return jax.jit(init_states, compiler_options={"xla_backend_optimization_level": 0})


def _create_begin_program(mesh: Mesh, phase_number: int) -> Any:
    def begin_phase(trainable: Any, states: Any, batch: Any) -> Any:
        begin: Any = unwrap_trainable(trainable).phases()[phase_number - 1].begin
        return mesh.map_seeds(lambda state: begin(state, batch))(states)

    return jax.jit(begin_phase, out_shardings=mesh.by_seed)


def _create_update_program(mesh: Mesh, phase_number: int, has_fixed_length: bool) -> Any:
    loop_length = _ACCELERATOR_LOOP_LENGTH if has_fixed_length else MAX_UPDATE_COUNT

    @jax.jit  # It is traced only once, for its shapes and for the loop.
    def update_once(trainable: Any, state: Any, seed: Any, step: Any, data: Any) -> Any:
        trainable = unwrap_trainable(trainable)
        phases = trainable.phases()
        phase = phases[phase_number - 1]
        phase_key = _derive_key(seed, len(phases) - phase_number + 1)
        batch_key, update_key = jax.random.split(jax.random.fold_in(phase_key, step))
        batch, normalizer = data
        if phase.batch_size:
            sampling = trainable.task, batch_key, phase.batch_size, phase.n_step
            batch = mesh.shard_batch(replay_buffer.sample_batch(batch, normalizer, *sampling))
        state, metrics = phase.update(state, batch, update_key, step)
        return state, jnp.stack(list(metrics.values())), Static(tuple(metrics))

    def run_updates(
        trainable: Any, states: Any, seeds: Any, start: Any, count: Any, *data: Any
    ) -> Any:
        def run_seed(initial_state: Any, seed: Any, agent: Any = trainable) -> Any:
            def run_iteration(index: Any, carry: Any) -> Any:
                state, rows = carry
                new_state, row, _ = update_once(agent, state, seed, start + index, data)
                if has_fixed_length:
                    new_state = agents.select_tree(index < count, new_state, state)
                return new_state, rows.at[index].set(row)

            _, _, names = jax.eval_shape(update_once, agent, initial_state, seed, start, data)
            carry = initial_state, jnp.zeros((loop_length, len(names.value)))
            iteration_count = loop_length if has_fixed_length else count
            state, rows = jax.lax.fori_loop(0, iteration_count, run_iteration, carry)
            return state, (rows, names)

        if isinstance(trainable, SeedSettings):
            return mesh.map_seeds(run_seed)(states, seeds, trainable.agent)
        return mesh.map_seeds(run_seed)(states, seeds)

    return jax.jit(run_updates, donate_argnums=1, out_shardings=(mesh.by_seed, mesh.replicated))


def _derive_key(seed: Any, stream: int) -> jax.Array:
    """Stream 0 is for initialization. The phases count back from the last, which is stream 1."""
    return jax.random.fold_in(jax.random.key(seed), stream)
