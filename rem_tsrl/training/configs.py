"""Creates a run's config, and compares it with the stored config of a resumed run."""

from typing import Any

from rem_tsrl import agents, errors, specs
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.statistics import DatasetStatistics
from rem_tsrl.settings import describe_differences
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.records import DataRecord, NormalizerRecord, RunConfig
from rem_tsrl.storage.workdir import Workdir

_CHANGEABLE_OPTIONS = (
    "checkpoint_every",
    "keep_checkpoints",
    "log_every",
    "eval_every",
    "progress",
    "tdm_from",
    "randomized",
)
_STREAMING_OPTIONS = ("data_memory_gb", "samples_per_frame")


def fit_normalizer(statistics: DatasetStatistics, options: RunOptions, agent: Any) -> Normalizer:
    """Returns the normalizer of a new run.

    Args:
        statistics: The statistics of the dataset.
        options: The run's options, with any action bounds and rate limits.
        agent: The agent whose `rewards` and `centre_pictures` settings apply, or None.
    """
    return Normalizer.fit(
        statistics,
        getattr(agent, "rewards", "scale"),
        options.action_low,
        options.action_high,
        centre=getattr(agent, "centre_pictures", False),
        rates=options.action_rate,
    )


def create_config(
    algo: str,
    agent: Any,
    settings: dict[str, Any],
    options: RunOptions,
    dataset: Dataset,
    statistics: DatasetStatistics,
    normalizer: Normalizer,
) -> RunConfig:
    """Returns the config of a run, without candidates.

    Args:
        algo: The algorithm's name.
        agent: The agent, or any other `Settings` with a `task`.
        settings: The keywords that the user passed to `train`.
        options: The run's options.
        dataset: The training dataset.
        statistics: The statistics of `dataset`.
        normalizer: The run's normalizer.
    """
    data_settings = DataOptions.select_values(settings)
    data = DataRecord(
        name=dataset.name,
        options={name: getattr(DataOptions(**data_settings), name) for name in data_settings},
        fingerprint=statistics.fingerprint,
        signature=tuple(statistics.signature),
        streamed=not statistics.fits_in_memory,
        imputed_columns=dataset.imputed_columns,
        time_range=dataset.period,
        sample_period=dataset.sample_period,
        clipped_rewards=dataset.clipped_rewards,
    )
    return RunConfig(
        algo=algo,
        data=data,
        run=options,
        agent=agent.values(),
        explicit_settings=tuple(agent.select_values(settings)),
        task=agent.task,
        normalizer=NormalizerRecord.model_validate(normalizer),
    )


def get_inherited_settings(
    stored: RunConfig | None, algo: str, agent_class: type[agents.Agent], options: RunOptions
) -> dict[str, Any]:
    """Returns the agent settings that override the preset, unless the user sets them.

    A resumed run keeps the values that it began with, even if the presets have changed since. A
    setting that the agent has gained since keeps its field's default. A new run inherits the `tdm_`
    settings of the run that `options.tdm_from` names.

    Args:
        stored: The stored config, if the run is resumed.
        algo: The algorithm's name.
        agent_class: The algorithm's class.
        options: The run's options.
    """
    if stored:
        if (stored.algo, stored.run.preset) != (algo, options.preset):
            return {}
        defaults = {name: field.default for name, field in agent_class.get_fields().items()}
        values = defaults | stored.agent
        return {name: values[name] for name in values if name not in stored.explicit_settings}
    if not options.tdm_from:
        return {}
    source = Workdir(options.tdm_from).read_run_config()
    if not (algo == source.algo == "tsrl"):
        raise errors.InputError(f"tdm_from needs two tsrl runs, not {source.algo} and {algo}.")
    return get_tdm_settings(source)


def get_tdm_settings(config: RunConfig) -> dict[str, Any]:
    """Returns the agent settings of TSRL's dynamics model.

    Args:
        config: The config of a TSRL run.
    """
    return {name: value for name, value in config.agent.items() if name.startswith("tdm_")}


def check_same_inputs(workdir: Workdir, stored: RunConfig, algo: str, fingerprint: str) -> None:
    """Raises `InputError` unless a resumed run has the stored algorithm and dataset.

    Args:
        workdir: The work directory, for the message.
        stored: Its config.
        algo: The name of the algorithm that is now requested.
        fingerprint: The fingerprint of the dataset that is now given.
    """
    stored_values = {"algo": stored.algo, "data": stored.data.fingerprint}
    _check_equal(workdir, stored_values, {"algo": algo, "data": fingerprint})


def check_same_settings(workdir: Workdir, stored: RunConfig, config: RunConfig) -> None:
    """Raises `InputError` if a resumed run differs in a setting or in user-defined code.

    `steps` may increase, except for `auto`.

    Args:
        workdir: The work directory, for the message.
        stored: Its config.
        config: The config that the current call would create.
    """
    ignored = {*_CHANGEABLE_OPTIONS, *(() if stored.data.streamed else _STREAMING_OPTIONS)}
    if stored.algo != "auto":
        ignored.add("steps")

    def select_compared_values(record: RunConfig) -> dict[str, Any]:
        content = record.model_dump(mode="json", include={"run", "task"})
        task = {"history": record.task.history} if stored.task_from_shapes else content["task"]
        values = content["run"] | task | record.agent
        values |= {name: record.data.options.get(name, "") for name in ("reward", "keep")}
        values["the regularization weight"] = "selected" if record.structure else "fixed"
        return {name: value for name, value in values.items() if name not in ignored}

    _check_equal(workdir, select_compared_values(stored), select_compared_values(config))
    if changes := stored.code.list_changes(config.code):
        raise errors.InputError(
            f"{workdir} holds a run of different code: {specs.format_list(changes)} changed. "
            "Name a new directory."
        )
    if config.steps < stored.steps:
        raise errors.InputError(
            f"{workdir} holds a longer run: steps was {stored.steps}, and is now {config.steps}."
        )


def _check_equal(workdir: Workdir, stored: dict[str, Any], current: dict[str, Any]) -> None:
    if changes := describe_differences(stored, current):
        raise errors.InputError(
            f"{workdir} holds a different run: {changes}. Name a new directory."
        )
