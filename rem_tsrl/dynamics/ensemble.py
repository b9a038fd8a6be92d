"""A fitted ensemble of any dynamics model, and its residuals on logged transitions."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.dynamics import ridge
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.transitions import Transitions

if TYPE_CHECKING:
    from rem_tsrl.dynamics.model import DynamicsModel

NEVER_TERMINATES = -30.0  # A termination logit.
_FOLD_COUNT = 8
_RESIDUAL_BATCH_SIZE = 1024


class Prediction(NamedTuple):
    """One member's prediction of one step.

    Attributes:
        next_state: The normalized next state before any saturation, (state_size,).
        error_scale: The predicted size of its error, (state_size,) or a scalar. Rollouts rescale
            the logged residuals by it.
        termination_logit: The logit of the probability that the episode terminates.
        uncertainty: The predicted error scale as one number. See `predicts_uncertainty`.
    """

    next_state: Any
    error_scale: Any = 1.0
    termination_logit: Any = NEVER_TERMINATES
    uncertainty: Any = 0.0


class Residual(NamedTuple):
    """One member's errors at one logged transition.

    Attributes:
        state: The logged next state minus the prediction, (state_size,).
        error_scale: The size that the member predicted for that error.
        reward: The logged reward minus the prediction.
    """

    state: Any
    error_scale: Any
    reward: Any


@declare_keys(
    block_weights="members.shares",
    endogenous="members.moved",
    state_range="sizes.extent",
    limits="sizes.limits",
)
class Scope(NamedTuple):
    """Which rows each member is fitted to, which entries it predicts, and within what bounds.

    Attributes:
        block_weights: The bootstrap weight of each block of rows, (members, blocks). It is 0 for
            the blocks that a member holds out.
        endogenous: 1 for the entries that a member predicts, (members, state_size). Rollouts take
            the others from the dataset.
        state_range: The minimum and maximum of each entry in the dataset, (2, state_size).
        limits: The saturation limits of each entry, (2, state_size).
    """

    block_weights: Any
    endogenous: Any
    state_range: Any
    limits: Any


@declare_keys(model="model", members="members", scope="scope")
class Ensemble(NamedTuple):
    """A fitted model as a pytree.

    Attributes:
        model: The model, which is static.
        members: What `model.get_members` returns. Every array has the members on its first axis.
        scope: The members' scope.
    """

    model: "DynamicsModel"
    members: Any
    scope: Scope

    @property
    def member_count(self) -> int:
        """The number of members."""
        return len(self.scope.endogenous)

    def select_members(self, members: slice) -> "Ensemble":
        """Returns a smaller ensemble.

        Args:
            members: The members to keep.
        """
        scope = self.scope._replace(
            block_weights=self.scope.block_weights[members],
            endogenous=self.scope.endogenous[members],
        )
        return Ensemble(self.model, sequences.select_rows(self.members, members), scope)

    def compute_residuals(self, transitions: Transitions, rows: jax.Array) -> Residual:
        """Returns every member's residuals, with (members, len(rows)) in front.

        Args:
            transitions: The dataset.
            rows: Row indices, (rows,).
        """
        model = self.model

        def compute_residual(member: Any, index: jax.Array) -> Residual:
            history = sequences.gather_histories(transitions, index, model.task.history)
            row = sequences.select_rows(transitions, index)
            prediction = model.predict(member, history, row.action)
            error, next_state = compare_prediction(prediction, row, self.scope.limits)
            reward = model.predict_reward(member, history, row.action, next_state)
            return Residual(error, prediction.error_scale, row.reward - reward)

        return jax.vmap(
            lambda member: jax.lax.map(
                lambda index: compute_residual(member, index), rows, batch_size=_RESIDUAL_BATCH_SIZE
            )
        )(self.members)


def compare_prediction(prediction: Prediction, row: Transitions, limits: Any) -> tuple[Any, Any]:
    """Compares one prediction with one logged transition.

    Args:
        prediction: The prediction.
        row: The transition.
        limits: `Scope.limits`.

    Returns:
        The censored error of the next state, and the next state. Where that was not recorded,
        the error is zero and the prediction takes its place.
    """
    error = ridge.compute_censored_error(prediction.next_state, row.next_state, limits)
    predicted = jax.lax.stop_gradient(prediction.next_state)
    return error * row.has_successor, jnp.where(row.has_successor, row.next_state, predicted)


def draw_block_weights(rng: np.random.Generator, member_index: int) -> np.ndarray:
    """Returns Bayesian bootstrap weights, (blocks,), which hold out every eighth block.

    Args:
        rng: The random number generator.
        member_index: The member, which determines the held-out blocks.
    """
    is_used = np.arange(sequences.BLOCK_COUNT) % _FOLD_COUNT != member_index % _FOLD_COUNT
    return rng.exponential(size=sequences.BLOCK_COUNT) * is_used


def create_scope(transitions: Transitions, block_weights: Any, endogenous: Any) -> Scope:
    """Returns a float32 scope with the bounds of a dataset.

    Args:
        transitions: The dataset.
        block_weights: Each member's `draw_block_weights`, (members, blocks).
        endogenous: Each member's mask of the entries that it predicts, (members, state_size).
    """
    states = np.vstack([transitions.state, transitions.next_state])
    state_range = np.stack([states.min(axis=0), states.max(axis=0)])
    scope = Scope(
        np.array(block_weights), np.array(endogenous), state_range, find_limits(transitions)
    )
    return ridge.cast_float32(scope)


def find_limits(transitions: Transitions) -> np.ndarray:
    """Returns the saturation limits of each state entry, or ±inf, (2, state_size).

    Args:
        transitions: The dataset.
    """
    final_states = transitions.next_state[~transitions.continues]
    return ridge.find_limits(np.vstack([transitions.state, final_states]))
