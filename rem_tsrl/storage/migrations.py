"""Converts work directories of formats 1 to 3 to the current format, in memory.

No other module knows an old format. A converted config is written only when its run is resumed.
"""

import re
from typing import Any

import numpy as np

from rem_tsrl import specs
from rem_tsrl.storage.records import RunConfig

FORMAT_VERSION = 4
FIRST_FORMAT_WITH_CHECKSUMS = 2

_Json = dict[str, Any]
_ATARI_STACK_SHAPE = (84, 84, 4)
_UNLIMITED_RATE, _OBSERVATION_RANGE_STDS = 1e30, 1000
_RENAMED_CONFIG_KEYS = {
    "given": "explicit_settings",
    "migrated": "task_from_shapes",
    "scaling": "normalizer",
    "diagnosis": "structure",
}
_RENAMED_DATA_KEYS = {
    "outline": "signature",
    "filled": "imputed_columns",
    "period": "time_range",
    "dqn_replay": "clipped_rewards",
}
_RENAMED_STRUCTURE_KEYS = {
    "logger_history": "behavior_history",
    "logger_remembers": "behavior_has_memory",
    "moved": "endogenous",
    "maybe_moved": "possibly_endogenous",
    "matters": "relevant",
    "luck": "exogenous_share",
}
_RENAMED_POLICIES = {"replay": "trust_region", "holding": "set_point"}
# Those policies held a copy of the ensemble. They now keep only the arrays that they act with.
_ENSEMBLE_COPY = re.compile(r"(clone|near|further|far|set_points)\.models\.(.*)")
_RETAINED_ENSEMBLE_KEYS = {
    "sizes.inputs.mean": "inputs.mean",
    "sizes.inputs.scale": "inputs.scale",
    "sizes.extent": "extent",
    "members.moved": "endogenous",
}
_RENAMED_CANDIDATE_KEYS = {
    "about": "description",
    "believed": "requires_valid_model",
    "reach": "trust_region_radius",
    "after": "warm_start",
    "for_the_leader": "leader_only",
}


def migrate_config(stored: _Json) -> RunConfig:
    """Converts the content of a config.json of any supported format.

    Args:
        stored: The parsed file, including its `format_version`.

    Returns:
        The validated config in the current format.
    """
    if stored["format_version"] == 1:
        stored = _migrate_format_1(stored)
    if stored["format_version"] < FORMAT_VERSION:
        stored = _migrate_formats_2_and_3(stored)
    return RunConfig.model_validate(stored)


def allows_missing_checksum(config: RunConfig) -> bool:
    """Tests whether a run began in format 1, whose checkpoints have no checksum.

    Args:
        config: The run's config.

    Returns:
        True if the run's checkpoint may be of format 1.
    """
    return config.task_from_shapes


def migrate_checkpoint(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Converts a checkpoint of any supported format. A current one is returned unchanged.

    Args:
        arrays: The stored arrays by checkpoint key.

    Returns:
        The arrays under the keys that current agents use.
    """
    migrated = {}
    for key, array in arrays.items():
        # A SHAC candidate is loaded as a `bc` agent, whose state includes Adam's moments.
        if match := re.fullmatch(r"(in_model(?:_longer)?\.actor)\.params\.(.*)", key):
            actor, parameter = match.groups()
            migrated[f"{actor}.adam.count"] = np.zeros(len(array), np.int32)
            for moment in ("mu", "nu"):
                migrated[f"{actor}.adam.{moment}.{parameter}"] = np.zeros_like(array)
        match = _ENSEMBLE_COPY.fullmatch(key)
        if not (match and f"{match[1]}.models.sizes.extent" in arrays):
            migrated[key] = array
        elif name := _RETAINED_ENSEMBLE_KEYS.get(match[2]):
            migrated[f"{match[1]}.{name}"] = array[:, 0] if name == "endogenous" else array
    # These totals are ordered by metric name, and the stages that use dynamics models have renamed
    # metrics. Without the totals, the next row of metrics.csv averages fewer updates.
    totals = migrated.pop("pending_metrics", None)
    if totals is not None and not any(key.startswith("models.") for key in arrays):
        migrated["metric_totals"] = totals
    return migrated


def migrate_format_1_checkpoint(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Moves the layers of format 1's critics, which had no encoder, under `head`.

    Args:
        arrays: The stored arrays by checkpoint key.

    Returns:
        The arrays under the keys of format 2.
    """
    return {
        re.sub(r"^((?:critic|value)\..*params)\.Dense_", r"\1.head.Dense_", key): array
        for key, array in arrays.items()
    }


def migrate_collection_settings(settings: _Json) -> _Json:
    """Returns the settings in a collect.json, with those that earlier releases lacked.

    Args:
        settings: The stored settings.
    """
    return {"algo": "", "history": 0} | settings


def _migrate_format_1(stored: _Json) -> _Json:
    """Converts to format 3. Format 1 had a single observation array, described by its shape."""
    spec, scaling = stored["spec"], stored["scaling"]
    observation_names, action_names, labels = stored["columns"]
    if action_count := spec["num_actions"]:
        labels = tuple(labels or range(action_count))
        actions = [specs.Part("".join(action_names), "label", labels=labels)]
    else:
        actions = [specs.Part(name, "continuous") for name in action_names]
        actions = actions or [specs.Part("", "continuous", (spec["action_size"],))]

    shape, mean = tuple(spec["observation_shape"]), scaling["observation_mean"]
    observations = [specs.Part(name, "vector") for name in observation_names]
    if len(shape) == 3:  # Its policies accepted pixels of any type, as a float32 image does.
        observations = [specs.Part("", "picture", shape)]
    task = specs.Task(tuple(observations) or (specs.Part("", "vector", shape),), tuple(actions))
    if shape == _ATARI_STACK_SHAPE != np.shape(mean):
        is_uint8 = np.ndim(mean) == 3 or np.isclose(scaling["observation_scale"], 1 / 255)
        task = specs.create_atari_task(task.actions) if is_uint8 else task
    per_field = {key: [scaling[key]] for key in ("observation_mean", "observation_scale")}
    return stored | {"migrated": True, "task": task, "scaling": scaling | per_field}


def _migrate_formats_2_and_3(stored: _Json) -> _Json:
    """Converts to format 4. Format 3 only added entries to format 2, over several releases."""
    config = _rename_keys(stored, _RENAMED_CONFIG_KEYS)
    is_dqn_replay = stored["data"]["name"].startswith(("atari/", "tfds:rlu_atari"))
    config["data"] = _rename_keys(
        {"dqn_replay": is_dqn_replay} | stored["data"], _RENAMED_DATA_KEYS
    )
    if "lowest" not in stored["scaling"]:
        config["normalizer"] = stored["scaling"] | _create_inactive_limits(stored["scaling"])
    if structure := stored.get("diagnosis"):
        no_set_points = {"set_points": [False] * len(structure["moved"])}
        config["structure"] = no_set_points | _rename_keys(structure, _RENAMED_STRUCTURE_KEYS)
    config["candidates"] = list(map(_migrate_candidate, stored.get("candidates", ())))
    return config


def _create_inactive_limits(scaling: _Json) -> _Json:
    """Returns action rates and observation bounds so wide that the policy's guards ignore them."""
    mean = np.asarray(scaling["observation_mean"][0], np.float32)
    scale = np.asarray(scaling["observation_scale"][0], np.float32)
    margin = _OBSERVATION_RANGE_STDS / np.where(scale > 0, scale, 1)
    rates = [_UNLIMITED_RATE] * len(scaling["action_low"])
    return {"action_rate": rates, "lowest": mean - margin, "highest": mean + margin}


def _migrate_candidate(stored: _Json) -> _Json:
    candidate = _rename_keys(stored, _RENAMED_CANDIDATE_KEYS)
    if stored.get("deep"):
        candidate["dynamics_model"] = "deep_ensemble"
    candidate["algo"] = _RENAMED_POLICIES.get(stored["algo"], stored["algo"])
    if stored["algo"] == "holding":
        candidate["settings"] = _rename_keys(stored["settings"], {"held": "set_point_indices"})
    if stored["algo"] == "shac":  # Its actor is a `bc` agent's, but it can no longer be trained.
        candidate |= {"algo": "bc", "enabled": False}
    return candidate


def _rename_keys(values: _Json, new_keys: dict[str, str]) -> _Json:
    return {new_keys.get(key, key): value for key, value in values.items()}
