import dataclasses

import numpy as np

from rem_tsrl.ope import controllers
from tests.dynamics import support


@dataclasses.dataclass(frozen=True)
class ShortRolloutModel(support.LinearModel):
    rollout_length = 30


@dataclasses.dataclass
class DriftingController:
    """Commands a good level, and moves away from it by `drift` at each step in control."""

    drift: float

    def start(self, episodes):
        return np.zeros((episodes, 1))

    def step(self, observations, memory, last_actions=None):
        is_in_control = last_actions is not None and np.abs(last_actions - memory) < 1e-4
        actions = np.where(is_in_control, memory - self.drift, 0.25)
        return actions, actions


def test_a_gain_that_slowly_turns_into_a_loss_is_not_better():
    dataset = support.analyze_data(support.simulate_lag(rows=1200, length=400))
    estimator = support.fit_estimator(dataset, ShortRolloutModel)
    limits = np.array([[-np.inf], [np.inf]])
    verdicts = [
        support.evaluate_policy(
            estimator,
            dataset,
            controllers.load_controller(DriftingController(drift), dataset.task, limits),
        )
        for drift in (0, 0.0012, 0.004)
    ]
    assert all(verdict.raw_difference > 1 for verdict in verdicts)
    assert [verdict.outcome for verdict in verdicts] == ["better", "unknown", "leaves_log"]
