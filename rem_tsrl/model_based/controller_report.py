"""A linear controller's old and new gains in the data's units, as an engineer would enter them."""

import math
from typing import Any

import numpy as np

from rem_tsrl.data import columns
from rem_tsrl.model_based.controller_terms import Gains
from rem_tsrl.model_based.linear_controller import LinearController

_FORMS = {
    "static": "action = bias + proportional * error + feedforward * (input - its mean)",
    "incremental": (
        "action = last applied action + integral * error + the change of (proportional * error "
        "+ feedforward * input)"
    ),
}


def describe_controller(policy: Any) -> dict[str, Any] | None:
    """Returns a policy's gains and margins for JSON, or None unless it is a linear controller.

    Args:
        policy: A `Policy`.
    """
    agent, state = policy.agent, policy.state
    if not isinstance(agent, LinearController):
        return None
    inputs = columns.list_observation_columns(agent.task, policy.normalizer)
    actions = columns.list_action_columns(agent.task, policy.normalizer)
    mask, rows = Gains(*map(np.asarray, state.mask)), list[dict[str, Any]]()
    versions = {"old": state.logged_gains, "new": agent.compute_gains(state)}
    is_output = np.asarray(state.outputs) > 0
    has_set_point = np.count_nonzero(np.asarray(state.signal_map)[:-1], axis=0) > 1

    def add_row(action: str, name: str, term: str, field: str, index: Any, *affine: float) -> None:
        scale, offset = affine
        values = {
            version: offset + scale * float(np.asarray(getattr(gains, field))[index])
            for version, gains in versions.items()
        }
        rows.append({"action": action, "input": name, "term": term, **values})

    for action in actions:
        if (index := action.entries[0] - agent.task.state_size) not in agent.action_indices:
            continue
        for column in inputs:
            entry = column.entries[0]
            for field in Gains._fields[:3]:
                if getattr(mask, field)[entry, index] and column.unit:
                    term, sign = (field, 1) if is_output[entry] else ("feedforward", -1)
                    scale = sign * action.unit / column.unit
                    add_row(action.name, column.name, term, field, (entry, index), scale, 0)
        if not agent.incremental:
            add_row(action.name, "", "bias", "bias", index, action.unit, action.mean)
    for column in inputs:
        entry = column.entries[0]
        if mask.proportional[entry].any() and not has_set_point[entry]:
            if is_output[entry]:
                add_row("", column.name, "set point", "target", entry, column.unit, column.mean)
            elif not agent.incremental:
                add_row("", column.name, "mean", "target", entry, 0, column.mean)
    peak = max(float(state.peak_sensitivity), 1.01)
    return {
        "form": "incremental" if agent.incremental else "static",
        "gains": rows,
        "peak_sensitivity": peak,
        "gain_margin": peak / (peak - 1),
        "phase_margin": math.degrees(2 * math.asin(0.5 / peak)),
        "fit": float(state.explained_fraction),
    }


def format_controller(controller: dict[str, Any]) -> list[str]:
    """Returns the lines that state a controller's law, its old and new gains, and its margins.

    Args:
        controller: A result of `describe_controller`.
    """
    lines = [
        f"At each step, {_FORMS[controller['form']]}. An error is the set point minus the "
        "measurement, and a derivative gain subtracts the measurement's change in one step."
    ]
    for row in controller["gains"]:
        subject = " to ".join(
            filter(None, [row["input"], row["action"] and f"action {row['action']}"])
        )
        lines.append(f"  {subject}, {row['term']}: {row['old']:.4g} -> {row['new']:.4g}")
    caveat = ", so they only approximate the old controller" if controller["fit"] < 0.99 else ""
    return [
        *lines,
        f"The old gains explain {controller['fit']:.0%} of the logged actions' variation{caveat}. "
        "In the models, the new ones have a gain margin of at least "
        f"{controller['gain_margin']:.1f} and a phase margin of at least "
        f"{controller['phase_margin']:.0f} degrees.",
    ]
