"""Converts the steps of an RLDS episode to an `Episode`."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import action_metadata, episode, images, parts
from rem_tsrl.data.dataset import format_count_note
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import accounting, antmaze, resizing, rl_unplugged
from rem_tsrl.data.readers.tfds_directory import Feature

# The key, in each step and in the metadata, of what `convert` stores beyond standard RLDS.
EXTENSION_KEY = "rem_tsrl"

Steps = dict[str, Any]  # An episode's arrays by path, with time as the first axis.
Converter = Callable[[Steps], Episode]


class StepLayout:
    """Selects the features of a step that are read, and packs them into an episode's arrays.

    Args:
        features: Every feature of a step, by path.
        options: Selects the keys and the image size.
        metadata: What `convert` stored. Its datasets are always read whole.

    Attributes:
        task: The parts of the selected features.
        scalar_paths: The paths of the reward and the flags.
        paths: The paths of all features that are read.
        notes: Reports the features that are not read.
    """

    def __init__(
        self, features: Mapping[str, Feature], options: DataOptions, metadata: dict[str, Any]
    ) -> None:
        def select_paths(field: str, keys: tuple[str, ...]) -> dict[str, str]:
            paths = {
                path.partition("/")[2]: path
                for path, feature in features.items()
                if path.partition("/")[0] == field and np.dtype(feature.dtype).kind in "fiub"
            }
            if not paths:
                raise errors.InputError(
                    f"its steps have no numeric `{field}`. Found: {list(features)}"
                )
            names = parts.select_paths(list(paths), () if metadata else keys, f"{field}_keys")
            return {name: paths[name] for name in names}

        def infer_parts(paths: dict[str, str], infer_part: Callable[..., Any]) -> parts.Parts:
            return tuple(
                infer_part(name, features[path].shape, features[path].dtype)
                for name, path in paths.items()
            )

        self._observation_paths = select_paths("observation", options.observation_keys)
        self._action_paths = select_paths("action", options.action_keys)
        self._stored_task = metadata.get("task")
        fields = ("reward", "is_terminal" if "is_terminal" in features else "discount")
        self.scalar_paths = [p for p in features if p in fields or p.startswith(EXTENSION_KEY)]
        self.paths = [*self._observation_paths.values(), *self._action_paths.values()]
        self._metadata_paths = [
            _find_metadata_path(features, flag, getattr(options, flag), field)
            for flag, field in [
                ("propensity_key", "propensity"),
                ("action_mask_key", "action_mask"),
            ]
        ]
        self.paths += [*self.scalar_paths, *filter(None, self._metadata_paths)]
        unread_paths = [
            path
            for path in features
            if path.startswith(("observation", "action", "reward")) and path not in self.paths
        ]
        self.notes = format_count_note("parts that are not read", unread_paths)
        task = specs.Task(
            infer_parts(self._observation_paths, parts.infer_observation_part),
            infer_parts(self._action_paths, parts.infer_action_part),
        )
        if mask_path := self._metadata_paths[1]:
            task = action_metadata.enable_action_masks(task, math.prod(features[mask_path].shape))
        self.task = task if metadata else resizing.resize_task(task, options.target_image_size)
        self._channels_first = {part.name for part in task.images if part.channels_first}

    def load_images(self, path: str, feature: Feature, files: list[bytes], origin: str) -> Any:
        """Returns an episode's images with the declared channels and the task's size.

        Args:
            path: The path of the image feature.
            feature: That feature.
            files: The image file of each step.
            origin: The episode's location, for error messages.
        """
        shapes = {part.name: part.frame_shape for part in self.task.images}
        shape = shapes.get(path.partition("/")[2], feature.shape)
        loaded = images.load_images(files, origin, shape, resize=self.task.resized)
        return loaded if path.partition("/")[2] in shapes else np.reshape(loaded, (-1, *shape))

    def pack_steps(self, steps: Steps) -> Steps:
        """Returns `steps` with one packed `observation`, one packed `action` and a `reward`.

        Args:
            steps: An array for each of `paths`.
        """
        observations = {name: steps[path] for name, path in self._observation_paths.items()}
        actions = {name: steps[path] for name, path in self._action_paths.items()}
        for part in self.task.images if self.task.resized else ():
            frames = observations[part.name]
            frames = np.moveaxis(frames, 1, -1) if part.name in self._channels_first else frames
            observations[part.name] = images.resize_images(frames, part.frame_shape[:2])
        if len(observations) == 1:
            packed = parts.pack_observations(self.task, *observations.values())
        elif self._stored_task:  # `convert` stores the packed fields, in order.
            packed = parts.pack_fields(self._stored_task, list(observations.values()))
        else:
            packed = parts.pack_observations(self.task, observations)
        return steps | {
            "observation": packed,
            "action": parts.pack_actions(self.task, actions),
            "reward": episode.convert_rewards(steps.get("reward", np.zeros(len(packed)))),
        }

    def convert_steps(self, converter: Converter, steps: Steps) -> Episode:
        """Returns the episode of `steps`, with any propensities and action masks.

        Args:
            converter: The dataset's converter.
            steps: An array for each of `paths`.
        """
        metadata = (steps.get(path) for path in self._metadata_paths)
        return action_metadata.attach_metadata(
            converter(self.pack_steps(steps)), self.task, *metadata
        )


def _find_metadata_path(features: Mapping[str, Feature], flag: str, key: str, field: str) -> str:
    """Returns the path at which `convert` stored `field`, or else `key`, which may be empty."""
    if (path := f"{EXTENSION_KEY}/{field}") in features:
        return path
    if key and key not in features:
        raise errors.create_unknown_name_error(f"step field in --{flag}", key, features)
    return key


def select_builder_converter(name: str, config: str, options: DataOptions) -> Converter | None:
    """Returns the converter for TFDS's Atari or D4RL builders, which depart from RLDS, or None.

    Args:
        name: The TFDS builder's name.
        config: The name of its configuration.
        options: Supplies `shift_rewards`.
    """

    def convert_atari_steps(steps: Steps) -> Episode:
        arrays = steps["observation"], steps["action"], steps["reward"]
        return rl_unplugged.create_atari_episode(*arrays, steps["is_terminal"][-1], options)

    def convert_d4rl_steps(steps: Steps) -> Episode:
        # Where the builder appends a final step, its observation is zero or the file's last one.
        terminated = steps["is_terminal"][-1]
        stop = -1 if terminated or re.match(r"d4rl_mujoco_\w+/v[12]", f"{name}/{config}") else None
        arrays = (steps[field][:stop] for field in ("observation", "action", "reward"))
        result = episode.create_padded_episode(*arrays, terminated=terminated)
        if name != "d4rl_antmaze":
            return result
        resets = antmaze.is_reset(result.observations[:-1], result.observations[1:])
        return dataclasses.replace(result, has_successor=result.has_successor & ~resets)

    if name.startswith("rlu_atari"):
        return convert_atari_steps
    return convert_d4rl_steps if name.startswith("d4rl_") else None


def convert_extended_steps(steps: Steps) -> Episode:
    """Returns an episode that `convert` wrote, whose extra fields hold the exact flags.

    Args:
        steps: The result of `StepLayout.pack_steps`.
    """
    observations = steps["observation"]
    step_count = int(steps[f"{EXTENSION_KEY}/has_action"].sum())
    return Episode(
        observations if step_count < len(observations) else episode.pad_observations(observations),
        steps["action"][:step_count],
        steps["reward"][:step_count],
        steps[f"{EXTENSION_KEY}/terminal"][:step_count],
        steps[f"{EXTENSION_KEY}/has_successor"][:step_count],
    )


def create_standard_converter(
    sample: Sequence[Steps], last_reward: str, scope: str
) -> tuple[Converter, list[str]]:
    """Decides whether the last step's reward and discount are padding, as RLDS specifies.

    Args:
        sample: The scalar features of the first episodes.
        last_reward: The `--last_reward` option.
        scope: Says in notes which episodes `sample` holds, unless it holds all.

    Returns:
        The converter, and notes that account for the last steps.
    """
    notes = []

    def add_note(description: str, mask: Any) -> None:
        notes.extend(
            format_count_note(description + scope, np.flatnonzero(mask).tolist(), "episode")
        )

    rewards = [episode.convert_rewards(steps.get("reward", [0])) for steps in sample]
    last_rewards = np.array([values[-1:].sum() for values in rewards])
    if not last_reward:
        others = np.concatenate([np.zeros(0), *(values[:-1] for values in rewards)])
        # Where the padding is evidently 0, any other value in a later episode is a reward.
        if not last_rewards.any() or accounting.has_only_last_rewards(others, last_rewards):
            last_reward = "train"
    action = (
        "added to the last transition (--last_reward ignore drops them)"
        if last_reward == "train"
        else "dropped as padding (--last_reward train adds them to the last transition)"
    )
    add_note(
        f"rewards of is_last steps, which sum to {last_rewards.sum():g}, {action}", last_rewards
    )

    uses_last_discount = False
    if sample and "discount" in sample[0]:
        zeros = [np.ravel(steps["discount"]) == 0 for steps in sample]
        has_last_zero = np.array([is_zero[-1:].any() for is_zero in zeros])
        is_terminated = np.array([is_zero[:-1].any() for is_zero in zeros])
        if not is_terminated.any() and has_last_zero.all():
            description = "episodes read as truncated, as only the padding step has a discount of 0"
            add_note(description, has_last_zero)
        elif (
            not is_terminated.any()
        ):  # As in dm_env, each discount comes with the next observation.
            uses_last_discount, is_terminated = True, has_last_zero
        add_note(
            "episodes that a discount of 0 terminates, as is_terminal is absent", is_terminated
        )

    def convert_steps(steps: Steps) -> Episode:
        observations, actions, rewards = steps["observation"], steps["action"], steps["reward"]
        is_terminal = np.zeros(len(rewards), bool)  # Of each observation.
        if "is_terminal" in steps:
            is_terminal = episode.convert_flags(steps["is_terminal"], "is_terminal")
        elif "discount" in steps:
            is_zero = np.ravel(steps["discount"]) == 0
            is_terminal[1:] = is_zero[:-1]
            is_terminal[-1:] |= is_zero[-1:] & uses_last_discount
        if last_reward == "train" and rewards[-1:].any():
            if len(rewards) == 1:  # There is no earlier transition, so this action is valid.
                return episode.create_padded_episode(
                    observations, actions, rewards, terminated=True
                )
            rewards = np.append(rewards[:-2], [rewards[-2:].sum(), rewards[-1]])
        # A terminal observation may be padding too.
        return Episode(observations, actions[:-1], rewards[:-1], is_terminal[1:], ~is_terminal[1:])

    return convert_steps, notes
