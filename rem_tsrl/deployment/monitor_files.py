"""Reads and writes monitor-SEED.npz, which holds one seed's monitor as named arrays."""

import io
from typing import Any

import jax
import numpy as np

from rem_tsrl import files, specs
from rem_tsrl.data.dataset import wrap_read_errors
from rem_tsrl.deployment.monitor import Calibration, Monitor
from rem_tsrl.dynamics import DeepEnsemble, Ensemble, ResidualEnsemble, Scope
from rem_tsrl.dynamics.surrogate import LinearSurrogate
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.records import RunConfig
from rem_tsrl.storage.workdir import Workdir

# The models whose predictions are known to be deterministic and to export to ONNX.
MODELS: dict[str, Any] = {
    "residual_ensemble": ResidualEnsemble,
    "deep_ensemble": DeepEnsemble,
    "linear_surrogate": LinearSurrogate,
}


def get_file_name(seed: int) -> str:
    """Returns the name of a monitor's file in the work directory.

    Args:
        seed: The seed whose policy it monitors.
    """
    return f"monitor-{seed}.npz"


def write_monitor(workdir: Workdir, seed: int, monitor: Monitor) -> None:
    """Replaces one seed's monitor atomically.

    Args:
        workdir: The run's work directory.
        seed: The seed whose policy it monitors.
        monitor: The monitor.
    """
    arrays: dict[str, Any] = {"model": monitor.ensemble.model.name, "history": monitor.task.history}
    arrays["run"] = _identify_run(workdir.read_run_config())
    arrays |= checkpoints.flatten_state(monitor)
    np.savez(content := io.BytesIO(), **arrays)
    workdir.confirm_lock()
    files.write_atomically(workdir.path / get_file_name(seed), content.getvalue())


def read_monitor(workdir: Workdir, seed: int, config: RunConfig) -> Monitor | None:
    """Returns one seed's monitor, or None if its policy was never evaluated in a validated model.

    Args:
        workdir: The run's work directory.
        seed: The seed.
        config: The run's config.
    """
    if not (path := workdir.path / get_file_name(seed)).exists():
        return None
    with wrap_read_errors(f"{path} is damaged"):
        arrays = dict(np.load(io.BytesIO(path.read_bytes()), allow_pickle=False))
        if arrays["run"] != _identify_run(config):  # It was left by a run that was deleted.
            return None
        task = config.task.replace_history(int(arrays["history"]))
        template = _create_template(MODELS[str(arrays["model"])], task)
        leaves = [arrays[key] for key in checkpoints.flatten_state(template)]
        return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _create_template(model_class: Any, task: specs.Task) -> Monitor:
    """Returns a monitor with the right structure, whose leaves are placeholders."""
    is_surrogate = model_class is LinearSurrogate
    model = model_class(task) if is_surrogate else model_class(task, steps=1)
    members = 0
    if not is_surrogate:
        members = jax.eval_shape(lambda: model.get_members(model.init(jax.random.key(0))))
    ensemble = Ensemble(model, members, Scope(*[0] * len(Scope._fields)))
    return Monitor(ensemble, Calibration(*[0] * len(Calibration._fields)))


def _identify_run(config: RunConfig) -> str:
    return f"{config.data.fingerprint} {config.task.state_columns}"
