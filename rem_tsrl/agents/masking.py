"""Restricts any agent's discrete choices to those that an action mask allows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.agents.base import MASKED_SCORE, Agent, State


def mask_disallowed_actions(task: specs.Task, scores: jax.Array, action_mask: Any) -> jax.Array:
    """Gives each disallowed action a large negative score, for a loss or a target.

    A row that allows no action of the dataset, such as a terminal observation, stays unchanged.

    Args:
        task: A task with one discrete action.
        scores: Values or logits, shape (batch, members, actions).
        action_mask: Whether each action is allowed, shape (batch, actions), or None for all.

    Returns:
        An array with the shape of `scores`.
    """
    if action_mask is None:
        return scores
    is_logged = ~np.isin(np.arange(task.action_size), task.never_taken)
    has_choice = (action_mask & is_logged[None]).any(axis=1, keepdims=True)
    return jnp.where((action_mask | ~has_choice)[:, None], scores, MASKED_SCORE)


def act_with_mask(
    agent: Agent,
    state: State,
    observations: Any,
    action_mask: jax.Array,
    key: jax.Array | None = None,
) -> jax.Array:
    """Calls `agent.act`, and replaces each disallowed choice.

    For one discrete action, the replacement is the allowed action with the highest
    `agent.score_actions`, or the first allowed action if the agent has no such method.

    Args:
        agent: An agent whose action has a discrete column.
        state: Its state.
        observations: A batch of observations.
        action_mask: Whether each label is allowed, shape (batch, labels of all discrete columns).
            Each column must have an allowed label in each row.
        key: A PRNG key to sample actions, or None for greedy actions.

    Returns:
        Indices of shape (batch,), or scores of shape (batch, `task.action_size`), as from `act`.
    """
    task, arguments = agent.task, (state, observations, *([] if key is None else [key]))
    actions = agent.act(*arguments)
    if not task.discrete:
        values, logits = jnp.split(actions, [task.continuous_size], axis=1)
        logits = jnp.where(action_mask, logits, -jnp.inf)
        return jnp.concatenate([values, logits], axis=1) if task.continuous_size else logits
    scores = agent.score_actions(*arguments) if hasattr(agent, "score_actions") else 0.0
    scores = jnp.where(jax.nn.one_hot(actions, task.action_size, dtype=bool), jnp.inf, scores)
    return jnp.where(action_mask, scores, -jnp.inf).argmax(axis=1)
