"""`load_model`: the dynamics model that a work directory holds."""

import os
import warnings

from rem_tsrl import dynamics, errors
from rem_tsrl.deployment import loading, monitor_files
from rem_tsrl.deployment.plant_model import PlantModel
from rem_tsrl.dynamics.fitting import ModelFitting
from rem_tsrl.dynamics.transitions import select_rows
from rem_tsrl.ope.model_based import get_model_task
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.records import RunConfig
from rem_tsrl.storage.workdir import Workdir


def load_model(
    workdir: str | os.PathLike[str], seed: int | None = None, dynamics_model: str = ""
) -> PlantModel:
    """Loads the dynamics model in which one seed's policy was evaluated.

    It warns if the work directory has no record that held-out data validated a model.

    Args:
        workdir: The run's work directory.
        seed: One of the run's seeds. The default is the first.
        dynamics_model: One of the run's `dynamics_models`, by name or as `module:Class`. It
            is required only for a user-defined model, because opening a run imports no code.

    Returns:
        The model, whose `simulate` works in the dataset's units.
    """
    directory = Workdir(workdir)
    config = directory.read_run_config()
    seeds = config.run.seeds
    if (seed := seeds[0] if seed is None else seed) not in seeds:
        raise errors.InputError(f"{workdir} has no seed {seed}. It has {list(seeds)}.")
    monitor = monitor_files.read_monitor(directory, seed, config)
    if (
        monitor
        and isinstance(monitor.ensemble.model, dynamics.DynamicsModel)
        and not dynamics_model
    ):
        ensemble = monitor.ensemble
    else:
        ensemble = _restore_ensemble(directory, config, seed, dynamics_model, bool(monitor))
    if not monitor:
        warnings.warn(
            f"{workdir} has no record of a validated model, so these predictions may be poor. "
            "`evaluate --data` fits and validates one, or says why it cannot.",
            stacklevel=2,
        )
    return PlantModel(ensemble, loading.restore_normalizer(config))


def _restore_ensemble(
    workdir: Workdir, config: RunConfig, seed: int, dynamics_model: str, is_validated: bool
) -> dynamics.Ensemble:
    """Restores a model from the checkpoint. A run fits its models until one is validated."""
    names = [dynamics_model] if dynamics_model else config.run.dynamics_models
    if not dynamics_model and (custom := [name for name in names if name not in dynamics.MODELS]):
        raise errors.InputError(
            f"This run's dynamics models include {custom[0]}, and opening a run imports no code by "
            f"itself. Give dynamics_model={custom[0]!r}."
        )
    arrays = checkpoints.load_checkpoint(workdir)
    stored_classes = [
        model_class
        for model_class in map(dynamics.find_model_class, names)
        if checkpoints.select_stage(model_class.stage, arrays)
    ]
    if not (stored_classes and config.structure):
        raise errors.InputError(
            f"{workdir} holds no {dynamics_model or 'dynamics model'}. `auto` fits one, and "
            "`evaluate --data` stores a built-in one if held-out data validates it."
        )
    if "chosen" not in arrays:
        raise errors.InputError(f"{workdir} has not finished. Run it again to resume.")
    model_class = stored_classes[-1 if is_validated else 0]
    fitting = ModelFitting(model_class(get_model_task(config, model_class), config.model_steps))
    stage = checkpoints.select_stage(model_class.stage, arrays)
    states = loading.restore_states(config, fitting, stage)
    return fitting.get_ensemble(select_rows(states, config.run.seeds.index(seed)))
