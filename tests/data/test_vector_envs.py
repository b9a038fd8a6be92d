import gymnasium
import numpy as np
import pytest

from rem_tsrl import errors, load_dataset
from tests import helpers
from tests.data import recordings

STEP_COUNT, ENV_COUNT = 150, 4


def record_gymnasium(env_id, autoreset_mode):
    """Returns (time, env, ...) arrays, and the true transitions as the environments saw them."""
    transitions = []

    class Recorder(gymnasium.Wrapper):
        def reset(self, **kwargs):
            self.observation, info = super().reset(**kwargs)
            return self.observation, info

        def step(self, action):
            result = super().step(action)
            values = self.observation, action, np.float32(result[1]), result[2], result[0]
            transitions.append((*(np.squeeze(value).tolist() for value in values), result[3]))
            self.observation = result[0]
            return result

    envs = gymnasium.vector.SyncVectorEnv(
        [lambda: Recorder(gymnasium.make(env_id, max_episode_steps=20))] * ENV_COUNT,
        autoreset_mode=gymnasium.vector.AutoresetMode[autoreset_mode.upper()],
    )
    envs.action_space.seed(0)
    observations, rows = envs.reset(seed=0)[0], []
    for _ in range(STEP_COUNT):
        actions = envs.action_space.sample()
        next_observations, rewards, terminated, truncated, _ = envs.step(actions)
        rows.append((observations, actions, rewards, terminated, truncated, next_observations))
        observations = next_observations
        if autoreset_mode == "disabled" and (terminated | truncated).any():
            observations = envs.reset(options={"reset_mask": terminated | truncated})[0]
    columns = map(np.array, zip(*rows, strict=True))
    return dict(zip(recordings.FIELDS, columns, strict=False)), transitions


@pytest.mark.parametrize("autoreset_mode", ["next_step", "same_step", "disabled"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_gymnasium_vector_envs_give_only_true_transitions(env_id, autoreset_mode):
    arrays, transitions = record_gymnasium(env_id, autoreset_mode)
    expected = sorted(
        (observation, action, reward, terminated, [] if terminated else next_observation)
        for observation, action, reward, terminated, next_observation, truncated in transitions
        if terminated or not truncated or autoreset_mode != "same_step"
    )
    for source in (arrays, recordings.interleave_rows(arrays)):
        assert recordings.sort_transitions(load_dataset(source)) == expected

    del arrays["next_obs"]
    actual = recordings.sort_transitions(load_dataset(arrays))
    assert all(transition in expected for transition in actual)
    assert len(actual) >= len(transitions) - ENV_COUNT - arrays["truncated"].sum()
    with pytest.raises(errors.InputError, match="row 0 .* row 4.*--num_envs 4"):
        load_dataset(recordings.interleave_rows(arrays))
    interleaved = load_dataset(recordings.interleave_rows(arrays), num_envs=4)
    assert recordings.sort_transitions(interleaved) == actual


@pytest.mark.parametrize("env_count", [2, 3, 16, 100])
@pytest.mark.parametrize("correlation", [0.5, 0.99])
def test_interleaved_rows_are_detected_from_their_values(env_count, correlation):
    states = np.random.default_rng(0).normal(size=(300, env_count, 2))
    for step in range(1, len(states)):
        states[step] += correlation * states[step - 1]
    arrays = helpers.create_arrays(300 * env_count, length=10**6)
    arrays["observations"] = states.reshape(-1, 2)
    with pytest.raises(errors.InputError, match=f"--num_envs {env_count} .*--num_envs 1 "):
        load_dataset(arrays)
    assert len(list(load_dataset(arrays, num_envs=1))) == 1
    assert len(list(load_dataset(arrays, num_envs=env_count))) == env_count


def test_interleaved_noise_is_detected_from_simultaneous_timeouts():
    arrays = helpers.create_arrays(300, length=10**6) | {"timeouts": np.arange(300) % 30 >= 27}
    with pytest.raises(errors.InputError, match="--num_envs 3"):
        load_dataset(arrays)


@pytest.mark.parametrize("signal", ["noise", "cycle", "sine", "alternation"])
def test_one_environment_is_not_taken_for_several(signal):
    rng = np.random.default_rng(0)
    for row_count in (20, 50, 200, 2000):
        steps, values = np.arange(row_count), rng.normal(size=row_count)
        if signal == "cycle":
            values = steps % 4 + 0.05 * values
        elif signal == "sine":
            values = np.sin(2 * np.pi * steps / 24 + 0.02 * values.cumsum())
        elif signal == "alternation":
            for step in steps[1:]:
                values[step] -= 0.7 * values[step - 1]
        arrays = helpers.create_arrays(row_count, length=10**6) | {"observations": values}
        assert len(list(load_dataset(arrays))) == 1


def test_ambiguous_resets_in_one_environment_are_kept_and_reported():
    arrays = helpers.create_arrays(200, length=5)
    dataset = load_dataset(arrays | {"rewards": 1.0 * arrays["terminals"]})
    assert sum(map(len, dataset)) == 200
    assert "such as row 5, has a reward of 0 and may be a reset" in dataset.notes[-1]


def create_noise_arrays(step_count, env_count):
    arrays = helpers.create_arrays(step_count * env_count, length=10**6)
    return {k: v.reshape(step_count, env_count, *v.shape[1:]) for k, v in arrays.items()}


def test_ambiguous_time_axis_names_its_flag():
    arrays = create_noise_arrays(20, 30)
    with pytest.raises(errors.InputError, match=r"\(20, 30\).*--time_axis 0"):
        load_dataset(arrays)
    assert list(map(len, load_dataset(arrays, time_axis="0"))) == [20] * 30
    assert list(map(len, load_dataset(arrays, time_axis="1"))) == [30] * 20


def test_ambiguous_autoreset_mode_names_its_flag():
    arrays = create_noise_arrays(100, 4)
    arrays["terminals"][9::10] = True
    arrays["rewards"] = 1.0 * arrays["terminals"]
    with pytest.raises(errors.InputError, match="row 40, .*--autoreset_mode next_step"):
        load_dataset(arrays)
    for mode, step_count in [("same_step", 400), ("next_step", 364)]:
        assert sum(map(len, load_dataset(arrays, autoreset_mode=mode))) == step_count
    arrays["terminals"][10, 2] = True
    with pytest.raises(errors.InputError, match="next_step, but row 42"):
        load_dataset(arrays, autoreset_mode="next_step")


@pytest.mark.parametrize("env_count", [1, 3])
def test_observations_may_have_one_more_time_step(env_count):
    episodes = recordings.generate_episodes(seed=0)
    arrays = recordings.record_vector_loop(episodes, "next_step", env_count)
    arrays["obs"] = np.concatenate([arrays["obs"], arrays["next_obs"][-1:]])
    dataset = load_dataset(recordings.drop_keys(arrays, "next_obs", "final_obs"))
    assert recordings.sort_transitions(dataset) == recordings.sort_transitions(episodes * env_count)
    assert dataset.task.observations[0].shape == (3,)
