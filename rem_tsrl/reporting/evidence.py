"""The evidence page for one run's policy, written for plant staff."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rem_tsrl import specs
from rem_tsrl.model_based import controller_report
from rem_tsrl.reporting import evidence_figures, excitation_plan, formatting, plant_sections
from rem_tsrl.reporting.formatting import format_percentage
from rem_tsrl.reporting.plant_units import REWARD, PlantUnits
from rem_tsrl.reporting.results import Run
from rem_tsrl.reporting.section import Section
from rem_tsrl.storage.workdir import ESTIMATE, EVIDENCE

Json = dict[str, Any]

_UNFIT = "Nothing here is fit to deploy"
_HEADLINES = {
    "better": "The new policy is better than the current controller",
    "better_if_randomized": "The new policy is better only if the logged variation was random",
    "same": f"{_UNFIT}: the new policy is no better than the current controller",
    "worse": f"{_UNFIT}: the new policy is worse than the current controller",
    "leaves_log": f"{_UNFIT}: the new policy leaves the range of the data",
    "unknown": f"{_UNFIT}: the data cannot show that the new policy is better",
}
_NEGLIGIBLE_FRACTION = 0.001  # Of a command's range.
_MIN_USED_FRACTION = 0.9  # If fewer of a table's rows are used, the verdict says so.
_MIN_NOISELESS_FRACTION = 0.1  # Of the gain. A smaller part from omitting noise is not mentioned.
_MODEL_BASED = "model_based"


def build_sections(run: Run, tag_units: Mapping[str, str], plan_name: str) -> Iterator[Section]:
    """Yields the sections that present a run's evidence.json, if it has one.

    Args:
        run: The run.
        tag_units: Units by tag, in addition to those that the data states.
        plan_name: The name of the test plan's CSV file.
    """
    reasons = run.summary.reasons if run.summary else []
    controller = next(iter(run.summary.controllers), None) if run.summary else None
    if not (evidence := run.workdir.read_current_result(EVIDENCE)):
        units = PlantUnits.create({"seconds": 0}, tag_units)
        if result := run.workdir.read_current_result(ESTIMATE):
            yield from _build_model_free_verdict(result, reasons[:1], units)
        elif reasons and not run.is_scored:
            yield Section("This policy has no off-policy evaluation", reasons[0], style="bad")
        if controller:
            yield _describe_controller(controller, units)
        return
    units, config = PlantUnits.create(evidence, tag_units), run.workdir.read_run_config()
    plan = list(excitation_plan.build_sections(evidence, config, units, plan_name))
    yield _build_verdict(evidence, units, has_plan=bool(plan))
    yield _describe_policy(evidence, reasons[0] if reasons else f"Trained by {run.method}.", units)
    if controller:
        yield _describe_controller(controller, units)
    yield from plant_sections.describe_rows(evidence, units)
    yield from plant_sections.describe_constraint(evidence, units)
    yield from plant_sections.describe_responses(evidence, units)
    if evidence["believed"]:
        yield from _build_figures(evidence, units)
    forecast, test_data = evidence["forecast"], "data that each never saw"
    yield plant_sections.describe_forecast(forecast, "held-out data", test_data, units)
    if forecast := evidence["run_forecast"]:
        subject = "this dataset from the earlier one"
        yield plant_sections.describe_forecast(forecast, subject, "this dataset", units)
    yield _describe_sensors(evidence)
    yield _describe_excitation(evidence, units)
    yield from plan


def _build_verdict(evidence: Json, units: PlantUnits, *, has_plan: bool) -> Section:
    estimate = evidence["by_seed"][0]
    is_better, method = estimate["outcome"] == "better", estimate.get("method", _MODEL_BASED)
    is_valid = formatting.is_validated(evidence, estimate)
    paragraphs = [
        *formatting.describe_estimate(estimate, units.get_unit(REWARD), is_valid=is_valid),
        *plant_sections.format_violation_count(evidence),
    ]
    if is_valid and (evidence.get("constraint") or {}).get("is_exogenous"):
        paragraphs.append(
            "No command was seen to affect the constraint's variables, so the models cannot check "
            "the constraint. If the commands do affect them, these predictions are wrong: train "
            "again, and name those tags with --endogenous."
        )
    has_gain = estimate["outcome"] in ("better", "better_if_randomized")
    if has_gain and estimate["gain"]["low"] <= 0:
        paragraphs.append(
            "That long-run interval includes zero. The verdict rests on the discounted return at "
            "the end of this page, which gives more weight to the first steps of a simulation."
        )
    if has_gain and method == _MODEL_BASED:
        fraction = evidence.get("noiseless_gain", 0) / estimate["difference"]["value"]
        if fraction > _MIN_NOISELESS_FRACTION:
            paragraphs.append(
                "The comparison is with the data as recorded. Without its unexplained variation, "
                "such as a test signal, the current controller would gain about "
                f"{format_percentage(fraction)} as much."
            )
    if evidence["transitions"] < _MIN_USED_FRACTION * evidence.get("rows", {}).get("count", 0):
        row_count = plant_sections.format_row_count(evidence)
        paragraphs.append(
            f"{row_count} The other figures are for those rows. The causes are listed below."
        )
    if estimate["outcome"] == "better_if_randomized":
        names = specs.format_list(estimate["confounded_actions"])
        paragraphs.append(f"Before you deploy it, find out why the data shows {names} varying.")
    elif not is_better and (names := _list_under_excited(evidence)):
        paragraphs.append(f"The data has too little excitation to show the effect of {names}.")
    if has_plan and not is_better:
        paragraphs.append("A plan for a plant test is at the end of this page.")
    period = (evidence.get("periods") or {}).get("used", evidence["period"])
    dates = f", from {units.format_times(*period, has_clock=False)}" if period else ""
    data = f"{evidence['data']} ({evidence['transitions']:,} steps{dates})"
    if not is_valid:
        source = f"Models of {data} are not accurate enough to validate any policy."
        if validation := evidence.get("estimators", {}).get(method):
            source += f" The check that failed: {validation['reason']}."
    elif method == _MODEL_BASED:
        source = (
            f"These are predictions, from simulations that start in {data}, in models of the plant "
            "that were not used to train the policy."
        )
    else:
        source = f"These are predictions from {data}, by the estimator {method}."
    paragraphs.append(" ".join([source, *formatting.describe_dataset(evidence)]))
    style = "good" if is_better else "bad"
    outcome = estimate["outcome"] if is_valid else "unknown"
    return Section(_HEADLINES[outcome], "\n".join(paragraphs), style=style)


def _build_model_free_verdict(
    result: Json, reasons: list[str], units: PlantUnits
) -> Iterator[Section]:
    """Yields the verdict of an evaluation that fitted no dynamics model, from estimate.json."""
    estimate = result["by_seed"][0]
    if "method" not in estimate:
        return
    is_valid = formatting.is_validated(result, estimate)
    outcome = estimate["outcome"] if is_valid else "unknown"
    paragraphs = [
        *formatting.describe_estimate(estimate, units.get_unit(REWARD), is_valid=is_valid),
        *reasons,
        f"This is about the policy of seed {estimate['seed']}, as the estimator "
        f"{estimate['method']} evaluates it on {result['data']}.",
    ]
    style = "good" if outcome == "better" else "bad"
    yield Section(_HEADLINES[outcome], "\n".join(paragraphs), style=style)


def _list_under_excited(evidence: Json) -> str:
    return ", ".join(
        actuator["name"]
        for actuator in evidence["actuators"]
        if actuator["thin"] and not actuator.get("by_set_points")
    )


def _describe_policy(evidence: Json, selection_reason: str, units: PlantUnits) -> Section:
    text = selection_reason.replace("behavior policy", "current controller")
    if set_points := evidence["set_points"]:
        values = (f"{name} at {units.format_value(x, name)}" for name, x in set_points.items())
        text = (
            f"It is a clone of the current controller that holds {' and '.join(values)}.\n"
            "Entering those set points in the existing controller should do about as well."
        )
    if evidence["reward"]:
        text += (
            f"\nThe benefit is measured by the reward, which is {evidence['reward']} in each step."
        )
    estimate = evidence["by_seed"][0]
    text += f"\nThis page is about the policy of seed {estimate['seed']}."
    if checksum := estimate.get("policy_checksum"):
        text += (
            f" Its checksum, which an ONNX file's metadata repeats, begins with {checksum[:12]}."
        )
    return Section("What the policy is", text)


def _describe_controller(controller: Json, units: PlantUnits) -> Section:
    law, *_, margins = controller_report.format_controller(controller)
    paragraphs = [
        law + (f" A step is {units.format_duration(1)}." if units.sample_period else ""),
        margins,
        "The old gains are fitted to the recorded commands. Compare them with the controller's "
        "settings before you enter the new ones, as its form and scaling may differ.",
        "Unless --action_rate limits them, these commands may change faster than they did in the "
        "data.",
    ]
    rows = [["actuator", "input", "term", "old", "new", "unit"]]
    for gain in controller["gains"]:
        tags = filter(None, [gain["action"], gain["input"]])
        unit = " per ".join(units.get_unit(tag, f"unit of {tag}") for tag in tags)
        values = (f"{gain[key]:.4g}" for key in ("old", "new"))
        rows.append([gain["action"] or "–", gain["input"] or "–", gain["term"], *values, unit])
    return Section("The old and the new gains", "\n".join(paragraphs), rows)


def _build_figures(evidence: Json, units: PlantUnits) -> Iterator[Section]:
    gain, times = evidence["by_seed"][0]["gain"], evidence.get("start_times")
    starts, gains = np.transpose(evidence["by_start"])
    figure = evidence_figures.plot_gains(
        times or starts, gains * gain["steps"], gain["per"], units, is_dated=bool(times)
    )
    text = "Each bar is one simulation, in which the policy takes control at that moment."
    if gain["low"] is None:
        text += " The data cannot validate these figures."
    yield Section("The benefit across the data", text, figure=figure)
    variables = (evidence.get("constraint") or {}).get("variables", [])
    for key, article, rank in [("typical", "A", "median"), ("worst", "The", "least")]:
        rollout = evidence["stretches"][key]
        start = units.format_times(rollout["time"]) if times else f"step {rollout['start']:,}"
        text = (
            f"The simulation with the {rank} benefit, from {start}. Disturbances recur as they "
            "were recorded. The band is the range of the models."
        )
        figure = evidence_figures.plot_rollout(rollout["traces"], variables, units)
        yield Section(f"{article} {key} simulation", text, figure=figure)


def _describe_sensors(evidence: Json) -> Section:
    effects = {name: x for name, x in evidence["sensors"].items() if x >= _NEGLIGIBLE_FRACTION}
    listed = {*effects, *evidence["ignored"]}
    negligible = [name for name in evidence["sensors"] if name not in listed]
    groups = {
        "These have a negligible effect on the policy's commands": negligible,
        "These are ignored, and may fail without harm": evidence["ignored"],
        "The data cannot tell whether the commands affect these": evidence.get("uncertain"),
        "No command was seen to affect these, so simulations use their recorded values. "
        "--exogenous and --endogenous correct that": evidence["exogenous"],
    }
    text = "\n".join(f"{label}: {', '.join(names)}." for label, names in groups.items() if names)
    if not effects:
        return Section("Which sensors matter", text)
    caption = (
        "The table shows how far the policy's commands change if a sensor reads as at another "
        "moment."
    )
    rows = [[name, format_percentage(effect)] for name, effect in effects.items()]
    header = ["sensor", "change, as a fraction of their range"]
    return Section("Which sensors matter", f"{caption}\n{text}", [header, *rows])


def _describe_excitation(evidence: Json, units: PlantUnits) -> Section:
    text = (
        "Data shows an actuator's effect only where it varied independently, as in a test or at a "
        "new set point, and not as a fixed response to the sensors and to its own past. It shows "
        "nothing about commands outside the recorded range. The figures are for the rows used."
    )
    if names := _list_under_excited(evidence):
        text += f"\nTo find out more, vary {names} as far as is safe, and train again."
    confounded = evidence["by_seed"][0].get("confounded_actions", [])
    header = ["actuator", "recorded range", "changes", "independent variation", "excitation"]
    rows = [_describe_actuator(entry, confounded, units) for entry in evidence["actuators"]]
    return Section("Excitation of the actuators", text, [header, *rows])


def _describe_actuator(actuator: Json, confounded: list[str], units: PlantUnits) -> list[str]:
    name, variation = actuator["name"], actuator["varied"]
    if actuator["labels"]:
        value_range = ", ".join(actuator["labels"])
        variation = f"{format_percentage(variation)} of steps"
    else:
        value_range = units.format_range(actuator["low"], actuator["high"], name)
        variation = f"±{units.format_value(variation, name)}" if variation else "none"
    if actuator.get("by_set_points"):
        verdict = "Only from set-point moves."
    elif not actuator["thin"]:
        verdict = "Enough, if that variation was random." if name in confounded else "Enough."
    elif actuator["moves"]:
        verdict = "Too little."
    else:
        verdict = "Too little, as it never changed."
        if not actuator["labels"] and actuator["low"] == actuator["high"]:
            verdict += " A test plan needs its range, as --action_low and --action_high."
    return [name, value_range, f"{actuator['moves']:,}", variation, verdict]
