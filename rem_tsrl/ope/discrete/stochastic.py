"""Off-policy evaluation by whole episodes in stochastic networks, where states do not repeat."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, override

import jax
import numpy as np
import scipy.spatial

from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import ValidationReport, ridge
from rem_tsrl.dynamics.transitions import select_rows, space_rows_evenly
from rem_tsrl.ope.controllers import Controller
from rem_tsrl.ope.discrete import base, mixture_model
from rem_tsrl.ope.discrete.dataset import FOLD_COUNT
from rem_tsrl.ope.discrete.reward_model import RewardModel

_MIN_CONTINUING_ROWS, _MAX_COLUMNS, _MAX_ACTIONS, _MAX_HORIZON = 5000, 32, 32, 4000
_ROLLOUT_COUNT = 256
_MIN_SURVIVAL = 1e-3  # Rollouts stop once their mean probability of running is lower.
_SAMPLE_ROWS, _MAX_REFERENCE_ROWS = 2048, 25_000
_HISTORY_LENGTH = 4
_MAX_HISTORY_SHARE = 0.1  # Of the mean square of a column's change, that earlier steps explain.
_MIN_ACTION_PROBABILITY = 0.01
_SUPPORT_QUANTILE = 0.95  # Of the held-out states' distances to the data.


class _Episodes(NamedTuple):
    rewards: np.ndarray  # Times the probability of running, (members, steps, rollouts).
    survival: np.ndarray  # The mean probability of running, (steps,).
    unlogged_fraction: float  # Of the actions, which the behavior policy would hardly take.
    unsupported_fraction: float  # Of the states, which are far from the logged ones.

    def compute_returns(self, discount: float) -> np.ndarray:
        """Returns the return of each rollout, (members, rollouts)."""
        return discount ** np.arange(self.rewards.shape[1]) @ self.rewards


class StochasticModelEstimator(base.DiscreteEstimator):
    """Runs a policy from logged first states in four networks, each of which holds out a fold."""

    name = "stochastic_model"
    margin_scale = 0.5

    @functools.cached_property
    def _units(self) -> mixture_model.Units:
        return mixture_model.fit_units(self.dataset)

    @functools.cached_property
    def _examples(self) -> mixture_model.Examples:
        return mixture_model.create_examples(self.dataset, self._units)

    @functools.cached_property
    def _members(self) -> Any:
        step_count = int(np.clip(round(20 * self.dataset.row_count**0.5, -3), 1000, 8000))
        arguments = self.dataset, self._units, self._examples, step_count
        return jax.device_put(mixture_model.train_members(*arguments))

    @functools.cached_property
    def _reward_models(self) -> list[RewardModel]:
        continues = ~self._examples.terminal
        rows, folds = select_rows(self._examples, continues), self.dataset.fold[continues]
        next_inputs = mixture_model.encode_inputs(self._units, rows.next_state)
        arrays = rows.inputs, next_inputs, rows.action, rows.reward
        return [RewardModel(arrays, folds == fold, fold) for fold in range(FOLD_COUNT)]

    @functools.cached_property
    def _behavior_episodes(self) -> _Episodes:
        rng = np.random.default_rng(1)

        def sample_actions(_: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
            thresholds = rng.random((1, _ROLLOUT_COUNT, 1))
            return np.sum(probabilities.cumsum(axis=-1)[..., :-1] < thresholds, axis=-1)

        return self._run_episodes(sample_actions)

    @override
    def _explain_inapplicable(self) -> str:
        dataset, task = self.dataset, self.dataset.task
        if task.images or task.state_size > _MAX_COLUMNS or max(task.observation_levels) > 2:
            return f"it needs at most {_MAX_COLUMNS} numeric or binary columns"
        if task.action_size > _MAX_ACTIONS or dataset.action_masks is not None:
            return f"it needs at most {_MAX_ACTIONS} actions, and no action masks"
        if dataset.violations is not None:
            return "it cannot check a constraint"
        if dataset.continues.sum() < _MIN_CONTINUING_ROWS:
            return f"fewer than {_MIN_CONTINUING_ROWS} transitions continue an episode"
        if dataset.windows.horizon > _MAX_HORIZON:
            return f"episodes may last more than {_MAX_HORIZON} steps"
        return super()._explain_inapplicable()

    @override
    def _check_dataset(self) -> ValidationReport:
        share = self._measure_history_share()
        reason = f"earlier steps explain another {max(share, 0):.0%} of a held-out step"
        if not share <= _MAX_HISTORY_SHARE:
            return ValidationReport(False, f"{reason}, and the limit is {_MAX_HISTORY_SHARE:.0%}")
        samples = self._sample_mean(self._behavior_episodes.compute_returns(self.gamma))
        objection = self._check_behavior_value(base.ReturnSamples(samples, 0.0))
        reason = f"it reproduces the behavior policy's value, and {reason}"
        return ValidationReport(not objection, objection or reason)

    @override
    def _evaluate_policy(self, policy: Policy | Controller) -> base.Evaluation:
        memory, last_actions = policy.start(FOLD_COUNT * _ROLLOUT_COUNT), None

        def choose_actions(states: np.ndarray, _: np.ndarray) -> np.ndarray:
            nonlocal memory, last_actions
            observations = states.reshape(-1, states.shape[-1])
            if isinstance(policy, Controller):
                last_actions, memory = policy.step(observations, memory, last_actions)
            else:
                last_actions, memory = policy.step_unchecked(observations, memory)
            return last_actions.reshape(states.shape[:-1])

        episodes, baseline = self._run_episodes(choose_actions), self._behavior_episodes
        rewards = self.dataset.transitions.reward
        # All members may be wrong alike by a typical reward in each step away from the data.
        typical_reward = max(np.median(np.abs(rewards - np.median(rewards))), abs(rewards.mean()))
        step_error = typical_reward * max(
            episodes.unsupported_fraction - baseline.unsupported_fraction, 0
        )

        def sample_return(_: np.ndarray, discount: float) -> base.ReturnSamples:
            step_count = discount ** np.arange(len(episodes.survival)) @ episodes.survival
            baseline_returns = baseline.compute_returns(discount)
            behavior = base.ReturnSamples(self._sample_mean(baseline_returns), 0.0)
            bias = self._measure_behavior_error(behavior, discount) + step_error * step_count
            # Errors that both policies share cancel in the paired difference.
            gains = self._sample_mean(episodes.compute_returns(discount) - baseline_returns)
            return base.ReturnSamples(self._sample_behavior_return(discount)[0] + gains, bias)

        fraction, objection = episodes.unlogged_fraction, ""
        if fraction > self.dataset.thresholds.max_out_of_range_fraction:
            objection = f"the behavior policy would hardly take {fraction:.0%} of its actions"
        return base.Evaluation(sample_return, fraction, objection)

    def _measure_history_share(self) -> float:
        """Returns the largest part of a held-out change or reward that earlier steps explain."""
        dataset, examples, lags = self.dataset, self._examples, np.arange(1, _HISTORY_LENGTH + 1)
        rows = np.flatnonzero((dataset.fold == 0) & ~examples.terminal)
        rows = rows[space_rows_evenly(len(rows), 2 * _SAMPLE_ROWS)]
        batch, member = select_rows(examples, rows), select_rows(self._members, slice(1))
        uniforms = np.random.default_rng(0).random(
            (len(rows), 1 + batch.state.shape[1]), np.float32
        )
        arrays = batch.inputs[None], batch.state[None], batch.action[None], uniforms
        predicted = np.asarray(mixture_model.sample_steps(member, self._units, *arrays)[0][0])
        next_inputs = mixture_model.encode_inputs(self._units, batch.next_state)
        rewards = self._reward_models[0].predict(batch.inputs, next_inputs, batch.action)
        errors = np.column_stack(
            [
                (batch.next_state - predicted) / self._units.change_std,
                (batch.reward - rewards) / (batch.reward.std() or np.inf),
            ]
        )
        past = np.where(lags <= dataset.age[rows, None], rows[:, None] - lags, rows[:, None])
        changes = examples.state[past] - batch.state[:, None]
        inputs = np.concatenate([changes, examples.action[past]], axis=-1).reshape(len(rows), -1)
        inputs = ridge.standardize_columns(inputs.astype(float))
        moments = inputs.T @ errors / len(rows)
        weights = ridge.solve_ridge(inputs.T @ inputs / len(rows), moments, 1e-2)
        chance = inputs.shape[1] / len(rows) * errors.var(axis=0)
        return float(np.max(np.sum(weights * moments, axis=0) - chance))

    def _run_episodes(self, choose_actions: Callable[[np.ndarray, np.ndarray], Any]) -> _Episodes:
        """Takes a function of the states and of the behavior policy's probabilities in them."""
        dataset, units, rng = self.dataset, self._units, np.random.default_rng(0)
        windows = np.flatnonzero(dataset.windows.is_complete)
        windows = windows[np.arange(_ROLLOUT_COUNT) * len(windows) // _ROLLOUT_COUNT]
        states = np.tile(
            self._examples.state[dataset.windows.first_row[windows]], (FOLD_COUNT, 1, 1)
        )
        (low, high), action_count = units.bounds, dataset.task.action_size
        inputs, device_units = mixture_model.encode_inputs(units, states), jax.device_put(units)
        survival, steps = np.ones(states.shape[:2]), list[tuple[np.ndarray, ...]]()
        while len(steps) < dataset.windows.horizon and survival.mean() > _MIN_SURVIVAL:
            probabilities = np.asarray(
                mixture_model.predict_behavior(self._members, inputs, action_count)
            )
            actions = np.eye(action_count, dtype=np.float32)[choose_actions(states, probabilities)]
            uniforms = rng.random((_ROLLOUT_COUNT, 1 + len(low)), np.float32)
            states, final_rewards, termination = jax.device_get(
                mixture_model.sample_steps(
                    self._members, device_units, inputs, states, actions, uniforms
                )
            )
            states = states.clip(2 * low - high, 2 * high - low)
            next_inputs = mixture_model.encode_inputs(units, states)
            members = zip(self._reward_models, inputs, next_inputs, actions, strict=True)
            rewards = np.array([model.predict(*arrays) for model, *arrays in members])
            rewards += termination * (final_rewards - rewards)
            is_unlogged = np.vecdot(probabilities, actions) < _MIN_ACTION_PROBABILITY
            steps.append((rewards, survival, is_unlogged, inputs.astype(np.float16)))
            inputs, survival = next_inputs, survival * (1 - termination)
        rewards, survival, is_unlogged, inputs = (
            np.stack(x, axis=1) for x in zip(*steps, strict=True)
        )
        shares = survival.ravel() / survival.sum()
        visited = inputs.reshape(len(shares), -1)[rng.choice(len(shares), _SAMPLE_ROWS, p=shares)]
        distances, limit = self._measure_distances(visited), self._max_distance
        return _Episodes(
            rewards=rewards * survival,
            survival=survival.mean(axis=(0, 2)),
            unlogged_fraction=float(shares @ is_unlogged.ravel()),
            unsupported_fraction=float(np.mean(distances > limit)),
        )

    @functools.cached_property
    def _max_distance(self) -> float:
        held_out = self._examples.inputs[self.dataset.fold == 0]
        distances = self._measure_distances(
            held_out[space_rows_evenly(len(held_out), _SAMPLE_ROWS)]
        )
        return float(np.quantile(distances, _SUPPORT_QUANTILE))

    @functools.cached_property
    def _trees(self) -> list[scipy.spatial.KDTree]:
        folds, inputs = self.dataset.fold, self._examples.inputs
        groups = inputs[folds > 1], inputs[folds == 1]
        return [
            scipy.spatial.KDTree(rows[space_rows_evenly(len(rows), _MAX_REFERENCE_ROWS)])
            for rows in groups
        ]

    def _measure_distances(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the distance to the nearest logged state, over that state's to other episodes."""
        distances, indices = self._trees[0].query(inputs)
        return distances / (self._trees[1].query(self._trees[0].data[indices])[0] + 1e-2)

    def _sample_mean(self, returns: np.ndarray) -> np.ndarray:
        """Returns samples, (1, 1 + resamples), of the mean of (members, rollouts) returns."""
        means = returns.mean(axis=1)
        variance = (FOLD_COUNT - 1) * means.var()  # The jackknife, as each member omits one fold.
        variance += returns.mean(axis=0).var() / _ROLLOUT_COUNT
        samples = np.full(len(self.dataset.resample_weights), means.mean())
        return base.add_noise(samples, variance)[None]
