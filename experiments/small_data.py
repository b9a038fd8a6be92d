"""TSRL and the baselines on D4RL's 10,000-transition subsets.

python -m experiments.small_data scores    # or: ablation, paper, ood
"""

import pathlib
from typing import Any

import numpy as np
import scipy.stats
from absl import flags

import rem_tsrl
from experiments import study
from experiments.benchmarks import output
from launch.tsrl_paper import ROBOT_SETTINGS
from rem_tsrl.training.sweep import grid

_SUBSETS = flags.DEFINE_list(
    "sets",
    [
        *(f"hopper-{quality}" for quality in ("medium", "medium-replay", "medium-expert")),
        *(f"halfcheetah-{quality}" for quality in ("medium", "medium-expert", "expert")),
        *(f"walker2d-{quality}" for quality in ("medium", "medium-replay", "expert")),
    ],
    "The subsets for `scores`.",
)
_ABLATION_SUBSETS = flags.DEFINE_list(
    "few_sets",
    ["hopper-medium-expert", "halfcheetah-medium-expert", "walker2d-medium-replay"],
    "The subsets for `ablation` and `ood`.",
)
_PAPER_SUBSETS = flags.DEFINE_list(
    "paper_sets", ["hopper-medium", "walker2d-medium"], "The subsets for `paper`."
)
_PAPER_STEPS = flags.DEFINE_list(
    "paper_steps", ["40000", "200000"], "The TDM and policy updates for `paper`."
)
_SEEDS = flags.DEFINE_list("seeds", ["3", "4", "5"], "The seeds of each trial.")
_METHODS = flags.DEFINE_list("methods", [], "The methods to run. The default is all of a study's.")

_FINAL_EVALUATION_ONLY = 10**9  # As `eval_every`.
_RETURN_WEIGHTING = {"favour_best": 25}
_SCORE_METHODS: dict[str, dict[str, Any]] = {
    **{algo: {"algo": algo} for algo in ("auto", "tsrl", "bc")},
    "bc, best episodes": {"algo": "bc", **_RETURN_WEIGHTING},
    "bc, plain": {"algo": "bc", "preset": "paper"},
}
# TD3+BC is TSRL without its dynamics model. At α = 2.5 the critic term dominates the actor loss.
_ABLATION_METHODS: dict[str, dict[str, Any]] = {
    f"{algo}, alpha {alpha}, beta {beta}": {"algo": algo, "alpha": alpha, "beta": beta}
    | _RETURN_WEIGHTING
    for algo, alpha, beta in [
        ("tsrl", 0.01, 1),
        ("td3_bc", 0.01, 1),
        ("tsrl", 2.5, 1),
        ("td3_bc", 2.5, 1),
        ("td3_bc", 2.5, 0),
    ]
}


def compare_methods() -> None:
    """Scores `auto`, TSRL and three variants of behavior cloning."""
    study.run_sweep("d4rl_10k", _create_trials(_SCORE_METHODS, _SUBSETS.value))


def run_ablation() -> None:
    """Varies the dynamics model, the critic weight α and the uncertainty penalty β."""
    study.run_sweep("ablation", _create_trials(_ABLATION_METHODS, _ABLATION_SUBSETS.value))


def run_paper_preset() -> None:
    """Trains TSRL with the paper's settings, and plots 40 evaluations of each run."""
    tdm_steps, steps = map(int, _PAPER_STEPS.value)
    method = "tsrl, paper preset"
    settings = {"algo": "tsrl", "preset": "paper", "tdm_steps": tdm_steps, "steps": steps}
    trials = [
        trial | ROBOT_SETTINGS[trial["task"].partition("-")[0]] | {"eval_every": steps // 40}
        for trial in _create_trials({method: settings}, _PAPER_SUBSETS.value)
    ]
    baselines: dict[str, dict[str, float]] = {name: {} for name in _PAPER_SUBSETS.value}
    study.run_and_plot_sweep("paper_preset", trials, [method], baselines)


def measure_ood_detection() -> None:
    """Prints ood.csv: T-symmetry's AUROC for random against logged actions, on held-out data."""
    output.print_row("subset", "AUROC of T-symmetry")
    for name in _ABLATION_SUBSETS.value:
        dataset = rem_tsrl.load_dataset(f"d4rl-10k/{name}-v2", data_root=study.DATA_ROOT.value)
        episodes = [episode for episode in dataset if len(episode) > 1]
        training_episodes = [episode for index, episode in enumerate(episodes) if index % 4]
        workdir = pathlib.Path(study.ROOT.value, "ood", name)
        rem_tsrl.train("tsrl", training_episodes, workdir, steps=1, alpha=0, progress=False)
        policy = rem_tsrl.load_policy(workdir)
        observations = np.concatenate([episode.observations[:-1] for episode in episodes[::4]])
        logged_actions = np.concatenate([episode.actions for episode in episodes[::4]])
        random_actions = np.random.default_rng(0).uniform(-1, 1, logged_actions.shape)
        test = scipy.stats.mannwhitneyu(
            policy.ood_score(observations, random_actions),
            policy.ood_score(observations, logged_actions),
        )
        output.print_row(name, f"{test.statistic / len(logged_actions) ** 2:.2f}")


def _create_trials(methods: dict[str, dict[str, Any]], subsets: list[str]) -> list[study.Trial]:
    return [
        trial
        for method, settings in methods.items()
        if method in (_METHODS.value or methods)
        for name in subsets
        for trial in grid(
            data=f"d4rl-10k/{name}-v2",
            method=method,
            task=name,
            seeds=tuple(map(int, _SEEDS.value)),
            progress=False,
            eval_every=_FINAL_EVALUATION_ONLY,
            **settings,
        )
    ]


if __name__ == "__main__":
    study.main(
        scores=compare_methods,
        ablation=run_ablation,
        paper=run_paper_preset,
        ood=measure_ood_detection,
    )
