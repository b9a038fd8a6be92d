"""Chooses and fits the estimators with which `evaluate` judges policies on one dataset."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rem_tsrl import dynamics, errors, imports, ope, specs
from rem_tsrl.data import alignment
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.data.statistics import DatasetStatistics, compute_statistics
from rem_tsrl.deployment import guards
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import analysis
from rem_tsrl.dynamics.formulas import Specification
from rem_tsrl.ope import decision, evidence, model_free
from rem_tsrl.ope.discrete.dataset import TrainingRows
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.options import RunOptions

_MIN_TRANSITIONS = 200
_SEED = 2**31  # No run has it, so these are never the models that trained or selected a policy.


class EvaluationData(NamedTuple):
    """A dataset in the layout of the policies to evaluate.

    Attributes:
        dataset: The dataset.
        statistics: Its statistics.
        task: Its task, without the columns that the policies ignore.
        normalizer: The units in which dynamics models are fitted.
        options: The settings that describe the plant and its dynamics models.
    """

    dataset: Dataset
    statistics: DatasetStatistics
    task: specs.Task
    normalizer: Normalizer
    options: RunOptions


class FittedEstimators(NamedTuple):
    """The estimators of one evaluation.

    Attributes:
        data: The dataset.
        discrete: The estimators for a discrete action, or None if they are not used.
        analyzed: The dataset as `general` takes it, or None if that is empty.
        general: The estimators of `ope.ESTIMATORS`, or a user's own.
        gamma: The discount of each step.
        excluded: The names of those in `general` that do not count, valid or not.
    """

    data: EvaluationData
    discrete: model_free.ModelFreeEvaluator | None
    analyzed: dynamics.AnalyzedDataset | None
    general: list[ope.OffPolicyEstimator]
    gamma: float
    excluded: Collection[str] = ()

    @property
    def model_based(self) -> ope.ModelBasedEstimator | None:
        """The model-based estimator, if it was fitted."""
        return next((e for e in self.general if isinstance(e, ope.ModelBasedEstimator)), None)

    @property
    def thresholds(self) -> ope.SafetyThresholds:
        """The thresholds of the decision rule."""
        return self.analyzed.thresholds if self.analyzed else ope.SafetyThresholds()

    def estimate_values(self, policy: Any) -> list[ope.ValueEstimate]:
        """Returns the estimates of all valid estimators or, if none is valid, of the first.

        Args:
            policy: A `Policy`, or a user's `Controller`.
        """
        estimates, general = [], [e for e in self.general if e.name not in self.excluded]
        if self.discrete and (self.discrete.is_valid or not general):
            estimates = self.discrete.estimate_values(policy)
        if self.analyzed and (not estimates or any(e.validate().is_valid for e in general)):
            estimates = ope.estimate_values(policy, general, self.analyzed) + estimates
        return estimates

    def describe_results(
        self, policies: Mapping[Any, Any], estimates: Sequence[Sequence[ope.ValueEstimate]]
    ) -> dict[str, Any]:
        """Returns the entries of estimate.json.

        Args:
            policies: The policies by seed. A user's controller has the seed None.
            estimates: The result of `estimate_values` for each of them.
        """
        reports = {estimator.name: estimator.validate() for estimator in self.general}
        for name in (name for name in self.excluded if reports[name].is_valid):
            reports[name] = ope.ValidationReport(False, "the policy was selected without it")
        if discrete := self.discrete:
            names = discrete.names or model_free.ESTIMATORS
            reports |= {name: discrete.validate_estimator(name) for name in names}
        return {
            "data": self.data.dataset.name,
            "gamma": self.gamma,
            "thresholds": dataclasses.asdict(self.thresholds),
            "estimators": {
                name: {"is_valid": bool(report.is_valid), "reason": report.reason}
                for name, report in reports.items()
            },
            "unseen": None,
            "drifted": None,
            "run_forecast": None,
            "by_seed": [
                {"seed": seed, **self._describe_policy(policy, policy_estimates)}
                for (seed, policy), policy_estimates in zip(
                    policies.items(), estimates, strict=True
                )
            ],
        }

    def _describe_policy(
        self, policy: Any, estimates: Sequence[ope.ValueEstimate]
    ) -> dict[str, Any]:
        dataset, verdict = self.data.dataset, ope.create_verdict(estimates, self.thresholds)
        violations = ood_fraction = checksum = None
        if verdict.violation_rate:
            violations = {"keep": dataset.keep, "logger": verdict.estimate.behavior_violation_rate}
            violations |= verdict.violation_rate._asdict()
        if isinstance(policy, Policy):
            checksum = checkpoints.compute_checksum(policy.state)
            ood_fraction = self.analyzed and evidence.measure_ood_fraction(policy, self.analyzed)
        return {
            **verdict.policy._asdict(),
            "logger": verdict.behavior._asdict(),
            "difference": verdict.difference._asdict(),
            "returns_from": "episode_start" if verdict.estimate.is_episodic else "logged_state",
            "outside_data": ood_fraction,
            "method": verdict.estimate.estimator,
            "outcome": verdict.outcome.value,
            "verdict": decision.DESCRIPTIONS[verdict.outcome],
            "broken": violations,
            "confounded_actions": list(verdict.estimate.confounded_actions),
            "policy_checksum": checksum,
            "gain": evidence.describe_gain(verdict, self.data.statistics, dataset.sample_period),
            "by_estimator": {e.estimator: self._describe_estimate(e) for e in estimates},
        }

    def _describe_estimate(self, estimate: ope.ValueEstimate) -> dict[str, Any]:
        verdict = ope.create_verdict([estimate], self.thresholds)
        entries = {"outcome": verdict.outcome.value, "objection": estimate.objection}
        return entries | verdict.difference._asdict()


def prepare_for_policy(policy: Policy, dataset: Dataset, options: RunOptions) -> EvaluationData:
    """Converts a dataset to a policy's layout, without the columns that the policy ignores.

    Args:
        policy: The policy.
        dataset: The dataset.
        options: The options of the policy's run.

    Returns:
        The converted dataset.
    """
    _check_supported(dataset, policy.task)
    task = specs.Task(policy.task.observations, policy.task.actions)
    in_formulas = Specification.create(dataset, options).resolve_columns(task).in_formulas
    task = dataclasses.replace(task, ignored=tuple(sorted({*policy.task.ignored} - {*in_formulas})))
    unused = guards.list_unused_columns(task, policy.normalizer)
    dataset = alignment.align_with_run(dataset, task, unused)
    return EvaluationData(
        dataset, _compute_statistics(dataset, options), task, policy.normalizer, options
    )


def prepare_for_controller(dataset: Dataset, options: RunOptions) -> EvaluationData:
    """Returns a dataset with all of its columns, for a controller that no run trained.

    Args:
        dataset: The dataset.
        options: The settings that describe the plant.
    """
    _check_supported(dataset, dataset.infer_task())
    statistics = _compute_statistics(dataset, options)
    normalizer = Normalizer.fit(statistics, "raw", options.action_low, options.action_high)
    return EvaluationData(dataset, statistics, statistics.task, normalizer, options)


def fit_estimators(
    data: EvaluationData,
    gamma: float,
    name: str = "",
    training_rows: TrainingRows = TrainingRows.NONE,
    selection_names: Sequence[str] = (),
) -> FittedEstimators:
    """Fits one named estimator, or all that may apply.

    No dynamics model is fitted where an estimator that assumes no functional form is valid.

    Args:
        data: The dataset.
        gamma: The discount of each step.
        name: A built-in estimator's name, a `module:Class`, or "" for all.
        training_rows: The rows on which the policies were trained.
        selection_names: The estimators that selected the policies on this dataset. The other
            built-in ones then do not count, so that the two verdicts cannot conflict.

    Returns:
        The fitted estimators.
    """
    dataset, statistics, task, normalizer, options = data
    registry = ope.ESTIMATORS | model_free.ESTIMATORS
    classes = list(ope.ESTIMATORS.values())
    is_held_out = training_rows == TrainingRows.ALL_BUT_HELD_OUT
    uses_discrete = task.discrete and (is_held_out or not selection_names)
    if name:
        classes = [imports.find_class(name, registry, ope.OffPolicyEstimator, "estimator")]  # type: ignore[type-abstract]
        uses_discrete = name in model_free.ESTIMATORS
    discrete = None
    if uses_discrete:
        names = [name] if name else []
        discrete = model_free.fit_evaluator(
            dataset, statistics, options, gamma=gamma, training_rows=training_rows, names=names
        )
        if name or is_held_out or discrete.is_sufficient:
            classes = [cls for cls in classes if not _is_built_in(cls)]
    reasons = [analysis.explain_unsupported(statistics, _MIN_TRANSITIONS) if classes else ""]
    if classes and not reasons[0]:
        analyzed = analysis.analyze_dataset(dataset, statistics, task, normalizer, options)
        key = jax.random.key(_SEED)
        general = [_create_estimator(cls, gamma, options).fit(analyzed, key) for cls in classes]
        if discrete and not is_held_out and any(e.validate().is_valid for e in general):
            discrete = dataclasses.replace(discrete, has_dynamics_model=True)
        excluded = [
            cls.name
            for cls in classes
            if _is_built_in(cls)
            and selection_names
            and not name
            and cls.name not in selection_names
        ]
        excluded = excluded if len(excluded) < len(classes) else []
        return FittedEstimators(data, discrete, analyzed, general, gamma, excluded)
    if discrete and discrete.data and (name or discrete.is_valid):
        return FittedEstimators(data, discrete, None, [], gamma)
    reasons += [discrete.reason] if discrete else []
    reason = "; ".join(filter(None, reasons))
    raise errors.NoEstimatorError(f"No estimator supports {dataset.name}, as {reason}.")


def _is_built_in(estimator_class: type) -> bool:
    return estimator_class.__module__.startswith("rem_tsrl.")


def _create_estimator(
    estimator_class: type[ope.OffPolicyEstimator], gamma: float, options: RunOptions
) -> ope.OffPolicyEstimator:
    if issubclass(estimator_class, ope.ModelBasedEstimator):
        models = list(map(dynamics.find_model_class, options.dynamics_models))
        return estimator_class(gamma, models, options.model_steps)
    return estimator_class(gamma)


def _check_supported(dataset: Dataset, task: specs.Task) -> None:
    """Raises the errors that need no pass over the dataset."""
    if not dataset.has_rewards:
        raise errors.NoEstimatorError(
            f"No estimator supports {dataset.name}, as it has no rewards."
        )
    if task.images and (task.stacked or not task.discrete):
        raise errors.NoEstimatorError(
            "No estimator supports stacked frames, or images without one discrete action. "
            "Evaluate with --env."
        )


def _compute_statistics(dataset: Dataset, options: RunOptions) -> DatasetStatistics:
    has_images = dataset.infer_task().images
    return compute_statistics(dataset, options.data_memory_gb * 1e9 if has_images else np.inf)
