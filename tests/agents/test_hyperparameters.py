"""Numeric settings are arguments of the compiled programs."""

import dataclasses
import logging

import jax
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import losses
from rem_tsrl.agents.q_learning import DQN
from rem_tsrl.agents.tsrl import TSRL
from rem_tsrl.settings import setting
from rem_tsrl.storage.workdir import Workdir
from tests import helpers

NEW_VALUES = {"learning_rate": 0.02, "beta": 0.3, "gamma": 0.5, "steps": 7, "schedule_steps": 9}
TASK = helpers.create_vector_task(1, 2, discrete=True)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("rem", {"conservatism": 2, "target_period": 2, "huber_delta": 3}),
        ("tsrl", {"alpha": 0, "tau": 0.5, "lambda_t_sym": 3, "tdm_steps": 4, "favour_best": 1}),
    ],
)
def test_a_run_with_new_hyperparameters_and_data_compiles_nothing(tmp_path, caplog, algo, settings):
    def count_compilations(name, data, **settings):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):  # It sees all threads.
            helpers.train(algo, tmp_path / name, data, **settings)
        return caplog.text.count("XLA compilation")

    data = helpers.create_arrays_for(algo)  # No other test has a batch size of 5.
    assert count_compilations("first", data, batch_size=5, beta=1) > 0
    if algo == "rem":  # TSRL's policy phase begins with a pass over exactly all transitions.
        data = {name: values[:-25] for name, values in data.items()}
    data["rewards"] = data["rewards"] ** 2
    assert count_compilations("second", data, batch_size=5, **NEW_VALUES, **settings) == 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class BranchingDQN(DQN):
    def loss(self, key):
        return lambda *transition: losses.huber(1.0 if self.gamma > 0.5 else 0.5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnhashableDQN(DQN):
    def __post_init__(self):
        super().__post_init__()
        object.__setattr__(self, "errors", np.full(2, 1.0 if self.gamma > 0.5 else 0.5))

    def loss(self, key):
        return lambda *transition: losses.huber(self.errors).mean()


@pytest.mark.parametrize("agent_class", [BranchingDQN, UnhashableDQN])
def test_a_subclass_that_needs_concrete_values_gets_those_of_each_run(tmp_path, agent_class):
    for gamma, expected_loss in [(0.9, 0.5), (0.1, 0.125)]:
        workdir = tmp_path / str(gamma)
        settings = helpers.get_tiny_settings("dqn", gamma=gamma)
        rem_tsrl.train(agent_class, helpers.create_arrays_for("dqn"), workdir, **settings)
        assert Workdir(workdir).read_metrics()[-1]["loss"] == expected_loss


def test_a_subclass_with_a_real_type_error_raises_it(tmp_path):
    class BrokenDQN(DQN):
        def loss(self, key):
            return len(self.n_step)

    settings = helpers.get_tiny_settings("dqn")
    with pytest.raises(TypeError, match="'int' has no len"):
        rem_tsrl.train(BrokenDQN, helpers.create_arrays_for("dqn"), tmp_path, **settings)


def test_a_setting_can_be_replaced_by_a_tracer():
    agent = DQN(task=TASK, steps=100, final_learning_rate=0.5)

    def compute_learning_rates(initial):
        replaced = dataclasses.replace(agent, learning_rate=initial)
        return replaced.compute_learning_rate(np.array([0, 50, 100, 200]))

    learning_rates = jax.vmap(compute_learning_rates)(np.array([1.0, 4.0]))
    np.testing.assert_allclose(learning_rates, [[1, 0.75, 0.5, 0.5], [4, 3, 2, 2]], rtol=1e-6)


def test_a_redeclared_setting_is_still_disabled_at_zero():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class ImitatingDQN(DQN):
        imitation: float = setting(0.5, "A different default.")

    is_enabled = jax.jit(lambda agent: agent.is_enabled("imitation"))
    assert is_enabled(ImitatingDQN(task=TASK))
    assert not is_enabled(ImitatingDQN(task=TASK, imitation=0))


def test_algorithm_fields_start_with_the_papers_symbols():
    fields = TSRL.get_algorithm_fields()
    symbols = [field.metadata["symbol"] for field in fields.values()]
    assert symbols[:7] == ["γ", "K", "β", "α₀", "λ₁", "λ₂", ""]
    assert "tdm_t_sym" in fields
    assert "actor_hidden" not in fields
