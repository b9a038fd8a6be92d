"""A policy by pessimistic dynamic programming in the count-based model of the training rows."""

import numpy as np

from rem_tsrl.ope.discrete import count_model
from rem_tsrl.ope.discrete.dataset import DiscreteDataset

_PESSIMISM = 0.5  # In standard errors of an action's advantage.
_HORIZON_RATIO = 2  # The planner's effective horizon, as a multiple of the episodes' limit.
_MAX_ITERATIONS, _PENALTY_PERIOD = 2000, 20


def plan_actions(dataset: DiscreteDataset) -> tuple[np.ndarray, np.ndarray]:
    """Returns the states of the training rows, and the best logged action in each.

    An action is chosen by a lower confidence bound on its value, so a rarely logged one must be
    clearly better than the usual one.

    Args:
        dataset: A dataset with held-out rows, which are not used.
    """
    model = count_model.CountModel(dataset, ~dataset.is_evaluated)
    horizon, signal = dataset.windows.horizon, dataset.transitions.reward
    discount = 1 - 1 / (_HORIZON_RATIO * horizon)
    rewards, is_logged = model.average_rows(signal[model.rows]), model.counts > 0
    has_action = is_logged.reshape(model.shape).any(axis=1)
    lowest = count_model.compute_value_bounds(dataset, signal, discount)[0][0]
    if not (dataset.transitions.terminal & dataset.is_markov).any():
        lowest = rewards[is_logged].min() / (1 - discount)
    values, states = np.full(model.shape[0], lowest), np.arange(model.shape[0])
    for iteration in range(min(4 * _HORIZON_RATIO * horizon, _MAX_ITERATIONS)):
        q_values = rewards + discount * (model.matrix @ values)
        if iteration % min(_PENALTY_PERIOD, horizon) == 0:
            residuals = model.compute_targets(signal, discount * values) - q_values[model.pairs]
            errors = np.sqrt(model.estimate_variances(residuals, is_logged) / model.counts.clip(1))
            # The second term gives ties to the action that was logged most often.
            errors += 1e-9 * signal.std() / model.counts.clip(1)
            penalties = np.where(is_logged, _PESSIMISM * errors, np.inf)
        q_values = q_values.reshape(model.shape)
        state_values = np.vecdot(model.frequencies, q_values)[:, None]
        q_values = state_values + model.reliability * (q_values - state_values)
        actions = (q_values - penalties.reshape(model.shape)).argmax(axis=1)
        values = np.where(has_action, q_values[states, actions], lowest)
    return states[has_action], actions[has_action]
