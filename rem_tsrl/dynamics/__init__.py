"""Dynamics models: their interface and implementations, rollouts, and system structure."""

from rem_tsrl import imports
from rem_tsrl.dynamics.analysis import AnalyzedDataset
from rem_tsrl.dynamics.deep_ensemble import DeepEnsemble
from rem_tsrl.dynamics.ensemble import Ensemble, Prediction, Scope
from rem_tsrl.dynamics.model import DynamicsModel, ModelBatch, ValidationReport
from rem_tsrl.dynamics.residual_ensemble import ResidualEnsemble
from rem_tsrl.dynamics.transitions import History, Transitions

__all__ = [
    "MODELS",
    "AnalyzedDataset",
    "DeepEnsemble",
    "DynamicsModel",
    "Ensemble",
    "History",
    "ModelBatch",
    "Prediction",
    "ResidualEnsemble",
    "Scope",
    "Transitions",
    "ValidationReport",
]

MODELS: dict[str, type[DynamicsModel]] = {
    model.name: model for model in (ResidualEnsemble, DeepEnsemble)
}


def find_model_class(name: str) -> type[DynamicsModel]:
    """Returns a dynamics model's class.

    Args:
        name: A key of `MODELS`, or module:Class.
    """
    return imports.find_class(name, MODELS, DynamicsModel, "dynamics model")  # type: ignore[type-abstract]
