"""Runs the experiments of the TSRL and REM papers, or a part of them, and writes their reports.

    python -m experiments.papers tsrl --seeds 0,1,2 --steps 200000 --share_tdm
    python -m experiments.papers rem --games Pong --experiments comparison,long
    python -m experiments.papers rem --env minatar/breakout --dataset_steps 5000000

Each command resumes where it was stopped. With --workers, start it once for each --worker.
"""

import time
from collections.abc import Callable
from typing import Any

from absl import flags

import rem_tsrl
from experiments import study
from launch import rem_paper, tsrl_paper
from rem_tsrl import errors

_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "The seeds, except on the DQN Replay dataset.")
_ALGOS = flags.DEFINE_list("algos", [], "The algorithms to run. The default is all of a paper's.")
_DATASETS = flags.DEFINE_list("sets", tsrl_paper.DATASETS, "`tsrl`: the table's datasets.")
_ABLATION_DATASETS = flags.DEFINE_list(
    "ablation_sets", tsrl_paper.ABLATION_DATASETS, "`tsrl`: the ablations' datasets."
)
_STEPS = flags.DEFINE_integer("steps", None, "`tsrl`: policy updates, if not the preset's.")
_TDM_STEPS = flags.DEFINE_integer("tdm_steps", None, "`tsrl`: TDM updates, if not the preset's.")
_SHARE_TDM = flags.DEFINE_bool("share_tdm", False, "`tsrl`: seeds and ablations share a TDM.")
_EXPERIMENTS = flags.DEFINE_list("experiments", list(rem_paper.EXPERIMENTS), "`rem`: which to run.")
_GAMES = flags.DEFINE_list("games", [], "`rem`: the DQN Replay's games, if not the paper's.")
_ENV = flags.DEFINE_string("env", "", "`rem`: record minatar/GAME or atari/GAME, and train on it.")
_DATASET_STEPS = flags.DEFINE_integer("dataset_steps", 5_000_000, "`rem`: the steps to record.")
flags.register_validator(
    _EXPERIMENTS,
    lambda names: set(names) <= set(rem_paper.EXPERIMENTS),
    f"Choose from {', '.join(rem_paper.EXPERIMENTS)}.",
)
_LOCK_POLL_SECONDS = 10


def run_tsrl_paper() -> None:
    """Runs TSRL, its baselines and its ablations."""
    trials = tsrl_paper.create_trials(
        _DATASETS.value, _ABLATION_DATASETS.value, seeds=_get_seeds(), steps=_STEPS.value
    )
    trials = _filter_trials(trials)
    for trial in trials:
        if trial["algo"] == "tsrl":
            trial["tdm_steps"] = _TDM_STEPS.value
            if _SHARE_TDM.value:
                name = trial["data"].rpartition("/")[2] + ("-no-t-sym" * ("tdm_t_sym" in trial))
                trial["tdm_from"] = f"{study.ROOT.value}/tsrl_paper_tdms/{name}"
    for trial in study.select_assigned_trials(trials):
        if "tdm_from" in trial:
            _train_tdm(trial)
    study.run_sweep("tsrl_paper", trials)


def run_rem_paper() -> None:
    """Runs the REM paper's experiments on the DQN Replay dataset, or on one that it records."""
    if _ENV.value:
        name, trials = f"rem_paper_{_ENV.value.replace('/', '_')}", _create_recorded_trials()
    else:
        name, trials = "rem_paper", []
        for experiment in _EXPERIMENTS.value:
            games = _GAMES.value or rem_paper.EXPERIMENTS[experiment]
            trials += rem_paper.create_atari_trials(experiment, games)
    study.run_sweep(name, _filter_trials(trials))


def _create_recorded_trials() -> list[study.Trial]:
    """Records the dataset, and returns trials that make as many updates as its online DQN."""
    env, step_count = _ENV.value, _DATASET_STEPS.value
    path = f"{study.ROOT.value}/datasets/{env.replace('/', '_')}_{step_count}"
    print(_call_when_unlocked(rem_tsrl.collect, env, step_count, path, batch_size=32))
    update_count = step_count // 4
    settings = {"preset": "paper"} if env.startswith("atari/") else study.PLAIN_Q_LEARNING
    settings = settings | {
        "data": path,
        "task": env,
        "seeds": _get_seeds(),
        "steps": update_count,
        "eval_every": max(update_count // 10, 1),
        "eval_episodes": 64,
    }
    return [
        trial if trial["algo"] == "dqn" else {"ensemble_size": 200} | trial
        for experiment in _EXPERIMENTS.value
        for trial in rem_paper.create_trials(experiment, update_count, **settings)
    ]


def _train_tdm(trial: study.Trial) -> None:
    """Trains the TDM that `trial` starts from, as a run with one policy update."""
    names = ("preset", "tdm_steps", "tdm_t_sym")
    settings = {name: trial.get(name) for name in names} | {"steps": 1, "env": "none"}
    source = {"data": trial["data"], "data_root": study.DATA_ROOT.value}
    _call_when_unlocked(rem_tsrl.train, "tsrl", workdir=trial["tdm_from"], **source, **settings)


def _call_when_unlocked(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Retries `function` while another worker holds the lock of its output directory."""
    while True:
        try:
            return function(*arguments, **keywords)
        except errors.BusyError:
            time.sleep(_LOCK_POLL_SECONDS)


def _filter_trials(trials: list[study.Trial]) -> list[study.Trial]:
    return [trial for trial in trials if not _ALGOS.value or trial["algo"] in _ALGOS.value]


def _get_seeds() -> tuple[int, ...]:
    return tuple(map(int, _SEEDS.value))


if __name__ == "__main__":
    study.main(tsrl=run_tsrl_paper, rem=run_rem_paper)
