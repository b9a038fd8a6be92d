"""A PID controller with feedforward, whose gains are optimized in model rollouts."""

import dataclasses
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.agents.base import Metrics, mask_unlogged_actions
from rem_tsrl.agents.train_state import TrainState
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.dynamics import AnalyzedDataset, Ensemble, ridge
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.behavior import BehaviorModel, init_behavior_model, predict_scores
from rem_tsrl.model_based import controller_terms, robustness
from rem_tsrl.model_based.base import ModelBasedPolicy, OptimizationState
from rem_tsrl.model_based.controller_terms import Gains
from rem_tsrl.settings import setting

# A parameter changes additively while it is below its scale, and by factors above it.
_SCALES = Gains(proportional=0.1, integral=0.003, derivative=0.2, bias=0.1, target=0.1)
_SENSITIVITY_PENALTY = 3.0  # In standard deviations of the reward, for a squared log ratio of 1.


@declare_keys(
    signal_map="signal_map",
    logged_gains="logged_gains",
    explained_fraction="explained_fraction",
    mask="mask",
    outputs="outputs",
    behavior="clone",
    optimization="",
    responses="responses",
    peak_sensitivity="peak_sensitivity",
    correction="correction",
)
class ControllerState(NamedTuple):
    """The state of a `LinearController`.

    Attributes:
        signal_map: The result of `compute_signal_map`, (state_size + 1, state_size).
        logged_gains: The gains that best reproduce the logged actions.
        explained_fraction: The fraction of those actions' variance that they explain.
        mask: 1 for each parameter that the controller has.
        outputs: 1 for each entry that the actions affect, (state_size,).
        behavior: The behavior model, which computes all other actions.
        optimization: What only training needs.
        responses: The frequency responses of the training members, which only training needs.
        peak_sensitivity: The largest sensitivity over those members, at the last update.
        correction: The change of the gains, on an inverse hyperbolic sine scale.
    """

    signal_map: Any
    logged_gains: Gains
    explained_fraction: Any
    mask: Gains
    outputs: Any
    behavior: BehaviorModel
    optimization: OptimizationState | None
    responses: Any
    peak_sensitivity: Any = None
    correction: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearController(ModelBasedPolicy):
    """Starts from the gains of the behavior policy, and keeps a robustness margin."""

    action_indices: tuple[int, ...] = setting((), "The continuous actions that it computes.")
    incremental: bool = setting(False, "Integrate errors, by adding to the last applied command.")
    cross_terms: bool = setting(False, "Feed every output back to every action.")
    max_sensitivity: float = setting(2.0, "The limit on the peak sensitivity.", low=1)

    @classmethod
    @override
    def get_preset(cls, preset: str, task: specs.Task, transition_count: int) -> dict[str, Any]:
        return {"steps": 150, "batch_size": 16, "learning_rate": 0.2}

    @override
    def init(self, key: jax.Array) -> ControllerState:
        size, action_count = self.task.state_size, self.task.continuous_size
        matrix = jnp.zeros((size, action_count))
        zeros = Gains(matrix, matrix, matrix, jnp.zeros(action_count), jnp.zeros(size))
        optimization, responses = self._init_optimization(), None
        if optimization:
            counts = optimization.ensemble.member_count, robustness.OPERATING_POINT_COUNT
            responses = jnp.zeros((2, *counts, len(robustness.FREQUENCIES), size, action_count))
        return ControllerState(
            signal_map=jnp.zeros((size + 1, size)),
            logged_gains=zeros,
            explained_fraction=jnp.zeros(()),
            mask=zeros,
            outputs=jnp.zeros(size),
            behavior=init_behavior_model(self.task, key)[0],
            optimization=optimization,
            responses=responses,
            peak_sensitivity=jnp.zeros(()),
            correction=TrainState.create(zeros, self._create_optimizer()),
        )

    @override
    def create_fixed_state(
        self, dataset: AnalyzedDataset, ensemble: Ensemble, behavior: BehaviorModel, radius: float
    ) -> ControllerState:
        mask = controller_terms.select_terms(
            dataset, self.action_indices, self.incremental, self.cross_terms
        )
        gains, fraction = controller_terms.fit_gains(dataset, mask, self.incremental)
        return ControllerState(
            signal_map=ridge.cast_float32(controller_terms.compute_signal_map(dataset)),
            logged_gains=ridge.cast_float32(gains),
            explained_fraction=np.float32(fraction),
            mask=ridge.cast_float32(mask),
            outputs=dataset.endogenous.astype(np.float32),
            behavior=behavior,
            optimization=OptimizationState(ensemble),
            responses=robustness.compute_frequency_responses(ensemble, dataset),
        )

    def compute_gains(self, state: ControllerState, params: Any = None) -> Gains:
        """Returns the controller's gains in normalized units.

        Args:
            state: The policy's state.
            params: The parameters of the correction, if not the state's own.
        """

        def apply_correction(gain: Any, scale: float, mask: Any, correction: Any) -> jax.Array:
            # This is scale * sinh(asinh(gain / scale) + correction), in operations that ONNX has.
            growth, radius = jnp.exp(mask * correction), jnp.sqrt(gain * gain + scale * scale)
            return ((radius + gain) * growth - (radius - gain) / growth) / 2

        params = state.correction.params if params is None else params
        gains = Gains(*map(apply_correction, state.logged_gains, _SCALES, state.mask, params))
        # No control system accepts a negative derivative time.
        return gains._replace(derivative=jnp.sign(gains.proportional) * jnp.abs(gains.derivative))

    @override
    def compute_scores(self, state: Any, params: Any, observation: jax.Array) -> tuple[Any, Any]:
        task, gains = self.task, self.compute_gains(state, params)
        size, action_count = task.state_size, task.continuous_size
        signals = ridge.apply_regression(state.signal_map, observation[:size]) + gains.target
        commands = gains.bias + signals @ (gains.proportional + gains.integral)
        cost = jnp.zeros(())
        if task.history > 1:
            # Past states are encoded as differences from the current one, and as 0 where absent.
            change, start = -observation[size : 2 * size], task.history * size
            last_commands = observation[start : start + action_count]
            has_last, *has_earlier = observation[1 - task.history :][:2]
            commands -= change @ gains.derivative
            if self.incremental:
                increments = change @ state.signal_map[:-1] @ gains.proportional
                increments += signals @ gains.integral
                if has_earlier:
                    earlier_change = -(change + observation[2 * size : 3 * size]) * has_earlier[0]
                    increments -= (change - earlier_change) @ gains.derivative
                commands = jnp.where(has_last > 0, last_commands + increments, commands)
            moves = state.mask.bias * (jnp.clip(commands, -1, 1) - last_commands)
            cost = has_last * jnp.square(moves).mean()  # Wear, which few rewards include.
        if len(self.action_indices) == task.action_size:
            return commands, cost
        scores = predict_scores(task, state.behavior, sequences.select_inputs(task, observation))
        is_computed = np.isin(np.arange(task.action_size), self.action_indices)
        commands = jnp.concatenate([commands, scores])[: task.action_size]
        return mask_unlogged_actions(task, jnp.where(is_computed, commands, scores)), cost

    @override
    def compute_penalty(self, state: Any, params: Any) -> jax.Array:
        peaks, logged_peaks = (
            robustness.compute_peak_sensitivities(state.responses, gains)
            for gains in (self.compute_gains(state, params), state.logged_gains)
        )
        # An unstable plant may not allow the usual limit.
        limit = jnp.maximum(self.max_sensitivity, jnp.median(logged_peaks))
        return _SENSITIVITY_PENALTY * jnp.square(jnp.maximum(jnp.log(peaks / limit), 0)).mean()

    @override
    def update(
        self, state: Any, batch: Any, key: jax.Array, step: jax.Array
    ) -> tuple[Any, Metrics]:
        state, metrics = super().update(state, batch, key, step)
        peak = robustness.compute_peak_sensitivities(state.responses, self.compute_gains(state))
        return state._replace(peak_sensitivity=peak.max()), metrics
