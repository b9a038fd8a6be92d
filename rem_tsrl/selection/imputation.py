"""Imputation of unused columns, so that a failed sensor which nothing needs costs no rows."""

import dataclasses

from rem_tsrl import specs
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.data.statistics import compute_statistics
from rem_tsrl.dynamics import analysis
from rem_tsrl.selection.candidates import MIN_TRANSITIONS
from rem_tsrl.storage.options import RunOptions


def impute_unused_columns(dataset: Dataset, options: RunOptions) -> Dataset:
    """Finds the unused columns with every gap filled, as no row may be complete.

    Args:
        dataset: A table with missing values.
        options: The run's options.

    Returns:
        The dataset with only those columns filled, and marked as ignored.
    """
    imputed = dataset.filled(dataset.gappy)
    statistics = compute_statistics(imputed, options.data_memory_gb * 1e9)
    if analysis.explain_unsupported(statistics, MIN_TRANSITIONS):
        return dataset
    task, normalizer = statistics.task, Normalizer.fit(statistics, "raw")
    structure = analysis.analyze_dataset(imputed, statistics, task, normalizer, options).structure
    unused, names = (
        sorted(structure.find_unused_columns(task)),
        specs.get_column_names(task.vectors),
    )
    task = dataclasses.replace(dataset.task, ignored=tuple(unused))
    return dataclasses.replace(dataset.filled([names[index] for index in unused]), task=task)
