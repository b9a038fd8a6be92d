"""A stochastic network of one step: a mixture for the next state, and a termination.

Each component is a product of logistic distributions, which are discretized in integer columns.
So contacts, switches and counts are sampled, where a regression would average them.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from rem_tsrl.ope.discrete.dataset import FOLD_COUNT, DiscreteDataset

_COMPONENT_COUNT = 4
_WIDTH, _BEHAVIOR_WIDTH = 96, 64
_BATCH_SIZE = 192
_LEARNING_RATE, _MAX_GRAD_NORM = 6e-3, 3.0
_MIN_LOG_SCALE = -5.0  # Of a column's change, in its standard deviations.
_QUANTILE_COUNT = 64
_TERMINATION_WEIGHT = 10.0  # Terminations are rare, and decide the return.
# Rarer outcomes are not sampled. Most are the tails of the fit, and would add up over an episode.
_MIN_PROBABILITY = 0.01


class Units(NamedTuple):
    """The scales of a dataset's columns, each (columns,) unless stated.

    Attributes:
        quantiles: Distinct, increasing quantiles of each column, (columns, quantiles).
        mean: The mean.
        std: The standard deviation.
        change_std: That of the change in one step.
        is_integer: Whether every logged value is a whole number.
        bounds: The lowest and the highest logged value, (2, columns).
        final_reward: The mean and the standard deviation of a terminal step's reward, (2,).
    """

    quantiles: Any
    mean: Any
    std: Any
    change_std: Any
    is_integer: Any
    bounds: Any
    final_reward: Any


class Examples(NamedTuple):
    """Transitions with their network inputs. Each array has (rows,) in front.

    Attributes:
        inputs: The result of `encode_inputs`.
        state: The stored observation.
        action: The one-hot action.
        reward: The reward.
        next_state: The next stored observation.
        terminal: Whether the episode terminated.
    """

    inputs: Any
    state: Any
    action: Any
    reward: Any
    next_state: Any
    terminal: Any


class _Outputs(NamedTuple):
    logits: Any  # Of the components, (batch, components).
    locations: Any  # Of the next state, (batch, components, columns).
    scales: Any
    termination_logit: Any
    final_reward: Any  # Standardized.


class _Network(nn.Module):
    width: int
    output_size: int

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        for _ in range(2):
            inputs = nn.relu(nn.Dense(self.width)(inputs))
        return nn.Dense(self.output_size, kernel_init=nn.initializers.zeros)(inputs)


def _create_networks(column_count: int, action_count: int) -> tuple[_Network, _Network]:
    output_size = _COMPONENT_COUNT * (1 + 2 * column_count) + 2
    return _Network(_WIDTH, output_size), _Network(_BEHAVIOR_WIDTH, action_count)


def fit_units(dataset: DiscreteDataset) -> Units:
    """Returns the scales of a dataset of vectors.

    Args:
        dataset: The dataset.
    """
    steps, values = dataset.transitions, dataset.observations
    continues = ~steps.terminal
    changes = values[steps.next_state[continues]] - values[steps.state[continues]]
    std = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)
    quantiles = np.quantile(values, np.linspace(0, 1, _QUANTILE_COUNT), axis=0).T
    quantiles = quantiles + 1e-5 * np.outer(std, np.linspace(-1, 1, _QUANTILE_COUNT))
    final_rewards = steps.reward[steps.terminal] if steps.terminal.any() else np.zeros(1)
    units = Units(
        quantiles=quantiles,
        mean=values.mean(axis=0),
        std=std,
        change_std=np.maximum(np.sqrt(np.mean(changes**2, axis=0)), 1e-6 * std),
        is_integer=(values == values.round()).all(axis=0),
        bounds=np.stack([values.min(axis=0), values.max(axis=0)]),
        final_reward=np.array([final_rewards.mean(), final_rewards.std() + 1e-9]),
    )
    return jax.tree.map(lambda x: x if x.dtype == bool else x.astype(np.float32), units)


def encode_inputs(units: Units, states: np.ndarray) -> np.ndarray:
    """Returns each column standardized and as a rank, (..., 2 × columns).

    Ranks resolve the narrow regions in which a system dwells, such as rest on the ground.

    Args:
        units: The dataset's scales.
        states: Stored observations, (..., columns).
    """
    ranks = np.linspace(-2, 2, _QUANTILE_COUNT)
    ranked = [np.interp(states[..., i], knots, ranks) for i, knots in enumerate(units.quantiles)]
    standardized = (states - units.mean) / units.std
    return np.concatenate([standardized, np.stack(ranked, axis=-1)], axis=-1, dtype=np.float32)


def create_examples(dataset: DiscreteDataset, units: Units) -> Examples:
    """Returns all rows of a dataset.

    Args:
        dataset: The dataset.
        units: Its scales.
    """
    steps, values = dataset.transitions, dataset.observations
    actions = np.eye(dataset.task.action_size, dtype=np.float32)[steps.action]
    states, next_states = values[steps.state], values[steps.next_state]
    inputs = encode_inputs(units, states)
    return Examples(inputs, states, actions, steps.reward, next_states, steps.terminal)


def train_members(
    dataset: DiscreteDataset, units: Units, examples: Examples, step_count: int
) -> Any:
    """Returns the parameters of one member for each fold, which that member holds out.

    Args:
        dataset: The dataset.
        units: Its scales.
        examples: Its rows.
        step_count: The number of updates.
    """
    examples, rng, members = jax.device_put(examples), np.random.default_rng(0), []
    for fold in range(FOLD_COUNT):
        rows = np.flatnonzero(dataset.is_markov & (dataset.fold != fold))
        batches = rng.choice(rows, (step_count, _BATCH_SIZE)).astype(np.int32)
        members.append(_train_member(units, examples, batches, jax.random.key(fold)))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *members)


@jax.jit
def _train_member(units: Units, examples: Examples, batches: Any, key: jax.Array) -> Any:
    first = jax.tree.map(lambda array: array[:1], examples)
    dynamics, behavior = _create_networks(first.state.shape[1], first.action.shape[1])
    inputs = jnp.hstack([first.inputs, first.action])
    params = dynamics.init(key, inputs), behavior.init(key, first.inputs)
    schedule = optax.warmup_cosine_decay_schedule(
        0, _LEARNING_RATE, len(batches) // 20, len(batches)
    )
    optimizer = optax.chain(
        optax.clip_by_global_norm(_MAX_GRAD_NORM), optax.adam(schedule, b2=0.99)
    )

    def update_parameters(carry: Any, rows: jax.Array) -> Any:
        params, optimizer_state = carry
        batch = jax.tree.map(lambda array: array[rows], examples)
        gradients = jax.grad(_compute_loss)(params, units, batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), None

    return jax.lax.scan(update_parameters, (params, optimizer.init(params)), batches)[0][0]


def _predict_outputs(params: Any, units: Units, inputs: Any, states: Any, actions: Any) -> _Outputs:
    network, _ = _create_networks(states.shape[1], actions.shape[1])
    outputs: Any = network.apply(params[0], jnp.hstack([inputs, actions]))
    components = outputs[:, 2:].reshape(len(states), _COMPONENT_COUNT, -1)
    changes, log_scales = jnp.split(components[..., 1:], 2, axis=-1)
    unit = jnp.where(units.is_integer, units.change_std.clip(0.5), units.change_std)[None, None]
    offsets = jnp.linspace(-2, 0, _COMPONENT_COUNT)[None, :, None]  # These break the symmetry.
    scales = unit * jnp.exp(_MIN_LOG_SCALE + nn.softplus(log_scales + offsets - _MIN_LOG_SCALE))
    locations = states[:, None] + unit * changes
    return _Outputs(components[..., 0], locations, scales, outputs[:, 0] - 5, outputs[:, 1])


def _predict_behavior(params: Any, inputs: jax.Array, action_count: int) -> jax.Array:
    logits: Any = _create_networks(1, action_count)[1].apply(params[1], inputs)
    return nn.log_softmax(logits)


def _compute_loss(params: Any, units: Units, batch: Examples) -> jax.Array:
    outputs = _predict_outputs(params, units, batch.inputs, batch.state, batch.action)
    target = batch.next_state[:, None]
    errors, half_bin = (target - outputs.locations) / outputs.scales, 0.5 / outputs.scales
    log_density = -jnp.abs(errors) - 2 * nn.softplus(-jnp.abs(errors)) - jnp.log(outputs.scales)
    # The mass of a bin is σ(a) σ(-b) (1 - exp(b - a)). The bins at the bounds are open.
    is_lowest, is_highest = (target == bound[None, None] for bound in units.bounds)
    log_mass = (
        ~is_highest * nn.log_sigmoid(errors + half_bin)
        + ~is_lowest * nn.log_sigmoid(half_bin - errors)
        + ~(is_lowest | is_highest) * jnp.log(-jnp.expm1(-2 * half_bin) + 1e-12)
    )
    log_likelihoods = jnp.where(units.is_integer[None, None], log_mass, log_density).sum(axis=-1)
    log_likelihood = nn.logsumexp(nn.log_softmax(outputs.logits) + log_likelihoods, axis=1)
    mean, std = units.final_reward
    reward_error = jnp.where(batch.terminal, outputs.final_reward - (batch.reward - mean) / std, 0)
    termination_loss = optax.sigmoid_binary_cross_entropy(outputs.termination_logit, batch.terminal)
    behavior = _predict_behavior(params, batch.inputs, batch.action.shape[1])
    return jnp.mean(
        _TERMINATION_WEIGHT * (termination_loss + jnp.square(reward_error))
        - ~batch.terminal * log_likelihood
        - jnp.vecdot(behavior, batch.action)
    )


@functools.partial(jax.jit, static_argnums=2)
def predict_behavior(members: Any, inputs: Any, action_count: int) -> jax.Array:
    """Returns the behavior policy's probabilities, (members, batch, action_count).

    Args:
        members: The result of `train_members`.
        inputs: The result of `encode_inputs`, (members, batch, inputs).
        action_count: The number of actions.
    """
    return jnp.exp(jax.vmap(_predict_behavior, (0, 0, None))(members, inputs, action_count))


@jax.jit
def sample_steps(
    members: Any, units: Units, inputs: Any, states: Any, actions: Any, uniforms: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Samples one step in every member, with the same random numbers.

    Args:
        members: The result of `train_members`.
        units: The dataset's scales.
        inputs: The result of `encode_inputs`, (members, batch, inputs).
        states: The stored observations, (members, batch, columns).
        actions: One-hot actions, (members, batch, actions).
        uniforms: Random numbers between 0 and 1, (batch, 1 + columns).

    Returns:
        The next states if the episodes continue, (members, batch, columns), the rewards if they
        terminate, (members, batch), and the probabilities of termination, (members, batch).
    """

    def sample_member(params: Any, *arrays: jax.Array) -> Any:
        outputs = _predict_outputs(params, units, *arrays)
        weights = nn.softmax(outputs.logits)
        totals = jnp.cumsum(weights * (weights > _MIN_PROBABILITY), axis=1)
        index = jnp.sum(totals[:, :-1] < uniforms[:, :1] * totals[:, -1:], axis=1)
        quantiles = uniforms[:, 1:].clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        rows, noise = jnp.arange(len(index)), jax.scipy.special.logit(quantiles)
        values = outputs.locations[rows, index] + outputs.scales[rows, index] * noise
        rounded = values.round().clip(units.bounds[:1], units.bounds[1:])
        next_states = jnp.where(units.is_integer[None], rounded, values)
        mean, std = units.final_reward
        return next_states, mean + std * outputs.final_reward, nn.sigmoid(outputs.termination_logit)

    return jax.vmap(sample_member)(members, inputs, states, actions)
