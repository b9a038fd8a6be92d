"""How well a run's own models predict another dataset, and so whether the plant has changed."""

import dataclasses
import os
from typing import Any

import numpy as np

from rem_tsrl.data import columns
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.statistics import DatasetStatistics
from rem_tsrl.deployment import loading
from rem_tsrl.dynamics import forecasts
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.fitting import ModelFitting
from rem_tsrl.ope import model_free
from rem_tsrl.ope.discrete.dataset import TrainingRows
from rem_tsrl.ope.model_based import ModelBasedEstimator, get_model_task
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.records import RunConfig
from rem_tsrl.storage.workdir import Workdir

_MAX_ERROR_RATIO = 2.0  # To the held-out error of models that were fitted to the new dataset.
_NEGLIGIBLE_ERROR = 0.05  # In standard deviations of a column.


def is_unseen(
    config: RunConfig, statistics: DatasetStatistics, time_range: tuple[float, float] | None
) -> bool | None:
    """Returns whether a dataset is disjoint from the training data, or None if that is unknown.

    Args:
        config: The run.
        statistics: The dataset's statistics.
        time_range: Its first and last timestamp. Only those can prove that it is disjoint.
    """
    if time_range and (trained := config.data.time_range):
        return time_range[0] > trained[1] or time_range[1] < trained[0]
    return False if _is_training_data(config, statistics) else None


def find_training_rows(
    workdir: Workdir, dataset: Dataset, statistics: DatasetStatistics
) -> tuple[TrainingRows, list[str]]:
    """Finds out on which rows of a dataset a run's policies were trained.

    Args:
        workdir: The run.
        dataset: The dataset.
        statistics: Its statistics.

    Returns:
        Those rows and, if it is the training data, the estimators that policy selection used.
    """
    config, summary = workdir.read_run_config(), workdir.read_run_summary()
    if _is_training_data(config, statistics):
        names = summary.estimators if summary else []
        is_held_out = model_free.ESTIMATORS.keys() & names
        return TrainingRows.ALL_BUT_HELD_OUT if is_held_out else TrainingRows.ALL, names
    # The run's file may have grown since, or the run may have trained on a subset of it.
    is_same_file = summary and summary.data == dataset.name and os.path.exists(dataset.name)
    is_new = is_unseen(config, statistics, dataset.period)
    is_reused = is_same_file if is_new is None else not is_new
    return TrainingRows.ALL if is_reused else TrainingRows.NONE, []


def measure_drift(
    workdir: Workdir, estimator: ModelBasedEstimator, statistics: DatasetStatistics
) -> dict[str, Any]:
    """Compares a run's forecasts of a new dataset with those of models fitted to that dataset.

    Args:
        workdir: The run.
        estimator: An estimator that is fitted to the new dataset.
        statistics: That dataset's statistics.

    Returns:
        `drifted`, a list of columns, and the run's errors as `run_forecast`. The dict is empty on
        the training data, or if the run has no model of the estimator's class.
    """
    config, (dataset, ensemble, _) = workdir.read_run_config(), estimator.models
    if config.structure is None or _is_training_data(config, statistics):
        return {}
    model = ensemble.model
    if not (arrays := checkpoints.select_stage(model.stage, checkpoints.load_checkpoint(workdir))):
        return {}
    task = get_model_task(config, type(model))
    trainable = ModelFitting(dataclasses.replace(model, task=task))
    state = sequences.select_rows(loading.restore_states(config, trainable, arrays), 0)
    transitions, _ = sequences.drop_columns(dataset.transitions, dataset.task, task.ignored)
    errors = forecasts.measure_errors(trainable.get_ensemble(state), transitions, held_out=False)
    run_errors = errors.describe_columns(columns.list_observation_columns(task, dataset.normalizer))
    observed = columns.list_observation_columns(dataset.task, dataset.normalizer)
    new_errors = estimator.forecast_errors.describe_columns(observed)["columns"]

    def has_drifted(column: columns.Column) -> bool:
        run_error, new_error = run_errors["columns"][column.name], new_errors[column.name]
        pairs = zip(run_error["models"], new_error["models"], strict=False)
        negligible = _NEGLIGIBLE_ERROR * column.unit
        return any(
            error > max(_MAX_ERROR_RATIO * reference, negligible) for error, reference in pairs
        )

    shared = run_errors["columns"].keys() & new_errors.keys()
    drifted = [column.name for column in observed if column.name in shared and has_drifted(column)]
    return {"drifted": drifted, "run_forecast": run_errors}


def _is_training_data(config: RunConfig, statistics: DatasetStatistics) -> bool:
    return np.allclose(statistics.signature, config.data.signature or np.nan, 1e-6, 0)
