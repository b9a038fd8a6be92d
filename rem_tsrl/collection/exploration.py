"""Runs episodes with an epsilon-greedy policy, which may be replaced between steps."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from rem_tsrl import envs, errors
from rem_tsrl.data import Episode
from rem_tsrl.envs import recording

if TYPE_CHECKING:
    from rem_tsrl.deployment.policy import Policy


@dataclasses.dataclass
class Explorer:
    """A behavior policy that adds exploration to a trained policy.

    Attributes:
        policy: The trained policy. With None, all actions are random.
        epsilon: The probability of a uniformly random action.
        noise: The standard deviation of Gaussian noise on continuous actions, as a fraction of half
            their range.
    """

    policy: "Policy | None" = None
    epsilon: float = 1.0
    noise: float = 0.0

    def run_episodes(self, env: envs.Env, seed: int, step_count: int) -> Iterator[Episode]:
        """Yields episodes with exactly `step_count` steps in total.

        Args:
            env: The environment.
            seed: The seed of the environment and of the exploration.
            step_count: The total number of steps. The last episode is truncated to fit.
        """
        family, _, game = envs.get_name(env).partition("/")
        if family == "minatar":
            from rem_tsrl.collection import minatar_rollouts

            yield from minatar_rollouts.run_episodes(self, game, seed, step_count)
            return
        rng = np.random.default_rng(seed)
        memory: Any = None
        adapter: Any = None

        def reset_memory() -> None:
            nonlocal memory
            memory = None

        def select_action(observation: np.ndarray) -> Any:
            nonlocal adapter, memory
            if (policy := self.policy) is None:
                return sample_action()
            adapter = adapter or envs.create_adapter(env, policy.task, policy.normalizer)
            is_random, has_memory = rng.random() < self.epsilon, policy.task.memory_length
            if has_memory or not is_random:
                memory = policy.start(1) if memory is None else memory
                observations = adapter.convert_observations(observation[None])
                actions, memory = policy.step_unchecked(observations, memory)
                (action,) = adapter.convert_actions(actions)
            action = sample_action() if is_random else add_noise(action, self.noise)
            if has_memory:
                applied = adapter.restore_actions(np.asarray(action)[None])
                memory = policy.replace_last_actions(memory, applied)
            return action

        with envs.create_environment(env, seed) as simulator:
            sample_action, add_noise = _create_samplers(simulator, rng, envs.get_name(env))
            yield from recording.record_episodes(simulator, select_action, step_count, reset_memory)


def _create_samplers(
    simulator: envs.Simulator, rng: np.random.Generator, env_name: str
) -> tuple[Callable[[], Any], Callable[[Any, float], Any]]:
    """Returns a function that samples a uniform action, and one that adds noise to an action."""
    space = simulator.action_spec()
    if simulator.task.discrete:
        return lambda: rng.integers(space.num_values), lambda action, _: int(action)
    is_discrete = np.not_equal(simulator.task.action_levels, 0)
    low, width = space.minimum, space.maximum - space.minimum + is_discrete
    if not np.isfinite(width).all():
        raise errors.InputError(f"{env_name} has unbounded actions, so none can be sampled.")

    def sample_action() -> np.ndarray:
        action = low + width * rng.random(len(low))  # `rng.uniform` is slow on arrays.
        return np.floor(action, out=action, where=is_discrete)

    def add_noise(action: np.ndarray, noise: float) -> np.ndarray:
        return np.clip(rng.normal(action, noise * width / 2 * ~is_discrete), low, space.maximum)

    return sample_action, add_noise
