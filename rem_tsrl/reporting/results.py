"""Finds the runs under some directories, and labels each with a method and a task."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rem_tsrl import envs, errors, files
from rem_tsrl.data.dataset import wrap_read_errors
from rem_tsrl.data.options import DataOptions
from rem_tsrl.storage import sweep_plan
from rem_tsrl.storage.records import RunConfig, Summary
from rem_tsrl.storage.sweep_plan import Trial
from rem_tsrl.storage.workdir import CONFIG, ESTIMATE, Workdir

Curve = dict[int, float]  # Scores by update count, in ascending order of the count.

# The settings of a single run that count as explicit if they are not zero or empty.
_RUN_SETTINGS = ("history", "model_steps", "action_low", "action_high", "num_actions")
_TASK_SETTINGS = {"env", *DataOptions.get_fields()}
# Runs that differ only in these are pooled.
_IGNORED_SETTINGS = {"data", "seeds", "tdm_from", "data_memory_gb", *sweep_plan.LABELS}
_IGNORED_SETTINGS |= {"progress", "log_every", "checkpoint_every", "eval_every", "keep_checkpoints"}


@dataclasses.dataclass
class Run:
    """A work directory, or a sweep's trial that has none yet.

    Attributes:
        workdir: The work directory.
        method: The label of its algorithm and settings.
        task: The label of its dataset and environment.
        status: "done", "running", "failed", "stopped" or "missing".
        cause: The last line of a failed trial's error.
        summary: The summary of a finished run.
    """

    workdir: Workdir
    method: str
    task: str
    status: str
    cause: str
    summary: Summary | None

    @property
    def is_scored(self) -> bool:
        """Whether it finished with an evaluation in an environment."""
        return bool(self.summary and self.summary.returns)

    @property
    def reference_returns(self) -> tuple[float, float] | None:
        """The returns that score 0 and 100 in its environment, if they are known."""
        if not (self.summary and self.summary.normalized_scores):
            return None
        return next(iter(envs.get_reference_returns(self.summary.env).values()), None)

    def read_curves(self, *, normalized: bool = False) -> list[Curve]:
        """Returns the evaluations of each seed's selected policy during training.

        Args:
            normalized: Whether to convert the returns to per cent of `reference_returns`.
        """
        assert self.summary
        low, high = (self.reference_returns if normalized else None) or (0, 100)
        evaluations = [row for row in self.workdir.read_metrics() if "return" in row]
        curves = []
        for index, seed in enumerate(self.summary.seeds):
            rows = [row for row in evaluations if row["seed"] == seed]
            if self.summary.chosen:
                prefix = f"{self.summary.chosen[index]}/"
                rows = [row for row in rows if row["phase"].startswith(prefix)] or rows[-1:]
            returns = {row["step"]: row["return"] for row in rows}
            returns = returns or {self.summary.steps: self.summary.returns[index]}
            curves.append({k: (returns[k] - low) * (100 / (high - low)) for k in sorted(returns)})
        return curves

    def read_settings(self) -> list[dict[str, Any]]:
        """Returns the preset, any selected candidate and the agent settings of each seed."""
        assert self.summary
        config = self.workdir.read_run_config()
        shared = {"preset": config.run.preset} | ({} if config.algo == "auto" else config.agent)
        records = {record.name: record.settings for record in config.candidates}
        selected = self.summary.settings or [records.get(name, {}) for name in self.summary.chosen]
        return [
            {"candidate": name} | shared | settings
            for name, settings in zip(self.summary.chosen, selected, strict=False)
        ] or [shared] * len(self.summary.seeds)

    def read_estimates(self) -> list[dict[str, Any]]:
        """Returns the off-policy estimates of the run's current policies, one per seed."""
        return self.workdir.read_current_result(ESTIMATE).get("by_seed", [])


def find_runs(directories: Iterable[str | os.PathLike[str]]) -> list[Run]:
    """Returns the runs, with labels that differ wherever their data or settings do.

    Args:
        directories: Work directories, sweeps, or directories that contain them at any depth.
    """
    trials: dict[str, Trial] = {}
    for directory in directories:
        if not (new_trials := dict(_find_trials(Workdir(directory)))):
            raise errors.InputError(f"There is no work directory or sweep in {directory}.")
        trials = trials | new_trials | trials  # The first entry for a directory takes precedence.
    workdirs = list(map(Workdir, trials))
    configs = [w.read_run_config() if w.has_file(CONFIG) else None for w in workdirs]
    names_by_fingerprint: dict[str, str] = {}
    for trial, config in zip(trials.values(), configs, strict=True):
        if config:  # The same data under several names gets the first of them.
            trial["data"] = names_by_fingerprint.setdefault(config.data.fingerprint, trial["data"])
    labels = _create_labels(list(trials.values()), configs)
    return [
        Run(workdir, method, task, *sweep_plan.get_status(workdir), workdir.read_run_summary())
        for workdir, (method, task) in zip(workdirs, labels, strict=True)
    ]


def _find_trials(directory: Workdir) -> Iterator[tuple[str, Trial]]:
    """Yields the path and explicit settings of each run in or under `directory`."""
    if directory.has_file(sweep_plan.PLAN):
        with wrap_read_errors(str(directory.path / sweep_plan.PLAN)):
            for name, trial in directory.read_json(sweep_plan.PLAN).items():
                source = {"algo": trial["algo"], "data": sweep_plan.get_data_name(trial)}
                yield str(directory.path / name), trial | source
    elif directory.has_file(CONFIG):
        config = directory.read_run_config()
        run, agent = config.run.values(), config.agent
        trial = {"algo": config.algo, "preset": run["preset"], "env": run["env"]}
        trial |= {name: run[name] for name in _RUN_SETTINGS if run[name]} | config.data.options
        trial |= {name: agent[name] for name in config.explicit_settings if name in agent}
        yield str(directory), trial | {"data": config.data.name}
    elif directory.path.is_dir():
        for child in files.list_children(directory.path):
            if child.is_dir() and not child.name.startswith("."):
                yield from _find_trials(Workdir(child))


def _create_labels(trials: list[Trial], configs: list[RunConfig | None]) -> list[tuple[str, str]]:
    """Returns each trial's method and task. Runs with equal pairs are pooled as seeds."""
    fingerprints = [config.data.fingerprint if config else "" for config in configs]
    tasks = _create_task_labels(trials, fingerprints)
    methods = [trial.get("method") or trial["algo"] for trial in trials]
    # A method that the user labelled may have different settings on different tasks.
    scopes = [task if "method" in t else "" for t, task in zip(trials, tasks, strict=True)]
    methods = _append_differences(methods, scopes, trials, _is_method_setting)
    # Presets depend on the data and on the release, so the resolved settings are compared too.
    cells = list(zip(tasks, fingerprints, strict=True))
    settings = [
        config.run.values() | config.agent | {"history": config.task.history} if config else {}
        for config in configs
    ]
    methods = _append_differences(methods, cells, settings, _is_method_setting)
    return list(zip(methods, tasks, strict=True))


def _create_task_labels(trials: list[Trial], fingerprints: list[str]) -> list[str]:
    """Returns the tasks. One that the user labelled may pool datasets and values of `data_seed`."""
    basenames = {trial["data"]: os.path.basename(trial["data"].rstrip("/")) for trial in trials}
    counts = collections.Counter(basenames.values())
    names = {k: v if counts[v] == 1 and not v.isdigit() else k for k, v in basenames.items()}
    settings = [trial | {"data_seed": None} if "task" in trial else trial for trial in trials]
    tasks = [trial.get("task") or names[trial["data"]] for trial in trials]
    tasks = _append_differences(tasks, [""] * len(tasks), settings, _TASK_SETTINGS.__contains__)
    scopes = [bool(fingerprint) for fingerprint in fingerprints]
    settings = [
        {"fingerprint": fingerprint} if fingerprint and "task" not in trial else {}
        for trial, fingerprint in zip(trials, fingerprints, strict=True)
    ]
    return _append_differences(tasks, scopes, settings, bool)


def _is_method_setting(name: str) -> bool:
    return name not in _IGNORED_SETTINGS and name not in _TASK_SETTINGS


def _append_differences(
    labels: list[str], scopes: list[Any], settings: list[Trial], is_relevant: Callable[[str], bool]
) -> list[str]:
    """Appends to each label the settings that differ among runs with that label in one scope."""
    first_settings: dict[tuple[str, Any], Trial] = {}
    differing: dict[str, set[str]] = collections.defaultdict(set)
    for label, scope, values in zip(labels, scopes, settings, strict=True):
        first = first_settings.setdefault((label, scope), values)
        names = filter(is_relevant, first | values)
        differing[label].update(name for name in names if first.get(name) != values.get(name))
    return [
        label + "".join(f" {name}={values[name]}" for name in sorted(differing[label] & {*values}))
        for label, values in zip(labels, settings, strict=True)
    ]
