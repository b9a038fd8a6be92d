"""The sections of the evidence page that describe the data and the plant."""

from collections.abc import Iterator
from typing import Any

from rem_tsrl.reporting import evidence_figures
from rem_tsrl.reporting.formatting import format_number, format_percentage
from rem_tsrl.reporting.plant_units import PlantUnits
from rem_tsrl.reporting.section import Section

Json = dict[str, Any]

_NEGLIGIBLE_FRACTION = 0.001  # Of a baseline error.
_RESPONSE_SHAPES = {
    "first_order": "first order with dead time",
    "higher_order": "not first order: see the curve",
    "integrating": "integrating: it is still ramping after {horizon}",
    "unsettled": "it does not settle within {horizon}: see the curve",
    "none": "no effect that the models agree on",
}


def format_row_count(evidence: Json) -> str:
    """Returns a sentence on how many of a table's rows were used.

    Args:
        evidence: The content of evidence.json.
    """
    used, total = evidence["transitions"], evidence["rows"]["count"]
    percentage = format_percentage(used / total)
    percentage = "over 99%" if percentage == "100%" and used < total else percentage
    return f"{used:,} of the table's {total:,} rows were used ({percentage})."


def format_violation_count(evidence: Json) -> Iterator[str]:
    """Yields a sentence on the violations in a whole table, if it has a constraint.

    Args:
        evidence: The content of evidence.json.
    """
    if (rows := evidence.get("rows")) and rows["checked"]:
        yield (
            f"In the whole table, including any rows that were not used, {rows['violations']:,} of "
            f"{rows['checked']:,} rows violate the constraint."
        )


def describe_rows(evidence: Json, units: PlantUnits) -> Iterator[Section]:
    """Yields the sections on the rows and the dates that were used, for a table.

    Args:
        evidence: The content of evidence.json.
        units: The plant's units.
    """
    if not evidence.get("rows", {}).get("count"):
        return
    text = (
        f"{format_row_count(evidence)} A row is not used if it or the next row lacks a value, if "
        "it is the last before a gap in time or an episode's end, or if a subset excludes it."
    )
    if (sampled := evidence.get("sampled_transitions", evidence["transitions"])) < evidence[
        "transitions"
    ]:
        text += f" The models and this page use a random sample of {sampled:,} of those rows."
    rows = [[name, f"{count:,}"] for name, count in evidence["rows"]["missing"]]
    if rows:
        text += " To recover rows, leave a mostly empty column out with --observation_keys."
    else:
        text += " No row was lost to a missing value."
    yield Section("Which rows were used", text, rows and [["tag", "rows without a value"], *rows])
    if periods := evidence.get("periods"):
        count, longest = periods["count"], periods["longest"]
        text = (
            f"The rows that were read run from {units.format_times(*periods['read'])}, and are "
            f"usually {units.format_duration(1)} apart. Those that were used form "
            f"{count:,} unbroken period{'s' * (count > 1)}."
        )
        text += f" These are the {len(longest)} longest." if len(longest) < count else ""
        rows = [[units.format_times(first, last), f"{size:,}"] for first, last, size in longest]
        yield Section("Which dates were used", text, [["period", "rows used"], *rows])


def describe_constraint(evidence: Json, units: PlantUnits) -> Iterator[Section]:
    """Yields the sections on the constraint's variables, their limits, and its violations.

    Args:
        evidence: The content of evidence.json.
        units: The plant's units.
    """
    if not (rates := evidence["by_seed"][0]["broken"]):
        return
    paragraphs = [f"The constraint is {rates['keep']}.", *format_violation_count(evidence)]
    rows, figure = None, None
    if constraint := evidence.get("constraint"):
        paragraphs[-1] += (
            f" Of the {evidence['sampled_transitions']:,} rows that the models use, "
            f"{constraint['violations']:,} violate it."
        )
        if variables := constraint["variables"]:
            rows = [["tag", "limit", "range in the rows used"]]
            rows += [_describe_variable(variable, units) for variable in variables]
            figure = evidence_figures.plot_constraint(constraint, variables, units)
    yield Section("The constraint", "\n".join(paragraphs), rows, figure)
    if evidence["believed"]:
        rows = [
            ["controller", "steps that violate the constraint"],
            ["the current controller, as recorded", format_percentage(rates["logger"])],
            ["the new policy, predicted", format_percentage(rates["value"])],
            ["the new policy, in the least favourable model", format_percentage(rates["high"])],
        ]
        yield Section("Constraint violations", "All three cover the same stretches of data.", rows)


def describe_responses(evidence: Json, units: PlantUnits) -> Iterator[Section]:
    """Yields the section on the step responses, or on why there are none.

    Args:
        evidence: The content of evidence.json.
        units: The plant's units.
    """
    title = "Step responses"
    if not evidence["believed"]:
        text = "No response is identified, because no model of the plant passed validation."
        yield Section(title, text)
        return
    if not (responses := evidence.get("responses")):
        return
    paragraphs = [
        "Each is the response of a sensor to a step in one command, with that loop open and the "
        "other commands as recorded, averaged over the recorded operating conditions. In brackets "
        "is the 95% interval. The band is the range of the models. Dead time is counted "
        f"beyond the {units.format_duration(1)} between rows."
    ]
    if names := evidence["by_seed"][0].get("confounded_actions"):
        paragraphs.append(
            f"The responses to {', '.join(names)} may be wrong, even in sign, if the variation of "
            "those commands answered something that the table omits."
        )
    if responses["is_truncated"]:
        paragraphs.append("There are more actuators or sensors than are listed here.")
    rows = [_describe_response(pair, units) for pair in responses["pairs"]]
    reason = "not identified: the command has too little excitation"
    rows += [[name, "all", *"–––", reason] for name in responses["unidentified"]]
    if not rows:
        yield Section(title, "No numeric sensor was found to respond to the commands.")
        return
    pairs = [pair for pair in responses["pairs"] if pair["shape"] != "none"]
    figure = evidence_figures.plot_step_responses(pairs, units) if pairs else None
    header = ["actuator", "sensor", "gain", "time constant", "dead time", "response"]
    yield Section(title, "\n".join(paragraphs), [header, *rows], figure)


def describe_forecast(forecast: Json, subject: str, test_data: str, units: PlantUnits) -> Section:
    """Returns the section on the models' forecast errors.

    Args:
        forecast: The entry `forecast` or `run_forecast` of evidence.json.
        subject: What is predicted, for the title.
        test_data: The data on which the errors were measured.
        units: The plant's units.
    """

    def format_error(name: str, error: float, baseline: float) -> str:
        error = error if error > _NEGLIGIBLE_FRACTION * baseline else 0
        return f"{units.format_value(error, name)} ({format_number(baseline)})"

    title = f"How well the models predict {subject}"
    rows = [
        [
            name,
            *(format_error(name, *pair) for pair in zip(x["models"], x["unchanged"], strict=True)),
        ]
        for name, x in forecast["columns"].items()
    ]
    if not rows:
        return Section(title, "No numeric sensor was found to respond to the commands.")
    text = (
        f"The models run open loop through {test_data}, given the recorded commands and "
        "disturbances. Each figure is the root mean square error in the sensor's units. In "
        "brackets is the error of assuming no change."
    )
    horizons = [f"{units.format_duration(step_count)} ahead" for step_count in forecast["steps"]]
    return Section(title, text, [["sensor", *horizons], *rows])


def _describe_variable(variable: Json, units: PlantUnits) -> list[str]:
    name, (lows, highs), limits = variable["name"], variable["logged"], []
    for side in ("lower", "upper"):
        if values := variable[side]:
            limits.append(f"{side} limit {units.format_range(values[0], values[-1], name)}")
            limits[-1] += ", as the formula selects" if len(values) > 1 else ""
    text = " and ".join(limits) or "no fixed limit"
    text += ", in the rows where it applies" if limits and variable["is_conditional"] else ""
    return [name, text, units.format_range(min(lows), max(highs), name)]


def _describe_response(pair: Json, units: PlantUnits) -> list[str]:
    actuator, output, gain = pair["actuator"], pair["output"], "–"
    if (value := pair["gain"]) is not None:
        per = [] if pair["labels"] else [units.get_unit(actuator, "unit")]
        if pair["shape"] == "integrating":
            time_unit, step_duration = units.choose_time_unit(pair["horizon"] / 10)
            value, per = value / step_duration, [*per, time_unit.removesuffix("s")]
        gain = " per ".join([units.format_value(value, output), *per])
        if error := pair["relative_error"]:
            low, high = sorted([value * (1 - error), value * (1 + error)])
            gain += f" ({format_number(low)} to {format_number(high)})"
    times = [
        "–" if pair[key] is None else units.format_duration(round(pair[key], 1), digits=2)
        for key in ("time_constant", "dead_time")
    ]
    shape = _RESPONSE_SHAPES[pair["shape"]].format(horizon=units.format_duration(pair["horizon"]))
    actuator += f", {' to '.join(pair['labels'])}" if pair["labels"] else ""
    return [actuator, output, gain, *times, shape]
