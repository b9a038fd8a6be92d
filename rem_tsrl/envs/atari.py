"""Atari under the protocol of the DQN Replay dataset, on ALE's vector environment.

`atari_scores.csv` holds the random and human scores of DQN Zoo (google-deepmind/dqn_zoo), and the
peak of the mean curve of Dopamine's five DQN runs (google/dopamine). Both are under Apache-2.0.
DQN Zoo lacks Carnival and Pooyan. Their random scores are our own, over 200 games.
"""

import csv
import importlib.resources
from typing import Any, override
from unittest import mock

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.envs import atari_roms
from rem_tsrl.envs.base import EpisodeBatch, Simulator

REPLAY_ROM_SUFFIX = "@replay"  # After a game's name, it selects the DQN Replay dataset's ROM.
EVALUATION_EPSILON = 0.001
MAX_EPISODE_STEPS = 27_000
_PROTOCOL: dict[str, Any] = {
    "repeat_action_probability": 0.25,
    "stack_num": 1,  # The policy's memory stacks the frames.
    "noop_max": 0,
    "use_fire_reset": False,
    "reward_clipping": False,
    "max_num_frames_per_episode": 4 * MAX_EPISODE_STEPS,
}


def get_reference_returns(game: str) -> dict[str, tuple[float, float]]:
    """Returns the random score paired with that of `online_dqn` and, if known, of `human`.

    Args:
        game: The game's name, such as `Pong`.
    """
    text = importlib.resources.files(__package__).joinpath("atari_scores.csv").read_text()
    return {
        reference: (float(row["random"]), float(row[reference]))
        for row in csv.DictReader(text.splitlines())
        for reference in ("online_dqn", "human")
        if row["game"] == game and row[reference]
    }


class AtariSimulator(Simulator):
    """One Atari game. An observation is one frame, and rewards are unclipped game points.

    Attributes:
        emulator: ALE's vector environment, with a batch size of 1.
    """

    def __init__(self, game: str, seed: int) -> None:
        self.emulator = create_emulator(game)
        actions = specs.create_discrete_action(int(self.emulator.single_action_space.n))
        super().__init__(specs.create_atari_task(actions), seed)

    def _reset(self, seed: int | None) -> np.ndarray:
        self._frame = self.emulator.reset(seed=seed)[0][0, 0]
        return self._frame

    def _step(self, action: Any) -> tuple[np.ndarray, Any, Any, Any]:
        frames, (reward,), (terminated,), (truncated,), _ = self.emulator.step(np.array([action]))
        self._frame = frames[0, 0]
        return self._frame, reward, terminated, truncated

    @override
    def render(self) -> np.ndarray:
        return self._frame.repeat(2, axis=0).repeat(2, axis=1)

    @override
    def close(self) -> None:
        self.emulator.close()


create_simulator = AtariSimulator


class VectorEpisodeBatch(EpisodeBatch):
    """Games on a thread each. A single vector environment would keep stepping finished games."""

    def __init__(self, game: str, seeds: list[int]) -> None:
        super().__init__(simulators := [AtariSimulator(game, seed) for seed in seeds])
        self._emulators = [simulator.emulator for simulator in simulators]

    @override
    def step(self, actions: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, ended = np.zeros(len(active)), np.zeros(len(active), bool)
        for i in (indices := np.flatnonzero(active).tolist()):
            self._emulators[i].send(actions[i : i + 1])
        for i in indices:
            frames, (rewards[i],), (terminated,), (truncated,), _ = self._emulators[i].recv()
            self.observations[i], ended[i] = frames[0, 0], terminated or truncated
        return rewards, ended


def create_emulator(game: str, game_count: int = 1) -> Any:
    """Returns ALE's vector environment under the DQN Replay dataset's protocol.

    Args:
        game: The game's name, such as `Pong`, optionally followed by `REPLAY_ROM_SUFFIX`.
        game_count: The number of games.
    """
    ale = errors.import_optional("ale_py", extra="atari")
    from ale_py import roms, vector_env

    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    rom_ids = {rom_id.title().replace("_", ""): rom_id for rom_id in roms.get_all_rom_ids()}
    if (name := game.removesuffix(REPLAY_ROM_SUFFIX)) not in rom_ids:
        raise errors.create_unknown_name_error("Atari game", name, rom_ids)
    path: Any = roms.get_rom_path(rom_ids[name])
    if name != game:
        path = atari_roms.find_replay_rom(rom_ids[name], path)
    with mock.patch.object(roms, "get_rom_path", return_value=path):  # It has no path parameter.
        return vector_env.AtariVectorEnv(rom_ids[name], num_envs=game_count, **_PROTOCOL)
