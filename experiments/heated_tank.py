"""A simulated hot-water tank, and a historian's CSV export of its suboptimal controller.

    python -m experiments.heated_tank --out tank.csv

Steam heats the tank and a feed valve fills it. The outflow of hot water is a random disturbance.
The cost of each minute is the squared error of temperature and level, plus the steam used. The
simulator has the Gymnasium id `experiments.heated_tank:HeatedTank-v0`.
"""

import csv
import datetime
from typing import Any

import gymnasium
import numpy as np
from absl import app, flags

from rem_tsrl import envs
from rem_tsrl.envs import recording

ENV = "experiments.heated_tank:HeatedTank-v0"
OBSERVATION_COLUMNS = (
    "obs_temperature_c",
    "obs_level_m",
    "obs_draw_l_min",
    "obs_feed_temperature_c",
    "obs_coil_kw",
)
ACTION_COLUMNS = ("action_steam_pct", "action_feed_pct")
SHIFT_MINUTES = 480
_TARGET_TEMPERATURE_C = 70.0
_TARGET_LEVEL_M = 2.0
_LITERS_PER_METER = 500.0
_MAX_FEED_L_MIN = 100.0
_MAX_STEAM_KW = 400.0
_KW_PER_L_MIN_K = 4.18 / 60


def sample_initial_states(rng: np.random.Generator, tank_count: int) -> np.ndarray:
    """Returns states of shape (tank_count, 5), in the order of `OBSERVATION_COLUMNS`."""
    means = [_TARGET_TEMPERATURE_C, _TARGET_LEVEL_M, 45, 15, 170]
    return rng.normal(means, [4, 0.2, 8, 2, 20], (tank_count, 5))


def advance_states(
    states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the states (tanks, 5) after one minute, and that minute's costs (tanks,)."""
    temperature, level, outflow, feed_temperature, coil_power = states.T
    steam_opening, feed_opening = np.clip(actions, 0, 100).T / 100
    inflow = _MAX_FEED_L_MIN * feed_opening
    coil_power = coil_power + 0.5 * (_MAX_STEAM_KW * steam_opening - coil_power)
    heat_flow = coil_power / _KW_PER_L_MIN_K + inflow * (feed_temperature - temperature)
    temperature = np.minimum(temperature + heat_flow / (_LITERS_PER_METER * level), 100)
    level = np.clip(level + (inflow - outflow) / _LITERS_PER_METER, 0.5, 3.5)
    outflow = np.clip(rng.normal(outflow + 0.03 * (45 - outflow), 2.5), 10, 80)
    feed_temperature = rng.normal(feed_temperature + 0.02 * (15 - feed_temperature), 0.4)
    temperature_error = temperature - _TARGET_TEMPERATURE_C
    cost = 0.1 * temperature_error**2 + 20 * (level - _TARGET_LEVEL_M) ** 2 + steam_opening
    return np.column_stack([temperature, level, outflow, feed_temperature, coil_power]), cost


class HeatedTank(gymnasium.Env):
    """One tank as a Gymnasium environment."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(OBSERVATION_COLUMNS),))
    action_space = gymnasium.spaces.Box(0, 100, (len(ACTION_COLUMNS),))

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Starts an episode from a random state."""
        super().reset(seed=seed)
        self.states = sample_initial_states(self.np_random, 1)
        return self.states[0].astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Simulates one minute with the valve openings `action`, in percent."""
        self.states, (cost,) = advance_states(self.states, np.array([action]), self.np_random)
        return self.states[0].astype(np.float32), -float(cost), False, False, {}


if "HeatedTank-v0" not in gymnasium.registry:
    gymnasium.register("HeatedTank-v0", lambda **_: HeatedTank(), max_episode_steps=SHIFT_MINUTES)


def compute_behavior_actions(
    observations: np.ndarray, rng: np.random.Generator, noise_std: float = 10
) -> np.ndarray:
    """Returns the valve openings of two low-gain proportional loops, with Gaussian noise."""
    temperature, level = observations.T[:2]
    steam_opening = 42 + 1.5 * (_TARGET_TEMPERATURE_C - temperature)
    feed_opening = 45 + 25 * (_TARGET_LEVEL_M - level)
    return np.clip(rng.normal(np.array([steam_opening, feed_opening]).T, noise_std), 0, 100)


def write_csv(path: str, row_count: int, seed: int = 0) -> None:
    """Writes `row_count` minutes of the behavior policy, as one eight-hour shift a day."""
    rng = np.random.default_rng(seed)
    start_time = datetime.datetime(2026, 3, 2, 6)
    with envs.create_environment(ENV, seed) as tank, open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["time", *OBSERVATION_COLUMNS, *ACTION_COLUMNS, "reward"])
        episodes = recording.record_episodes(
            tank, lambda observation: compute_behavior_actions(observation, rng), row_count
        )
        for day, episode in enumerate(episodes):
            rows = np.column_stack([episode.observations[:-1], episode.actions, episode.rewards])
            for minute, row in enumerate(rows):
                timestamp = start_time + datetime.timedelta(days=day, minutes=minute)
                writer.writerow([timestamp, *(f"{value:.4f}" for value in row)])


if __name__ == "__main__":
    _OUT = flags.DEFINE_string("out", "tank.csv", "The CSV file to write.")
    _MINUTES = flags.DEFINE_integer("minutes", 10_000, "The number of rows to write.")
    app.run(lambda _: write_csv(_OUT.value, _MINUTES.value))
