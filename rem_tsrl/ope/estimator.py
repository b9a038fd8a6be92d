"""The interface of an off-policy estimator, and what it returns."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import AnalyzedDataset, ValidationReport


class Diagnostics(NamedTuple):
    """How far a policy leaves the data. The defaults mean that it does not.

    Attributes:
        out_of_range_fraction: The fraction of its steps that are outside the logged range.
        divergence_fraction: The fraction at which rollouts were clamped to keep them finite.
        unlogged_action_fraction: The fraction with a discrete action that was never logged there.
        uncertainty_ratio: A model's uncertainty on its steps, over that on the behavior policy's.
        action_deviation: The root-mean-square distance from the behavior policy's continuous
            actions along each direction of the excitation, (continuous_size,).
        action_std: The logged actions' standard deviation along those directions.
        excitation: That of their unexplained part.
    """

    out_of_range_fraction: float = 0.0
    divergence_fraction: float = 0.0
    unlogged_action_fraction: float = 0.0
    uncertainty_ratio: float = 1.0
    action_deviation: np.ndarray = np.zeros(0)
    action_std: np.ndarray = np.zeros(0)
    excitation: np.ndarray = np.zeros(0)


class ValueEstimate(NamedTuple):
    """Samples of a policy's discounted return from a logged state. Only two fields are required.

    Samples have the shape (members, 1 + resamples). The first column is the estimate from the whole
    dataset, and the others are from bootstrap resamples. Without an ensemble there is one row.

    Attributes:
        behavior: Samples of the behavior policy's return, with one row.
        difference: Samples of the policy's return minus that.
        step_difference: Samples of the difference in the mean reward of a step. By default this is
            `difference` divided by `horizon`.
        bias: A bound on any systematic error, which is added to the interval.
        diagnostics: How far the policy leaves the data.
        violation_rates: Each member's fraction of steps that violate the user's constraint,
            (members,). Without it, a policy under a constraint is never `better`.
        behavior_violation_rate: That of the behavior policy, or None if there is no constraint.
        details: Anything further that the estimator wants to keep.
        margin_scale: The fraction of the decision rule's margins for shared errors that applies.
        step_bias: The bound for `step_difference`. By default it is `bias` divided by `horizon`.
        is_episodic: Whether returns start at an episode's first step, and `step_difference` is the
            undiscounted difference of a whole episode divided by the logged mean length. A policy
            is then `better` only if that difference is positive beyond chance too.
        objection: Why the estimate does not count for this policy, if it does not.
        estimator: The estimator's name. It is filled in by `ope.estimate_values`, as are the rest.
        is_valid: Whether the estimator is validated on this dataset, and has no `objection`.
        confounded_actions: The action columns whose variation the estimate assumes to be random.
        horizon: The expected discounted number of steps until termination.
        reward_std: The standard deviation of the logged rewards.
        max_reward: The largest logged reward.
    """

    behavior: np.ndarray
    difference: np.ndarray
    step_difference: np.ndarray | None = None
    bias: float = 0.0
    diagnostics: Diagnostics = Diagnostics()
    violation_rates: np.ndarray | None = None
    behavior_violation_rate: float | None = None
    details: Any = None
    margin_scale: float = 1.0
    step_bias: float | None = None
    is_episodic: bool = False
    objection: str = ""
    estimator: str = ""
    is_valid: bool = True
    confounded_actions: tuple[str, ...] = ()
    horizon: float = 1.0
    reward_std: float = 0.0
    max_reward: float = np.inf


class OffPolicyEstimator(abc.ABC):
    """Compares a policy with the behavior policy, from a dataset alone.

    Attributes:
        gamma: The discount of each step.
        name: The name under which results mention the estimator.
    """

    name: ClassVar[str] = "custom"

    def __init__(self, gamma: float) -> None:
        self.gamma = gamma

    @abc.abstractmethod
    def fit(self, dataset: AnalyzedDataset, key: jax.Array) -> Self:
        """Does the work that is the same for every policy.

        Args:
            dataset: The dataset.
            key: A PRNG key.

        Returns:
            The fitted estimator.
        """

    @abc.abstractmethod
    def validate(self) -> ValidationReport:
        """Returns whether the estimator applies to its dataset, and why."""

    @abc.abstractmethod
    def estimate(self, policy: Policy) -> ValueEstimate:
        """Returns samples of a policy's value.

        Args:
            policy: The policy. `ope.compute_actions` gives its actions at logged states.
        """


def compute_horizon(dataset: Any, gamma: float) -> float:
    """Returns the expected discounted number of steps until termination.

    Args:
        dataset: An `AnalyzedDataset` or a `DiscreteDataset`.
        gamma: The discount of each step.
    """
    return 1 / (1 - gamma * (1 - float(dataset.transitions.terminal.mean())))
