"""The contract of every dynamics model, and what is particular to the built-in ones."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import dynamics, errors, ope
from rem_tsrl.checkpoint_keys import list_keys
from rem_tsrl.dynamics import behavior, forecasts, rollouts, transitions
from rem_tsrl.dynamics.fitting import ModelFitting
from rem_tsrl.ope.model_based import fit_models
from rem_tsrl.training.loop import create_local_loop
from tests import helpers
from tests.dynamics import support

pytestmark = pytest.mark.usefixtures("module_xla_optimizations")
TEST_SIZES = {dynamics.DeepEnsemble: support.NarrowDeepEnsemble}
MODELS = [
    *(TEST_SIZES.get(model, model) for model in dynamics.MODELS.values()),
    support.LinearModel,
]


@functools.cache
def analyze_lag():
    return support.analyze_data(support.simulate_lag())


def fit_ensemble(model_class, dataset, seed=0, steps=300):
    return fit_models(create_local_loop(seed), model_class, dataset, [seed], steps)[0]


@pytest.fixture(scope="module", params=MODELS, ids=lambda model: model.name)
def models(request):
    return fit_ensemble(request.param, analyze_lag())


def test_every_member_learns_the_effect_of_the_action(models):
    dataset, ensemble, _ = models
    model, rows = ensemble.model, dataset.transitions
    history = transitions.gather_histories(rows, np.array(100), model.task.history)
    predict = jax.jit(jax.vmap(model.predict, (0, None, None)))
    low, high = (predict(ensemble.members, history, np.float32([action])) for action in (-0.5, 0.5))
    assert high.next_state.shape == (model.member_count, 1)
    effect = (high.next_state - low.next_state) / dataset.normalizer.observation_scale[0].item()
    np.testing.assert_allclose(effect, 10, rtol=0.05)
    assert np.all(high.termination_logit < -10)
    assert len(np.unique(effect)) == model.member_count


def test_the_logged_actions_reproduce_the_dataset(models):
    dataset, ensemble, _ = models
    data, starts = jax.device_put(dataset.transitions), np.array([0, 100, 500])
    rows = rollouts.list_rollout_rows(data, starts, 50)
    state = rollouts.start_rollouts(data, starts, ensemble.member_count, dataset.task.history)
    residuals = rollouts.tabulate_residuals(ensemble, data, rows)

    def act(_, row):
        return data.action[row][None].repeat(ensemble.member_count, 0), ()

    for scan in (jax.lax.scan, rollouts.scan_on_host):
        _, trajectory = rollouts.roll_out(ensemble, data, act, rows, state, residuals, (-1,), scan)
        for member in range(ensemble.member_count):
            np.testing.assert_allclose(trajectory.reward[member], data.reward[rows], atol=1e-3)
            np.testing.assert_allclose(trajectory.steps[member], data.next_state[rows], atol=1e-3)


def test_a_good_fit_is_validated_on_rows_that_its_members_held_out(models):
    dataset, ensemble, _ = models
    assert (ensemble.scope.block_weights == 0).any(axis=1).all()
    report = ensemble.model.validate(ensemble, dataset)
    assert report.is_valid, report.reason


def test_a_fit_with_the_wrong_sign_is_rejected(models):
    dataset, ensemble, _ = models
    reversed_actions = dataset.transitions._replace(action=-dataset.transitions.action)
    report = ensemble.model.validate(
        ensemble, dataclasses.replace(dataset, transitions=reversed_actions)
    )
    assert not report.is_valid
    assert "held-out" in report.reason


def test_fitting_is_a_function_of_the_seed(models):
    model_class = type(models.ensemble.model)
    same, other = (fit_ensemble(model_class, analyze_lag(), seed).ensemble for seed in (0, 1))
    jax.tree.map(np.testing.assert_array_equal, same, models.ensemble)
    assert not np.array_equal(jax.tree.leaves(other.members)[-1], jax.tree.leaves(same.members)[-1])


def test_checkpoint_keys_are_stable():
    trainable = ModelFitting(dynamics.ResidualEnsemble(helpers.create_vector_task(2), 1))
    keys = list_keys(jax.eval_shape(trainable.init, jax.random.key(0)))
    expected = """
        models.sizes.inputs.mean models.sizes.inputs.scale models.sizes.noise models.sizes.ending
        models.sizes.extent models.sizes.limits models.members.shares models.members.moved
        models.members.change models.members.reward_noise models.members.reward.directions
        models.members.reward.knots models.members.reward.slopes models.members.reward.offset
        clone.inputs.mean clone.inputs.scale clone.linear clone.noise clone.limits
        support.directions support.spread support.varied of_models.adam.count of_clone.adam.count
    """
    assert {key for key in keys if "Dense" not in key} == set(expected.split())
    assert "of_models.params.change.params.Dense_0.kernel" in keys


def test_a_model_whose_members_agree_on_a_wrong_effect_is_rejected_and_the_next_is_tried():
    dataset, key = analyze_lag(), jax.random.key(0)
    rejected = support.fit_estimator(dataset, support.ReversedModel)
    assert not rejected.validate().is_valid
    verdict = support.evaluate_policy(rejected, dataset, support.create_policy(dataset, 0, -0.3))
    assert verdict.raw_difference > 0  # In truth this policy is worse.
    assert verdict.outcome != "better"
    assert verdict.difference.low is None
    fallback = ope.ModelBasedEstimator(0.9, [support.ReversedModel, support.LinearModel], 300)
    assert fallback.fit(dataset, key).validate().reason.startswith("linear: ")


def test_a_model_that_does_not_apply_or_exist_is_named(tmp_path):
    for name, message in [
        ("deep_ensemble", "none applies"),
        ("lineer", "lineer"),
        ("os:path", "subclass"),
    ]:
        with pytest.raises(errors.InputError, match=message):
            rem_tsrl.train(data=support.simulate_lag(), workdir=tmp_path, dynamics_models=name)


@pytest.mark.long
def test_the_quantile_clone_has_the_noise_of_the_behavior_policy_in_each_state():
    @dataclasses.dataclass(frozen=True)
    class WideCloning(support.NarrowDeepEnsemble):
        create_cloning = dynamics.DeepEnsemble.create_cloning

    arrays = helpers.create_bandit_arrays()
    noise_std = np.where(arrays["observations"] > 0, 0.3, 0.03)
    arrays["actions"] = np.random.default_rng(0).normal(0, noise_std)
    dataset, _, model = fit_ensemble(WideCloning, support.analyze_data(arrays), steps=200)
    states, actions = dataset.transitions.state, dataset.transitions.action
    transfer_noise = jax.vmap(functools.partial(behavior.transfer_noise, dataset.task, model))
    samples = transfer_noise(states, states[::-1], actions[::-1])
    for rows in (states > 0, states < 0):
        assert samples[rows].std() == pytest.approx(actions[rows].std(), rel=0.15)


@pytest.mark.long
def test_models_of_a_real_rig_predict_another_run_a_minute_ahead(real_data):
    sine, step = (
        rem_tsrl.load_dataset(path, action_keys="Q1,Q2", reward='-ABS("next_T1" - 45)')
        for path in sorted(real_data.glob("tclab/*.csv"))
    )
    dataset, ensemble, _ = fit_ensemble(
        dynamics.ResidualEnsemble, support.analyze_data(sine), steps=0
    )
    later = transitions.sample_transitions(step, dataset.task, dataset.normalizer)
    forecast = forecasts.measure_errors(ensemble, later, held_out=False)
    assert (forecast.horizons[-1], forecast.endogenous.all()) == (60, True)
    assert np.all(forecast.model[-1] / dataset.normalizer.observation_scale[0] < 1)  # In °C.
