"""Reads a new run's initial arrays from an earlier run, for `tdm_from` and `init_from`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rem_tsrl import agents, errors
from rem_tsrl.settings import describe_differences
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.records import RunConfig
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.training import configs
from rem_tsrl.training.loop import INITIAL_STATE_PREFIX


def load_tdm(config: RunConfig) -> checkpoints.Arrays:
    """Loads the trained dynamics model of the TSRL run that `config.run.tdm_from` names.

    Args:
        config: The new run's config.

    Returns:
        The arrays of a TSRL stage in which only the policy phase remains.
    """
    workdir = Workdir(config.run.tdm_from)
    source, arrays = workdir.read_run_config(), checkpoints.load_checkpoint(workdir)
    if changes := describe_differences(_describe_tdm(source), _describe_tdm(config)):
        raise errors.InputError(f"The dynamics model in {workdir} does not fit: {changes}.")
    if source.candidates:  # All trained candidates have the same model.
        stages = (checkpoints.select_stage(record.name, arrays) for record in source.candidates)
        arrays = next(filter(None, stages), {})
    if arrays.get("updates", 0) < source.agent["tdm_steps"]:
        raise errors.InputError(f"The dynamics model in {workdir} is not finished.")
    indices = _match_seeds(source, config)
    tdm_arrays = {key: array[indices] for key, array in arrays.items() if key.startswith("tdm.")}
    return tdm_arrays | {"updates": np.array(source.agent["tdm_steps"])}


def read_source_config(init_from: str, algo: str) -> RunConfig:
    """Returns the config of the run to start from, which must be a finished run of `algo`.

    Args:
        init_from: That run's work directory.
        algo: The name of the new run's algorithm.
    """
    workdir = Workdir(init_from)
    source = workdir.read_run_config()
    if source.algo != algo:
        raise errors.InputError(f"init_from needs a run of {algo}, but {workdir} is {source.algo}.")
    if not workdir.read_run_summary():
        raise errors.InputError(f"init_from needs a finished run, and {workdir} is not.")
    return source


def load_parameters(
    config: RunConfig, stages: Mapping[str, agents.Trainable]
) -> checkpoints.Arrays:
    """Loads network parameters, but no optimizer state, from the run `config.run.init_from`.

    Each stage takes the parameters of the source's stage with its name, if the shapes match. A
    named agent's stage that the source lacks takes those of the source's final policy.

    Args:
        config: The new run's config.
        stages: The new run's trainables by stage name.

    Returns:
        The parameters under `INITIAL_STATE_PREFIX`, as the `arrays` of a `Loop`.
    """
    workdir = Workdir(config.run.init_from)
    source, arrays = workdir.read_run_config(), checkpoints.load_checkpoint(workdir)
    indices = _match_seeds(source, config)
    final_stage = source.candidates[arrays["chosen"][indices[0]]].name if source.candidates else ""
    policy_stages = {record.name for record in config.candidates} or {""}
    parameters: checkpoints.Arrays = {}
    has_policy = False
    for stage, trainable in stages.items():
        stored = checkpoints.select_stage(stage, arrays) if stage and final_stage else {}
        if not stored and stage in policy_stages and config.algo != "auto":
            stored = checkpoints.select_stage(final_stage, arrays)
        # A source without a mixture network leaves the new one at its initialization.
        shapes = {
            key: shape
            for key, shape in _get_parameter_shapes(trainable).items()
            if key in stored or "mixture" not in key.split(".")
        }
        if shapes and all(key in stored and stored[key].shape[1:] == shapes[key] for key in shapes):
            matched = {key: stored[key][indices] for key in shapes}
            parameters |= checkpoints.add_stage_prefix(stage, matched)
            has_policy |= stage in policy_stages
    if not has_policy:
        changes = describe_differences(source.agent, config.agent) or "it tried other candidates"
        raise errors.InputError(f"The networks in {workdir} do not fit this run: {changes}.")
    return checkpoints.add_stage_prefix(INITIAL_STATE_PREFIX, parameters)


def _get_parameter_shapes(trainable: agents.Trainable) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the online and target parameters by checkpoint key."""
    leaves = checkpoints.flatten_state(jax.eval_shape(trainable.init, jax.random.key(0)))
    return {
        key: leaf.shape
        for key, leaf in leaves.items()
        if leaf.size and {"params", "target"} & set(key.split("."))
    }


def _describe_tdm(config: RunConfig) -> dict[str, Any]:
    """Returns the values that two runs must share for one to reuse the other's dynamics model."""
    bounds = config.normalizer.model_dump(include={"action_low", "action_high"})
    inputs = {"data": config.data.fingerprint, "inputs": config.task.input_size}
    return inputs | bounds | configs.get_tdm_settings(config)


def _match_seeds(source: RunConfig, config: RunConfig) -> list[int]:
    """Returns each seed's index in the source run, or 0 for a seed that the source lacks."""
    source_seeds = source.run.seeds
    return [source_seeds.index(seed) if seed in source_seeds else 0 for seed in config.run.seeds]
