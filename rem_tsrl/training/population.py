"""Runs that differ only in seeds or traced settings, trained together by one compiled program.

Each run is a thread with its own loop, work directory, metrics and checkpoints. The threads meet
twice in an iteration of their loops: to advance the shared replay buffer, and to make the updates.
"""

import concurrent.futures
import contextlib
import contextvars
import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import agents
from rem_tsrl.training import multi_step, programs
from rem_tsrl.training.mesh import get_mesh

CURRENT = contextvars.ContextVar["Population | None"]("population", default=None)


class _Position(NamedTuple):
    """A meeting point. Positions are served in this order, so a run that is behind catches up."""

    group_index: int
    sample_count: int
    phase_number: int = 0  # 0 is the request to advance the buffer, which precedes the updates.
    step: int = 0


class _UpdateRequest(NamedTuple):
    update: multi_step.MultiStepUpdate
    agent: agents.Agent
    states: Any
    seeds: Any
    update_count: int


class Population:
    """A fixed number of threads, each of which trains one agent on the same dataset.

    Args:
        size: The number of threads that will call `join`.
        stop_event: Once set, makes every run save a checkpoint and stop.

    Attributes:
        stop_event: The argument of that name.
    """

    def __init__(self, size: int, stop_event: threading.Event) -> None:
        self.stop_event = stop_event
        self._active_count = size
        self._lock = threading.Lock()
        self._waiting: list[tuple[_Position, Any, Any, concurrent.futures.Future[Any]]] = []
        self._buffers: dict[Any, Any] = {}  # By the pytree structure of the agents that share one.

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Returns a context in which this thread's loop is part of the population."""
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)
            with self._lock:
                self._active_count -= 1
                self._process_requests()

    def close(self) -> None:
        """Closes the shared replay buffers, after all threads have ended."""
        for buffer in self._buffers.values():
            buffer.close()

    def open_shared_buffer(self, agent: Any, open_buffer: Callable[[], Any]) -> "Member":
        """Returns one run's view of the buffer that agents of the same structure share.

        Args:
            agent: The run's agent.
            open_buffer: Opens the run's replay buffer. Only the first run's is called.
        """
        structure = jax.tree.structure(agent)
        with self._lock:
            if structure not in self._buffers:
                self._buffers[structure] = open_buffer()
            group_index = list(self._buffers).index(structure)
        return Member(self, group_index, agent, self._buffers[structure])

    def submit_request(
        self, position: _Position, request: Any, serve: Callable[[list[Any], float], list[Any]]
    ) -> Any:
        """Waits until every active thread has made a request, and this position is the first.

        Args:
            position: Requests at an equal position are served together.
            request: This thread's input.
            serve: Maps those inputs to their results. It also gets the number of samples to the
                next waiting run of the group, or infinity.

        Returns:
            This thread's result.
        """
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        with self._lock:
            self._waiting.append((position, request, serve, future))
            self._process_requests()
        return future.result()

    def _process_requests(self) -> None:
        if not self._waiting or len(self._waiting) < self._active_count:
            return
        first = min(entry[0] for entry in self._waiting)
        _, requests, functions, futures = zip(
            *(entry for entry in self._waiting if entry[0] == first), strict=True
        )
        self._waiting = [entry for entry in self._waiting if entry[0] != first]
        distances = [
            position.sample_count - first.sample_count
            for position, *_ in self._waiting
            if position.group_index == first.group_index
        ]
        try:
            results = functions[0](list(requests), min(filter(None, distances), default=math.inf))
        except Exception as error:  # Every run that took part raises it.
            for future in futures:
                future.set_exception(error)
        else:
            for future, result in zip(futures, results, strict=True):
                future.set_result(result)


class Member:
    """One run's view of the shared `ReplayBuffer`, through which it also makes its updates.

    Attributes:
        reader_count: The number of hosts that hold different data.
    """

    def __init__(self, population: Population, group_index: int, agent: Any, buffer: Any) -> None:
        self._population, self._agent, self._buffer = population, agent, buffer
        self._position = _Position(group_index, 0)
        self.reader_count = buffer.reader_count

    @property
    def arrays(self) -> Any:
        """The buffer's arrays."""
        return self._buffer.arrays

    def advance(self, sample_count: int) -> float:
        """Waits for the runs that are behind, and then advances the buffer.

        Args:
            sample_count: The samples drawn so far, per seed.

        Returns:
            How many more may be drawn before the buffer must move or another run joins in.
        """

        def advance_buffer(requests: list[None], distance: float) -> list[float]:
            return [min(self._buffer.advance(sample_count), distance)] * len(requests)

        self._position = _Position(self._position.group_index, sample_count)
        return self._population.submit_request(self._position, None, advance_buffer)

    def run_updates(
        self,
        update: multi_step.MultiStepUpdate,
        states: Any,
        seeds: Any,
        start: int,
        count: int,
        *inputs: Any,
    ) -> tuple[Any, np.ndarray]:
        """Calls `update` together with the other runs, for the smallest of their counts.

        Args:
            update: This run's updates.
            states: Every seed's state, stacked on axis 0.
            seeds: The seeds, shape (seeds,).
            start: The number of earlier updates in this phase.
            count: The largest number of updates to make.
            *inputs: The buffer's arrays and the normalizer.

        Returns:
            The result of `update`. Axis 1 of its metrics has the number of updates made.
        """
        position = self._position._replace(phase_number=update.phase_number, step=start)
        request = _UpdateRequest(update, self._agent, states, seeds, count)
        return self._population.submit_request(
            position, request, lambda requests, _: _update_together(requests, start, inputs)
        )

    def close(self) -> None:
        """Does nothing, because the other runs may still need the buffer."""


def train_together(runs: Sequence[Callable[[], object]], stop_event: threading.Event) -> None:
    """Calls functions in the threads of a new population, and raises the first one's error, if any.

    Args:
        runs: Functions that each train one agent with a `Loop`, on the same dataset. The agents'
            phases must have equal lengths.
        stop_event: Once set, makes every run save a checkpoint and raise `StoppedError`.
    """
    population = Population(len(runs), stop_event)

    def run_member(run: Callable[[], object]) -> None:
        with population.join():
            run()

    with contextlib.closing(population), concurrent.futures.ThreadPoolExecutor(len(runs)) as pool:
        futures = [pool.submit(run_member, run) for run in runs]
    for future in futures:
        future.result()


def _update_together(requests: list[_UpdateRequest], start: int, inputs: Any) -> list[Any]:
    count = min(request.update_count for request in requests)
    if all(request.update.is_traced for request in requests):
        with contextlib.suppress(TypeError):  # An agent may branch on a setting's value.
            return _update_stacked(requests, start, count, inputs)
    return [r.update(r.states, r.seeds, start, count, *inputs) for r in requests]


def _update_stacked(requests: list[_UpdateRequest], start: int, count: int, inputs: Any) -> Any:
    sizes = tuple(len(request.seeds) for request in requests)
    mesh = get_mesh(sum(sizes))
    agent = jax.tree.map(
        lambda *values: np.repeat(values, sizes), *(request.agent for request in requests)
    )
    update = multi_step.MultiStepUpdate(
        requests[0].agent, requests[0].update.phase_number, mesh, programs.SeedSettings(agent)
    )
    stacked = _concatenate_trees([(request.states, request.seeds) for request in requests])
    states, seeds = jax.device_put(stacked, mesh.by_seed)
    states, metrics = update(states, seeds, start, count, *inputs)
    for request in requests:
        request.update.metric_names = update.metric_names
    boundaries = tuple(itertools.accumulate(sizes))[:-1]
    shardings = [request.seeds.sharding for request in requests]
    run_states = map(jax.device_put, _split_tree(states, boundaries), shardings)
    return list(zip(run_states, np.split(metrics, boundaries), strict=True))


@jax.jit
def _concatenate_trees(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


@functools.partial(jax.jit, static_argnums=1)
def _split_tree(tree: Any, boundaries: tuple[int, ...]) -> list[Any]:
    ranges = itertools.pairwise([0, *boundaries, None])
    return [jax.tree.map(operator.itemgetter(slice(*bounds)), tree) for bounds in ranges]
