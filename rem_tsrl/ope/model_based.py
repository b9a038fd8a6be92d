"""Model-based off-policy evaluation: paired rollouts of a policy along the logged episodes."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, override

import jax
import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import (
    AnalyzedDataset,
    DeepEnsemble,
    DynamicsModel,
    Ensemble,
    ResidualEnsemble,
    ValidationReport,
    fitting,
    forecasts,
    rollouts,
)
from rem_tsrl.dynamics.behavior import BehaviorModel
from rem_tsrl.dynamics.transitions import select_rows
from rem_tsrl.ope import decision, tails
from rem_tsrl.ope.estimator import Diagnostics, OffPolicyEstimator, ValueEstimate, compute_horizon
from rem_tsrl.ope.long_rollouts import LongRollouts
from rem_tsrl.ope.policy_rollouts import RolloutRunner
from rem_tsrl.ope.returns import ReturnSampler
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.records import RunConfig
from rem_tsrl.training.loop import Loop, create_local_loop

_START_COUNT = 256


class FittedModels(NamedTuple):
    """One seed's models.

    Attributes:
        dataset: The dataset as the dynamics model prepared it.
        ensemble: The dynamics ensemble.
        behavior: The behavior model.
    """

    dataset: AnalyzedDataset
    ensemble: Ensemble
    behavior: BehaviorModel


def list_applicable_models(
    model_classes: Sequence[type[DynamicsModel]], dataset: AnalyzedDataset
) -> list[type[DynamicsModel]]:
    """Returns the models that apply to a dataset, and raises `InputError` if none does.

    Args:
        model_classes: The models to try, in order.
        dataset: The dataset.
    """
    if applicable := [model for model in model_classes if model.is_applicable(dataset)]:
        return applicable
    names = ", ".join(model.__name__ for model in model_classes) or "nothing"
    raise errors.InputError(f"dynamics_models names {names}, and none applies to this dataset.")


def get_model_task(config: RunConfig, model_class: type[DynamicsModel]) -> specs.Task:
    """Returns the task of a run's dynamics model. The candidates of `auto` share its history.

    Args:
        config: A run that evaluates candidates.
        model_class: The dynamics model.
    """
    assert config.structure
    history = max(config.structure.plant_history, config.structure.behavior_history)
    task = config.task if config.algo == "auto" else config.task.replace_history(history)
    return task.replace_history(model_class.fixed_history)


def fit_models(
    loop: Loop,
    model_class: type[DynamicsModel],
    dataset: AnalyzedDataset,
    seeds: Sequence[int],
    steps: int = 0,
) -> list[FittedModels]:
    """Fits a dynamics model and a behavior model as one stage of a training loop.

    Args:
        loop: The loop.
        model_class: The dynamics model.
        dataset: The dataset.
        seeds: The loop's seeds.
        steps: The number of updates of the dynamics model, or 0 for its default.

    Returns:
        The models of each seed.
    """
    dataset = model_class.prepare_dataset(dataset)
    model = model_class(dataset.task, steps or model_class.choose_step_count(dataset.total_count))
    trainable, data = fitting.ModelFitting(model), fitting.create_training_data(dataset.transitions)
    solved = stack_seeds([trainable.fit_closed_form(dataset, seed) for seed in seeds])
    states = loop.train(model.stage, trainable, functools.partial(loop.put_resident, data), solved)
    states = [select_rows(states, index) for index in range(len(seeds))]
    if dataset.structure.loops and type(model) is ResidualEnsemble:
        states = [
            state._replace(
                dynamics=model.compare_with_regression(state.dynamics, state.scope, dataset)
            )
            for state in states
        ]
        loop.arrays |= checkpoints.add_stage_prefix(model.stage, stack_seeds(states))
    return [FittedModels(dataset, trainable.get_ensemble(x), x.behavior.model) for x in states]


def stack_seeds(states: Sequence[Any]) -> checkpoints.Arrays:
    """Returns the checkpoint arrays of several seeds' states.

    Args:
        states: One state for each seed. Parts that are None are left to the loop to initialize.
    """
    return checkpoints.flatten_state(jax.tree.map(lambda *arrays: np.stack(arrays), *states))


class ModelBasedEstimator(OffPolicyEstimator):
    """Rolls a policy out in the first dynamics model that held-out data validates.

    Args:
        gamma: The discount of each step.
        model_classes: The dynamics models to try, in order.
        model_steps: The number of updates of each, or 0 for its default.

    Attributes:
        models: The fitted models.
        sampler: The rows and weights of the rollouts.
    """

    name = "model_based"

    def __init__(
        self,
        gamma: float,
        model_classes: Sequence[type[DynamicsModel]] = (ResidualEnsemble, DeepEnsemble),
        model_steps: int = 0,
    ) -> None:
        super().__init__(gamma)
        self._model_classes, self._model_steps = model_classes, model_steps

    @override
    def fit(self, dataset: AnalyzedDataset, key: jax.Array) -> Self:
        seed, estimators = int(jax.random.key_data(key)[-1]), []
        for model_class in list_applicable_models(self._model_classes, dataset):
            loop = create_local_loop(seed)
            (models,) = fit_models(loop, model_class, dataset, [seed], self._model_steps)
            estimators.append(copy.copy(self).load_models(models))
            if estimators[-1].validate().is_valid:
                return estimators[-1]
        return estimators[0]

    def load_models(self, models: FittedModels) -> Self:
        """Prepares the rollouts in models that are already fitted, and validates them.

        Args:
            models: The models, with only the members that may evaluate.

        Returns:
            This estimator.
        """
        self.models = models
        dataset, ensemble, behavior = models
        transitions, model = dataset.transitions, ensemble.model
        # One start in each stratum. Evenly spaced ones could all fall on one step of the episodes.
        offsets = np.arange(_START_COUNT) + np.random.default_rng(0).random(_START_COUNT)
        starts = (offsets * transitions.row_count / _START_COUNT).astype(np.int32)
        if model.includes_episode_starts:
            starts[::2] -= transitions.age[starts[::2]]
        self.sampler = sampler = ReturnSampler(
            transitions, starts, model.rollout_length, self.gamma
        )
        logged = sampler.logged_rewards, sampler.logged_survival
        self._logged_returns = sampler.sample_returns(*logged)
        self._logged_step_rewards = sampler.sample_step_rewards(*logged)
        is_checked = ensemble.scope.endogenous.min(axis=0) * (not model.predicts_uncertainty)
        # A measurement may stay at any set point, which a slow controller only passed through.
        tracking = [
            j for i, j in dataset.structure.loops if dataset.structure.tracked_set_points[i]
        ]
        tail_entries = np.setdiff1d(np.flatnonzero(is_checked), tracking).tolist()
        self._tail_boundaries = tails.find_tail_boundaries(transitions.state[:, tail_entries])
        entries = (*dataset.formulas.entries, *tail_entries)
        self._runner = RolloutRunner(dataset, ensemble, behavior, sampler.rows, entries)

        self._long_rollouts = LongRollouts(*models)

        baseline = self._apply_reward_formula(self._runner.run_behavior(noise_scale=1.0))
        differences = self._sample_differences(baseline).mean(axis=0, keepdims=True)
        error, _, high = decision.compute_interval(differences, dataset.thresholds.confidence)
        self._bias = max(abs(error) - (high - error), 0.0)  # The rest is in every interval already.
        self._baseline = self._measure_range(baseline)
        self._report = self._validate_baseline() or model.validate(ensemble, dataset)
        return self

    @override
    def validate(self) -> ValidationReport:
        name = self.models.ensemble.model.name
        return self._report._replace(reason=f"{name}: {self._report.reason}")

    @override
    def estimate(self, policy: Policy) -> ValueEstimate:
        dataset, sampler = self.models.dataset, self.sampler
        trajectory = self._apply_reward_formula(self._runner.run_policy(policy))
        rewards, survival, thresholds = trajectory.reward, trajectory.survival, dataset.thresholds
        formula_steps, states = np.split(trajectory.steps, [len(dataset.formulas.entries)], axis=-1)
        # Where the dataset only passed through, all members may be wrong alike about staying there.
        weights, concentration = sampler.weights[:1] * survival, thresholds.max_tail_concentration
        occupancy = tails.measure_tail_occupancy(
            self._tail_boundaries, states, weights, concentration
        )
        horizon = compute_horizon(dataset, self.gamma)
        bias = self._bias + occupancy * horizon * float(dataset.transitions.reward.std())
        differences, diagnostics = self._sample_differences(trajectory), self._diagnose(trajectory)
        step_difference = sampler.sample_step_rewards(rewards, survival) - self._logged_step_rewards
        if self._long_rollouts.is_applicable:
            fraction, late_difference, samples = self._long_rollouts.measure_policy(policy)
            step_difference = step_difference if samples is None else samples
            fraction = max(fraction, diagnostics.out_of_range_fraction)
            diagnostics = diagnostics._replace(out_of_range_fraction=fraction)
            if late_difference < 0 < (gain := float(differences[:, 0].mean())):
                bias += gain  # A gain that turns into a loss is none.
        return ValueEstimate(
            behavior=self._logged_returns,
            difference=differences,
            step_difference=step_difference,
            bias=bias,
            diagnostics=diagnostics,
            violation_rates=sampler.average_steps(
                dataset.formulas.compute_violations(formula_steps), survival
            ),
            behavior_violation_rate=sampler.average_steps(
                dataset.formulas.logged_violations[sampler.rows][None], sampler.logged_survival
            ).item(),
            details=sampler.compute_start_differences(rewards, survival),
        )

    @functools.cached_property
    def forecast_errors(self) -> forecasts.ForecastErrors:
        """The ensemble's held-out forecast errors."""
        dataset, ensemble, _ = self.models
        return forecasts.measure_errors(ensemble, dataset.transitions, held_out=True)

    @functools.cached_property
    def noiseless_gain(self) -> float:
        """What the behavior policy would gain by only omitting its noise."""
        trajectory = self._apply_reward_formula(self._runner.run_behavior(noise_scale=0.0))
        return float(self._sample_differences(trajectory)[:, 0].mean())

    def _validate_baseline(self) -> ValidationReport | None:
        """Returns why the rollouts of the behavior model do not reproduce the dataset, if so."""
        dataset, fraction = self.models.dataset, self._baseline.out_of_range_fraction
        if not fraction <= dataset.thresholds.max_out_of_range_fraction:
            reason = (
                f"the behavior policy leaves the logged range in {fraction:.0%} of its rollouts"
            )
            return ValidationReport(False, reason)
        scale = decision.compute_value_scale(
            float(self._logged_returns[0, 0]),
            compute_horizon(dataset, self.gamma),
            float(dataset.transitions.reward.std()),
        )
        if not self._bias < dataset.thresholds.max_behavior_value_error * scale:
            reason = f"it misses the behavior policy's value by {self._bias / scale:.0%}"
            return ValidationReport(False, reason)
        return None

    def _diagnose(self, trajectory: rollouts.Trajectory) -> Diagnostics:
        dataset, diagnostics = self.models.dataset, self._measure_range(trajectory)
        squared_deviations, probabilities = trajectory.extras
        variances = [self._average(trajectory, x) for x in np.moveaxis(squared_deviations, -1, 0)]
        is_unlogged = probabilities < dataset.thresholds.min_action_probability
        ratio = 1.0
        if self.models.ensemble.model.predicts_uncertainty:
            ratio = diagnostics.uncertainty_ratio / self._baseline.uncertainty_ratio
        return diagnostics._replace(
            # If the behavior model diverges too, the cause may be the ensemble and not the policy.
            divergence_fraction=diagnostics.divergence_fraction
            * (not self._baseline.divergence_fraction),
            unlogged_action_fraction=self._average(trajectory, is_unlogged),
            uncertainty_ratio=ratio,
            action_deviation=np.sqrt(variances),
            action_std=dataset.excitation.action_std,
            excitation=dataset.excitation.residual_std,
        )

    def _measure_range(self, trajectory: rollouts.Trajectory) -> Diagnostics:
        """Returns the diagnostics of the states alone, with the uncertainty not yet as a ratio."""
        distance, limit = trajectory.distance, self.models.dataset.thresholds.out_of_range_distance
        return Diagnostics(
            out_of_range_fraction=self._average(trajectory, distance > limit),
            divergence_fraction=self._average(trajectory, distance >= rollouts.MAX_DISTANCE),
            uncertainty_ratio=self._average(trajectory, trajectory.uncertainty),
        )

    def _apply_reward_formula(self, trajectory: rollouts.Trajectory) -> rollouts.Trajectory:
        formulas = self.models.dataset.formulas
        steps = trajectory.steps[..., : len(formulas.entries)]
        return trajectory._replace(reward=formulas.compute_rewards(steps, trajectory.reward))

    def _sample_differences(self, trajectory: rollouts.Trajectory) -> np.ndarray:
        returns = self.sampler.sample_returns(trajectory.reward, trajectory.survival)
        return returns - self._logged_returns

    def _average(self, trajectory: rollouts.Trajectory, values: np.ndarray) -> float:
        """Returns the median over the members of a quantity's mean over the running steps."""
        return float(np.median(self.sampler.average_steps(values, trajectory.survival)))
