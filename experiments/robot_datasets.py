"""Million-step locomotion datasets, recorded with the behavior policies in D4RL's files."""

import pathlib
from collections.abc import Callable

import h5py
import numpy as np

import rem_tsrl
from experiments import study
from rem_tsrl import envs
from rem_tsrl.data import Dataset
from rem_tsrl.envs import recording

_STEP_COUNT = 1_000_000
_LOG_STD_BOUNDS = -20, 2


def ensure_dataset(robot: str) -> str:
    """Returns the path of the robot's dataset, after recording it if it does not exist."""
    path = pathlib.Path(study.ROOT.value, "robot_logs", robot)
    env = f"d4rl/{robot}"
    if not (path / "dataset_info.json").exists():
        with envs.create_environment(env, 0) as environment:
            policy = _load_behavior_policy(robot)
            episodes = list(recording.record_episodes(environment, policy, _STEP_COUNT))
        rem_tsrl.convert(Dataset.from_episodes(episodes, env=env), path)
    return str(path)


def _load_behavior_policy(robot: str) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the SAC policy whose weights are in the metadata of D4RL's `medium` file."""
    with h5py.File(pathlib.Path(study.DATA_ROOT.value, f"{robot}_medium-v2.hdf5")) as file:
        *hidden_layers, mean_layer, log_std_layer = (
            (file[f"metadata/policy/{name}/weight"][()], file[f"metadata/policy/{name}/bias"][()])
            for name in ("fc0", "fc1", "last_fc", "last_fc_log_std")
        )
    rng = np.random.default_rng(0)

    def sample_action(observation: np.ndarray) -> np.ndarray:
        features = observation
        for weight, bias in hidden_layers:
            features = np.maximum(weight @ features + bias, 0)
        mean, log_std = (weight @ features + bias for weight, bias in (mean_layer, log_std_layer))
        std = np.exp(np.clip(log_std, *_LOG_STD_BOUNDS))
        return np.tanh(rng.normal(mean, std)).astype(np.float32)

    return sample_action
