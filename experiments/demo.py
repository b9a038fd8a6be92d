"""Records three suboptimal datasets, trains on each, and plots the returns before and after."""

import pathlib

import numpy as np
from absl import app, flags, logging
from matplotlib.figure import Figure

import rem_tsrl
from experiments import behavior_policies, plants

_OUT = flags.DEFINE_string("out", "runs/demo", "The directory for the runs and the figure.")
_DATASET_STEPS = 10_000
_EVALUATION_EPISODES = 50


def train_on_tank(output_directory: pathlib.Path) -> tuple[float, float]:
    """Returns the mean returns of the behavior policy and of `auto` on the tank with dead time."""
    tank = plants.PLANTS["tank_late"]
    workdir = output_directory / "auto"
    print(*rem_tsrl.train(data=plants.record_dataset(tank), workdir=workdir)["reasons"])
    behavior_return, policy_return = (
        plants.run_episodes(tank, _EVALUATION_EPISODES, 1, policy).rewards.sum(axis=1).mean()
        for policy in (None, rem_tsrl.load_policy(workdir))
    )
    return behavior_return, policy_return


def train_on_gymnasium(output_directory: pathlib.Path, algo: str, env: str) -> tuple[float, float]:
    """Returns the mean returns of the behavior policy and of `algo` in `env`."""
    episodes = behavior_policies.record_episodes(env, _DATASET_STEPS)
    summary = rem_tsrl.train(
        algo,
        episodes,
        output_directory / algo,
        env=env,
        eval_episodes=_EVALUATION_EPISODES,
        eval_every=10**9,
    )
    print(*summary["reasons"])
    return float(np.mean([episode.total_reward for episode in episodes])), summary["returns"][0]


def main(_: list[str]) -> None:
    """Runs the three tasks, and writes returns.png."""
    logging.set_verbosity(logging.WARNING)  # Orbax logs every step of a save.
    output_directory = pathlib.Path(_OUT.value)
    results = {
        ("Tank with dead time", "auto"): train_on_tank(output_directory),
        ("Pendulum", "TSRL"): train_on_gymnasium(output_directory, "tsrl", "Pendulum-v1"),
        ("CartPole", "REM"): train_on_gymnasium(output_directory, "rem", "CartPole-v1"),
    }
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    for ((task, algo), returns), axes in zip(results.items(), figure.subplots(1, 3), strict=True):
        print(f"{task}: the behavior policy returns {returns[0]:.0f}, and {algo} {returns[1]:.0f}.")
        bars = axes.barh(["behavior\npolicy", algo], returns, color=["0.7", "tab:blue"])
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set(title=task, xlabel="mean return (higher is better)")
        axes.margins(x=0.3)
        axes.locator_params(axis="x", nbins=4)
    figure.savefig(output_directory / "returns.png", dpi=110)
    print(f"The figure is in {output_directory / 'returns.png'}.")


if __name__ == "__main__":
    app.run(main)
