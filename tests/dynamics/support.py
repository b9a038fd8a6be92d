"""Datasets, small models and the manual's plug-ins, for the tests of models and estimators."""

import dataclasses
import functools
import pathlib
import re
import sys
import types

import jax
import numpy as np

import rem_tsrl
from rem_tsrl import dynamics, ope, specs
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.data.statistics import compute_statistics
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import analysis, deep_ensemble
from rem_tsrl.storage.options import RunOptions

MANUAL = pathlib.Path(__file__).parents[2] / "docs/extending.md"


@functools.cache
def import_from_manual(name):
    """Creates the module whose source is the manual's code block that begins with `# name.py`."""
    (source,) = re.findall(rf"```python\n# {name}\.py\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    module = sys.modules[name] = types.ModuleType(name)
    exec(source, vars(module))
    return module


LinearModel = import_from_manual("linear_model").LinearModel
BanditEstimator = import_from_manual("bandit_estimator").BanditEstimator


@dataclasses.dataclass(frozen=True)
class ShortRolloutEnsemble(dynamics.ResidualEnsemble):
    rollout_length = 10


@dataclasses.dataclass(frozen=True)
class NarrowCloning(deep_ensemble.QuantileCloning):
    hidden = (16,)
    batch_size = 128


@dataclasses.dataclass(frozen=True)
class NarrowDeepEnsemble(dynamics.DeepEnsemble):
    hidden = (16,)
    batch_size = 128
    min_transitions = 1000
    rollout_length = 20

    def create_cloning(self):
        return NarrowCloning(self.task, self.steps)


@dataclasses.dataclass(frozen=True)
class ReversedModel(LinearModel):
    """A really bad model, whose members all agree: it reverses the effect of the action."""

    name = "reversed"
    stage = "reversed_models"

    def predict(self, member, history, action):
        return super().predict(member, history, -action)


@dataclasses.dataclass(frozen=True)
class LinearAgent:
    """A policy in normalized units, whose state is its gain and its offset."""

    task: specs.Task

    def act(self, state, observations):
        return state[0] * observations[:, :1] + state[1]


def analyze_data(data, **options):
    dataset = rem_tsrl.load_dataset(data)
    statistics = compute_statistics(dataset, np.inf)
    normalizer, options = Normalizer.fit(statistics, "raw"), RunOptions(**options)
    return analysis.analyze_dataset(
        dataset, statistics, statistics.task, normalizer, options, drop_unused=True
    )


def fit_estimator(dataset, model_class=dynamics.ResidualEnsemble, gamma=0.9, steps=300):
    return ope.ModelBasedEstimator(gamma, [model_class], steps).fit(dataset, jax.random.key(2**31))


def create_policy(dataset, gain, offset, agent_class=LinearAgent):
    agent = agent_class(dataset.task.replace_history(1))
    return Policy(agent, np.float32([gain, offset]), dataset.normalizer)


def evaluate_policy(estimator, dataset, policy):
    return ope.create_verdict(ope.estimate_values(policy, [estimator], dataset), dataset.thresholds)


def simulate_lag(behavior_policy=lambda _, rng: rng.uniform(-1, 1), rows=3000, length=3000):
    """A level moves a tenth of the way to the action. The reward is the level plus 5."""
    rng, levels, actions = np.random.default_rng(0), [0.0], []
    for _ in range(rows):
        actions.append(behavior_policy(levels[-1], rng))
        levels.append(levels[-1] + 0.1 * (actions[-1] - levels[-1]) + rng.normal(0, 0.01))
    levels = np.array(levels[:-1])
    return {
        "observations": 50 + 100 * levels,
        "actions": actions,
        "rewards": 5 + levels,
        "terminals": np.zeros(rows),
        "timeouts": np.arange(rows) % length == length - 1,
    }


def simulate_chaos(rows=3000, length=100):
    """A deterministic map of 12 states that oscillates too quickly for small networks to learn."""
    rng, states = np.random.default_rng(0), [np.linspace(0.1, 0.9, 12)]
    actions = rng.uniform(-1, 1, (rows, 1))
    for action in actions[:-1]:
        states.append(np.sin(3 * (np.roll(states[-1], 1) + states[-1])) + 0.3 * action)
    return {
        "observations": np.array(states),
        "actions": actions,
        "rewards": np.sum(states, axis=1),
        "terminals": np.zeros(rows),
        "timeouts": np.arange(rows) % length == length - 1,
    }
