"""An online DQN, which shares the offline agent's sampling and multi-step update."""

import math
from typing import Any

import jax
import numpy as np

from rem_tsrl import agents, specs
from rem_tsrl.agents import presets
from rem_tsrl.data import Dataset, Episode, chunks
from rem_tsrl.data.replay_buffer import ChunkRing
from rem_tsrl.data.statistics import compute_statistics
from rem_tsrl.deployment import loading, policy
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.records import RunConfig
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.training import configs, metrics, multi_step
from rem_tsrl.training.mesh import get_mesh

DQN = agents.AGENTS["dqn"]
_STEPS_PER_UPDATE = 4
_CHUNK_ROWS = 256
_MIN_ATARI_UPDATE_COUNT = 16  # In one call, whose fixed cost on a CPU is about that of an update.
_MIN_POLICY_AGE = 64  # The updates after which `OnlineDqn.policy` is replaced.


def create_online_agent(
    task: specs.Task, env_name: str, step_count: int, settings: dict[str, Any]
) -> agents.Agent:
    """Returns a one-step DQN with a constant learning rate.

    Args:
        task: The environment's task.
        env_name: The environment's name, for error messages.
        step_count: The number of environment steps that will be recorded.
        settings: Agent settings that override the online preset.
    """
    agents.check_task_supported(DQN, task, "--policy dqn", env_name)
    defaults = presets.get_online_dqn_preset(task) | {
        "steps": max(step_count // _STEPS_PER_UPDATE, 1)
    }
    return agents.create_agent(DQN, task, defaults | settings)


class OnlineDqn:
    """Trains a DQN on a replay buffer of its own experience.

    Args:
        agent: The DQN.
        options: The run's options, with one seed.
        workdir: The DQN's work directory. A checkpoint in it is resumed.
        replay_capacity: The number of steps that the replay buffer holds.

    Attributes:
        policy: The current policy, or None until the random warm-up is complete.
        warmup_steps: The length of that warm-up.
    """

    def __init__(
        self, agent: agents.Agent, options: RunOptions, workdir: Workdir, replay_capacity: int
    ) -> None:
        self.policy: policy.Policy | None = None
        self._agent, self._options, self._workdir = agent, options, workdir
        self._mesh = mesh = get_mesh(1, local=True)
        self._seeds = mesh.put_on_devices(np.array(options.seeds, np.uint32), mesh.by_seed)
        self._buffer = ChunkRing(math.ceil(replay_capacity / _CHUNK_ROWS), mesh.replicated)
        self._chunk_planner = chunks.ChunkPlanner(_CHUNK_ROWS)
        self._layout = chunks.Layout(_CHUNK_ROWS, agent.task.history - 1, agent.task.stacked)
        self._warmup_episodes: list[Episode] = []
        self._is_atari = options.env.startswith("atari/")
        self.warmup_steps = min(replay_capacity // 20, 20_000 if self._is_atari else 5000)
        self._copied_update_count: int | None = None
        if checkpoints.find_latest_update(workdir) is not None:
            self._start_training(workdir.read_run_config(), checkpoints.load_checkpoint(workdir))

    def add_episode(self, episode: Episode) -> None:
        """Adds an episode to the replay buffer.

        Args:
            episode: An episode, or a fragment of one.
        """
        for segments in self._chunk_planner.add(episode):
            self._buffer.append(chunks.build_chunk(segments, self._layout))
        if not self.policy:
            self._warmup_episodes.append(episode)

    def run_due_updates(self, step_count: int) -> None:
        """Runs one update for every four environment steps, once enough are due for a call.

        Args:
            step_count: The number of environment steps so far.
        """
        target_count = step_count // _STEPS_PER_UPDATE
        if not self.policy:
            if step_count >= self.warmup_steps and self._warmup_episodes:
                # The DQN Replay's protocol makes no updates for the steps of the warm-up.
                arrays = {"updates": np.array(target_count if self._is_atari else 0)}
                self._start_training(self._write_initial_config(), arrays)
            return
        due_count = target_count - self._update_count
        min_count = _MIN_ATARI_UPDATE_COUNT if self._is_atari else _MIN_POLICY_AGE
        count = self._update.round_update_count(due_count) if self._is_atari else due_count
        if self._buffer.appended_count and min_count <= count <= due_count:
            self._run_updates(count)

    def copy_checkpoint(self) -> checkpoints.Arrays | None:
        """Returns the state on the host, or None if there is no new one since the last call."""
        if not self.policy or self._copied_update_count == self._update_count:
            return None
        self._copied_update_count = self._update_count
        arrays = checkpoints.flatten_state(self._mesh.copy_to_host(self._states))
        return arrays | {"updates": np.array(self._update_count)}

    def _write_initial_config(self) -> RunConfig:
        """Fits the normalizer to the warm-up episodes, without limits, which later ones exceed."""
        agent, options, name = self._agent, self._options, self._workdir.path.parent.name
        dataset = Dataset.from_episodes(self._warmup_episodes, name, task=agent.task)
        statistics, self._warmup_episodes = compute_statistics(dataset, np.inf), []
        normalizer = configs.fit_normalizer(statistics, options, agent).remove_limits()
        config = configs.create_config("dqn", agent, {}, options, dataset, statistics, normalizer)
        self._workdir.write_run_config(config)
        return config

    def _start_training(self, config: RunConfig, arrays: checkpoints.Arrays) -> None:
        self._agent, mesh = loading.restore_agent(config), self._mesh
        self._update = multi_step.MultiStepUpdate(self._agent, 1, mesh)
        self._normalizer = loading.restore_normalizer(config)
        self._device_normalizer = mesh.put_on_devices(self._normalizer, mesh.replicated)
        self._states = multi_step.initialize_states(self._agent, self._seeds, mesh, arrays)
        self._update_count = int(arrays.get("updates", 0))
        self._replace_policy()

    def _run_updates(self, update_count: int) -> None:
        stop, seeds = self._update_count + update_count, self._options.seeds
        for step in range(self._update_count, stop, multi_step.MAX_UPDATE_COUNT):
            count = min(multi_step.MAX_UPDATE_COUNT, stop - step)
            inputs = self._buffer.arrays, self._device_normalizer
            self._states, values = self._update(self._states, self._seeds, step, count, *inputs)
            metrics.check_finite("online", step, self._update.metric_names, values, seeds)
        self._update_count = stop
        if stop - self._policy_update_count >= _MIN_POLICY_AGE:
            self._replace_policy()

    def _replace_policy(self) -> None:
        self.policy = policy.Policy(self._agent, _copy_first_state(self._states), self._normalizer)
        self._policy_update_count = self._update_count


@jax.jit
def _copy_first_state(states: agents.State) -> agents.State:
    return jax.tree.map(lambda array: array[0], states)
