"""`collect`: records all experience of an online DQN, a random policy or a saved one as RLDS.

Importing JAX takes longer than recording a small random dataset, so only a policy imports it.
"""

import os
from typing import Any

from rem_tsrl import envs, errors
from rem_tsrl.collection.recorder import Recorder
from rem_tsrl.collection.records import (
    PROGRESS_FILE,
    CollectOptions,
    compute_mean_return,
    read_or_create_progress,
)
from rem_tsrl.data import writer
from rem_tsrl.settings import reject_unknown
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.training import stopping

_FREE_OPTIONS = ("progress", "games")  # These may change when a recording resumes.


def get_dqn_fields() -> dict[str, Any]:
    """Returns the fields of the `dqn` agent that `collect` accepts, by name."""
    from rem_tsrl.collection import online

    fields = online.DQN.get_fields()
    return {name: fields[name] for name in fields if name not in ("steps", "schedule_steps")}


def collect(
    env: envs.Env, steps: int, out: str | os.PathLike[str], **settings: Any
) -> dict[str, Any]:
    """Records a dataset, or resumes an interrupted recording.

    Args:
        env: The environment.
        steps: The number of environment steps to record.
        out: The dataset's directory. The online DQN's work directory is `out/agent`.
        **settings: Fields of `CollectOptions`, and settings of the `dqn` agent.

    Returns:
        A dict of `out`, `steps`, `episodes`, `mean_return` and `last_checkpoint_mean_return`, which
        is the mean return in the last split. Both means omit unfinished Atari games.
    """
    option_values = CollectOptions.select_values(settings)
    dqn_settings = {name: value for name, value in settings.items() if name not in option_values}
    if dqn_settings:
        reject_unknown(settings, [*CollectOptions.get_fields(), *get_dqn_fields()])
    options = CollectOptions(env=envs.get_name(env), steps=steps, **option_values)
    directory, task, agent = Workdir(out), envs.get_task(env), None
    if options.policy == "dqn":
        from rem_tsrl.collection import online

        task = task.replace_history(options.history)
        agent = online.create_online_agent(task, options.env, options.steps, dqn_settings)
    elif dqn_settings:
        raise errors.InputError(f"Only --policy dqn takes {', '.join(dqn_settings)}.")
    if not directory.has_file(PROGRESS_FILE):
        writer.check_directory_unused(directory.path)
    with directory.acquire_lock(), stopping.catch_stop_signals() as stop_event:
        requested = options.values() | {name: repr(getattr(agent, name)) for name in dqn_settings}
        record = read_or_create_progress(directory, requested | dict.fromkeys(_FREE_OPTIONS))
        if sum(split.steps for split in record.splits) < options.steps:
            Recorder(directory, env, options, agent, record, stop_event).record_splits()
    finished = [split for split in record.splits if split.episodes > len(split.unfinished_returns)]
    return {
        "out": str(directory),
        "steps": options.steps,
        "episodes": sum(split.episodes for split in record.splits),
        "mean_return": compute_mean_return(record.splits),
        "last_checkpoint_mean_return": compute_mean_return(finished[-1:] or record.splits),
    }
