"""One seed's part of policy selection: which candidates it needs, and which it selects."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from rem_tsrl import ope
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.ope.decision import DESCRIPTIONS
from rem_tsrl.selection import ranking, staged_search
from rem_tsrl.selection.candidates import AUTO
from rem_tsrl.selection.evaluators import Evaluator, RolloutEvaluator, compute_max_return
from rem_tsrl.selection.skip_rules import SearchProgress
from rem_tsrl.storage.records import RunConfig


class Selection(NamedTuple):
    """The result of one seed's search.

    Attributes:
        selected: The index of the selected candidate.
        verdicts: The verdict of each trained candidate by index, or None if it was not evaluated.
        reason: The explanation for the user.
    """

    selected: int
    verdicts: dict[int, Any]
    reason: str


@dataclasses.dataclass
class SeedSearch:
    """One seed's estimators, and the results of its candidates.

    Attributes:
        config: The run.
        evaluator: The seed's estimators.
        has_valid_model: Whether a dynamics model that any candidate may use is valid.
        reserved_model: The name of a valid dynamics model that has candidates of its own, if any.
        is_settled: Whether a named agent has found its regularization weight.
        verdicts: The verdicts of the trained candidates, by index.
        policies: Their policies, by index.
    """

    config: RunConfig
    evaluator: Evaluator
    has_valid_model: bool = False
    reserved_model: str = ""
    is_settled: bool = False
    verdicts: dict[int, ope.Verdict] = dataclasses.field(default_factory=dict)
    policies: dict[int, Policy] = dataclasses.field(default_factory=dict)

    def needs_candidate(self, index: int) -> bool:
        """Returns whether a candidate can be evaluated, and may still change the selection.

        Args:
            index: The candidate's index.
        """
        candidates = self.config.candidates
        if name := (candidate := candidates[index]).dynamics_model:
            is_valid = self.reserved_model == name
            return is_valid and staged_search.should_train(index, candidates, self.verdicts)
        has_estimator = bool(self.evaluator.estimator_names) and not self.reserved_model
        max_return = compute_max_return(self.evaluator)
        return (
            not self.is_settled
            and candidate.requires_valid_model in (None, self.has_valid_model)
            and (has_estimator or not candidate.requires_estimator)
            and not SearchProgress(candidates, self.verdicts, max_return).should_skip(candidate)
        )

    def add_policy(self, index: int, policy: Policy) -> None:
        """Evaluates a trained candidate.

        Args:
            index: The candidate's index.
            policy: This seed's policy of it.
        """
        self.policies[index], evaluator = policy, self.evaluator
        verdict = self.verdicts[index] = evaluator.evaluate_policy(policy)
        # A named agent keeps the least regularization that also beats a noiseless clone.
        if self.config.algo != AUTO and self.has_valid_model and ranking.is_deployable(verdict):
            assert isinstance(evaluator, RolloutEvaluator)
            self.is_settled = verdict.difference.low > evaluator.model_based.noiseless_gain

    def select_policy(self) -> Selection:
        """Returns the best candidate with a gain, or else the best fallback."""
        candidates, verdicts, evaluator = self.config.candidates, self.verdicts, self.evaluator
        fallbacks, is_auto = (
            ranking.list_best_fallbacks(candidates, verdicts),
            self.config.algo == AUTO,
        )
        # A named agent must also beat its own most conservative weight.
        min_gain = verdicts[fallbacks[0]].raw_difference if fallbacks and not is_auto else -np.inf
        if (best := ranking.find_best_gain(candidates, verdicts, min_gain)) is not None:
            reason = f"It is better than the behavior policy {_describe_evidence(verdicts[best])}."
            if verdicts[best].outcome == ope.Outcome.BETTER_IF_RANDOMIZED:
                reason = DESCRIPTIONS[ope.Outcome.BETTER_IF_RANDOMIZED]
            return Selection(best, verdicts, reason)
        cause = "no other candidate was shown to be better than the behavior policy"
        if not evaluator.estimator_names:
            cause = f"no model of this dataset was validated ({evaluator.reason})"
        subject = "only a clone" if is_auto else "the most conservative weight"
        reason = f"It is {subject}: {cause}. So this run has nothing that is fit to deploy."
        best = fallbacks[-1]
        if isinstance(evaluator, RolloutEvaluator):
            clones = {index: self.policies[index] for index in fallbacks}
            best = ranking.choose_unvalidated_clone(clones, evaluator.models.dataset)
        return Selection(best, verdicts, reason)


def _describe_evidence(verdict: ope.Verdict) -> str:
    if (name := verdict.estimate.estimator) == ope.ModelBasedEstimator.name:
        return "in models that it was not trained on"
    return f"according to the estimator `{name}`"
