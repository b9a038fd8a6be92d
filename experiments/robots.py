"""`auto` and the penalized ensemble on million-step locomotion datasets.

python -m experiments.robots --data_root D4RL_DIRECTORY auto peer penalty figures
"""

import itertools
import pathlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from absl import flags
from matplotlib.figure import Figure

import rem_tsrl
from experiments import robot_datasets, study
from experiments.benchmarks import peer
from rem_tsrl import envs
from rem_tsrl.deployment import simulation
from rem_tsrl.selection import staged_search
from rem_tsrl.storage.workdir import Workdir

_ROBOTS = flags.DEFINE_list("robots", ["halfcheetah", "hopper", "walker2d", "ant"], "The robots.")
_SEEDS = flags.DEFINE_list("seeds", ["2", "3", "4"], "The seeds, each of which is one run.")
_BETAS = flags.DEFINE_list("betas", ["0", "0.5", "1", "2"], "The values of β for `penalty`.")
_SIZES = flags.DEFINE_list("ensemble_sizes", ["2", "4", "8"], "The values of K for `penalty`.")
_STEPS = flags.DEFINE_integer("steps", 24_000, "Updates of each run of `penalty`.")
_EVALUATION_EPISODES = 20
_PEER_EVALUATION_COUNT = 4


def run_auto() -> None:
    """Runs `auto` for each seed and robot, and scores all of its candidates."""
    for seed, robot in itertools.product(map(int, _SEEDS.value), _ROBOTS.value):
        study.cache_rows("robots", "auto", f"{robot}-{seed}", _score_candidates(robot, seed))
        study.collect_rows("robots", "auto")


def run_peer() -> None:
    """Trains d3rlpy's TD3+BC for the wall time of the robot's longest `auto` run."""
    seconds = _read_results("auto").groupby("robot")["seconds"].max()
    for robot in _ROBOTS.value:
        study.cache_rows("robots", "peer", robot, _train_peer(robot, float(seconds[robot])))
        study.collect_rows("robots", "peer")


def sweep_penalty() -> None:
    """Trains `sac_n` on HalfCheetah for each ensemble size and β, and plots the scores."""
    grid_axes = map(int, _SEEDS.value), map(int, _SIZES.value), map(float, _BETAS.value)
    for seed, size, beta in itertools.product(*grid_axes):
        key = f"{size}-{beta}-{seed}"
        study.cache_rows("robots", "penalty", key, _train_sac_n(size, beta, seed))
    results = pd.DataFrame(study.collect_rows("robots", "penalty"))
    figure = Figure(figsize=(4.5, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="β", ylabel="score on HalfCheetah")
    for size, rows in results.groupby("ensemble_size"):
        axes.plot(rows.groupby("beta")["score"].mean(), marker=".", label=f"K = {size}")
    axes.legend()
    figure.savefig(pathlib.Path(study.RESULTS.value, "robots_penalty.png"))


def plot_scores() -> None:
    """Plots the scores of `auto` and d3rlpy against wall time."""
    robots = _ROBOTS.value
    figure = Figure(figsize=(3 * len(robots), 2.8), layout="constrained")
    curves = [("auto", "selected_score", "C0", "steps-post"), ("peer", "score", "C1", "default")]
    for robot, axes in zip(robots, figure.subplots(1, len(robots), squeeze=False)[0], strict=True):
        axes.set(title=robot, xlabel="minutes", ylabel="score", ylim=(0, 120))
        for table, column, color, style in curves:
            results = _read_results(table)
            for _, rows in results[results["robot"] == robot].groupby("seed"):
                minutes = rows["seconds"] / 60
                axes.plot(minutes, rows[column], marker=".", color=color, drawstyle=style)
        axes.set_xlim(left=0)
    figure.supxlabel("Blue: auto's selection so far, by seed. Orange: d3rlpy's TD3+BC.", size=9)
    figure.savefig(pathlib.Path(study.RESULTS.value, "robots.png"))


def _score_candidates(robot: str, seed: int) -> Iterator[study.Row]:
    """Yields a row for each candidate. `selected_score` is that of the selection up to then."""
    dataset_path = robot_datasets.ensure_dataset(robot)
    workdir = Workdir(f"{study.ROOT.value}/robots/{robot}-{seed}")
    start_time = time.monotonic()
    end_times = {}

    def record_time(metrics: study.Row) -> None:
        end_times[metrics["phase"].partition("/")[0]] = round(time.monotonic() - start_time)

    summary = rem_tsrl.train(
        "auto", dataset_path, workdir.path, seeds=[seed], callback=record_time, progress=False
    )
    best_criterion = -np.inf
    for index, (estimate, policy) in enumerate(study.load_candidates(workdir, seed)):
        returns = simulation.compute_returns(policy, f"d4rl/{robot}", _EVALUATION_EPISODES, seed)
        score = _normalize_returns(robot, returns)
        is_better = estimate["outcome"] == "better"
        criterion = estimate["value"] + estimate["low"] if is_better else -np.inf
        if criterion > best_criterion or index == 0:
            best_criterion, selected_score = criterion, score
        yield {
            "robot": robot,
            "seed": seed,
            "candidate": estimate["name"],
            "seconds": end_times[estimate["name"]],
            "outcome": estimate["outcome"],
            "gain": round(estimate["value"], 1),
            "score": score,
            "selected_score": selected_score,
            "chosen": int(estimate["name"] == summary["chosen"][0]),
        }


def _train_peer(robot: str, seconds: float) -> Iterator[study.Row]:
    episodes = list(rem_tsrl.load_dataset(robot_datasets.ensure_dataset(robot)))
    columns: dict[str, list[np.ndarray]] = {
        "observations": [episode.observations[: len(episode)] for episode in episodes],
        "actions": [episode.actions for episode in episodes],
        "rewards": [episode.rewards for episode in episodes],
        "terminals": [episode.terminal for episode in episodes],
        "timeouts": [
            (np.arange(len(episode)) == len(episode) - 1) > episode.terminal for episode in episodes
        ],
    }
    path = pathlib.Path(study.ROOT.value, "robots", f"{robot}.npz")
    arrays = {key: np.concatenate(values) for key, values in columns.items()}
    np.savez(path, allow_pickle=False, **arrays)
    interval = seconds / _PEER_EVALUATION_COUNT
    for index in range(1, _PEER_EVALUATION_COUNT + 1):
        peer.measure_seconds(train_actor=(str(path), interval))
        with np.load(path.with_suffix(".actor.npz")) as actor:
            score = _normalize_returns(robot, _evaluate_peer_actor(robot, *actor.values()))
        yield {"robot": robot, "seed": 0, "seconds": round(interval * index), "score": score}


def _evaluate_peer_actor(robot: str, mean: Any, std: Any, *parameters: Any) -> list[float]:
    returns = []
    with envs.create_environment(f"d4rl/{robot}", 0) as environment:
        for _ in range(_EVALUATION_EPISODES):
            time_step = environment.reset()
            episode_return = 0.0
            while not time_step.last():
                features = (time_step.observation - mean) / std
                for weight, bias in itertools.batched(parameters, 2, strict=True):
                    output = weight @ features + bias
                    features = np.maximum(output, 0)
                time_step = environment.step(np.tanh(output))
                episode_return += time_step.reward
            returns.append(episode_return)
    return returns


def _train_sac_n(size: int, beta: float, seed: int) -> Iterator[study.Row]:
    grid_point = {"ensemble_size": size, "beta": beta}
    settings = staged_search.STAGE_SETTINGS | staged_search.PENALIZED_SETTINGS
    settings |= grid_point | {"steps": _STEPS.value}
    settings |= {"eval_every": _STEPS.value, "eval_episodes": _EVALUATION_EPISODES}
    workdir = Workdir(f"{study.ROOT.value}/robots/penalty-{size}-{beta}-{seed}")
    dataset_path = robot_datasets.ensure_dataset("halfcheetah")
    summary = rem_tsrl.train(
        "sac_n", dataset_path, workdir.path, seeds=[seed], progress=False, **settings
    )
    score = _normalize_returns("halfcheetah", summary["returns"])
    q_mean = workdir.read_metrics()[-1]["q_mean"]
    yield grid_point | {"seed": seed, "score": score, "q_mean": float(f"{q_mean:.3g}")}


def _normalize_returns(robot: str, returns: list[float]) -> float:
    summary = simulation.summarize_returns(f"d4rl/{robot}", [float(np.mean(returns))])
    return round(summary["normalized_scores"][0], 1)


def _read_results(table: str) -> pd.DataFrame:
    return pd.read_csv(pathlib.Path(study.RESULTS.value, f"robots_{table}.csv"))


if __name__ == "__main__":
    study.main(auto=run_auto, peer=run_peer, penalty=sweep_penalty, figures=plot_scores)
