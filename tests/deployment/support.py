"""A lag with one step of dead time, a measured load, and a set point that the reward tracks."""

import numpy as np
import pandas as pd

COLUMNS = ["level", "load", "target"]


class Lag:
    """Runs several episodes. The load is noisy, and both it and the target sometimes jump."""

    def __init__(self, episode_count, seed):
        self.rng, self.gain = np.random.default_rng(seed), 0.2
        self.level, self.pending = np.full((2, episode_count), 50.0)
        self.load, self.target = np.zeros(episode_count), np.full(episode_count, 50.0)

    def get_observations(self):
        return np.column_stack([self.level, self.load, self.target])

    def step(self, valve):
        noise, load_noise = self.rng.standard_t(5, (2, len(self.level)))
        drive = self.gain * (self.pending - 50) + 0.2 * (50 + self.load - self.level)
        self.level, self.pending = self.level + drive + 0.1 * noise, valve
        new_load, new_target = self.rng.uniform(-4, 4, (2, len(self.level)))
        jumps = self.rng.random((2, len(self.level))) < 0.02
        self.load = np.where(jumps[0], new_load, 0.95 * self.load + 0.3 * load_noise)
        self.target = np.where(jumps[1], 50 + new_target, self.target)


def record_table(row_count=3000):
    """Returns one episode of a weak proportional controller with noise."""
    plant, rows = Lag(1, seed=0), []
    for _ in range(row_count):
        observation = plant.get_observations()[0]
        valve = np.clip(plant.rng.normal(50 + 0.5 * (plant.target - plant.level), 3), 40, 60)
        plant.step(valve)
        rows.append([*observation, *valve, -abs(observation[0] - observation[2])])
    return pd.DataFrame(rows, columns=[*COLUMNS, "action_valve", "reward"])


def compute_tight_actions(observations):
    """Returns the commands of a controller that is far more aggressive than the logged one."""
    level, load, target = observations.T
    return np.clip(target - load + 3 * (target - level), 40, 60)
