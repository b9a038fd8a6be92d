"""Compares the verdicts of the estimators for a discrete action with exactly known values."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, override

import numpy as np
import scipy.sparse
import scipy.special
import scipy.stats
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv

import rem_tsrl
from experiments import study
from experiments.tasks.bandits import DigitsBandit
from rem_tsrl.data.statistics import compute_statistics
from rem_tsrl.ope import controllers, model_free
from rem_tsrl.ope.discrete import planning
from rem_tsrl.ope.discrete.dataset import DiscreteDataset, TrainingRows
from rem_tsrl.storage.options import RunOptions

GAMMA = 0.99
_TRUTH_ROWS = 20_000

Act = Callable[[np.ndarray], np.ndarray]


class Problem(abc.ABC):
    """A task with a known behavior policy, in which any policy's value can be computed."""

    @abc.abstractmethod
    def record_dataset(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns the behavior policy's episodes, with any logged `propensities`."""

    @abc.abstractmethod
    def compute_value(self, act: Act | None, discount: float) -> float:
        """Returns the expected return of `act`, or else of the behavior policy."""

    @abc.abstractmethod
    def list_fixed_policies(self, rng: np.random.Generator) -> dict[str, Act]:
        """Returns policies that do not depend on the dataset. One is named "optimal"."""

    @abc.abstractmethod
    def fit_reckless_policy(self, data: DiscreteDataset, mask: np.ndarray) -> Act:
        """Returns a policy that trusts every reward in the rows of `mask`."""


class Outcomes(NamedTuple):
    """A finite MDP's tables, each (states, actions, next states)."""

    probability: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray


class FiniteMdp(Problem):
    """An MDP with integer-coded states, whose behavior policy is ε-greedy.

    Its greedy actions are optimal for `behavior_discount`, so a small discount makes them myopic.
    """

    def __init__(
        self,
        outcomes: Outcomes,
        initial: np.ndarray,
        horizon: int,
        episode_count: int,
        epsilon: float,
        behavior_discount: float = GAMMA,
    ) -> None:
        self._outcomes, self._initial = outcomes, initial
        self._horizon, self._episode_count = horizon, episode_count
        self._rewards = np.vecdot(outcomes.probability, outcomes.reward)
        continuations = outcomes.probability * ~outcomes.terminal
        self._matrix = scipy.sparse.csr_array(continuations.reshape(-1, len(initial)))
        self._one_hots = np.eye(self._rewards.shape[1])
        greedy = self._one_hots[self._solve(self._rewards, self._matrix, behavior_discount)]
        self._behavior = (1 - epsilon) * greedy + epsilon / len(self._one_hots)

    @override
    def record_dataset(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        episodes, steps = np.arange(self._episode_count), []
        states = rng.choice(len(self._initial), len(episodes), p=self._initial)
        for step in range(self._horizon):
            actions = _sample_rows(rng, self._behavior[states])
            next_states = _sample_rows(rng, self._outcomes.probability[states, actions])
            reward, terminal = (table[states, actions, next_states] for table in self._outcomes[1:])
            timeout = ~terminal & (step == self._horizon - 1)
            steps.append((episodes, states, actions, reward, next_states, terminal, timeout))
            episodes, states = episodes[~terminal], next_states[~terminal]
        episodes, *columns = map(np.concatenate, zip(*steps, strict=True))
        keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
        order = np.argsort(episodes, kind="stable")
        return {key: column[order] for key, column in zip(keys, columns, strict=True)}

    @override
    def compute_value(self, act: Act | None, discount: float) -> float:
        states, values = np.arange(len(self._initial))[:, None], 0 * self._initial
        policy = self._behavior if act is None else self._one_hots[act(states)]
        for _ in range(self._horizon):
            future = (self._matrix @ values).reshape(policy.shape)
            values = np.vecdot(policy, self._rewards + discount * future)
        return float(self._initial @ values)

    @override
    def list_fixed_policies(self, rng: np.random.Generator) -> dict[str, Act]:
        optimal = self._solve(self._rewards, self._matrix, 0.999)
        tables = {
            "optimal": optimal,
            "myopic": self._solve(self._rewards, self._matrix, 0.5),
            "greedy": self._behavior.argmax(axis=1),
            "sampled": _sample_rows(rng, self._behavior),
        }
        for fraction in (0.03, 0.1, 0.3, 1.0):
            random = rng.integers(len(self._one_hots), size=len(optimal))
            is_replaced = rng.random(len(optimal)) < fraction
            tables[f"{fraction:.0%} random"] = np.where(is_replaced, random, optimal)
        return {name: functools.partial(_look_up_actions, table) for name, table in tables.items()}

    @override
    def fit_reckless_policy(self, data: DiscreteDataset, mask: np.ndarray) -> Act:
        codes, steps = data.observations[:, 0].astype(int), data.transitions
        pairs = (codes[steps.state] * len(self._one_hots) + steps.action)[mask]
        counts = np.bincount(pairs, minlength=self._rewards.size)
        rewards = np.bincount(pairs, steps.reward[mask], len(counts)) / counts.clip(1)
        rewards[counts == 0] = steps.reward.min() - 1
        entries = ~steps.terminal[mask] / counts[pairs], (pairs, codes[steps.next_state[mask]])
        matrix = scipy.sparse.csr_array(entries, self._matrix.shape)
        values_are_costs = steps.reward.mean() < 0  # An unlogged pair must then not end them.
        rewards[counts == 0] *= self._horizon if values_are_costs else 1
        table = self._solve(rewards.reshape(self._rewards.shape), matrix, GAMMA)
        return functools.partial(_look_up_actions, table)

    def _solve(self, rewards: np.ndarray, matrix: Any, discount: float) -> np.ndarray:
        q_values = rewards
        for _ in range(self._horizon):
            q_values = rewards + discount * (matrix @ q_values.max(axis=1)).reshape(rewards.shape)
        return q_values.argmax(axis=1)


class Bandit(Problem):
    """One-step episodes whose contexts never repeat, with rewards of 0 or 1."""

    row_count: int
    logs_propensities: bool

    @abc.abstractmethod
    def sample_contexts(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Returns contexts, (count, columns)."""

    @abc.abstractmethod
    def compute_tables(self, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each action's expected reward, and its probability under the behavior policy."""

    @functools.cached_property
    def _truth(self) -> tuple[np.ndarray, ...]:
        contexts = self.sample_contexts(np.random.default_rng(2**31), _TRUTH_ROWS)
        return contexts, *self.compute_tables(contexts)

    @override
    def record_dataset(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        contexts, rows = self.sample_contexts(rng, self.row_count), np.arange(self.row_count)
        rewards, probabilities = self.compute_tables(contexts)
        actions = _sample_rows(rng, probabilities)
        data = {"observations": contexts, "actions": actions, "terminals": np.ones(len(rows))}
        data["rewards"] = 1.0 * (rng.random(len(rows)) < rewards[rows, actions])
        return data | (
            {"propensities": probabilities[rows, actions]} if self.logs_propensities else {}
        )

    @override
    def compute_value(self, act: Act | None, discount: float) -> float:
        contexts, rewards, probabilities = self._truth
        if act is None:
            return float(np.vecdot(rewards, probabilities).mean())
        return float(rewards[np.arange(len(rewards)), act(contexts)].mean())

    @override
    def list_fixed_policies(self, rng: np.random.Generator) -> dict[str, Act]:
        direction = rng.normal(size=self._truth[0].shape[1])

        def choose_actions(fraction: float, rank: int, contexts: np.ndarray) -> np.ndarray:
            """Is optimal, but takes the behavior's `rank`th action in a fraction of contexts."""
            rewards, probabilities = self.compute_tables(contexts)
            is_replaced = contexts @ direction % 1 < fraction
            return np.where(
                is_replaced, np.argsort(-probabilities)[:, rank], rewards.argmax(axis=1)
            )

        settings = {"optimal": (0.0, 0), "greedy": (1.0, 0), "second": (1.0, 1)}
        settings |= {f"{f:.0%} second": (f, 1) for f in (0.2, 0.5)}
        settings |= {f"{f:.0%} rarest": (f, -1) for f in (0.1, 0.3, 0.6)}
        return {name: functools.partial(choose_actions, *pair) for name, pair in settings.items()}

    @override
    def fit_reckless_policy(self, data: DiscreteDataset, mask: np.ndarray) -> Act:
        is_rewarded = mask & (data.transitions.reward > 0)
        contexts = data.observations[data.transitions.state[is_rewarded]]
        return functools.partial(_find_nearest, contexts, data.transitions.action[is_rewarded])


class NoisyDigits(Bandit):
    """The digits bandit with noise on its pixels, so that importance sampling has to judge it."""

    row_count, logs_propensities = 10_000, False
    _task = DigitsBandit()

    @override
    def sample_contexts(self, rng: np.random.Generator, count: int) -> np.ndarray:
        images = rng.choice(self._task.examples[0][self._task.recorded_rows], count)
        return images + 0.5 * rng.standard_normal(images.shape, np.float32)

    @override
    def compute_tables(self, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        digits = _find_nearest(*self._task.examples, contexts)
        return np.eye(10)[digits], self._task.compute_behavior_probabilities(contexts)


class Clicks(Bandit):
    """Rare clicks on one of five items, with logged propensities."""

    row_count, logs_propensities = 20_000, True
    _weights = np.random.default_rng(0).normal(size=(2, 6, 5))

    @override
    def sample_contexts(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.standard_normal((count, 6), np.float32)

    @override
    def compute_tables(self, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        appeal, error = contexts @ self._weights
        rewards = scipy.special.expit(0.5 * appeal + np.sin(error) - 3.5)
        return rewards, 0.02 + 0.9 * scipy.special.softmax(0.2 * appeal + 0.5 * error, axis=1)


def _sample_rows(rng: np.random.Generator, probabilities: np.ndarray) -> np.ndarray:
    totals = probabilities.cumsum(axis=1)
    return np.sum(totals < rng.random((len(totals), 1)) * totals[:, -1:], axis=1)


def _look_up_actions(table: np.ndarray, observations: np.ndarray) -> np.ndarray:
    return table[observations[:, 0].astype(int)]


def _find_nearest(keys: np.ndarray, values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    chunks = np.array_split(queries.astype(np.float32), len(queries) // 2048 + 1)
    norms = np.vecdot(keys, keys)
    return values[np.concatenate([(norms - 2 * chunk @ keys.T).argmin(axis=1) for chunk in chunks])]


def _convert_toy_text(env: Any, episode_count: int, epsilon: float) -> FiniteMdp:
    probability, total = np.zeros((2, len(env.P), len(env.P[0]), len(env.P)))
    terminal = probability > 0
    for pair in np.ndindex(probability.shape[:2]):
        for chance, next_state, reward, is_terminal in env.P[pair[0]][pair[1]]:
            probability[*pair, next_state] += chance
            total[*pair, next_state] += chance * reward
            terminal[*pair, next_state] = is_terminal
    outcomes = Outcomes(probability, total / probability.clip(1e-9), terminal)
    return FiniteMdp(outcomes, env.initial_state_distrib, 200, episode_count, epsilon)


def _create_inventory() -> FiniteMdp:
    """Up to 30 units are stocked, orders come in pairs, and the demand is Poisson with mean 4."""
    stock, order, next_stock = np.ogrid[:31, :8, :31]
    sales = np.minimum(stock + 2 * order, 30) - next_stock
    demand = scipy.stats.poisson(4)
    probability = np.where(next_stock == 0, demand.sf(sales - 1), demand.pmf(sales))
    reward = 4 * sales - 4 * order - 3 * (order > 0) - 0.2 * next_stock
    outcomes = Outcomes(probability, reward, probability < 0)
    return FiniteMdp(outcomes, np.eye(31)[5], 50, 400, 0.3, behavior_discount=0.7)


def _create_random_mdp(
    state_count: int, action_count: int, termination: float, episode_count: int
) -> FiniteMdp:
    """Like a treatment, an episode ends in one of two states, of which the first pays 1."""
    rng, shape = np.random.default_rng(0), (state_count, action_count)
    probability = rng.dirichlet(np.full(state_count, 5 / state_count), shape)
    success = scipy.special.expit(rng.normal(size=(state_count, 1)) + rng.normal(size=shape))
    probability *= (1 - termination) / probability[..., 2:].sum(axis=-1, keepdims=True)
    probability[..., 0], probability[..., 1] = termination * success, termination * (1 - success)
    next_states = np.broadcast_to(np.arange(state_count), probability.shape)
    outcomes = Outcomes(probability, 1.0 * (next_states == 0), next_states < 2)
    initial = np.r_[0, 0, np.full(state_count - 2, 1 / (state_count - 2))]
    return FiniteMdp(outcomes, initial, 60, episode_count, 0.8)


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "frozen_lake": lambda: _convert_toy_text(FrozenLakeEnv(map_name="8x8"), 850, 0.3),
    "cliff_walking": lambda: _convert_toy_text(CliffWalkingEnv(is_slippery=True), 200, 0.2),
    "inventory": _create_inventory,
    "short_treatment": lambda: _create_random_mdp(60, 3, 0.6, 6000),
    "sparse_treatment": lambda: _create_random_mdp(400, 12, 0.15, 4000),
    "noisy_digits": NoisyDigits,
    "clicks": Clicks,
}


def compare_verdicts(name: str, seed: int) -> Iterator[study.Row]:
    """Yields the verdict and the true gain of each policy, on one dataset of a problem."""
    problem, rng = PROBLEMS[name](), np.random.default_rng(seed)
    arrays = problem.record_dataset(rng)
    dataset = rem_tsrl.load_dataset(
        arrays, propensity_key="propensities" * ("propensities" in arrays)
    )
    inputs = dataset, compute_statistics(dataset, np.inf), RunOptions()
    held_out, reused = (
        model_free.fit_evaluator(*inputs, gamma=GAMMA, training_rows=rows)
        for rows in (TrainingRows.ALL_BUT_HELD_OUT, TrainingRows.ALL)
    )
    data, policies = held_out.data, problem.list_fixed_policies(rng)
    assert data
    policies["reckless"] = problem.fit_reckless_policy(data, ~data.is_evaluated)
    if held_out.lookup_settings:
        states, actions = planning.plan_actions(data)
        policies["lookup"] = functools.partial(_find_nearest, data.observations[states], actions)
    cases = [(label, act, held_out) for label, act in policies.items()]
    reckless = problem.fit_reckless_policy(data, np.ones(data.row_count, bool))
    cases.append(("reckless, nothing held out", reckless, reused))
    behavior_value, behavior_return = (problem.compute_value(None, g) for g in (GAMMA, 1.0))
    gap = problem.compute_value(policies["optimal"], 1.0) - behavior_return
    for label, act, evaluator in cases:
        controller = controllers.load_controller(act, data.task, np.array([[-np.inf], [np.inf]]))
        verdict = evaluator.evaluate_policy(controller)
        values = {
            "gap_closed": (problem.compute_value(act, 1.0) - behavior_return) / gap,
            "gain": problem.compute_value(act, GAMMA) - behavior_value,
            **verdict.difference._asdict(),
        }
        yield {
            "task": name,
            "seed": seed,
            "policy": label,
            "method": verdict.estimate.estimator,
            "outcome": verdict.outcome.value,
            **{key: value and float(f"{value:.4g}") for key, value in values.items()},
        }
