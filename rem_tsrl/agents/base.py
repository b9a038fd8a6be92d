"""The agent interface: frozen settings, and pure functions of one state pytree."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, override

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import networks, specs
from rem_tsrl.agents import schedules
from rem_tsrl.agents.hyperparameters import Hyperparameters
from rem_tsrl.agents.train_state import Metrics
from rem_tsrl.settings import setting

SKIPPED = np.finfo(np.float32).min  # A metric's value at a step that did not compute it.
WHOLE_DATASET = 0  # The batch size of a phase that gets all the data, and samples from it itself.
MAX_STEPS = 2**31 - 1
_MIN_EXTENSION_FRACTION = 0.02  # A schedule may end at 0, and an extended run must still learn.
MASKED_SCORE = -1e9  # Unlike -inf, it keeps sums and products finite.

State = Any  # Each agent has a NamedTuple of arrays.
Preset = dict[str, Any]


class Phase(NamedTuple):
    """One stage of training.

    Attributes:
        name: The phase's name in the metrics.
        steps: The number of updates.
        batch_size: The transitions sampled for each update, or `WHOLE_DATASET`.
        update: A function from (state, batch, key, step) to the new state and scalar metrics.
        begin: A function from (state, evenly spaced transitions) to the state for the first update.
        n_step: How many consecutive steps a sampled transition covers.
    """

    name: str
    steps: int
    batch_size: int
    update: Callable[[State, Any, jax.Array, jax.Array], tuple[State, Metrics]]
    begin: Callable[[State, specs.Batch], State] | None = None
    n_step: specs.NStep = specs.ONE_STEP


class Regularization(NamedTuple):
    """The setting that keeps an agent close to the behavior policy, for policy selection to tune.

    Attributes:
        setting: The name of the regularization weight.
        candidates: Its values, from the least to the most regularized. Each keeps value learning.
        cloning_settings: Further settings that accompany the last value.
    """

    setting: str
    candidates: tuple[float, ...]
    cloning_settings: Mapping[str, Any] = {}


class Trainable(Protocol):
    """What the training loop needs of an agent or a dynamics model. It must be hashable."""

    @property
    def task(self) -> specs.Task:
        """The observations and actions."""

    def init(self, key: jax.Array) -> State:
        """Returns the initial state.

        Args:
            key: A PRNG key.
        """

    def phases(self) -> list[Phase]:
        """Returns the phases of training, in order."""

    def __hash__(self) -> int: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agent(Hyperparameters, abc.ABC):
    """An offline RL algorithm. Its methods take batches in the normalized units of `specs.Batch`.

    Attributes:
        task: The observations and actions.
        action_types: The kinds of action that the algorithm supports.
        supports_images: Whether observations may contain images.
        regularization: The setting that policy selection tunes, if there is one.
    """

    task: specs.Task
    steps: int = setting(
        20_000, "Gradient updates of the policy phase.", low=1, high=MAX_STEPS, traced=True
    )
    schedule_steps: int = setting(
        0, "Length of the schedules. 0 means `steps` as first set.", high=MAX_STEPS, traced=True
    )
    batch_size: int = setting(256, "Transitions in each update, over all devices.", low=1)
    learning_rate: float = setting(1e-3, "The initial learning rate.")
    final_learning_rate: float = setting(
        0.02, "Fraction of `learning_rate` at which its cosine decay ends.", high=1
    )

    action_types: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    supports_images: ClassVar[bool] = True
    regularization: ClassVar[Regularization | None] = None

    @classmethod
    def get_preset(cls, preset: str, task: specs.Task, transition_count: int) -> Preset:
        """Returns the settings in which a preset differs from the fields' defaults.

        Args:
            preset: "default" or "paper".
            task: The observations and actions.
            transition_count: The dataset's size.
        """
        return {}

    @classmethod
    def get_algorithm_fields(cls) -> dict[str, dataclasses.Field[Any]]:
        """Returns the settings that have a paper's symbol, then those from the class's module."""
        fields = cls.get_fields()
        names = [name for name, field in fields.items() if field.metadata["symbol"]]
        for base in cls.__mro__:
            if base.__module__ == cls.__module__:
                names += inspect.get_annotations(base)
        return {name: fields[name] for name in names if name in fields}

    @abc.abstractmethod
    def init(self, key: jax.Array) -> State:
        """Returns the initial state.

        Args:
            key: A PRNG key.
        """

    @abc.abstractmethod
    def update(
        self, state: State, batch: specs.Batch, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        """Makes one gradient update.

        Args:
            state: The agent's state.
            batch: As many transitions as the last phase's `batch_size`.
            key: A PRNG key.
            step: The scalar number of earlier updates in this phase.

        Returns:
            The new state, and a dict of scalar metrics.
        """

    @abc.abstractmethod
    def act(self, state: State, observations: Any, key: jax.Array | None = None) -> jax.Array:
        """Selects an action for each observation.

        Args:
            state: The agent's state.
            observations: A batch of observations.
            key: A PRNG key to sample actions, or None for greedy actions.

        Returns:
            For a discrete task, indices of shape (batch,). Otherwise, continuous columns in
            [-1, 1] followed by each discrete column's logits, shape (batch, `task.action_size`).
        """

    def phases(self) -> list[Phase]:
        """Returns the phases of training, in order."""
        return [Phase("policy", self.steps, self.batch_size, self.update)]

    def encoder(self) -> nn.Module | None:
        """Returns a module from observations to feature vectors, or None for the built-in one."""
        return None

    def create_network(self, head: networks.MLP) -> networks.Network:
        """Returns a network that applies `head` to the encoded observations.

        Args:
            head: The dense layers.
        """
        return networks.Network(head, self.encoder())

    def compute_learning_rate(self, step: jax.Array, initial: float | None = None) -> Any:
        """Computes the cosine decay, which stays constant after `schedule_steps`.

        Args:
            step: The scalar number of earlier updates in this phase.
            initial: The learning rate at step 0, or None for `learning_rate`.

        Returns:
            The scalar learning rate. After the schedule it is at least 2% of the initial one.
        """
        step_count = jnp.where(self.schedule_steps > 0, self.schedule_steps, self.steps)
        fraction = jnp.where(
            step < step_count,
            schedules.compute_cosine_decay(step, step_count, self.final_learning_rate),
            jnp.maximum(self.final_learning_rate, _MIN_EXTENSION_FRACTION),
        )
        return (self.learning_rate if initial is None else initial) * fraction

    def create_example_observations(self) -> Any:
        """Returns a batch of one all-zero observation, with which to initialize networks."""
        task = self.task
        shapes = {
            part.name: (*part.frame_shape[:2], part.frame_shape[2] * task.history)
            for part in task.images
        }
        shapes |= {specs.VECTOR: (task.input_size,)} if task.input_size else {}
        examples = {name: jnp.zeros((1, *shape)) for name, shape in shapes.items()}
        return examples if len(examples) > 1 else examples.popitem()[1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageAgent(Agent):
    """An agent with settings for the built-in image encoder."""

    centre_pictures: bool = setting(
        False, "Subtract the dataset's mean from uint8 images, and rescale the remainder."
    )
    conv_width: float = setting(
        1.0, "Multiplies the channels of the convolutions.", low=1e-2, traced=False
    )

    @override
    def create_network(self, head: networks.MLP) -> networks.Network:
        return networks.Network(head, self.encoder(), self.conv_width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueAgent(Agent):
    """An agent that learns action values."""

    rewards: str = setting(
        "scale",
        "`scale` divides rewards by their typical magnitude, and `clip` limits them to ±1.",
        choices=("scale", "clip", "raw"),
    )
    gamma: float = setting(0.99, "The discount factor.", high=1, symbol="γ")
    layer_norm: bool = setting(True, "Normalize each dense layer of a value network.")

    def apply_discount(self, batch: specs.Batch) -> specs.Batch:
        """Returns the batch with `gamma` included in its discounts, as the losses expect.

        Args:
            batch: A batch from the replay buffer.
        """
        return batch._replace(discount=self.gamma * batch.discount)


def apply_periodically(
    period: Any, step: jax.Array, function: Callable[[Any], Any], value: Any
) -> Any:
    """Applies a function on the last step of each period.

    Args:
        period: The number of steps in a period, which may be traced.
        step: The scalar step, counted from 0.
        function: A function that preserves the structure and shapes of `value`.
        value: A pytree.

    Returns:
        `function(value)` on those steps, and `value` on the others.
    """
    if isinstance(period, int) and period == 1:
        return function(value)
    is_due = (step + 1) % period == 0
    if jax.default_backend() != "cpu":  # On a GPU, a branch synchronizes with the host.
        return select_tree(is_due, function(value), value)
    # A loop of zero or one iterations works in place, where `lax.cond` would copy `value`.
    return jax.lax.fori_loop(0, jnp.int32(is_due), lambda _, carry: function(carry), value)


def select_tree(condition: jax.Array, on_true: Any, on_false: Any) -> Any:
    """Returns one of two pytrees of equal structure, by `jnp.where` on each leaf.

    Args:
        condition: A scalar boolean.
        on_true: The result if `condition` holds.
        on_false: The result otherwise.
    """
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)


def mask_unlogged_actions(task: specs.Task, scores: jax.Array) -> jax.Array:
    """Rules out the discrete choices that never occur in the dataset.

    Args:
        task: The task, whose `never_taken` lists those choices.
        scores: Values or logits, shape (..., at least `task.action_size`).

    Returns:
        An array of the same shape, with a large negative score for each of those choices.
    """
    if not task.never_taken:
        return scores
    is_masked = np.isin(np.arange(scores.shape[-1]), task.never_taken)
    return jnp.where(is_masked.reshape((1,) * (scores.ndim - 1) + (-1,)), MASKED_SCORE, scores)


def compute_q_statistics(q: jax.Array) -> Metrics:
    """Returns the mean, minimum and maximum of `q`, and the members' mean standard deviation.

    Args:
        q: The values of the logged actions, shape (batch, members).
    """
    return {
        "q_mean": q.mean(),
        "q_min": q.min(),
        "q_max": q.max(),
        "q_spread": q.std(axis=1).mean(),
    }
