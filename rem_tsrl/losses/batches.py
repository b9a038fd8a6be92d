"""What the batch-level losses share."""

from typing import Protocol

import jax

Terms = dict[str, jax.Array]


class Transitions(Protocol):
    """The fields that the losses read from a batch, such as one from `Dataset.iterate_batches`."""

    @property
    def action(self) -> jax.Array:
        """The logged actions, shape (batch, ...)."""

    @property
    def reward(self) -> jax.Array:
        """The rewards, shape (batch,)."""

    @property
    def discount(self) -> jax.Array:
        """The discounts, shape (batch,). They include γ, and are 0 at a terminal step."""
