"""The steps after training: off-policy evaluation, the evidence page and the ONNX file."""

import os
import sys

from rem_tsrl import agents, errors, files
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.deployment import loading
from rem_tsrl.deployment.export import export
from rem_tsrl.storage.workdir import EVIDENCE, Workdir
from rem_tsrl.workflows import evaluate

OutputPath = str | os.PathLike[str] | None


def validate_outputs(report_path: OutputPath, onnx_path: OutputPath) -> None:
    """Raises an error before training if a requested output could not be written after it.

    Args:
        report_path: The HTML file of the evidence page, or None.
        onnx_path: The ONNX file, or None.
    """
    if report_path:
        from rem_tsrl.reporting import report  # Matplotlib is slow to import.

        report.validate_output_paths(report_path)
    if onnx_path:
        errors.import_optional("onnx", extra="onnx")
        files.validate_output_path(onnx_path, (".onnx",))


def write_artifacts(
    workdir: Workdir,
    algo: agents.Algo,
    dataset: Dataset,
    report_path: OutputPath,
    onnx_path: OutputPath,
    allow_unverified: bool,
) -> None:
    """Writes the requested outputs of a finished run.

    The policy is evaluated on newly fitted models if a report is requested, or if `auto` was run
    on a table, because a table's plant has no simulator.

    Args:
        workdir: The run's work directory.
        algo: The run's algorithm.
        dataset: The training dataset.
        report_path: The HTML file of the evidence page, or None.
        onnx_path: The ONNX file, or None.
        allow_unverified: As for `export`.
    """
    config = workdir.read_run_config()
    is_auto_on_table = config.algo == "auto" and config.structure and config.task.actions[0].name
    if (report_path or is_auto_on_table) and not workdir.read_current_result(EVIDENCE):
        print("Evaluating the policy on newly fitted models.", file=sys.stderr)
        policies = loading.load_policies(workdir.path, algo=algo)
        try:
            options = evaluate.EvaluateOptions(dynamics_models=config.run.dynamics_models)
            evaluate.evaluate_on_dataset(workdir, policies, dataset, options)
        except errors.NoEstimatorError as error:  # The page then reports that no estimator applies.
            print(error, file=sys.stderr)
    if report_path:
        from rem_tsrl.reporting import report

        report.report(workdir.path, out=report_path)
    if onnx_path:
        export(workdir.path, onnx_path, algo=algo, allow_unverified=allow_unverified)
