"""What holds for every agent in the registry, and for a user's subclass."""

import dataclasses
import functools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rem_tsrl import agents, checkpoint_keys, losses, specs
from rem_tsrl.agents import presets
from rem_tsrl.agents.q_learning import DQN
from rem_tsrl.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftmaxDQN(DQN):
    temperature: float = setting(0.1, "The softmax temperature of the target.", low=1e-6)

    def loss(self, key):
        def compute_loss(q, action, reward, discount, q_next):
            value = jnp.sum(jax.nn.softmax(q_next[0] / self.temperature) * q_next[0])
            return losses.huber(q[0, action] - reward - discount * value, self.huber_delta)

        return compute_loss


REGISTRY = agents.AGENTS | {"user_subclass": SoftmaxDQN}
SETTINGS = {
    **dict.fromkeys(("hidden", "actor_hidden", "critic_hidden"), (8,)),
    **dict.fromkeys(("tdm_encoder_hidden", "tdm_dynamics_hidden"), (8,)),
    **dict.fromkeys(("batch_size", "tdm_batch_size"), 4),
    **dict.fromkeys(("ensemble_size", "actors"), 2),
    **{"favour_best": 1.0, "imitation": 0.1, "beta": 0.5, "learning_rate": 0.01},
}
VECTOR = specs.Part("", "vector", (3,))
DISCRETE_TASK = specs.Task((VECTOR,), specs.create_discrete_action(4))
MIXED_TASK = specs.Task(
    (VECTOR,), (specs.Part("valve", "continuous", (2,)), specs.Part("pump", "switch", (), (0, 1)))
)
# These are the keys of existing checkpoints. A change to them needs a migration.
STORED_KEYS = json.loads(pathlib.Path(__file__).with_name("checkpoint_keys.json").read_text())
# These agents store the same arrays as another.
KEY_ALIASES = {
    **dict.fromkeys(("user_subclass", "c51", "discrete_cql"), "dqn"),
    **dict.fromkeys(("cql", "edac"), "sac_n"),
}

pytestmark = pytest.mark.parametrize("algo", REGISTRY)


def create_agent(algo, **settings):
    agent_class = REGISTRY[algo]
    task = MIXED_TASK if "continuous" in agent_class.action_types else DISCRETE_TASK
    preset = presets.get_preset(agent_class, "default", task, 1000)
    return agents.create_agent(agent_class, task, preset | SETTINGS | settings)


def create_batch(task, row_count):
    rng = np.random.default_rng(0)
    observations, next_observations = np.float32(rng.normal(size=(2, row_count, 3)))
    rewards, qualities = np.float32(rng.random((2, row_count)))
    if task.discrete:
        actions = np.int32(rng.integers(4, size=row_count))
    else:
        choices = np.eye(2)[rng.integers(2, size=row_count)]
        actions = np.float32(np.hstack([rng.uniform(-1, 1, (row_count, 2)), choices]))
    ones = np.ones(row_count, np.float32)
    fields = observations, actions, rewards, ones, next_observations, ones, qualities, actions, ones
    return specs.Batch(*map(jnp.asarray, fields))


def run_phases(agent, key):
    """Returns the initial state, and the state and metrics after one update of each phase."""
    initial_state = state = agent.init(key)
    metrics = {}
    for phase in agent.phases():
        batch = create_batch(agent.task, phase.batch_size)
        state = phase.begin(state, batch) if phase.begin else state
        state, metrics[phase.name] = phase.update(state, batch, key, jnp.int32(1))
    return initial_state, state, metrics


run_compiled = jax.jit(run_phases)


@functools.cache
def train_once(algo):
    return run_compiled(create_agent(algo), jax.random.key(0))


def halve_hyperparameters(agent):
    return jax.tree.map(lambda value: type(value)(value / 2), agent)


def is_equal(left, right):
    return jax.tree.all(jax.tree.map(np.array_equal, left, right))


def test_update_is_finite_and_preserves_shapes_and_dtypes(algo):
    initial_state, state, metrics = train_once(algo)
    before, after = jax.tree.map(lambda x: f"{x.dtype}{x.shape}", (initial_state, state))
    assert before == after
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, metrics)))
    assert {leaf.shape for leaf in jax.tree.leaves(metrics)} == {()}
    for name, network in state._asdict().items():
        if isinstance(network, agents.TrainState):
            assert not is_equal(network.params, getattr(initial_state, name).params), name


def test_the_key_determines_the_result(algo):
    assert is_equal(train_once(algo), run_compiled(create_agent(algo), jax.random.key(0)))
    assert not is_equal(train_once(algo), run_compiled(create_agent(algo), jax.random.key(1)))


def test_new_hyperparameters_change_the_result_and_compile_nothing(algo, caplog):
    _, state, _ = train_once(algo)
    agent, key = halve_hyperparameters(create_agent(algo)), jax.random.key(0)
    assert (agent.learning_rate, agent.batch_size) == (0.005, 4)
    with jax.log_compiles():
        _, new_state, _ = run_compiled(agent, key)
    assert "Compiling" not in caplog.text
    assert not is_equal(state, new_state)


def test_vmap_over_seeds_and_hyperparameters_equals_separate_runs(algo):
    variants = [create_agent(algo), halve_hyperparameters(create_agent(algo))]
    keys = jax.random.split(jax.random.key(0))
    stacked_agent = jax.tree.map(lambda *values: np.array(values), *variants)
    _, _, metrics = jax.jit(jax.vmap(run_phases))(stacked_agent, keys)
    expected = [run_compiled(*pair)[2] for pair in zip(variants, keys, strict=True)]
    jax.tree.map(
        lambda actual, *values: np.testing.assert_allclose(actual, values, rtol=1e-3, atol=1e-5),
        metrics,
        *expected,
    )


def test_actions_are_in_bounds_far_outside_the_data(algo):
    agent = create_agent(algo)
    observations = 100 * create_batch(agent.task, 64).observation
    actions = np.array(jax.jit(agent.act)(train_once(algo)[1], observations))
    if agent.task.discrete:
        assert actions.shape == (64,)
        assert set(actions) <= {0, 1, 2, 3}
    else:
        assert actions.shape == (64, 4)
        assert 0.5 < np.abs(actions[:, :2]).max() <= 1


def test_checkpoint_keys_are_those_of_existing_checkpoints(algo):
    for name in {"adam", "soap"} if "optimizer" in REGISTRY[algo].get_fields() else {"adam"}:
        agent = create_agent(algo, optimizer=name, mixture_components=1)
        state = jax.eval_shape(agent.init, jax.random.key(0))
        stored_keys = STORED_KEYS[f"{KEY_ALIASES.get(algo, algo)} {name}"]
        assert sorted(checkpoint_keys.list_keys(state)) == stored_keys


def test_declared_settings_exist_and_the_most_conservative_ones_disable_nothing(algo):
    agent_class = REGISTRY[algo]
    names = set(agent_class.get_algorithm_fields())
    assert "steps" not in names
    if agent_class.regularization:
        setting_name, weights, settings = agent_class.regularization
        names |= {setting_name, *settings}
        assert not {0, "none"} & {weights[-1], *settings.values()}
    assert names <= agent_class.get_fields().keys()
