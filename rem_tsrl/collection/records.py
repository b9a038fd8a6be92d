"""The settings of a recording, and collect.json, from which it resumes."""

import dataclasses
from typing import Any

import pydantic

from rem_tsrl import errors, specs
from rem_tsrl.data import writer
from rem_tsrl.settings import Settings, describe_differences, setting
from rem_tsrl.storage import migrations
from rem_tsrl.storage.workdir import Workdir

PROGRESS_FILE = "collect.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CollectOptions(Settings):
    """The settings of `collect`, other than the online DQN's. Each field has its own help text."""

    env: str = setting("", "A Gymnasium id, atari/GAME, minatar/GAME or d4rl/TASK.")
    steps: int = setting(0, "Environment steps to record.", low=1)
    policy: str = setting("dqn", "`dqn`, which trains online, `random`, or a work directory.")
    algo: str = setting("", "module:Class, if that work directory holds a user-defined agent.")
    history: int = setting(
        0, "The DQN's history. 0 means 1, or 4 on Atari.", high=specs.MAX_HISTORY
    )
    seed: int = setting(0, "Seed of the environment and of training.", high=2**31 - 1)
    checkpoints: int = setting(50, "Maximum number of the dataset's splits.", low=1, high=100)
    epsilon: float = setting(0.01, "Fraction of random actions. The DQN's decays from 1.", high=1)
    noise: float = setting(0.0, "Standard deviation of action noise, relative to half the range.")
    exploration_steps: int = setting(0, "Steps of epsilon's decay. 0 means 10%, up to 250,000.")
    replay_steps: int = setting(0, "Replay capacity. 0 means 100,000, or 1,000,000 on Atari.")
    games: int = setting(0, "Parallel Atari games. 0 means one for each 2,000 steps, up to 32.")
    progress: bool = setting(True, "Show a progress bar.")


class Split(pydantic.BaseModel):
    """The totals of one split of the dataset, and the episode count of each of its files.

    `unfinished_returns` are those of the Atari games that the end of the recording truncated.
    """

    steps: int = 0
    episodes: int = 0
    reward_sum: float = 0.0
    unfinished_returns: list[float] = []
    files: list[int] = []


class Progress(pydantic.BaseModel):
    """The content of collect.json: the settings, and the splits that are complete."""

    settings: dict[str, Any]
    splits: list[Split] = pydantic.Field([], alias="parts")


def compute_mean_return(splits: list[Split]) -> float:
    """Returns the mean return of the finished episodes, or of all if none is finished.

    Args:
        splits: At least one split.
    """
    episode_count = sum(split.episodes for split in splits)
    unfinished = [value for split in splits for value in split.unfinished_returns]
    excluded = unfinished if len(unfinished) < episode_count else []
    reward_sum = sum(split.reward_sum for split in splits) - sum(excluded)
    return reward_sum / (episode_count - len(excluded))


def read_or_create_progress(directory: Workdir, settings: dict[str, Any]) -> Progress:
    """Returns the content of collect.json, and raises `InputError` if it has other `settings`.

    Args:
        directory: The dataset's directory, which must be locked.
        settings: The settings of this call.
    """
    if not directory.has_file(PROGRESS_FILE):
        writer.check_directory_unused(directory.path)  # It may have been filled before the lock.
        directory.write_json(PROGRESS_FILE, {"settings": settings, "parts": []})
    record = Progress.model_validate(directory.read_json(PROGRESS_FILE))
    stored = migrations.migrate_collection_settings(record.settings)
    unset = dict.fromkeys(settings | stored)
    if changes := describe_differences(unset | stored, unset | settings):
        raise errors.InputError(f"{directory} holds a different recording: {changes}.")
    return record
