"""The parameters of one network, with its target parameters and optimizer state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.optimizers import soap

Metrics = dict[str, Any]
LossFunction = Callable[[Any], tuple[Any, Metrics]]

declare_keys(count="count", mu="mu", nu="nu")(optax.ScaleByAdamState)
declare_keys(update_count="count", moments="moments")(soap.SoapState)
declare_keys(mean="mean", square="square", covariances="covariances", bases="axes")(soap.Moments)


@declare_keys(params="params", target_params="target", optimizer_state="adam")
class TrainState(NamedTuple):
    """A pytree of arrays. The optimizer is an argument, so its hyperparameters may be traced.

    Attributes:
        params: The network's parameters.
        target_params: The target network's parameters, or None if there is no target network.
        optimizer_state: The state of an Optax transformation.
    """

    params: Any
    target_params: Any
    optimizer_state: Any

    @classmethod
    def create(
        cls, params: Any, optimizer: optax.GradientTransformation, *, with_target: bool = False
    ) -> "TrainState":
        """Creates the state before the first update.

        Args:
            params: The initial parameters.
            optimizer: The transformation whose state to initialize.
            with_target: Whether to keep target parameters, which start equal to `params`.

        Returns:
            The initial state.
        """
        return cls(params, params if with_target else None, optimizer.init(params))

    def apply_gradients(
        self, gradients: Any, optimizer: optax.GradientTransformation, **extra_args: Any
    ) -> "TrainState":
        """Takes one optimizer step.

        Args:
            gradients: A pytree with the structure of `params`.
            optimizer: A transformation with the same state structure as the one given to `create`.
            **extra_args: Keywords for `optimizer.update`, such as SOAP's `step`.

        Returns:
            The state with new `params` and `optimizer_state`.
        """
        updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
            gradients, self.optimizer_state, self.params, **extra_args
        )
        params = optax.apply_updates(self.params, updates)
        return self._replace(params=params, optimizer_state=optimizer_state)

    def minimize(
        self, loss_fn: LossFunction, optimizer: optax.GradientTransformation, **extra_args: Any
    ) -> tuple["TrainState", Metrics]:
        """Takes one optimizer step on the gradient of a loss.

        Args:
            loss_fn: A function from parameters to a scalar loss and a dict of metrics.
            optimizer: See `apply_gradients`.
            **extra_args: See `apply_gradients`.

        Returns:
            The new state, and the metrics from before the step.
        """
        gradients, metrics = jax.grad(loss_fn, has_aux=True)(self.params)
        return self.apply_gradients(gradients, optimizer, **extra_args), metrics

    def update_target(self, tau: Any) -> "TrainState":
        """Moves the target parameters toward `params` by Polyak averaging.

        Args:
            tau: The weight of `params` in the average, from 0 to 1.

        Returns:
            The state with new `target_params`.
        """
        # XLA would hoist Optax's `tau * params` out of a periodic update, and run it at every step.
        target_params = jax.tree.map(
            lambda online, target: target + tau * (online - target), self.params, self.target_params
        )
        return self._replace(target_params=target_params)
