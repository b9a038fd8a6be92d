"""The REM paper's experiments, on five runs of each of RL Unplugged's 46 games.

`python -m experiments.papers rem` runs a part of them, or runs them on a new dataset.
"""

from collections.abc import Iterable
from typing import Any

from rem_tsrl.data.catalogue import ATARI_GAMES, ATARI_RUNS
from rem_tsrl.training.sweep import grid

ALGORITHMS = ["dqn", "qr_dqn", "ensemble_dqn", "averaged_ensemble_dqn", "rem"]
UPDATES_PER_ITERATION = 62_500
ONLINE_UPDATE_COUNT = 200 * UPDATES_PER_ITERATION  # The preset's `steps`.
PROTOCOL = {
    "preset": "paper",
    "eval_every": 10 * UPDATES_PER_ITERATION,
    "eval_steps": 125_000,
    "log_every": UPDATES_PER_ITERATION // 5,
}
DATA_FRACTIONS = [0.01, 0.1, 0.2, 0.5]
EARLY_CHECKPOINT_COUNT = 5  # Of 50: the first 20M frames of 200M.
ABLATION_GAMES = ["Asterix", "Breakout", "Pong", "Qbert", "Seaquest", "SpaceInvaders"]
# The games of each experiment.
EXPERIMENTS = {
    "comparison": ATARI_GAMES,
    "long": ATARI_GAMES,
    "quality": ATARI_GAMES,
    "size": ABLATION_GAMES,
    "networks": ABLATION_GAMES,
}


def list_variants(experiment: str, online_update_count: int) -> dict[str, dict[str, Any]]:
    """Returns an experiment's settings by the suffix of their label in reports.

    `comparison` is the baseline of the others. Its REM has 200 heads on one network.
    """
    pair, networks = ["qr_dqn", "rem"], {"separate_networks": True, "ensemble_size": 4}
    variants: dict[str, dict[str, dict[str, Any]]] = {
        "comparison": {"": {"algo": ALGORITHMS}},
        "long": {", 5x updates": {"algo": ALGORITHMS, "steps": 5 * online_update_count}},
        "quality": {", first tenth": {"algo": pair, "data_checkpoints": EARLY_CHECKPOINT_COUNT}},
        "size": {
            f", random {fraction:.0%}": {"algo": pair, "data_fraction": fraction}
            for fraction in DATA_FRACTIONS
        },
        "networks": {", 4 networks": {"algo": "rem", **networks}},
    }
    return variants[experiment]


def create_trials(
    experiment: str, online_update_count: int, **settings: Any
) -> list[dict[str, Any]]:
    """Returns an experiment's trials on the `data` in `settings`, which a variant overrides."""
    return [
        trial | ({"method": trial["algo"] + suffix} if suffix else {})
        for suffix, variant in list_variants(experiment, online_update_count).items()
        for trial in grid(**variant | settings | variant)  # `algo` is the first axis.
    ]


def create_atari_trials(experiment: str, games: Iterable[str]) -> list[dict[str, Any]]:
    """Returns an experiment's trials on each run of `games` in the DQN Replay dataset."""
    return [
        trial
        for game in games
        for trial in create_trials(
            experiment,
            ONLINE_UPDATE_COUNT,
            data=[f"atari/{game}/{run}" for run in ATARI_RUNS],
            task=game,
            **PROTOCOL,
        )
    ]


TRIALS = [trial for item in EXPERIMENTS.items() for trial in create_atari_trials(*item)]
