"""Offline REM from pixels, on Atari datasets of a weak scripted behavior policy.

python -m experiments.pixels logs learn script film
"""

from typing import Any, NamedTuple

import numpy as np
from absl import flags

import rem_tsrl
from experiments import study
from rem_tsrl import envs
from rem_tsrl.data import Dataset, Episode
from rem_tsrl.envs import recording
from rem_tsrl.storage import sweep_plan


class ScreenLayout(NamedTuple):
    """The regions of a game's 84 x 84 frame, and the actions that move its paddle."""

    ball_region: tuple[slice, slice]
    paddle_region: tuple[slice, slice]
    fixed_axis: int  # The axis that the paddle does not move along.
    background_level: int  # A brighter pixel belongs to the ball or a paddle.
    actions: tuple[int, int, int]  # Toward lower indices, no-op, toward higher indices.


LAYOUTS = {
    "Pong": ScreenLayout(np.s_[15:77, 11:73], np.s_[15:77, 74:75], 1, 88, (2, 0, 3)),
    "Breakout": ScreenLayout(np.s_[38:74, 4:80], np.s_[76:77, 4:80], 0, 0, (3, 1, 2)),
}
_METHOD_SETTINGS: dict[str, dict[str, Any]] = {
    "rem": {"algo": "rem"},
    "bc": {"algo": "bc"},
    "narrow_bc": {"algo": "bc", "conv_width": 0.5, "actor_hidden": (256,)},  # REM's layer sizes.
}
_GAMES = flags.DEFINE_list("games", list(LAYOUTS), "The games.")
_METHODS = flags.DEFINE_list("methods", ["rem", "narrow_bc"], "The methods to train.")
_SEEDS = flags.DEFINE_list("seeds", ["1"], "The seeds of each trial.")
_DATASET_STEPS = flags.DEFINE_integer("log_steps", 400_000, "Steps of each dataset.")
_EPSILON = 0.2
_EVALUATION_EPISODES = 30
_DEADBAND_PIXELS = 4  # One action moves the paddle about twice this distance in total.


def record_datasets() -> None:
    """Records each game's dataset with an ε-greedy version of the scripted policy."""
    for game in _GAMES.value:
        env = f"atari/{game}"
        episodes = _record_episodes(game, _DATASET_STEPS.value, _EPSILON)
        dataset = Dataset.from_episodes(episodes, env=env, task=envs.get_task(env))
        rem_tsrl.convert(dataset, _get_dataset_path(game))
        print(f"{game}: {_compute_mean_return(episodes):.1f} over {len(episodes) - 1} episodes")


def train_methods() -> None:
    """Trains each method on each dataset, and plots the learning curves."""
    trials = [_create_trial(game, method) for game in _GAMES.value for method in _METHODS.value]
    baselines = {}
    for game in _GAMES.value:
        episodes = list(rem_tsrl.load_dataset(_get_dataset_path(game)))
        baselines[game] = {"dataset mean": _compute_mean_return(episodes)}
    study.run_and_plot_sweep("pixels", trials, _METHODS.value, baselines)


def evaluate_script() -> None:
    """Prints the return of the scripted policy at ε = 0, which exact cloning would reach."""
    for game in _GAMES.value:
        episodes = _record_episodes(game, 40_000, epsilon=0, seed=1)
        print(f"{game}: {_compute_mean_return(episodes):.1f} over {len(episodes) - 1} episodes")


def record_video() -> None:
    """Writes one episode of the trained REM policy to pong.gif."""
    trial_name = sweep_plan.get_directory_name(_create_trial("Pong", "rem"))
    workdir = f"{study.ROOT.value}/pixels/{trial_name}"
    rem_tsrl.evaluate(workdir, eval_episodes=1, video=f"{study.RESULTS.value}/pong.gif")


def _record_episodes(game: str, step_count: int, epsilon: float, seed: int = 0) -> list[Episode]:
    rng = np.random.default_rng(seed)
    with envs.create_environment(f"atari/{game}", seed) as environment:

        def select_action(frame: np.ndarray) -> int:
            if rng.random() < epsilon:
                return int(rng.integers(environment.task.action_size))
            return _track_ball(LAYOUTS[game], frame)

        return list(recording.record_episodes(environment, select_action, step_count))


def _track_ball(layout: ScreenLayout, frame: np.ndarray) -> int:
    """Returns the action that moves the paddle toward the ball's current position."""
    ball, paddle = (
        np.flatnonzero((frame[region] > layout.background_level).any(axis=layout.fixed_axis))
        for region in (layout.ball_region, layout.paddle_region)
    )
    offset = ball.mean() - paddle.mean() if len(ball) and len(paddle) else 0
    return layout.actions[int(offset >= -_DEADBAND_PIXELS) + int(offset > _DEADBAND_PIXELS)]


def _create_trial(game: str, method: str) -> study.Trial:
    protocol = {"seeds": tuple(map(int, _SEEDS.value)), "eval_episodes": _EVALUATION_EPISODES}
    labels = {"task": game, "method": method}
    return {"data": _get_dataset_path(game), **labels, **_METHOD_SETTINGS[method], **protocol}


def _compute_mean_return(episodes: list[Episode]) -> float:
    """Returns the mean over all episodes but the last, which the step limit truncates."""
    return float(np.mean([episode.total_reward for episode in episodes[:-1]]))


def _get_dataset_path(game: str) -> str:
    return f"{study.ROOT.value}/atari_logs/{game}"


if __name__ == "__main__":
    study.main(logs=record_datasets, learn=train_methods, script=evaluate_script, film=record_video)
