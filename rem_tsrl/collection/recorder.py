"""Runs the behavior policy, and writes its episodes as the splits of a dataset."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rem_tsrl import envs, errors, networks, progress
from rem_tsrl.collection import atari_rollouts
from rem_tsrl.collection.exploration import Explorer
from rem_tsrl.collection.records import (
    PROGRESS_FILE,
    CollectOptions,
    Progress,
    Split,
    compute_mean_return,
)
from rem_tsrl.data import Dataset, Episode, load_dataset, writer
from rem_tsrl.envs.atari import MAX_EPISODE_STEPS
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.workdir import Workdir


class _RecordedEpisode(NamedTuple):
    """An episode and, if it ends a split, the DQN's state to save after that split."""

    episode: Episode
    ends_split: bool
    checkpoint: Any


class Recorder:
    """Writes a split, then saves the DQN, and only then records the split as complete.

    On Atari, a second thread acts and learns while this one writes.

    Args:
        directory: The dataset's directory, which must be locked.
        env: The environment.
        options: The settings.
        agent: The online DQN, or None for another policy.
        record: The splits that are complete, to which new ones are appended.
        stop_event: Raises `StoppedError` once it is set.
    """

    def __init__(
        self,
        directory: Workdir,
        env: envs.Env,
        options: CollectOptions,
        agent: Any,
        record: Progress,
        stop_event: threading.Event,
    ) -> None:
        self._directory, self._env, self._options, self._record = directory, env, options, record
        self._step_count = sum(split.steps for split in record.splits)
        self._stop_event, self._is_atari = stop_event, options.env.startswith("atari/")
        self._explorer, self._dqn, self._history = Explorer(), None, 1
        self._agent_workdir = Workdir(directory.path / "agent")
        if agent:
            from rem_tsrl.collection import online

            default_capacity = (
                1_000_000 if networks.has_large_images(agent.task.field_shapes) else 100_000
            )
            self._replay_capacity = min(options.replay_steps or default_capacity, options.steps)
            run_options = RunOptions(env=options.env, seeds=(options.seed,))
            self._dqn = online.OnlineDqn(
                agent, run_options, self._agent_workdir, self._replay_capacity
            )
            self._history = agent.task.history
        elif options.policy != "random":
            from rem_tsrl.deployment.loading import load_policy

            policy = load_policy(options.policy, algo=options.algo or None)
            envs.match_task(env, policy.task, f"The policy in {options.policy}", policy.normalizer)
            self._explorer = Explorer(policy, options.epsilon, options.noise)

    def record_splits(self) -> None:
        """Records the remaining steps."""
        options, splits = self._options, self._record.splits
        if self._dqn and splits:
            self._refill_replay_buffer()
        env_name = "" if ":" in options.env else options.env  # A dataset never names a module.
        metadata, dataset_writer = Dataset("", [], env_name, envs.get_task(self._env)), None
        self._progress_bar = progress.create_progress_bar(
            total=options.steps,
            initial=self._step_count,
            disable=not options.progress,
            mininterval=1,
        )
        with self._progress_bar, self._start_episodes() as episodes:
            for first in episodes:
                dataset_writer = dataset_writer or writer.Writer(
                    self._directory.path, metadata, first.episode, self._directory.confirm_lock
                )
                self._write_split(dataset_writer, itertools.chain([first], episodes))

    def _write_split(
        self, dataset_writer: writer.Writer, episodes: Iterator[_RecordedEpisode]
    ) -> None:
        split, splits, checkpoint = Split(), self._record.splits, None

        def iterate_split() -> Iterator[Episode]:
            nonlocal checkpoint
            ends_split = False
            while not ends_split:
                episode, ends_split, checkpoint = next(episodes)
                split.steps += len(episode)
                split.episodes += 1
                split.reward_sum += episode.total_reward
                if self._is_atari and not episode.terminated and len(episode) < MAX_EPISODE_STEPS:
                    split.unfinished_returns.append(episode.total_reward)
                yield episode

        names = list(map(writer.format_checkpoint_name, range(len(splits) + 1)))
        split.files = dataset_writer.write(names[-1], iterate_split())
        splits.append(split)
        if checkpoint:
            from rem_tsrl.storage import checkpoints

            step_count = sum(complete.steps for complete in splits)
            checkpoints.save_checkpoint(self._agent_workdir, step_count, checkpoint)
        dataset_writer.publish({name: splits[i].files for i, name in enumerate(names)})
        self._directory.write_json(PROGRESS_FILE, self._record.model_dump(by_alias=True))
        self._progress_bar.set_postfix(mean_return=compute_mean_return([split]), refresh=False)

    @contextlib.contextmanager
    def _start_episodes(self) -> Iterator[Iterator[_RecordedEpisode]]:
        options, remaining_steps = self._options, self._options.steps - self._step_count
        entropy = np.random.SeedSequence([options.seed, len(self._record.splits)])
        seed = int(entropy.generate_state(1)[0] >> 2)
        if not self._is_atari:
            episodes = self._explorer.run_episodes(self._env, seed, remaining_steps)
            yield self._mark_splits(episodes)
            return
        game_count = options.games or min(max(remaining_steps // 2000, 1), 32)
        episodes = atari_rollouts.run_episodes(
            self._explorer,
            options.env,
            seed,
            remaining_steps,
            game_count,
            self._history,
            self._observe_steps,
        )
        with _prefetch_items(self._mark_splits(episodes), game_count, self._stop_event) as items:
            yield items

    def _mark_splits(self, episodes: Iterator[Episode]) -> Iterator[_RecordedEpisode]:
        split_count, total_steps = self._options.checkpoints, self._options.steps
        recorded_steps = self._step_count
        for episode in episodes:
            if not self._is_atari:
                self._observe_steps([episode], len(episode))
            split_index = recorded_steps * split_count // total_steps
            recorded_steps += len(episode)
            ends_split = recorded_steps * split_count // total_steps > split_index
            checkpoint = self._dqn.copy_checkpoint() if self._dqn and ends_split else None
            yield _RecordedEpisode(episode, ends_split, checkpoint)

    def _observe_steps(self, episodes: list[Episode], new_step_count: int) -> None:
        """Counts steps, and trains the DQN after adding `episodes` to its replay buffer."""
        if self._stop_event.is_set():
            raise errors.StoppedError("Stopped. The same command resumes from the last split.")
        self._step_count += new_step_count
        self._progress_bar.update(new_step_count)
        self._train_dqn(episodes)

    def _train_dqn(self, episodes: Iterable[Episode]) -> None:
        if dqn := self._dqn:
            for episode in episodes:
                dqn.add_episode(episode)
            dqn.run_due_updates(self._step_count)
            decay_steps = self._options.exploration_steps or min(self._options.steps / 10, 250_000)
            elapsed_steps = self._step_count - (dqn.warmup_steps if self._is_atari else 0)
            epsilon = np.interp(elapsed_steps, [0, decay_steps], [1, self._options.epsilon])
            self._explorer.policy, self._explorer.epsilon = dqn.policy, float(epsilon)

    def _refill_replay_buffer(self) -> None:
        split_ends = np.cumsum([split.steps for split in self._record.splits])
        is_recent = split_ends > self._step_count - self._replay_capacity
        shards = itertools.compress(load_dataset(self._directory.path).shards, is_recent)
        self._train_dqn(episode for shard in shards for episode in shard())


@contextlib.contextmanager
def _prefetch_items[T](
    items: Iterator[T], depth: int, stop_event: threading.Event
) -> Iterator[Iterator[T]]:
    """Advances `items` on a thread, up to `depth` ahead. `stop_event` must make `items` raise."""
    executor = concurrent.futures.ThreadPoolExecutor(1)
    submit_next = functools.partial(executor.submit, next, items, None)

    def iterate_results() -> Iterator[T]:
        pending = collections.deque(submit_next() for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(submit_next())
            yield item

    try:
        yield iterate_results()
    finally:
        stop_event.set()
        executor.shutdown(cancel_futures=True)
