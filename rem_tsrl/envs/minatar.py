"""MinAtar on gymnax. `Game` is pure, so it also runs inside compiled code.

gymnax has no sticky actions, so MinAtar's are added here. It truncates episodes at 1,000 steps,
and Freeway's at 2,500.
"""

import functools
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.envs.base import EpisodeBatch, Simulator

GAMES = ("asterix", "breakout", "freeway", "space_invaders")
_STICKY_PROBABILITY = 0.1


class StepResult(NamedTuple):
    """What one step produced.

    Attributes:
        observation: The resulting frame. At an episode's end, the state already holds a new one.
        reward: The reward.
        terminated: Whether the game is over.
        truncated: Whether the episode reached its step limit.
    """

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any


class State(NamedTuple):
    """The state of one game.

    Attributes:
        game: The gymnax state.
        observation: The current frame, a bool array, (10, 10, channels).
        last_action: The action that a sticky step repeats.
    """

    game: Any
    observation: Any
    last_action: Any


class Game:
    """The compiled reset and step functions of one game.

    Attributes:
        task: The description of its observations and actions.
    """

    def __init__(self, name: str) -> None:
        if name not in GAMES:
            raise errors.create_unknown_name_error("MinAtar game", name, GAMES)
        gymnax = errors.import_optional("gymnax", extra="minatar")
        self._env, self._params = gymnax.make(f"{name.title().replace('_', '')}-MinAtar")
        screen = specs.Part("", "picture", self._env.obs_shape, dtype="bool")
        self.task = specs.Task((screen,), specs.create_discrete_action(self._env.num_actions))

    @functools.partial(jax.jit, static_argnums=0)
    def reset(self, key: jax.Array) -> State:
        """Returns the first state of an episode.

        Args:
            key: A PRNG key.
        """
        observation, game = self._env.reset(key, self._params)
        return State(game, observation > 0, jnp.int32(0))

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, state: State, action: Any, key: Any, index: Any) -> tuple[State, StepResult]:
        """Advances the game by one step, and resets it if the episode ends.

        Args:
            state: The current state.
            action: The action's index.
            key: A PRNG key, which may be the same at every step.
            index: The step's index, which is folded into `key`.

        Returns:
            The next state and the step's result.
        """
        sticky_key, key = jax.random.split(jax.random.fold_in(key, index))
        repeats = jax.random.uniform(sticky_key) < _STICKY_PROBABILITY
        action = jnp.where(repeats, state.last_action, action)
        observation, game, reward, terminated, truncated, info = self._env.step(
            key, state.game, action, self._params
        )
        state = State(game, observation > 0, jnp.where(terminated | truncated, 0, action))
        return state, StepResult(info["final_observation"] > 0, reward, terminated, truncated)

    @functools.partial(jax.jit, static_argnums=0)
    def step_batch(self, states: State, actions: Any, keys: Any, index: Any) -> Any:
        """Returns the results of `step` for a batch of games.

        Args:
            states: The games' states, with a leading batch axis.
            actions: An action for each game, (batch,).
            keys: A PRNG key for each game, (batch,).
            index: The step's index, which all games share.
        """
        return jax.vmap(self.step, in_axes=(0, 0, 0, None))(states, actions, keys, index)


get_game = functools.cache(Game)  # One instance for each name, so that each game compiles once.


class MinAtarSimulator(Simulator):
    """One MinAtar game, stepped from Python. It renders each channel in its own colour."""

    def __init__(self, name: str, seed: int) -> None:
        self._game, self._key, self._step_count = get_game(name), jax.random.key(seed), 0
        super().__init__(self._game.task, seed)

    def _reset(self, seed: int | None) -> np.ndarray:
        self._key, key = jax.random.split(self._key)
        self._state = self._game.reset(key)
        return np.asarray(self._state.observation)

    def _step(self, action: Any) -> StepResult:
        self._step_count += 1
        action = np.int32(action)
        self._state, result = self._game.step(self._state, action, self._key, self._step_count)
        return StepResult(*map(np.asarray, result))

    @override
    def render(self) -> np.ndarray:
        import matplotlib

        cells = np.asarray(self._state.observation)
        palette = np.array([(0, 0, 0), *matplotlib.color_sequences["tab10"]]) * 255
        color_indices = (cells * np.arange(1, cells.shape[-1] + 1)).max(axis=-1)
        return palette.astype(np.uint8)[color_indices].repeat(16, axis=0).repeat(16, axis=1)


create_simulator = MinAtarSimulator


class VectorEpisodeBatch(EpisodeBatch):
    """Games that share one compiled step. A finished game restarts, and the caller ignores it."""

    def __init__(self, name: str, seeds: list[int]) -> None:
        self._game, self._step_count, self._simulators = get_game(name), 0, ()
        keys = jax.vmap(lambda seed: jax.random.split(jax.random.key(seed)))(np.array(seeds))
        self._states, self._keys = jax.vmap(self._game.reset)(keys[:, 0]), keys[:, 1]
        self.observations = np.asarray(self._states.observation)

    @override
    def step(self, actions: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._step_count += 1
        arguments = self._states, actions, self._keys, self._step_count
        self._states, result = self._game.step_batch(*arguments)
        self.observations, rewards, terminated, truncated = map(np.asarray, result)
        return rewards, terminated | truncated
