"""The closed-form part of a residual ensemble: bootstrapped regressions and reward splines."""

from typing import Any, NamedTuple

import jax
import numpy as np

from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.dynamics import ensemble, reward_splines, ridge
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.analysis import AnalyzedDataset

_PENALTIES = (1e-6, 1e-5)  # The members alternate between them.
_MAX_PAST_STATE_PENALTY = 0.01
_PRIOR_STD = 0.3  # In standard deviations of a change, per standard deviation of an action.
_MAX_SPLINE_RESIDUAL = 0.05  # As a fraction of the reward's variance.
_MIN_RESIDUAL_STD = 1e-3  # In standard deviations of a change.
_FIRST_CAUTIOUS_MEMBER = 6  # From here on, members also predict the possibly endogenous entries.


@declare_keys(
    standardizer="inputs",
    residual_std="noise",
    terminal_fraction="ending",
)
class Scales(NamedTuple):
    """The scales that all members share.

    Attributes:
        standardizer: The standardizer of the model inputs and the action.
        residual_std: The standard deviation of the regressions' residuals, (state_size,).
        terminal_fraction: The fraction of the transitions that are terminal.
    """

    standardizer: ridge.Standardizer
    residual_std: Any
    terminal_fraction: Any


@declare_keys(coefficients="change", reward="reward", reward_residual_std="reward_noise")
class LinearMember(NamedTuple):
    """One member's regressions.

    Attributes:
        coefficients: The regression of the state's change, (inputs + action_size + 1, state_size).
        reward: Splines of the state, the action and the next state.
        reward_residual_std: The standard deviation of their residuals.
    """

    coefficients: Any
    reward: reward_splines.RewardSplines
    reward_residual_std: Any


def fit_members(
    dataset: AnalyzedDataset, member_count: int, seed: int
) -> tuple[ensemble.Scope, Scales, LinearMember]:
    """Fits every member's regressions in float64.

    Args:
        dataset: The dataset.
        member_count: The number of members.
        seed: The seed of the bootstrap weights and the priors.

    Returns:
        The members' scope, their scales, and their regressions stacked, all in float32.
    """
    transitions, task, rng = dataset.transitions, dataset.task, np.random.default_rng(seed)
    rows = sequences.space_rows_evenly(transitions.row_count, ridge.MAX_ROWS)
    sample, blocks = (
        sequences.select_rows(transitions, rows),
        sequences.get_block_indices(transitions, rows),
    )
    raw_inputs = np.hstack([sequences.gather_inputs(task, transitions, rows), sample.action])
    inputs = dataset.mask_set_points(dataset.standardizer(raw_inputs))
    change = sample.next_state - sample.state
    censored = ridge.find_censored(sample.next_state, ensemble.find_limits(transitions))
    is_observed, change_std = sample.has_successor[:, None] & ~censored, change.std(axis=0)

    def fit_changes(weights: Any, penalty: Any, prior: Any = 0.0) -> tuple[np.ndarray, np.ndarray]:
        weights = weights * sample.has_successor
        coefficients = ridge.fit_regression(inputs, change, weights, censored, penalty, prior)
        return coefficients, change - ridge.apply_regression(coefficients, inputs)

    _, residuals = fit_changes(1.0, _PENALTIES[1])
    # A rollout's past states are off by about this much, which delicate weights would amplify.
    unexplained = (is_observed * residuals**2).sum(axis=0) / ((change**2).sum(axis=0) + 1e-12)
    past_penalty = unexplained[dataset.endogenous].sum() / max(dataset.endogenous.sum(), 1)
    state_count = task.state_size * len(sequences.list_state_lags(task))
    past_penalties = np.zeros(inputs.shape[1])
    past_penalties[task.state_size : state_count] = min(past_penalty, _MAX_PAST_STATE_PENALTY)

    next_state = sample.next_state - residuals * ~sample.has_successor[:, None]
    steps = np.hstack([sample.state, sample.action, next_state])
    directions = _select_reward_directions(dataset, steps, sample.reward)
    _, errors = reward_splines.fit_splines(steps, sample.reward, np.ones(len(rows)), directions)
    splines_suffice = errors.var() < _MAX_SPLINE_RESIDUAL * sample.reward.var()

    is_action = np.isin(np.arange(inputs.shape[1] + 1), dataset.action_inputs)
    members, block_weights, endogenous, variances = [], [], [], []
    for index in range(member_count):
        block_weights.append(ensemble.draw_block_weights(rng, index))
        weights = block_weights[-1][blocks]
        prior = (
            rng.normal(size=(inputs.shape[1] + 1, task.state_size)) * _PRIOR_STD * change_std[None]
        )
        prior[~is_action] = 0
        coefficients, residuals = fit_changes(
            weights, _PENALTIES[index % 2] + past_penalties, prior
        )
        variances.append(np.mean(is_observed * residuals**2, axis=0))
        # Splines that leave much unexplained may use proxies, so half of the members omit them.
        member_directions = directions * (splines_suffice or index % 2)
        splines, errors = reward_splines.fit_splines(
            steps, sample.reward, weights, member_directions
        )
        members.append(LinearMember(coefficients, splines, errors.std()))
        is_cautious = index >= _FIRST_CAUTIOUS_MEMBER
        endogenous.append(
            dataset.structure.possibly_endogenous if is_cautious else dataset.endogenous
        )

    residual_std = np.sqrt(np.median(variances, axis=0)) + _MIN_RESIDUAL_STD * change_std + 1e-9
    scales = Scales(dataset.standardizer, residual_std, transitions.terminal.mean())
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *members)
    scope = ensemble.create_scope(transitions, block_weights, endogenous)
    return scope, ridge.cast_float32(scales), ridge.cast_float32(stacked)


def _select_reward_directions(
    dataset: AnalyzedDataset, steps: np.ndarray, rewards: np.ndarray
) -> np.ndarray:
    """Selects the spline terms among the plant's inputs and differences of its numeric ones."""
    task, columns = dataset.task, list(dataset.task.state_columns)
    is_numeric = np.equal(task.observation_levels, 0)[columns]
    scales = is_numeric * dataset.normalizer.observation_scale[0][columns]
    units, ones = 1 / np.where(scales > 0, scales, 1), np.ones(task.action_size)
    numeric = np.flatnonzero(dataset.reward_inputs * scales)
    mask = np.concatenate([dataset.reward_inputs, ones, dataset.reward_inputs])
    offset = task.state_size + task.action_size
    groups = [numeric, numeric + offset]
    groups += [np.array([entry, offset + measured]) for entry, measured in dataset.structure.loops]
    all_units = np.concatenate([units, ones, units])
    return reward_splines.select_directions(steps * mask[None], rewards, groups, all_units)
