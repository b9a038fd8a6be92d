"""A few rollouts of whole logged episodes, which show a policy's long-run behavior.

A controller whose error doubles every few hundred steps looks good in rollouts of the usual length.
One with a slow integrator looks bad there, as it is still recovering from taking over.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from rem_tsrl.dynamics import AnalyzedDataset, Ensemble, rollouts
from rem_tsrl.dynamics.behavior import BehaviorModel
from rem_tsrl.ope.policy_rollouts import RolloutRunner
from rem_tsrl.ope.returns import draw_bootstrap_weights

_MAX_EPISODES, _MAX_STEPS = 8, 6000
_MIN_COVERAGE = 0.5  # Of the rows, for the rollouts to represent the dataset.
_MIN_LENGTH_RATIO = 2  # Of an episode to the usual rollout.


class LongRun(NamedTuple):
    """A policy's results. The first two are medians over the members, for the second halves.

    Attributes:
        out_of_range_fraction: The fraction of steps outside the logged range, beyond that of the
            behavior model.
        late_difference: The mean reward of a step minus the logged one.
        step_difference: Samples of that difference over all steps, (members, 1 + resamples), or
            None if the rollouts cover too little of the dataset.
    """

    out_of_range_fraction: float
    late_difference: float
    step_difference: np.ndarray | None


class LongRollouts:
    """Runs policies along the longest episodes of a dataset.

    Args:
        dataset: The dataset.
        ensemble: The members to roll out in.
        behavior: The behavior model.

    Attributes:
        is_applicable: Whether those episodes are much longer than the usual rollouts.
    """

    def __init__(
        self, dataset: AnalyzedDataset, ensemble: Ensemble, behavior: BehaviorModel
    ) -> None:
        self._models, transitions = (dataset, ensemble, behavior), dataset.transitions
        starts = np.flatnonzero(transitions.age == 0).astype(np.int32)
        lengths = np.diff(starts, append=transitions.row_count)
        longest = np.argsort(-lengths, kind="stable")[:_MAX_EPISODES]
        longest = longest[lengths[longest] >= _MIN_LENGTH_RATIO * ensemble.model.rollout_length]
        self.is_applicable, lengths = bool(len(longest)), lengths[longest].clip(max=_MAX_STEPS)
        steps = np.arange(lengths.max(initial=0))[:, None]
        self._rows = rollouts.list_rollout_rows(transitions, starts[longest], len(steps))
        self._is_logged = steps < lengths[None]
        self._is_late = self._is_logged & (steps >= lengths[None] // 2)

    def measure_policy(self, policy: Any) -> LongRun:
        """Returns how a policy does in the long run.

        Args:
            policy: A `Policy`, or a user's `Controller`.
        """
        result = self._summarize(self._runner.run_policy(policy))
        if not result.out_of_range_fraction:
            return result
        excess = result.out_of_range_fraction - self._baseline.out_of_range_fraction
        return result._replace(out_of_range_fraction=max(excess, 0.0))

    @functools.cached_property
    def _runner(self) -> RolloutRunner:
        return RolloutRunner(*self._models, self._rows, self._models[0].formulas.entries)

    @functools.cached_property
    def _baseline(self) -> LongRun:
        return self._summarize(self._runner.run_behavior(noise_scale=1.0))

    def _summarize(self, trajectory: rollouts.Trajectory) -> LongRun:
        dataset, survival = self._models[0], trajectory.survival
        transitions, rows = dataset.transitions, self._rows[self._is_logged]
        rewards = dataset.formulas.compute_rewards(trajectory.steps, trajectory.reward)
        is_outside = survival * (trajectory.distance > dataset.thresholds.out_of_range_distance)
        differences = survival * rewards - transitions.reward[self._rows][None]
        fraction, late_difference = (
            float(np.median(values[:, self._is_late].mean(axis=1)))
            for values in (is_outside, differences)
        )
        if len(rows) < _MIN_COVERAGE * transitions.row_count:
            return LongRun(fraction, late_difference, None)
        weights = draw_bootstrap_weights(transitions, rows)
        samples = differences[:, self._is_logged] @ (weights.T / weights.sum(axis=1)[None])
        return LongRun(fraction, late_difference, samples)
