"""Restores agents and policies from a work directory."""

import dataclasses
import functools
import operator
import os
from collections.abc import Sequence

import jax

from rem_tsrl import agents, cache, errors, model_based
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.deployment import monitor_files
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.records import RunConfig
from rem_tsrl.storage.workdir import Workdir


def load_policy(
    workdir: str | os.PathLike[str],
    seed: int | None = None,
    algo: agents.Algo | None = None,
    checkpoint: int | None = None,
) -> Policy:
    """Loads one seed's policy, with its monitor if a validated model has evaluated it.

    Args:
        workdir: The run's work directory.
        seed: One of the run's seeds. The default is the first.
        algo: The agent class or its `module:Class` name. It is required only for a user-defined
            agent, because a module that a stored config names is never imported.
        checkpoint: The update count of a checkpoint that `keep_checkpoints` retained, whose policy
            has no monitor. The default is the latest.

    Returns:
        The policy, which takes observations and returns actions in the dataset's units.
    """
    seed = Workdir(workdir).read_run_config().run.seeds[0] if seed is None else seed
    return load_policies(workdir, (seed,), algo, checkpoint)[seed]


def load_policies(
    workdir: str | os.PathLike[str],
    seeds: tuple[int, ...] = (),
    algo: agents.Algo | None = None,
    checkpoint: int | None = None,
) -> dict[int, Policy]:
    """Loads several seeds' policies.

    Args:
        workdir: The run's work directory.
        seeds: Some of the run's seeds. The default is all of them.
        algo: As for `load_policy`.
        checkpoint: As for `load_policy`.

    Returns:
        The policies by seed, in the order of `seeds`.
    """
    cache.evict_compiled_programs()
    directory = Workdir(workdir)
    config, arrays = directory.read_run_config(), checkpoints.load_checkpoint(directory, checkpoint)
    if config.candidates and "chosen" not in arrays:
        raise errors.InputError(f"{workdir} has not chosen its policy yet. Run it again to resume.")
    if not config.candidates:
        pretraining_phases = restore_agent(config, algo).phases()[:-1]
        if arrays["updates"] <= sum(phase.steps for phase in pretraining_phases):
            raise errors.InputError(
                f"{workdir} has not begun to train its policy. Run it again to resume."
            )
    policies = restore_selected_policies(config, arrays, algo)
    if missing := [seed for seed in seeds if seed not in policies]:
        raise errors.InputError(f"{workdir} has no seed {missing[0]}. It has {list(policies)}.")
    policies = {seed: policies[seed] for seed in seeds or policies}
    if checkpoint in (None, checkpoints.find_latest_update(directory)):
        for seed, policy in policies.items():
            monitor = monitor_files.read_monitor(directory, seed, config)
            policies[seed] = dataclasses.replace(policy, monitor=monitor)
    return policies


def restore_selected_policies(
    config: RunConfig, arrays: checkpoints.Arrays, algo: agents.Algo | None
) -> dict[int, Policy]:
    """Restores each seed's selected candidate or, if the run has no candidates, its agent.

    Args:
        config: The run's config.
        arrays: A whole checkpoint. Its `chosen` entry, shaped (seeds,), has candidate indices.
        algo: As for `load_policy`.

    Returns:
        The policies by seed.
    """
    seeds = config.run.seeds

    @functools.cache
    def restore_policies(candidate: int | None) -> dict[int, Policy]:
        agent = restore_agent(config, algo, candidate)
        stage = "" if candidate is None else config.candidates[candidate].name
        states = restore_states(config, agent, checkpoints.select_stage(stage, arrays))
        return create_seed_policies(seeds, agent, states, restore_normalizer(config))

    if not config.candidates:
        return restore_policies(None)
    selection = zip(seeds, arrays["chosen"].tolist(), strict=True)
    return {seed: restore_policies(candidate)[seed] for seed, candidate in selection}


def restore_states(
    config: RunConfig, trainable: agents.Trainable, arrays: checkpoints.Arrays
) -> agents.State:
    """Restores the states of all seeds.

    Args:
        config: The run's config.
        trainable: The agent or dynamics model whose `init` defines the state's structure.
        arrays: The arrays of its stage.

    Returns:
        A state whose arrays have a leading seed axis.
    """
    keys = jax.ShapeDtypeStruct((len(config.run.seeds),), jax.random.key(0).dtype)
    template = jax.eval_shape(jax.vmap(trainable.init), keys)
    for key, leaf in checkpoints.flatten_state(template).items():
        if leaf.size and (key not in arrays or arrays[key].shape != leaf.shape):
            raise errors.InputError(
                f"The checkpoint has no array {key} of shape {leaf.shape}, which "
                f"{type(trainable).__name__} needs. Its code may have changed since the run."
            )
    return checkpoints.unflatten_state(template, arrays)


def create_seed_policies(
    seeds: Sequence[int], agent: agents.Agent, states: agents.State, normalizer: Normalizer
) -> dict[int, Policy]:
    """Returns a policy for each seed.

    Args:
        seeds: The seeds, in the order of the leading axis of `states`.
        agent: The agent that all seeds trained.
        states: A state whose arrays have a leading seed axis.
        normalizer: The run's normalizer.
    """
    return {
        seed: Policy(agent, jax.tree.map(operator.itemgetter(index), states), normalizer)
        for index, seed in enumerate(seeds)
    }


def restore_normalizer(config: RunConfig) -> Normalizer:
    """Returns a run's normalizer.

    Args:
        config: The run's config.
    """
    return Normalizer(**dict(config.normalizer))


def restore_agent(
    config: RunConfig, algo: agents.Algo | None = None, candidate: int | None = None
) -> agents.Agent:
    """Returns the agent that a config describes, without importing any module that it names.

    Args:
        config: The run's config.
        algo: As for `load_policy`.
        candidate: An index into `config.candidates`, or None for the run's own agent.
    """
    task, stored_name, settings = config.task, config.algo, config.agent
    if candidate is not None:
        record = config.candidates[candidate]
        task, stored_name = task.replace_history(record.history), record.algo
        settings = settings | record.settings
        algo = None if algo == "auto" else algo
    if algo is None and ":" in stored_name:
        raise errors.InputError(
            f"This run's algorithm is {stored_name}, and opening a run imports no code by itself. "
            f"Give --algo {stored_name}, or `algo` from Python."
        )
    name = agents.get_algorithm_name(algo or stored_name)
    if name.rpartition(":")[2] != stored_name.rpartition(":")[2]:
        raise errors.InputError(f"This run's algorithm is {stored_name}, not {name}.")
    agent_class = model_based.find_policy_class(algo or stored_name)
    return agent_class(task=task, **agent_class.select_values(settings))
