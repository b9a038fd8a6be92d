"""Records many Atari games at once, on ALE's vector environment."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rem_tsrl import envs
from rem_tsrl.collection.exploration import Explorer
from rem_tsrl.data import Episode
from rem_tsrl.envs import atari, recording

_FRAGMENT_STEPS = 128


@dataclasses.dataclass
class _Trajectory:
    """An episode in progress, of which `fragment_start` steps have been taken as fragments."""

    frames: list[np.ndarray]
    actions: list[int] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    terminated: bool = False
    fragment_start: int = 0

    def build_episode(self, start: int = 0) -> Episode:
        frames, actions, rewards = self.frames[start:], self.actions[start:], self.rewards[start:]
        return recording.complete_episode(
            np.stack(frames), actions, rewards, terminated=self.terminated
        )

    def take_fragment(self, history: int) -> Episode:
        """Returns the new steps, after unusable ones that complete their frame stacks."""
        overlap = min(history - 1, self.fragment_start)
        fragment = self.build_episode(self.fragment_start - overlap)
        fragment.has_successor[:overlap] = False
        self.fragment_start = len(self.actions)
        return fragment


class GameBatch:
    """Games that step on ALE's threads, between `send_actions` and `receive_steps`.

    A replay buffer that waited for whole episodes would lag by as many as there are games, so each
    episode is also divided into fragments, which hold each of its transitions once.

    Args:
        game: The game, without the `atari/` prefix.
        seed: The first game's seed. Each further game takes the next integer.
        game_count: The number of games.
        history: The number of frames in a stack, for the fragments.

    Attributes:
        frames: Each game's current frame, (games, 84, 84).
        has_ended: Whether each game's episode has just ended, (games,). Its next step ignores the
            action and starts another.
        step_count: The number of steps recorded in all games.
    """

    def __init__(self, game: str, seed: int, game_count: int, history: int) -> None:
        self._emulator, self._history = atari.create_emulator(game, game_count), history
        self.frames = self._emulator.reset(seed=seed)[0][:, 0]
        self.has_ended, self.step_count = np.zeros(game_count, bool), 0
        self._trajectories = {i: _Trajectory([frame]) for i, frame in enumerate(self.frames)}
        self._fragments: list[Episode] = []

    def send_actions(self, actions: np.ndarray) -> None:
        """Starts a step of every game, and returns at once.

        Args:
            actions: The action indices, (games,).
        """
        self._actions = actions.tolist()
        self._emulator.send(actions)

    def receive_steps(self, step_limit: int) -> dict[int, Episode]:
        """Returns the episodes that the step ends, by game, after waiting for it.

        Args:
            step_limit: The `step_count` at which recording stops and every episode is truncated.
        """
        frames, rewards, terminated, truncated, _ = self._emulator.recv()
        self.frames, self.has_ended = frames[:, 0], terminated | truncated
        for i, frame in enumerate(self.frames):
            if i not in self._trajectories:
                self._trajectories[i] = _Trajectory([frame.copy()])
            elif self.step_count < step_limit:
                trajectory = self._trajectories[i]
                trajectory.frames.append(frame.copy())  # A view would keep all games' frames.
                trajectory.actions.append(self._actions[i])
                trajectory.rewards.append(rewards[i])
                trajectory.terminated = bool(terminated[i])
                self.step_count += 1
        episodes = {}
        for i, trajectory in list(self._trajectories.items()):
            is_over = self.has_ended[i] or self.step_count == step_limit
            new_step_count = len(trajectory.actions) - trajectory.fragment_start
            if new_step_count >= (1 if is_over else _FRAGMENT_STEPS):
                self._fragments.append(trajectory.take_fragment(self._history))
            if is_over and self._trajectories.pop(i).actions:
                episodes[i] = trajectory.build_episode()
        return episodes

    def pop_fragments(self) -> list[Episode]:
        """Returns the fragments that were completed since the last call."""
        fragments, self._fragments = self._fragments, []
        return fragments

    def close(self) -> None:
        """Closes the emulator."""
        self._emulator.close()


def run_episodes(
    explorer: Explorer,
    env: str,
    seed: int,
    step_count: int,
    game_count: int,
    history: int,
    on_step: Callable[[list[Episode], int], None],
) -> Iterator[Episode]:
    """Yields episodes with exactly `step_count` steps in total, in the order in which they end.

    Args:
        explorer: The behavior policy. Its attributes are read before each step.
        env: The environment's name, `atari/GAME`.
        seed: The seed of the games and of the exploration.
        step_count: The total number of steps. Every game's last episode is truncated to fit.
        game_count: The number of games.
        history: The number of frames in a stack, for the fragments.
        on_step: A function of the new fragments and the number of new steps. It runs while the
            emulator takes its next step.
    """
    rng, action_count = np.random.default_rng(seed), envs.get_task(env).action_size
    games = GameBatch(env.removeprefix("atari/"), seed, game_count, history)
    adapter: Any = None
    memory: Any = None
    reported_count = 0
    with contextlib.closing(games):
        while games.step_count < step_count:
            actions = rng.integers(action_count, size=game_count)
            if policy := explorer.policy:
                if adapter is None:
                    adapter = envs.create_adapter(env, policy.task, policy.normalizer)
                    memory = policy.start(game_count)
                observations = adapter.convert_observations(games.frames)
                greedy_actions, memory = policy.step_unchecked(observations, memory)
                is_random = rng.random(game_count) < explorer.epsilon
                actions = np.where(is_random, actions, adapter.convert_actions(greedy_actions))
                memory = policy.replace_last_actions(memory, adapter.restore_actions(actions))
                memory[games.has_ended] = policy.start(1)
            games.send_actions(actions)
            on_step(games.pop_fragments(), games.step_count - reported_count)
            reported_count = games.step_count
            episodes = games.receive_steps(step_count)
            if games.step_count == step_count:
                on_step(games.pop_fragments(), step_count - reported_count)
            yield from episodes.values()
