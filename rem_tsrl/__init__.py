"""Offline reinforcement learning on JAX, from 10,000 transitions to 50 million.

The public functions load on first use, so that importing the package costs nothing.
"""

import importlib
from typing import Any

__version__ = "0.8.0"

_FUNCTION_MODULES = {
    "check": "rem_tsrl.training.self_test",
    "collect": "rem_tsrl.collection.collect",
    "convert": "rem_tsrl.data.writer",
    "evaluate": "rem_tsrl.workflows.evaluate",
    "export": "rem_tsrl.deployment.export",
    "inspect": "rem_tsrl.workflows.inspect",
    "load_dataset": "rem_tsrl.data.sources",
    "load_model": "rem_tsrl.workflows.load_model",
    "load_policy": "rem_tsrl.deployment.loading",
    "report": "rem_tsrl.reporting.report",
    "sweep": "rem_tsrl.workflows.sweep",
    "train": "rem_tsrl.workflows.train",
}
_SUBPACKAGES = (
    "agents",
    "data",
    "dynamics",
    "envs",
    "errors",
    "losses",
    "networks",
    "ope",
    "optimizers",
)
__all__ = list(_FUNCTION_MODULES)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _FUNCTION_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_FUNCTION_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*_FUNCTION_MODULES, *_SUBPACKAGES]
