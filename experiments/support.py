"""Compares two measures of how much the behavior policy's actions excite a plant.

    python -m experiments.support

Without excitation, dynamics models agree with each other and are wrong, so a policy must stay
close to the behavior policy.
"""

import tempfile

import numpy as np
import scipy.stats
from absl import app

import rem_tsrl
from experiments import plants
from experiments.benchmarks import output
from rem_tsrl.data import statistics
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.dynamics import analysis
from rem_tsrl.storage.options import RunOptions

_PLANTS = ("tank_late", "thermostat", "tank_quiet", "tank_noiseless", "pi_loop")
_HISTORY = 4


def compute_unexplained_fraction(arrays: dict[str, np.ndarray]) -> float:
    """Returns the smallest fraction of an action's std that a linear policy leaves unexplained."""
    dataset = rem_tsrl.load_dataset(arrays)
    stats = statistics.compute_statistics(dataset, np.inf)
    noise = analysis.analyze_dataset(
        dataset, stats, stats.task, Normalizer.fit(stats, "raw"), RunOptions(), drop_unused=True
    ).action_noise
    return float((noise.residual_std / noise.action_std).min())


def compute_t_symmetry_auroc(arrays: dict[str, np.ndarray]) -> float:
    """Returns T-symmetry's AUROC for actions perturbed by half a std, against logged ones."""
    with tempfile.TemporaryDirectory() as workdir:
        rem_tsrl.train("tsrl", arrays, workdir, history=_HISTORY, steps=1, alpha=0, progress=False)
        policy = rem_tsrl.load_policy(workdir)
    episodes = list(rem_tsrl.load_dataset(arrays))
    observations = np.stack([episode.observations for episode in episodes], axis=1)
    actions = np.stack([episode.actions for episode in episodes], axis=1)
    rng = np.random.default_rng(0)
    memory = policy.start(len(episodes))
    scores = []
    for observation, logged in zip(observations, actions, strict=False):
        perturbed = logged + actions.std(axis=(0, 1)) / 2 * rng.choice([-1, 1], logged.shape)
        scores.append(
            [policy.ood_score(observation, action, memory) for action in (perturbed, logged)]
        )
        memory = policy.replace_last_actions(policy.step(observation, memory)[1], logged)
    perturbed_scores, logged_scores = np.hstack(scores)
    test = scipy.stats.mannwhitneyu(perturbed_scores, logged_scores)
    return test.statistic / len(logged_scores) ** 2


def main(_: list[str]) -> None:
    """Prints support.csv."""
    output.print_row("dataset", "unexplained fraction", "AUROC of T-symmetry")
    for name in _PLANTS:
        arrays = plants.record_dataset(plants.PLANTS[name])
        measures = compute_unexplained_fraction(arrays), compute_t_symmetry_auroc(arrays)
        output.print_row(name, *(f"{value:.2f}" for value in measures))


if __name__ == "__main__":
    app.run(main)
