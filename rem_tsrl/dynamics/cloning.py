"""The updates that train the network of a behavior model."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rem_tsrl import optimizers, specs
from rem_tsrl.agents.base import Metrics
from rem_tsrl.agents.train_state import TrainState
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.dynamics import behavior
from rem_tsrl.dynamics.transitions import Transitions, gather_inputs

_LEARNING_RATE, _WEIGHT_DECAY = 1e-2, 0.01
_GROUP_LASSO = 0.06  # As a fraction of a full step of Adam.
_STEPS_PER_MODEL_STEP = 4  # The behavior model is one small network, and must be precise.


@declare_keys(linear_part="clone", excitation="support", network="of_clone")
class CloningState(NamedTuple):
    """A behavior model while it trains.

    Attributes:
        linear_part: The model without its network.
        excitation: The excitation of the actions.
        network: The network's train state.
    """

    linear_part: behavior.BehaviorModel
    excitation: behavior.Excitation
    network: TrainState

    @property
    def model(self) -> behavior.BehaviorModel:
        """The whole behavior model."""
        return self.linear_part._replace(params=self.network.params)


@dataclasses.dataclass(frozen=True)
class BehaviorCloning:
    """Trains a small behavior network with Adam and a group lasso on its inputs.

    Attributes:
        task: The task.
        model_steps: The number of updates of the dynamics model, which sets that of this one.
    """

    task: specs.Task
    model_steps: int

    hidden: ClassVar[tuple[int, ...]] = (64, 64)
    quantile_count: ClassVar[int] = 0
    batch_size: ClassVar[int] = 256

    @property
    def steps(self) -> int:
        """The number of updates."""
        return _STEPS_PER_MODEL_STEP * self.model_steps

    def init(self, key: jax.Array) -> CloningState:
        """Returns the initial state. Its linear part is zero.

        Args:
            key: A PRNG key.
        """
        model, excitation = behavior.init_behavior_model(
            self.task, key, self.hidden, self.quantile_count
        )
        network = TrainState.create(model.params, self._create_optimizer(0))
        return CloningState(model._replace(params=None), excitation, network)

    def update(
        self, state: CloningState, transitions: Transitions, key: jax.Array, step: jax.Array
    ) -> tuple[CloningState, Metrics]:
        """Returns the state after one update, and the loss.

        Args:
            state: The current state.
            transitions: The whole dataset.
            key: A PRNG key.
            step: The scalar number of earlier updates.
        """
        rows = jax.random.randint(key, (self.batch_size,), 0, transitions.row_count)
        inputs, actions = gather_inputs(self.task, transitions, rows), transitions.action[rows]

        def compute_loss(params: Any) -> tuple[jax.Array, Metrics]:
            model = state.linear_part._replace(params=params)
            loss = behavior.compute_loss(self.task, model, inputs, actions)
            return loss, {"loss": loss}

        optimizer = self._create_optimizer(step)
        network, metrics = state.network.minimize(compute_loss, optimizer, step=step)
        network = network._replace(params=self._regularize(network.params, step))
        return state._replace(network=network), metrics

    def _create_optimizer(self, step: Any) -> optax.GradientTransformation:
        return create_small_optimizer(step // _STEPS_PER_MODEL_STEP, self.model_steps)

    def _regularize(self, params: Any, step: jax.Array) -> Any:
        return apply_group_lasso(params, step // _STEPS_PER_MODEL_STEP, self.model_steps, 0.5)


def create_small_optimizer(step: Any, step_count: int) -> optax.GradientTransformation:
    """Returns the AdamW of the small networks at one step of its cosine schedule.

    Args:
        step: The number of earlier updates.
        step_count: The length of the schedule.
    """
    learning_rate = _compute_learning_rate(step, step_count)
    return optimizers.create_optimizer("adam", learning_rate, weight_decay=_WEIGHT_DECAY)


def apply_group_lasso(params: Any, step: Any, step_count: int, weight: float) -> Any:
    """Takes the proximal step of a group lasso on each input's weights.

    In a closed loop the action is a proxy for the state. A network that used it as one would be
    wrong as soon as a policy acted otherwise, and the lasso removes such unnecessary inputs.

    Args:
        params: The parameters of an MLP, or of a stack of them.
        step: The number of earlier updates.
        step_count: The length of the learning-rate schedule.
        weight: A factor on the strength of the lasso.

    Returns:
        The parameters with the first layer shrunk.
    """
    layers = params["params"]
    kernel, learning_rate = layers["Dense_0"]["kernel"], _compute_learning_rate(step, step_count)
    norms = jnp.sqrt(jnp.square(kernel).mean(axis=-1, keepdims=True)) + 1e-12
    kernel *= jnp.maximum(1 - _GROUP_LASSO * (learning_rate * weight) / norms, 0)
    return {"params": layers | {"Dense_0": layers["Dense_0"] | {"kernel": kernel}}}


def _compute_learning_rate(step: Any, step_count: int) -> Any:
    return optax.cosine_decay_schedule(_LEARNING_RATE, step_count, 0.01)(step)
