"""Policies that are optimized in a dynamics model. Only policy selection trains them."""

from typing import Any

from rem_tsrl import agents
from rem_tsrl.model_based.base import ModelBasedPolicy
from rem_tsrl.model_based.controller_clone import ControllerClone
from rem_tsrl.model_based.linear_controller import LinearController
from rem_tsrl.model_based.lookup_policy import LookupPolicy
from rem_tsrl.model_based.set_point_policy import SetPointPolicy
from rem_tsrl.model_based.trust_region import TrustRegionPolicy

__all__ = [
    "POLICIES",
    "ControllerClone",
    "LinearController",
    "ModelBasedPolicy",
    "SetPointPolicy",
    "TrustRegionPolicy",
]

POLICIES: dict[Any, type[agents.Agent]] = {
    "trust_region": TrustRegionPolicy,
    "set_point": SetPointPolicy,
    "lookup": LookupPolicy,
    "controller_clone": ControllerClone,
    "linear_controller": LinearController,
}


def find_policy_class(algo: agents.Algo) -> type[agents.Agent]:
    """Returns the class of a model-based policy or of an agent.

    Args:
        algo: A key of `POLICIES`, or anything that `agents.find_agent_class` takes.
    """
    return POLICIES.get(algo) or agents.find_agent_class(algo)
