"""Small datasets, tiny settings and comparisons that many tests use."""

import dataclasses
import signal
import subprocess
import sys

import numpy as np

import rem_tsrl
from rem_tsrl import agents, specs
from rem_tsrl.agents import presets
from rem_tsrl.storage import checkpoints, records
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.training import metrics

CLI = [sys.executable, "-m", "rem_tsrl"]
_TINY_SETTINGS = {
    "steps": 6,
    "batch_size": 8,
    "hidden": (8,),
    "actor_hidden": (8,),
    "critic_hidden": (8,),
    "ensemble_size": 3,
    "favour_best": 2,
    "alpha": 2.5,
    "advantage_weight": 3,
    "conservatism": 0,
    "target_period": 4,
    "tdm_steps": 6,
    "tdm_batch_size": 8,
    "tdm_encoder_hidden": (8,),
    "tdm_dynamics_hidden": (8,),
}


def create_arrays(rows=200, observation=(3,), actions=1, *, discrete=False, length=25, seed=0):
    """Returns random arrays in D4RL's layout. Episodes alternately time out and terminate."""
    rng, step = np.random.default_rng(seed), np.arange(rows)
    is_image = len(observation) > 1
    return {
        "observations": rng.integers(256, size=(rows, *observation), dtype=np.uint8)
        if is_image
        else rng.normal(size=(rows, *observation)).astype(np.float32),
        "actions": rng.permutation(step % actions)
        if discrete
        else rng.uniform(-2, 2, (rows, actions)).astype(np.float32),
        "rewards": rng.normal(size=rows).astype(np.float32),
        "terminals": step % (2 * length) == 2 * length - 1,
        "timeouts": step % (2 * length) == length - 1,
    }


def create_bandit_arrays():
    """Returns one-step episodes with actions in [0, 100]. The optimum is 50 + 30 * state."""
    rng = np.random.default_rng(0)
    state, action = rng.choice([-1.0, 1.0], (2000, 1)), rng.uniform(0, 100, (2000, 1))
    arrays = {"observations": state, "actions": action, "terminals": np.ones(2000)}
    return arrays | {"rewards": -((action - 50 - 30 * state) ** 2)}


def create_arrays_for(algo):
    discrete = "continuous" not in agents.AGENTS[algo].action_types
    return (
        create_arrays(observation=(4,), actions=2, discrete=True) if discrete else create_arrays()
    )


def create_vector_task(size, actions=1, *, discrete=False):
    action_parts = (
        specs.create_discrete_action(actions)
        if discrete
        else (specs.Part("", "continuous", (actions,)),)
    )
    return specs.Task((specs.Part("", "vector", (size,)),), action_parts)


def create_agent(algo, task, preset="default", transitions=10_000, **settings):
    agent_class = agents.AGENTS[algo]
    return agents.create_agent(
        agent_class, task, presets.get_preset(agent_class, preset, task, transitions) | settings
    )


def create_atari_dataset(arrays):
    """Returns a dataset of 84 x 84 frames with the task that the DQN Replay readers state."""
    return dataclasses.replace(rem_tsrl.load_dataset(arrays), task=specs.create_atari_task())


def create_run_config(algo="rem", data=None, run=None, agent=None, **fields):
    """Returns a complete config. `data`, `run` and `agent` are dicts that override its defaults."""
    defaults = {
        "task": create_vector_task(1),
        "normalizer": dict.fromkeys(records.NormalizerRecord.model_fields, (0.0,)),
    }
    return records.RunConfig(
        algo=algo,
        data={"name": "arrays", "fingerprint": "arrays"} | (data or {}),
        run=run or {},
        agent={"steps": 5} | (agent or {}),
        **defaults | fields,
    )


def get_tiny_settings(algo, /, **settings):
    return agents.AGENTS[algo].select_values(_TINY_SETTINGS) | {"progress": False} | settings


def train(algo, workdir, data=None, **settings):
    return rem_tsrl.train(
        algo,
        create_arrays_for(algo) if data is None else data,
        workdir,
        **get_tiny_settings(algo, **settings),
    )


def format_flags(**settings):
    return [
        f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in settings.items()
    ]


def run_cli(*arguments, prefix=(), timeout=300, **options):
    return subprocess.run(
        [*prefix, *CLI, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def load_checkpoint(workdir):
    return checkpoints.load_checkpoint(Workdir(workdir))


def read_untimed_metrics(workdir):
    return [
        {name: value for name, value in row.items() if "seconds" not in name}
        for row in Workdir(workdir).read_metrics()
    ]


def assert_same_run(left, right):
    np.testing.assert_equal(load_checkpoint(left), load_checkpoint(right))
    assert read_untimed_metrics(left) == read_untimed_metrics(right)


def list_transitions(dataset):
    """Returns (observation, action, reward, terminal, successor or None) of each usable step."""
    return [
        (
            np.squeeze(episode.observations[t]).tolist(),
            np.squeeze(episode.actions[t]).tolist(),
            float(episode.rewards[t]),
            bool(episode.terminal[t]),
            np.squeeze(episode.observations[t + 1]).tolist() if episode.has_successor[t] else None,
        )
        for episode in dataset
        for t in np.flatnonzero(episode.usable).tolist()
    ]


def assert_same_episodes(left, right):
    for first, second in zip(left, right, strict=True):
        for field in ("actions", "rewards", "terminal", "has_successor"):
            np.testing.assert_array_equal(
                getattr(first, field), getattr(second, field), strict=True
            )
        count = len(first) + bool(first.has_successor[-1:].all())
        np.testing.assert_array_equal(
            first.observations[:count], second.observations[:count], strict=True
        )


def stop_at_next_update(monkeypatch, signal_number=signal.SIGTERM):
    """Makes the training loop receive a signal once, after its next multi-step update."""
    add = metrics.MetricsLog.add

    def raise_signal_and_add(*arguments):
        monkeypatch.setattr(metrics.MetricsLog, "add", add)
        signal.raise_signal(signal_number)
        add(*arguments)

    monkeypatch.setattr(metrics.MetricsLog, "add", raise_signal_and_add)
