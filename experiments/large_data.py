"""The REM paper's experiments, on the Atari DQN replay or on MinAtar datasets recorded here.

python -m experiments.large_data logs comparison    # or: fractions, early, penalty, variants
python -m experiments.large_data --log_steps 5000000 --log_batch_size 32 logs plain plain_fractions
python -m experiments.large_data --suite atari --games Pong,Asterix comparison
"""

from typing import Any

from absl import app, flags

import rem_tsrl
from experiments import study
from launch import rem_paper
from rem_tsrl.data.catalogue import ATARI_GAMES, ATARI_RUNS
from rem_tsrl.envs import minatar
from rem_tsrl.training.sweep import grid

_SUITE = flags.DEFINE_enum("suite", "minatar", ["minatar", "atari"], "The benchmark suite.")
_GAMES = flags.DEFINE_list("games", [], "The games. The default is the whole suite.")
_DATASET_STEPS = flags.DEFINE_integer("log_steps", 1_000_000, "Steps of each MinAtar dataset.")
_ONLINE_BATCH_SIZE = flags.DEFINE_integer("log_batch_size", None, "The online DQN's batch size.")
_STEPS = flags.DEFINE_integer("steps", None, "Updates of each run. The default is the preset's.")
_MINATAR_PROTOCOL = {
    "seeds": (0, 1, 2),
    "eval_episodes": 64,
    "eval_every": 10_000,
    "progress": False,
}


def record_datasets() -> None:
    """Records the MinAtar datasets, and prints their baseline returns."""
    for game in _list_games():
        for name, value in _compute_baselines(game).items():
            print(f"{game}, {name}: {value:.1f}")


def compare_agents() -> None:
    """Runs the paper's five agents and behavior cloning."""
    methods = [*rem_paper.ALGORITHMS, "bc"]
    trials = _create_trials(algo=methods)
    if _SUITE.value == "minatar":
        baselines = {game: _compute_baselines(game) for game in _list_games()}
        study.run_and_plot_sweep("minatar_comparison", trials, methods, baselines)
    else:
        study.run_sweep("atari_comparison", trials)


def compare_plain_agents() -> None:
    """Runs the paper's unmodified losses and default REM, with one report for each game."""
    methods = ["dqn", "qr_dqn", "ensemble_dqn", "rem"]
    trials = _create_plain_trials(algo=methods)
    trials += _create_trials(algo="rem", method="rem, default", seeds=(0, 1))
    for game in _list_games():
        game_trials = [trial for trial in trials if trial["task"] == game]
        baselines = {game: _compute_baselines(game)}
        study.run_and_plot_sweep(f"minatar_plain_{game}", game_trials, methods, baselines)


def sweep_plain_fractions() -> None:
    """Runs the paper's unmodified REM loss on 1% and 10% of each dataset."""
    trials = _create_plain_trials(algo="rem", data_fraction=[0.01, 0.1])
    study.run_sweep("minatar_plain_fractions", trials)


def sweep_fractions() -> None:
    """Runs REM and QR-DQN on random subsets of each dataset."""
    trials = _create_trials(algo=["rem", "qr_dqn"], data_fraction=rem_paper.DATA_FRACTIONS)
    study.run_sweep(f"{_SUITE.value}_fractions", trials)


def train_on_early_checkpoints() -> None:
    """Runs REM and QR-DQN on the first tenth of the online DQN's experience."""
    trials = _create_trials(
        algo=["rem", "qr_dqn"], data_checkpoints=rem_paper.EARLY_CHECKPOINT_COUNT
    )
    study.run_sweep(f"{_SUITE.value}_early", trials)


def sweep_penalty() -> None:
    """Varies the uncertainty penalty β, for multi-head and separate networks."""
    trials = _create_trials(
        algo="rem",
        data_fraction=[0.01, 0.1],
        beta=[0, 0.1, 0.5],
        separate_networks=[False, True],
        ensemble_size=4,
    )
    for trial in trials:
        members = "networks" if trial["separate_networks"] else "heads"
        trial["method"] = f"{members}, beta {trial['beta']}"
    study.run_sweep(f"{_SUITE.value}_penalty", trials)


def compare_variants() -> None:
    """Runs REM's default preset with the paper's loss, and with bfloat16 convolutions."""
    trials = _create_trials(algo="rem", conservatism=0, n_step=1, method="plain")
    trials += _create_trials(algo="rem", bfloat16=True, method="bfloat16")
    study.run_sweep(f"{_SUITE.value}_variants", trials)


def _create_trials(**settings: Any) -> list[study.Trial]:
    """Returns the grid of `settings` for each game, labeled by game and data fraction."""
    trials = []
    for game in _list_games():
        if _SUITE.value == "atari":
            source = {"data": [f"atari/{game}/{run}" for run in ATARI_RUNS], **rem_paper.PROTOCOL}
        else:
            source = {"data": _get_dataset_path(game), **_MINATAR_PROTOCOL}
        for trial in grid(**source | settings, steps=_STEPS.value):
            suffix = f", {trial['data_fraction']:.0%}" if "data_fraction" in trial else ""
            trials.append(trial | {"task": game + suffix})
    return trials


def _create_plain_trials(**settings: Any) -> list[study.Trial]:
    """Returns trials with the paper's losses, and as many updates as the online DQN made."""
    if _SUITE.value != "minatar":
        raise app.UsageError("The plain studies need --suite minatar. On Atari, use `comparison`.")
    steps = _STEPS.value or _DATASET_STEPS.value // 4
    overrides = study.PLAIN_Q_LEARNING | {
        "steps": steps,
        "eval_every": steps // 10,
        "seeds": (0, 1),
    }
    return [trial | overrides for trial in _create_trials(**settings)]


def _compute_baselines(game: str) -> dict[str, float]:
    """Returns three reference returns, because the online DQN's final one has a high variance."""
    settings = {"batch_size": _ONLINE_BATCH_SIZE.value} if _ONLINE_BATCH_SIZE.value else {}
    path = _get_dataset_path(game)
    summary = rem_tsrl.collect(f"minatar/{game}", _DATASET_STEPS.value, path, **settings)
    (online_return,) = rem_tsrl.evaluate(f"{path}/agent", eval_episodes=192)["returns"]
    return {
        "dataset mean": summary["mean_return"],
        "last 2% of the dataset": summary["last_checkpoint_mean_return"],
        "final online DQN": online_return,
    }


def _list_games() -> list[str]:
    return _GAMES.value or list(ATARI_GAMES if _SUITE.value == "atari" else minatar.GAMES)


def _get_dataset_path(game: str) -> str:
    return f"{study.ROOT.value}/minatar_logs/{game}"


if __name__ == "__main__":
    study.main(
        logs=record_datasets,
        comparison=compare_agents,
        plain=compare_plain_agents,
        plain_fractions=sweep_plain_fractions,
        fractions=sweep_fractions,
        early=train_on_early_checkpoints,
        penalty=sweep_penalty,
        variants=compare_variants,
    )
