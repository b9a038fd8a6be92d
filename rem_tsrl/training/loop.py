"""The training loop: multi-step updates, with metrics, evaluations and checkpoints between them."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rem_tsrl import agents, envs, errors, progress
from rem_tsrl.data import replay_buffer
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.deployment import loading, policy, simulation
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.workdir import Row, Workdir
from rem_tsrl.training import cores, multi_step, population
from rem_tsrl.training.mesh import Mesh, get_mesh
from rem_tsrl.training.metrics import Callback, MetricsLog

INITIAL_STATE_PREFIX = "start"  # Arrays under it replace a stage's random initialization.
_CALL_SECONDS = 1.0  # Short enough to answer a signal, and long enough to amortize the host's work.
_CHECKPOINT_SECONDS = 60.0
_EVALUATION_COUNT, _MIN_EVALUATION_PERIOD = 5, 2000
_MAX_EXAMPLE_COUNT = 1 << 16  # Transitions that `Phase.begin` receives.


class ResidentData(NamedTuple):
    """Data that is entirely on the devices, with the interface of a `ReplayBuffer`.

    Attributes:
        arrays: A pytree of replicated device arrays, which each update receives whole.
        reader_count: The number of hosts that hold different parts of the data.
    """

    arrays: Any
    reader_count: int = 1

    def advance(self, sample_count: int) -> float:
        """Returns the number of samples that may be drawn before the next call, which is infinite.

        Args:
            sample_count: The number of samples drawn so far.
        """
        return math.inf

    def compute_shapes(self) -> Any:
        """Returns `arrays`, which have their shapes and shardings."""
        return self.arrays

    def close(self) -> None:
        """Does nothing, because there is no reader thread to stop."""


TrainingData = replay_buffer.ReplayBuffer | ResidentData | population.Member


@dataclasses.dataclass
class _Stage:
    """The mutable state of one call of `Loop.train`."""

    name: str
    trainable: Any
    states: agents.State  # On the devices, with a leading seed axis.
    update_count: int  # Over all phases of this stage.
    is_evaluated: bool
    row_start_time: float = dataclasses.field(default_factory=time.monotonic)
    data_wait_seconds: float = 0.0  # Since `row_start_time`.


class Loop:
    """Trains a sequence of stages for all seeds, and resumes each from its stored arrays.

    A stage is one trainable, such as an agent or a dynamics model, and its name prefixes its
    checkpoint keys. A run with a single agent has one stage, named "". In a thread that has joined
    a `Population`, the loop shares its data and its updates with the other threads' loops.

    Args:
        seeds: The seeds to train in parallel, each below 2**32.
        mesh: The devices to train on.
        options: The periods of metrics, checkpoints and evaluations, and the progress bar.
        workdir: Where host 0 writes metrics and checkpoints, or None to write nothing.
        normalizer: The normalizer of sampled batches. Resident data needs none.
        arrays: The checkpoint to resume from. Missing state is initialized.
        stop_event: Once set, makes `train` save a checkpoint and raise `StoppedError`.
        env: The evaluation environment, if any.
        callback: Receives each row of metrics, on host 0.

    Attributes:
        arrays: The content of the next checkpoint, with the latest state of each stage.
        log: The run's metrics.
        workdir: Where this host writes, or None if it writes nothing.
    """

    def __init__(
        self,
        seeds: Sequence[int],
        mesh: Mesh,
        options: RunOptions,
        workdir: Workdir | None = None,
        normalizer: Normalizer | None = None,
        arrays: checkpoints.Arrays | None = None,
        stop_event: threading.Event | None = None,
        env: envs.Env = "",
        callback: Callback | None = None,
    ) -> None:
        self._seeds, self._mesh, self._options, self._env = seeds, mesh, options, env
        self._device_seeds = mesh.put_on_devices(np.array(seeds, np.uint32), mesh.by_seed)
        self._normalizer: Any = normalizer
        self._device_normalizer = mesh.put_on_devices(normalizer, mesh.replicated)
        self._population = population.CURRENT.get()
        self._stop_event = stop_event or threading.Event()
        if self._population:  # Only the main thread receives signals.
            self._stop_event = self._population.stop_event
        self.arrays = dict(arrays or {})
        self._update_count = int(self.arrays.get("updates", 0))  # Over all stages and phases.
        # Rows after the checkpoint are dropped, because the resumed run repeats their updates.
        stored_rows = workdir.read_metrics() if workdir else []
        rows = [row for row in stored_rows if row["update"] <= self._update_count]
        self.workdir = workdir if mesh.host_index == 0 else None
        self.log = MetricsLog(seeds, self.workdir, rows, callback if mesh.host_index == 0 else None)
        self.log.pending = self.arrays.pop("metric_totals", None)
        self._last_save_time = time.monotonic()
        self._save_executor = concurrent.futures.ThreadPoolExecutor(1)
        self._save_future: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._save_future.set_result(None)
        spare_cores = (
            len(cores.list_cores()) - 1 if mesh.is_single_cpu and not self._population else 0
        )
        self._compile_executor = (
            concurrent.futures.ThreadPoolExecutor(spare_cores) if spare_cores else None
        )

    def close(self) -> None:
        """Waits for the last checkpoint to be written, and raises its error if it failed."""
        if self._compile_executor:
            self._compile_executor.shutdown(wait=False, cancel_futures=True)
        self._save_executor.shutdown()
        self._save_future.result()

    def put_resident(self, arrays: Any) -> ResidentData:
        """Returns data that is replicated on the loop's devices.

        Args:
            arrays: A pytree of NumPy arrays, which every host holds whole.
        """
        return ResidentData(self._mesh.put_on_devices(arrays, self._mesh.replicated))

    def compile_ahead(self, trainable: agents.Trainable, data: TrainingData) -> None:
        """Starts to compile a stage's updates on spare CPU cores, and returns at once.

        It changes no result, and does nothing on one core or on an accelerator. Any error is left
        for `train` to raise.

        Args:
            trainable: The agent or dynamics model that `train` will get.
            data: Its data. A replay buffer is not loaded.
        """
        self._compile_phases(trainable, data, 0)

    def train(
        self,
        stage: str,
        trainable: agents.Trainable,
        open_data: Callable[[], TrainingData] | None,
        initial_arrays: checkpoints.Arrays | None = None,
        *,
        evaluated: bool = False,
    ) -> agents.State:
        """Trains one stage to the end of its last phase, from where the checkpoint left it.

        Args:
            stage: The stage's name.
            trainable: The agent or dynamics model.
            open_data: Opens the data, if any update remains. With None, the state is only
                initialized and stored.
            initial_arrays: Initial values for parts of the state, by checkpoint key and with a
                leading seed axis. An `updates` entry skips that many updates.
            evaluated: Whether to evaluate the last phase's policy in the environment, if any.

        Returns:
            The final state as NumPy arrays, with a leading seed axis.
        """
        prefix = f"{INITIAL_STATE_PREFIX}.{stage}".rstrip(".")
        warm_start_keys = checkpoints.select_stage(prefix, self.arrays)
        arrays = {key: self.arrays.pop(f"{prefix}.{key}") for key in warm_start_keys}
        arrays |= (initial_arrays or {}) | checkpoints.select_stage(stage, self.arrays)
        update_count, data = int(arrays.get("updates", 0)), None
        with contextlib.ExitStack() as stack:
            if open_data and update_count < sum(phase.steps for phase in trainable.phases()):
                if self._population:
                    open_data = functools.partial(
                        self._population.open_shared_buffer, trainable, open_data
                    )
                data = stack.enter_context(contextlib.closing(open_data()))
                self._compile_phases(trainable, data, update_count)
            states = multi_step.initialize_states(trainable, self._device_seeds, self._mesh, arrays)
            current = _Stage(stage, trainable, states, update_count, evaluated and bool(self._env))
            if data is not None:
                for phase_index in range(len(trainable.phases())):
                    self._run_phase(current, phase_index, data)
        return self._store_states(current, self._mesh.copy_to_host(current.states))

    def record_result(
        self, phase: str, arrays: checkpoints.Arrays, create_rows: Callable[[], list[Row]]
    ) -> None:
        """Saves arrays and metrics as one more update, unless the last update saved those arrays.

        Args:
            phase: The `phase` column of the new rows.
            arrays: The entries to add to the checkpoint.
            create_rows: Returns each seed's numeric columns. It can read the new `self.arrays`.
        """
        is_stored = all(np.array_equal(self.arrays.get(key, ()), arrays[key]) for key in arrays)
        if not (is_stored and self.arrays.get("concluded") == self._update_count):
            self._update_count += 1
            self.arrays |= arrays | {"concluded": np.array(self._update_count)}
            self.log.add_rows({"phase": phase, "update": self._update_count}, create_rows())
            self._save_checkpoint()

    def compute_returns(self, policies: dict[int, policy.Policy]) -> list[float]:
        """Returns each policy's mean return in the environment. All hosts run the same episodes.

        Args:
            policies: The policies by seed, which also seeds their episodes.
        """
        episodes, steps = self._options.eval_episodes, self._options.eval_steps
        return [
            float(
                np.mean(
                    simulation.compute_returns(policies[seed], self._env, episodes, seed, steps)
                )
            )
            for seed in policies
        ]

    def _compile_phases(self, trainable: agents.Trainable, data: Any, update_count: int) -> None:
        """Queues the compilation of each phase that ends after `update_count` updates."""

        def compile_phase(phase_number: int) -> None:
            update = multi_step.MultiStepUpdate(trainable, phase_number, self._mesh)
            update.compile(data.compute_shapes(), self._device_normalizer)

        ends = itertools.accumulate(phase.steps for phase in trainable.phases())
        for phase_number, end in enumerate(ends, start=1):
            if self._compile_executor and end > update_count:
                self._compile_executor.submit(compile_phase, phase_number)

    def _run_phase(self, stage: _Stage, phase_index: int, data: TrainingData) -> None:
        """Runs the remaining updates of one phase, in calls of about `_CALL_SECONDS`."""
        *earlier_phases, phase = stage.trainable.phases()[: phase_index + 1]
        step = stage.update_count - sum(earlier.steps for earlier in earlier_phases)
        if step >= phase.steps:
            return
        earlier_samples = sum(earlier.steps * earlier.batch_size for earlier in earlier_phases)
        update = multi_step.MultiStepUpdate(stage.trainable, phase_index + 1, self._mesh)
        run_updates: Callable[..., Any] = update
        if isinstance(data, population.Member):
            run_updates = functools.partial(data.run_updates, update)
        name = f"{stage.name}/{phase.name}".lstrip("/")
        periods = self._get_periods(stage, phase_index)
        updates_per_call, is_quiet = 1, self._mesh.host_index > 0 or not self._options.progress
        with progress.create_progress_bar(
            name=name, total=phase.steps, initial=step, disable=is_quiet
        ) as progress_bar:
            while step < phase.steps:
                wait_start_time = time.monotonic()
                sample_count = earlier_samples + step * phase.batch_size
                available_samples = (
                    data.advance(sample_count // data.reader_count) * data.reader_count
                )
                stage.data_wait_seconds += time.monotonic() - wait_start_time
                inputs = data.arrays, self._device_normalizer
                if step == 0 and phase.begin:
                    task = stage.trainable.task
                    examples = replay_buffer.take_evenly_spaced(*inputs, task, _MAX_EXAMPLE_COUNT)
                    stage.states = update.begin_phase(stage.states, examples)

                limits: list[float] = [
                    period - step % period for period in periods.values() if period
                ]
                limits += [phase.steps - step, available_samples / (phase.batch_size or 1)]
                count, start_time = math.ceil(min(updates_per_call, *limits)), time.monotonic()
                stage.states, values = run_updates(
                    stage.states, self._device_seeds, step, count, *inputs
                )
                count = values.shape[1]  # Another run of a population may have asked for fewer.
                self.log.add(name, step, update.metric_names, values)
                step += count
                stage.update_count += count
                self._update_count += count
                progress_bar.update(count)
                if self._save_future.done():
                    self._save_future.result()

                now = time.monotonic()
                call_seconds, unsaved_seconds, is_stopped = self._mesh.reduce_max(
                    now - start_time, now - self._last_save_time, self._stop_event.is_set()
                )
                updates_per_call = update.round_update_count(count * _CALL_SECONDS / call_seconds)
                due = {task for task, period in periods.items() if period and step % period == 0}
                due = set(periods) if step == phase.steps else due
                if due & {"log", "evaluate"}:
                    self._log_rows(stage, name, step, update.metric_names, "evaluate" in due)
                is_overdue = not periods["save"] and unsaved_seconds > _CHECKPOINT_SECONDS
                if "save" in due or is_overdue or is_stopped:
                    self._store_states(stage, self._copy_finite_states(stage, name, step))
                    self._save_checkpoint()
                if is_stopped:
                    raise errors.StoppedError(
                        f"Stopped and saved at step {step} of the {name} phase. "
                        "The same command resumes."
                    )

    def _get_periods(self, stage: _Stage, phase_index: int) -> dict[str, int]:
        """Returns the updates between a phase's periodic tasks. All are also due at its end."""
        options = self._options
        periods = {"log": options.log_every, "save": options.checkpoint_every}
        if stage.is_evaluated and phase_index == len(stage.trainable.phases()) - 1:
            default_period = math.ceil(stage.trainable.schedule_steps / _EVALUATION_COUNT)
            periods["evaluate"] = options.eval_every or max(default_period, _MIN_EVALUATION_PERIOD)
        return periods

    def _log_rows(
        self, stage: _Stage, phase: str, step: int, metric_names: list[str], evaluate: bool
    ) -> None:
        timings = {
            "seconds": round(time.monotonic() - stage.row_start_time, 4),
            "data_wait_seconds": round(stage.data_wait_seconds, 4),
        }
        rows = [means | timings for means in self.log.pop_means(metric_names)]
        if evaluate:
            agent, states = stage.trainable, self._copy_finite_states(stage, phase, step)
            policies = loading.create_seed_policies(self._seeds, agent, states, self._normalizer)
            for row, mean_return in zip(rows, self.compute_returns(policies), strict=True):
                row["return"] = mean_return
        self.log.add_rows({"phase": phase, "step": step, "update": self._update_count}, rows)
        stage.row_start_time, stage.data_wait_seconds = time.monotonic(), 0.0

    def _copy_finite_states(self, stage: _Stage, phase: str, step: int) -> agents.State:
        """Copies the states to the host, and raises `DivergedError` if any is not finite."""
        states = self._mesh.copy_to_host(stage.states)
        for key, array in checkpoints.flatten_state(states).items():
            if not np.isfinite(array).all():
                raise errors.DivergedError(
                    f"Not finite at step {step} of the {phase} phase: {key}."
                )
        return states

    def _store_states(self, stage: _Stage, states: agents.State) -> agents.State:
        arrays = checkpoints.flatten_state(states) | {"updates": np.array(stage.update_count)}
        self.arrays |= checkpoints.add_stage_prefix(stage.name, arrays)
        return states

    def _save_checkpoint(self) -> None:
        """Writes the metrics and `self.arrays` on another thread, while training continues."""
        update_count, row_count = self._update_count, len(self.log.rows)
        arrays = self.arrays | {"updates": np.array(update_count)}
        if self.log.pending is not None:
            arrays["metric_totals"] = self.log.pending

        def write_files(workdir: Workdir) -> None:
            # Metrics go first: a resumed run can drop rows after its checkpoint, but not add any.
            self.log.write_rows(row_count)
            keep_earlier = self._options.keep_checkpoints
            checkpoints.save_checkpoint(workdir, update_count, arrays, keep_earlier)

        self._save_future.result()
        if self.workdir:
            self._save_future = self._save_executor.submit(write_files, self.workdir)
        self._last_save_time = time.monotonic()


def create_local_loop(seed: int) -> Loop:
    """Returns a loop on this process's first device, which writes nothing and awaits no other host.

    Args:
        seed: The only seed, below 2**32. States therefore have a leading axis of length 1.
    """
    return Loop((seed,), get_mesh(1, local=True), RunOptions(progress=False))
