"""A plant test for under-excited data: its schedule as a CSV file, and its section of the page."""

import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np

from rem_tsrl.reporting import formatting
from rem_tsrl.reporting.plant_units import PlantUnits
from rem_tsrl.reporting.section import Section
from rem_tsrl.storage.records import RunConfig
from rem_tsrl.storage.workdir import format_csv

Json = dict[str, Any]

SIGNATURE = "step,elapsed_seconds,tag,operation,value"
_STEP_COUNT = 3000
_OVERRIDE_PROBABILITY = 0.2
_PLANT_OPTIONS = (
    "setpoints",
    "exogenous",
    "endogenous",
    "action_low",
    "action_high",
    "action_rate",
)
_INSTRUCTIONS = {
    "offset": (
        "offset: add the value to the controller's output, with the loop in automatic. Limit the "
        "sum to the range from low to high, and its change in one step to rate_limit. Add none "
        "while the equipment is off or interlocked."
    ),
    "set_point": "set_point: enter the value as that set point.",
    "override": "override: force the command to that state.",
}


def build_sections(
    evidence: Json, config: RunConfig, units: PlantUnits, file_name: str
) -> Iterator[Section]:
    """Yields the test plan and the next command, if a plant test would let a run learn more.

    Args:
        evidence: The content of evidence.json.
        config: The run's config.
        units: The plant's units.
        file_name: The name of the plan's CSV file.
    """
    signals = evidence.get("test_signals", [])
    tags = {signal["name"] for signal in signals}
    actuators = [actuator for actuator in evidence["actuators"] if actuator["name"] in tags]
    has_unidentified = any(entry["thin"] and not entry.get("by_set_points") for entry in actuators)
    is_better = evidence["by_seed"][0]["outcome"] == "better"
    if not actuators or (is_better and not has_unidentified):
        return
    operations = dict.fromkeys(signal["type"] for signal in signals)
    paragraphs = [
        f"{'Optional: t' if is_better else 'T'}his test gives the next run the excitation that "
        f"this data lacks. It takes {units.format_duration(_STEP_COUNT)}"
        f"{f' ({_STEP_COUNT:,} rows)' if units.sample_period else ''}. It is sized from the "
        "recorded commands and knows nothing of the plant's hazards, so have it approved, and stop "
        "if a sensor nears a limit. After a stop or an episode's end, continue where it left off.",
        f"Each row of {file_name} says what to do with one tag at one step, counted from the start "
        "of the test. It holds until that tag's next row. The operations are:",
        *(_INSTRUCTIONS[operation] for operation in operations),
        "release: return the tag to its normal control.",
    ]
    header = ["tag", "signal", "mean time between changes", "limits"]
    rows = [header, *(_describe_signal(signal, units) for signal in signals)]
    download = file_name, format_schedule(signals, units)
    yield Section("A test plan", "\n".join(paragraphs), rows, download=download)
    is_table = bool(evidence.get("rows", {}).get("count"))
    randomized = [actuator["name"] for actuator in actuators]
    randomized = ["all"] if len(actuators) == len(evidence["actuators"]) else randomized
    text = (
        "Record the same tags as before, at the same rate, with each command as it was applied, "
        "including its offset. Then train on the test's data, in a new work directory."
    )
    if is_table:
        text += (
            "\n--randomized states that the test signal was the only unexplained variation of "
            "those commands. That is true only if nobody adjusted them by hand during the test, "
            "and the export has every tag that their controller reads. Otherwise omit the flag."
        )
    command = _format_command(config, [*config.run.randomized, *randomized] if is_table else [])
    yield Section("After the test", text, command=command)


def format_schedule(signals: list[Json], units: PlantUnits) -> bytes:
    """Returns a CSV file with a row for each change of a tag, which is the same on each call.

    Args:
        signals: The entry `test_signals` of evidence.json.
        units: The plant's units.
    """
    rows: list[Json] = []
    for index, signal in enumerate(signals):
        changes = list(_generate_changes(signal, np.random.default_rng(index)))
        for step, value in [*changes, (_STEP_COUNT, None)]:
            text = formatting.escape_cell(value) if isinstance(value, str) else value
            rows.append(
                {
                    "step": step,
                    "elapsed_seconds": f"{step * units.sample_period:.12g}"
                    if units.sample_period
                    else "",
                    "tag": formatting.escape_cell(signal["name"]),
                    "operation": "release" if value is None else signal["type"],
                    "value": f"{text:.7g}" if isinstance(text, float) else text,
                    "unit": formatting.escape_cell(units.get_unit(signal["name"])),
                    **{k: f"{signal[k]:.6g}" for k in ("low", "high", "rate_limit") if k in signal},
                }
            )
    text = format_csv(sorted(rows, key=lambda row: row["step"]))
    return text.encode("ascii" if text.isascii() else "utf-8-sig")  # Excel needs the BOM for UTF-8.


def _generate_changes(signal: Json, rng: np.random.Generator) -> Iterator[tuple[int, Any]]:
    """Yields the steps at which a signal changes and its new values, where None releases it."""
    hold, step, value = signal["hold_steps"], 0, None
    if signal["type"] == "offset":
        yield from _generate_offsets(signal, rng)
        return
    while step < _STEP_COUNT:
        previous = value
        if signal["type"] == "set_point":
            center = (signal["low"] + signal["high"]) / 2 if value is None else value
            limit = signal["rate_limit"]
            value = rng.uniform(
                max(signal["low"], center - limit), min(signal["high"], center + limit)
            )
        else:
            label = signal["labels"][rng.integers(len(signal["labels"]))]
            value = label if rng.random() < _OVERRIDE_PROBABILITY else None
        if value != previous:
            yield step, value
        step += (
            hold if signal["type"] == "override" else int(rng.integers(hold // 2, 3 * hold // 2))
        )


def _generate_offsets(signal: Json, rng: np.random.Generator) -> Iterator[tuple[int, float]]:
    """Yields a random binary signal that ramps between its levels, and back to 0 at the end."""
    target, change, offset = float(signal["amplitude"]), signal["change"], 0.0
    ramp_start = _STEP_COUNT - np.ceil(target / change)
    for step in range(_STEP_COUNT):
        target *= -1 if rng.random() < 1 / signal["hold_steps"] else 1
        distance = (target if step < ramp_start else 0) - offset
        if abs(distance) > 1e-9 * change:
            offset = offset + float(np.clip(distance, -change, change))
            yield step, offset if abs(offset) > 1e-9 * change else 0.0


def _describe_signal(signal: Json, units: PlantUnits) -> list[str]:
    name, hold = signal["name"], units.format_duration(signal["hold_steps"])
    if signal["type"] == "override":
        fraction = formatting.format_percentage(_OVERRIDE_PROBABILITY)
        text = f"overrides of {hold} each, for {fraction} of the time"
        return [name, text, "–", ", ".join(signal["labels"])]
    limits = (
        f"{units.format_range(signal['low'], signal['high'], name)}, and at most "
        f"{units.format_value(signal['rate_limit'], name)} in {units.format_duration(1)}"
    )
    if signal["type"] == "set_point":
        return [name, "set-point steps to random values", hold, limits]
    return [
        name,
        f"random offsets of ±{units.format_value(signal['amplitude'], name)}",
        hold,
        limits,
    ]


def _format_command(config: RunConfig, randomized: list[str]) -> str:
    """Returns the next run's command, with this run's statements about the plant."""
    options = {k: v for k, v in config.data.options.items() if not k.startswith("data_")}
    options |= {k: v for k, v in config.run.values().items() if k in _PLANT_OPTIONS and v}
    if randomized:
        options["randomized"] = ["all"] if "all" in randomized else list(dict.fromkeys(randomized))
    words = ["rem-tsrl train --data TEST_DATA --workdir NEW_WORKDIR --report NEW_PAGE.html"]
    for name, value in options.items():
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        words.append(f"--{name}={shlex.quote(text)}")
    return " \\\n  ".join(words)
