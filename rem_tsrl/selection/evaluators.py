"""The models and estimators with which each seed of a run evaluates its candidates."""

from typing import Any, NamedTuple

import jax

from rem_tsrl import dynamics, ope
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics.neighbors import compute_return_bounds
from rem_tsrl.ope import model_based, model_free
from rem_tsrl.storage.records import RunConfig
from rem_tsrl.training.loop import Loop


class RolloutEvaluator(NamedTuple):
    """One seed's dynamics models, and the other estimators that take an analyzed dataset.

    Attributes:
        models: The first dynamics model that was validated, or else the first, with all members.
        model_based: The estimator that uses its evaluation members.
        others: The other registered estimators.
    """

    models: model_based.FittedModels
    model_based: ope.ModelBasedEstimator
    others: list[ope.OffPolicyEstimator]

    @property
    def model_name(self) -> str:
        """The name of the validated dynamics model, or "" if there is none."""
        return self.models.ensemble.model.name if self.model_based.validate().is_valid else ""

    @property
    def estimator_names(self) -> list[str]:
        """The names of the valid estimators."""
        estimators = [self.model_based, *self.others]
        return [estimator.name for estimator in estimators if estimator.validate().is_valid]

    @property
    def gamma(self) -> float:
        """The discount of the estimates."""
        return self.model_based.gamma

    @property
    def reason(self) -> str:
        """Why the dynamics model is valid or not."""
        return self.model_based.validate().reason

    def evaluate_policy(self, policy: Policy) -> ope.Verdict:
        """Returns the verdict of all valid estimators.

        Args:
            policy: A candidate.
        """
        dataset = self.models.dataset
        estimates = ope.estimate_values(policy, [self.model_based, *self.others], dataset)
        return ope.create_verdict(estimates, dataset.thresholds)


Evaluator = RolloutEvaluator | model_free.ModelFreeEvaluator


def compute_max_return(evaluator: Evaluator) -> float:
    """Returns the discounted return of a policy that always gets the largest logged reward.

    Args:
        evaluator: One seed's evaluator.
    """
    data: Any = (
        evaluator.models.dataset if isinstance(evaluator, RolloutEvaluator) else evaluator.data
    )
    return compute_return_bounds(data.transitions, evaluator.gamma)[1]


def fit_evaluators(
    loop: Loop, config: RunConfig, dataset: dynamics.AnalyzedDataset
) -> list[list[RolloutEvaluator]]:
    """Fits the run's dynamics models in order, until every seed has a validated one.

    Args:
        loop: The run's loop.
        config: The run.
        dataset: The dataset.

    Returns:
        For each model that was fitted, the evaluator of each seed.
    """
    seeds, stages = config.run.seeds, list[list[RolloutEvaluator]]()
    model_classes = list(map(dynamics.find_model_class, config.run.dynamics_models))
    has_stages = any(candidate.dynamics_model for candidate in config.candidates)
    for model_class in model_based.list_applicable_models(model_classes, dataset):
        if stages and model_class.name == dynamics.DeepEnsemble.name and not has_stages:
            continue
        steps = config.run.model_steps if stages else config.model_steps
        fitted = model_based.fit_models(loop, model_class, dataset, seeds, steps)
        stages.append(list(map(_create_evaluator, fitted, seeds)))
        if all(any(evaluator.model_name for evaluator in row) for row in zip(*stages, strict=True)):
            break
    return stages


def _create_evaluator(models: model_based.FittedModels, seed: int) -> RolloutEvaluator:
    model = models.ensemble.model
    members = models._replace(ensemble=models.ensemble.select_members(model.evaluation_members))
    others = [
        estimator_class(model.selection_gamma).fit(models.dataset, jax.random.key(seed))
        for estimator_class in ope.ESTIMATORS.values()
        if estimator_class is not ope.ModelBasedEstimator
    ]
    return RolloutEvaluator(
        models, ope.ModelBasedEstimator(model.selection_gamma).load_models(members), others
    )
