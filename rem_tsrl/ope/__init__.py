"""Off-policy evaluation: the estimator interface, its implementations, and the decision rule."""

from collections.abc import Sequence
from typing import Any

from rem_tsrl.dynamics import AnalyzedDataset, ValidationReport
from rem_tsrl.ope.decision import Outcome, Verdict, create_verdict, decide_outcome
from rem_tsrl.ope.discrete.dataset import DiscreteDataset
from rem_tsrl.ope.estimator import Diagnostics, OffPolicyEstimator, ValueEstimate, compute_horizon
from rem_tsrl.ope.model_based import ModelBasedEstimator
from rem_tsrl.ope.neighbor_rollouts import NeighborEstimator
from rem_tsrl.ope.policy_rollouts import compute_actions
from rem_tsrl.thresholds import SafetyThresholds

__all__ = [
    "ESTIMATORS",
    "Diagnostics",
    "ModelBasedEstimator",
    "OffPolicyEstimator",
    "Outcome",
    "SafetyThresholds",
    "ValidationReport",
    "ValueEstimate",
    "Verdict",
    "compute_actions",
    "create_verdict",
    "decide_outcome",
    "estimate_values",
]

ESTIMATORS: dict[str, type[OffPolicyEstimator]] = {
    estimator.name: estimator for estimator in (ModelBasedEstimator, NeighborEstimator)
}


def estimate_values(
    policy: Any,
    estimators: Sequence[OffPolicyEstimator],
    dataset: AnalyzedDataset | DiscreteDataset,
) -> list[ValueEstimate]:
    """Runs every valid estimator on a policy, or the first one if none is valid.

    Args:
        policy: A `Policy`, or a user's `Controller`.
        estimators: Fitted estimators with the same discount.
        dataset: The dataset that they were fitted to.

    Returns:
        Complete estimates, which `create_verdict` and `decide_outcome` take.
    """
    valid = [estimator for estimator in estimators if estimator.validate().is_valid]
    estimates, rewards = [], dataset.transitions.reward
    for estimator in valid or estimators[:1]:
        estimate = estimator.estimate(policy)
        estimate = estimate._replace(
            estimator=estimator.name,
            is_valid=bool(valid) and not estimate.objection,
            # Holding set points relies only on their logged moves.
            confounded_actions=() if policy.set_points else tuple(dataset.confounded_actions),
            horizon=compute_horizon(dataset, estimator.gamma),
            reward_std=float(rewards.std()),
            max_reward=float(rewards.max()),
        )
        if not dataset.specification.constraint:
            estimate = estimate._replace(violation_rates=None, behavior_violation_rate=None)
        elif estimate.behavior_violation_rate is None and isinstance(dataset, AnalyzedDataset):
            logged_rate = float(dataset.formulas.logged_violations.mean())
            estimate = estimate._replace(behavior_violation_rate=logged_rate)
        estimates.append(estimate)
    return estimates
