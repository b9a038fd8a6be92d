"""d3rlpy's side of the benchmarks. It runs as a script, in an environment that has d3rlpy.

Each input line is a JSON request, {function name: argument, "count": repetitions}. The response is
the function's result or, if it has none, the seconds per call.
"""

import contextlib
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import d3rlpy
import gymnasium
import h5py
import numpy as np
import torch

_HANDLERS: dict[str, Callable[[Any], Any]] = {}


def _register_handler(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    _HANDLERS[function.__name__] = function
    return function


@_register_handler
def load_dataset(path: str) -> None:
    """Builds a d3rlpy dataset from an HDF5 file."""
    _read_hdf5(path)


@_register_handler
def dump_dataset(path: str) -> None:
    """Converts an HDF5 file to d3rlpy's format."""
    with tempfile.TemporaryFile() as file:
        _read_hdf5(path).dump(file)


@_register_handler
def fit_td3_bc(path: str) -> None:
    """Runs 1,000 TD3+BC updates on an HDF5 file."""
    options = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    d3rlpy.algos.TD3PlusBCConfig().create().fit(_read_hdf5(path), 1000, 1000, **options)


@_register_handler
def run_episodes(request: tuple[str, int]) -> None:
    """Evaluates an untrained TD3+BC policy, given (env id, episode count)."""
    env_id, episode_count = request
    env = gymnasium.make(env_id)
    agent = d3rlpy.algos.TD3PlusBCConfig().create()
    agent.build_with_env(env)
    d3rlpy.metrics.evaluate_qlearning_with_environment(agent, env, n_trials=episode_count)


@_register_handler
def collect_steps(request: tuple[str, int]) -> None:
    """Records a random policy to a file, given (env id, step count)."""
    env_id, step_count = request
    agent = d3rlpy.algos.RandomPolicyConfig().create()
    buffer = agent.collect(gymnasium.make(env_id), n_steps=step_count, show_progress=False)
    with tempfile.TemporaryFile() as file:
        buffer.dump(file)


@_register_handler
def train_actor(request: tuple[str, float]) -> None:
    """Continues to train TD3+BC, given (NPZ path, seconds), and writes NAME.actor.npz."""
    path, seconds = request
    agent, dataset = _create_td3_bc(path)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        agent.update(dataset.sample_transition_batch(agent.config.batch_size))
    scaler = agent.observation_scaler
    weights = (tensor.detach().numpy() for tensor in agent.impl.modules.policy.parameters())
    np.savez(path.replace(".npz", ".actor.npz"), scaler.mean, scaler.std + scaler.eps, *weights)


@_register_handler
def get_device(request: tuple[str, bool]) -> str:
    """Returns the device of the agent's parameters, given (algorithm, compile_graph)."""
    agent, _ = _create_paper_agent(*request)
    return str(next(agent.impl.q_function.parameters()).device)


@_register_handler
def update_agent(request: tuple[str, bool]) -> None:
    """Samples a batch and updates once. d3rlpy fetches the loss, which synchronizes the device."""
    agent, dataset = _create_paper_agent(*request)
    agent.update(dataset.sample_transition_batch(agent.config.batch_size))


def _read_hdf5(path: str) -> Any:
    with h5py.File(path) as file:
        keys = "observations", "actions", "rewards", "terminals", "timeouts"
        return d3rlpy.dataset.MDPDataset(**{key: file[key][:] for key in keys})


@functools.cache
def _create_td3_bc(path: str) -> tuple[Any, Any]:
    dataset = d3rlpy.dataset.MDPDataset(**np.load(path))
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    scaler.fit_with_transition_picker(dataset.episodes, dataset.transition_picker)
    agent = d3rlpy.algos.TD3PlusBCConfig(observation_scaler=scaler).create()
    agent.build_with_dataset(dataset)
    return agent, dataset


@functools.cache
def _create_paper_agent(algo: str, compile_graph: bool) -> tuple[Any, Any]:
    """Returns an agent with its paper's layer sizes, and a random dataset for it."""
    rng = np.random.default_rng(0)
    row_count = 5000
    columns = {"rewards": rng.random(row_count), "terminals": np.arange(row_count) % 1000 == 999}
    if algo == "td3_bc":
        config = d3rlpy.algos.TD3PlusBCConfig(compile_graph=compile_graph)
        observations = rng.random((row_count, 17), np.float32)
        actions = rng.random((row_count, 6), np.float32)
        dataset = d3rlpy.dataset.MDPDataset(observations, actions, **columns)
    else:
        options = {"observation_scaler": d3rlpy.preprocessing.PixelObservationScaler()}
        if algo == "qr_dqn":
            options["q_func_factory"] = d3rlpy.models.QRQFunctionFactory(n_quantiles=200)
        config = d3rlpy.algos.DQNConfig(compile_graph=compile_graph, **options)
        dataset = d3rlpy.dataset.MDPDataset(
            rng.integers(256, size=(row_count, 1, 84, 84), dtype=np.uint8),
            rng.integers(9, size=row_count),
            transition_picker=d3rlpy.dataset.FrameStackTransitionPicker(4),
            **columns,
        )
    agent = config.create(device=torch.cuda.is_available())
    observation_shape = dataset.sample_transition().observation.shape
    agent.create_impl(observation_shape, dataset.dataset_info.action_size)
    return agent, dataset


def main() -> None:
    """Responds to each request on standard input."""
    for line in sys.stdin:
        request = json.loads(line)
        count = request.pop("count", 1)
        ((name, argument),) = request.items()
        with contextlib.redirect_stdout(sys.stderr):
            start_time = time.perf_counter()
            for _ in range(count):
                result = _HANDLERS[name](argument)
        print("response", result or (time.perf_counter() - start_time) / count, flush=True)


if __name__ == "__main__":
    main()
