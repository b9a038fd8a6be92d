import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from experiments import plants, tasks
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.ope.neighbor_rollouts import NeighborEstimator
from tests.dynamics import support


@dataclasses.dataclass(frozen=True)
class LaneAgent(support.LinearAgent):
    """Passes the obstacle in one lane. Its state is the lane, the speed and the normalizer."""

    def act(self, state, observations):
        lane, speed, units = state
        mean, scale = units.observation_mean[0], units.observation_scale[0]
        x, y = (observations / scale[None] + mean[None]).T
        lateral = jnp.where((y > -0.52) & (y < 0.5), (lane - x) / 0.7, -x / 2)
        actions = jnp.column_stack([lateral, jnp.minimum(speed, 15 - 10 * y)])
        return (
            2 * (actions - units.action_low[None]) / (units.action_high - units.action_low)[None]
            - 1
        )


@pytest.fixture(scope="module")
def evaluate_lane():
    dataset = support.analyze_data(plants.record_dataset(tasks.TASKS["obstacle"]))
    estimator = NeighborEstimator(0.99).fit(dataset, None)
    assert estimator.validate().is_valid

    def evaluate_policy(lane, speed):
        agent, state = LaneAgent(dataset.task.replace_history(1)), (lane, speed, dataset.normalizer)
        return support.evaluate_policy(estimator, dataset, Policy(agent, state, dataset.normalizer))

    return evaluate_policy


def test_a_policy_that_averages_two_modes_leaves_the_data(evaluate_lane):
    assert evaluate_lane(0.0, 0.7).outcome == "leaves_log"
    assert evaluate_lane(0.7, 0.7).difference.low is not None


def test_the_gain_of_a_higher_speed_is_estimated(evaluate_lane):
    # From a typical state, 15 steps remain at a speed of 1, and each step costs about 1.6.
    slow, fast = (evaluate_lane(0.7, speed).raw_difference for speed in (0.6, 0.85))
    assert fast - slow == pytest.approx(1.6 * 15 * (1 / 0.6 - 1 / 0.85), rel=0.25)


def simulate_delayed_threshold(delay):
    """A level follows the action after `delay` steps, and is rewarded above a threshold."""
    actions, levels = np.random.default_rng(0).uniform(-1, 1, 4000), [0.0]
    for action in np.roll(actions, delay)[:-1]:
        levels.append(0.9 * levels[-1] + 0.1 * action)
    arrays = {"observations": levels, "actions": actions, "terminals": np.zeros(4000)}
    return arrays | {"rewards": 1.0 * (np.array(levels) > 0.1)}


def test_it_is_valid_only_for_a_markov_system_that_smooth_models_do_not_suit():
    immediate, delayed, smooth = (
        NeighborEstimator(0.9).fit(support.analyze_data(arrays), None).validate()
        for arrays in (*map(simulate_delayed_threshold, (0, 3)), support.simulate_lag())
    )
    assert (immediate.is_valid, delayed.is_valid, smooth.is_valid) == (True, False, False)
    assert "rewards are smooth" in smooth.reason


def test_a_sparse_reward_is_credited_inside_the_data_and_not_outside():
    dataset = support.analyze_data(simulate_delayed_threshold(0))
    estimator = NeighborEstimator(0.9).fit(dataset, None)
    # Constant actions hold the level at 0.2, which the dataset covers, and at the end of its range.
    inside, outside = (
        support.evaluate_policy(estimator, dataset, support.create_policy(dataset, 0, action))
        for action in (0.2, -1.0)
    )
    assert inside.outcome == "better"
    assert outside.estimate.diagnostics.out_of_range_fraction > 0.5
