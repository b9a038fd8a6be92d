import dataclasses
import types

import jax
import numpy as np
import pytest

from experiments import plants
from experiments.plants import loops
from rem_tsrl import dynamics, model_based
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import ensemble as ensembles
from rem_tsrl.model_based import controller_report, controller_terms, robustness
from tests.dynamics.support import analyze_data

GAINS = loops.Gains(proportional=-2.0, integral=-0.1, derivative=-1.0, feedforward=2.5)


@dataclasses.dataclass(frozen=True)
class DelayedLag(dynamics.ResidualEnsemble):
    """The first entry moves a fifth of the way to the action of two steps ago."""

    def predict(self, member, history, action):
        state = history.states[-1]
        return dynamics.Prediction(0.8 * state + 0.2 * member * history.actions[-2])


def create_ensemble(dataset):
    endogenous = np.eye(dataset.task.state_size, dtype=np.float32)[[0, 0]]
    scope = ensembles.Scope(None, endogenous, None, None)
    return dynamics.Ensemble(DelayedLag(dataset.task, 1), np.float32([1, 2]), scope)


def create_policy(agent, dataset):
    """Returns an untrained policy, with a behavior model that has no network."""
    shapes = jax.eval_shape(agent.init, jax.random.key(0))
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    behavior = dataset.linear_behavior._replace(params=state.behavior.params)
    fixed = agent.create_fixed_state(dataset, create_ensemble(dataset), behavior, 0)
    fields = {name: value for name, value in fixed._asdict().items() if value is not None}
    return Policy(agent, state._replace(**fields), dataset.normalizer.remove_limits())


def analyze_plant(plant):
    plant.dataset_episodes, plant.episode_length = 20, 200
    return analyze_data(plants.record_dataset(plant))


def compute_cost_ratio(plant, policy):
    rollouts = [plants.run_episodes(plant, 32, 1000, controller) for controller in (policy, None)]
    return rollouts[0].rewards.sum() / rollouts[1].rewards.sum()


@pytest.fixture(scope="module")
def dryer():
    plant = loops.Dryer(GAINS)
    return types.SimpleNamespace(plant=plant, dataset=analyze_plant(plant))


def test_a_retuned_controller_starts_as_the_installed_one(dryer):
    task = dryer.dataset.task
    ((name, _, settings),) = controller_terms.list_controller_candidates(dryer.dataset, task)
    policy = create_policy(model_based.LinearController(task=task, **settings), dryer.dataset)
    controller = controller_report.describe_controller(policy)
    gains = {(row["input"], row["term"]): row["old"] for row in controller["gains"]}
    expected = {("0", term): getattr(GAINS, term) for term in GAINS._fields[:3]}
    expected |= {("1", "feedforward"): 0, ("2", "feedforward"): GAINS.feedforward}
    assert (name, controller["form"]) == ("retuned", "incremental")
    assert gains == pytest.approx(expected, rel=0.02, abs=0.01)
    line = controller_report.format_controller(controller)[2]
    assert line == "  0 to action 0, integral: {0:.4g} -> {0:.4g}".format(gains["0", "integral"])
    assert compute_cost_ratio(dryer.plant, policy) == pytest.approx(1, abs=0.01)


def test_the_peak_sensitivity_is_that_of_the_transfer_function(dryer):
    responses = robustness.compute_frequency_responses(
        create_ensemble(dryer.dataset), dryer.dataset
    )
    first = np.eye(3, 1)
    gains = controller_terms.Gains(0.6 * first, 0.1 * first, 0.3 * first, np.zeros(1), None)
    z = np.exp(1j * np.linspace(1e-3, np.pi, 5000))
    loop = (0.6 + 0.1 / (1 - 1 / z) + 0.3 * (1 - 1 / z)) * 0.2 / z**2 / (z - 0.8)
    expected = [np.abs(1 / (1 + member * loop)).max() for member in (1, 2)]
    peaks = jax.jit(robustness.compute_peak_sensitivities)(responses, gains)
    np.testing.assert_allclose(peaks.max(axis=1), expected, rtol=0.01)


def test_cross_terms_are_a_candidate_of_their_own():
    dataset = analyze_plant(loops.CoupledZones())
    candidates = controller_terms.list_controller_candidates(dataset, dataset.task)
    assert [name for name, *_ in candidates] == ["retuned", "linear"]
    mask = controller_terms.select_terms(dataset, [0, 1], incremental=True, cross_terms=False)
    assert mask.proportional.tolist() == [[1, 0], [0, 1], [1, 0], [0, 1]]


def test_a_loop_without_excitation_gets_only_a_clone_that_starts_as_it_does():
    plant = loops.Dryer(GAINS, move_probability=0, unused_sensor_count=2)
    dataset = analyze_plant(plant)
    assert controller_terms.list_controller_candidates(dataset, dataset.task) == []
    policy = create_policy(model_based.ControllerClone(task=dataset.task), dataset)
    assert compute_cost_ratio(plant, policy) == pytest.approx(1, abs=0.03)
