"""The contract of every off-policy estimator, and how one of a user's own plugs in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors, ope
from rem_tsrl.ope import model_free
from tests import helpers
from tests.dynamics import support

pytestmark = pytest.mark.usefixtures("module_xla_optimizations")
# The others need episodes of several steps, so they have tests of their own.
ESTIMATORS = [
    ope.ModelBasedEstimator,
    *(cls for name, cls in model_free.ESTIMATORS.items() if name != "stochastic_model"),
    support.BanditEstimator,
]


def create_bandit():
    """Action 1 pays 1 in positive states and action 0 in the others, so random play earns 0.5."""
    rng = np.random.default_rng(0)
    states, actions = rng.choice([-1.0, 1.0], 2000), rng.integers(2, size=2000)
    rewards = (actions == (states > 0)) + rng.normal(0, 0.1, 2000)
    return {
        "observations": states,
        "actions": actions,
        "rewards": rewards,
        "terminals": np.ones(2000),
    }


class ThresholdAgent(support.LinearAgent):
    def act(self, state, observations):
        return jnp.int32(super().act(state, observations)[:, 0] > 0)


@functools.cache
def analyze_bandit():
    return support.analyze_data(create_bandit())


@pytest.fixture(scope="module", params=ESTIMATORS, ids=lambda estimator: estimator.name)
def estimator(request):
    return request.param(0.99).fit(analyze_bandit(), jax.random.key(0))


@pytest.mark.parametrize(("gain", "offset", "value"), [(1, 0, 1.0), (0, 1, 0.5), (-1, 0, 0.0)])
def test_the_interval_holds_the_true_value(estimator, gain, offset, value):
    dataset = analyze_bandit()
    assert estimator.validate().is_valid, estimator.validate().reason
    policy = support.create_policy(dataset, gain, offset, ThresholdAgent)
    verdict = support.evaluate_policy(estimator, dataset, policy)
    assert verdict.policy.low < value < verdict.policy.high < verdict.policy.low + 0.4
    assert (verdict.outcome == "better", verdict.outcome == "worse") == (value > 0.5, value < 0.5)
    assert verdict.estimate.estimator == estimator.name
    repeated = estimator.estimate(policy)
    np.testing.assert_array_equal(repeated.difference, verdict.estimate.difference)
    assert repeated.behavior.shape == (1, repeated.difference.shape[1])


@pytest.mark.parametrize("estimator_class", ESTIMATORS, ids=lambda estimator: estimator.name)
def test_an_estimator_says_why_it_does_not_apply(estimator_class):
    dataset = support.analyze_data(support.simulate_chaos(rows=1000))
    report = estimator_class(0.9).fit(dataset, jax.random.key(0)).validate()
    assert not report.is_valid
    assert len(report.reason.split()) > 3


@pytest.mark.long
def test_evaluate_takes_an_estimator_by_import_path_or_from_the_registry(tmp_path, monkeypatch):
    helpers.train("dqn", tmp_path, create_bandit(), steps=300, learning_rate=0.01, model_steps=300)
    evaluate = functools.partial(rem_tsrl.evaluate, tmp_path, data=create_bandit())
    result = evaluate(estimator="bandit_estimator:BanditEstimator")
    assert (result["method"], result["outcome"], [*result["estimators"]]) == (
        "bandit",
        "better",
        ["bandit"],
    )
    assert result["value"] == pytest.approx(1, abs=0.1)
    assert "better" in rem_tsrl.report(tmp_path, out=tmp_path / "report.html")
    monkeypatch.setitem(ope.ESTIMATORS, "bandit", support.BanditEstimator)
    reports = evaluate()["estimators"]
    assert reports["bandit"]["is_valid"]
    assert reports["tabular"]["is_valid"]
    with pytest.raises(errors.InputError, match="bandit"):
        evaluate(estimator="bandid")
