"""Tasks unlike the smooth plants: sparse rewards, discrete states, multimodal behavior, bandits."""

from experiments.tasks import bandits, continuous, held_out, tabular
from experiments.tasks.base import ReferencePolicy, Task, compute_returns

DEVELOPMENT_TASKS: dict[str, Task] = {
    "four_tank": continuous.FourTank(),
    "obstacle": continuous.Obstacle(),
    "point_maze": continuous.PointMaze(),
    "frozen_lake": tabular.FrozenLake(),
    "digits_bandit": bandits.DigitsBandit(),
}
# A result on these is valid only if no default was changed after they were run.
HELD_OUT_TASKS: dict[str, Task] = {
    "taxi": held_out.Taxi(),
    "blackjack": held_out.Blackjack(),
    "continuous_mountain_car": held_out.ContinuousMountainCar(),
    "diabetes_dosing": held_out.DiabetesDosing(),
    "position_only_cartpole": held_out.PositionOnlyCartPole(),
    "reacher": held_out.Reacher(),
}
TASKS = DEVELOPMENT_TASKS | HELD_OUT_TASKS

__all__ = [
    "DEVELOPMENT_TASKS",
    "HELD_OUT_TASKS",
    "TASKS",
    "ReferencePolicy",
    "Task",
    "compute_returns",
]
