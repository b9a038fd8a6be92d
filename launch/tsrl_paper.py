"""The TSRL paper's table and ablations: twelve locomotion datasets, `paper` presets, five seeds.

`python -m experiments.papers tsrl` runs a part of them, shorter or with shared dynamics models.
"""

from collections.abc import Sequence
from typing import Any

from rem_tsrl.training.sweep import grid

ROBOT_SETTINGS: dict[str, dict[str, Any]] = {
    "hopper": {},
    "halfcheetah": {},
    "walker2d": {"lambda_action": 200, "augmentation_quantile": 0.5},
}
QUALITIES = ("medium", "medium-replay", "medium-expert", "expert")
DATASETS = [f"{robot}-{quality}" for robot in ROBOT_SETTINGS for quality in QUALITIES]
ABLATION_DATASETS = ["hopper-medium", "halfcheetah-medium", "walker2d-medium"]
BASELINES = ["bc", "td3_bc", "iql", "cql"]
ABLATIONS: dict[str, dict[str, Any]] = {
    # The quantile of 1 turns off the augmentation's filter, which is a T-symmetry loss too.
    "no T-symmetry": {"tdm_t_sym": 0, "lambda_t_sym": 0, "augmentation_quantile": 1},
    "no latent critic": {"latent_critic": False},
    "no augmentation": {"augmentation": "none"},
}


def create_trials(
    datasets: Sequence[str], ablation_datasets: Sequence[str], **settings: Any
) -> list[dict[str, Any]]:
    """Returns the table's trials and then the ablations', each with the further `settings`."""
    methods: list[tuple[str, str, str, dict[str, Any]]]
    methods = [(name, "tsrl", "paper preset", {}) for name in datasets]
    methods += [(name, algo, "paper preset", {}) for algo in BASELINES for name in datasets]
    methods += [(name, "tsrl", *item) for item in ABLATIONS.items() for name in ablation_datasets]
    return [
        trial | (ROBOT_SETTINGS[name.partition("-")[0]] if algo == "tsrl" else {}) | overrides
        for name, algo, label, overrides in methods
        for trial in grid(
            algo=algo,
            method=f"{algo}, {label}",
            preset="paper",
            data=f"d4rl-10k/{name}-v2",
            **settings,
        )
    ]


TRIALS = create_trials(DATASETS, ABLATION_DATASETS, seeds=(0, 1, 2, 3, 4))
