"""Formats the results of off-policy evaluation, for the terminal and for the evidence page."""

import math
import re
from collections.abc import Iterator
from typing import Any

from rem_tsrl import specs

# A spreadsheet would evaluate these as formulas, or convert them to numbers, dates or booleans.
_CONVERTED_CELL = re.compile(r"[\s=+\-@]|(\d[\d\s.,:/e%+-]*|true|false)$", re.IGNORECASE)


def format_number(value: float) -> str:
    """Returns three significant digits, or all digits before the decimal point if there are more.

    Args:
        value: A finite number.
    """
    decimals = max(2 - math.floor(math.log10(abs(value))), 0) if value else 0
    return f"{value:,.{decimals}f}" if decimals < 7 else f"{value:.2e}"


def format_percentage(fraction: float) -> str:
    """Returns a percentage with at least two significant digits.

    Args:
        fraction: A number, where 1 is 100%.
    """
    return f"{round(100 * fraction, 3):.2g}%" if fraction < 0.1 else f"{fraction:.0%}"


def escape_cell(text: str) -> str:
    """Returns a CSV cell that a spreadsheet keeps as text, by a leading apostrophe if necessary.

    Args:
        text: A user's text.
    """
    return f"'{text}" if _CONVERTED_CELL.match(text) else text


def is_validated(result: dict[str, Any], estimate: dict[str, Any]) -> bool:
    """Returns whether an estimate comes from an estimator that is valid for the dataset.

    Args:
        result: The content of estimate.json or evidence.json.
        estimate: An entry of its `by_seed`.
    """
    validation = result.get("estimators", {}).get(estimate.get("method"), {})
    return validation.get("is_valid", result.get("believed", True))


def describe_estimate(
    estimate: dict[str, Any], unit: str = "", *, is_valid: bool = True
) -> Iterator[str]:
    """Yields paragraphs on the gain and on the constraint, where the estimate has them.

    Args:
        estimate: An entry of `by_seed` in estimate.json.
        unit: The reward's unit, if it is known.
        is_valid: Whether the estimator is valid. Otherwise its predictions are omitted.
    """

    def format_reward(value: float) -> str:
        return f"{format_number(value)} {unit}".rstrip()

    if gain := estimate.get("gain"):
        period = "a day" if gain["per"] == "day" else f"an episode of {gain['steps']:,.0f} steps"
        value, baseline, high = gain["value"], gain["logger"], format_reward(gain["high"])
        quantity, verb = ("cost", "saves") if baseline < 0 else ("reward", "adds")
        recorded = f"The recorded {quantity} is {format_reward(abs(baseline))} {period}."
        if not is_valid:
            yield f"{recorded} The data cannot show what the policy would gain or lose."
        elif gain["low"] is None:
            yield f"{recorded} The policy gains at most {high}, and the data cannot bound its loss."
        else:
            percentage = f" ({format_percentage(abs(value / baseline))})" if baseline else ""
            yield (
                f"{recorded} The policy {'loses' if value < 0 else verb} "
                f"{format_reward(abs(value))}{percentage}. The 95% interval of its gain is "
                f"{format_number(gain['low'])} to {high}."
            )
    if is_valid and (rates := estimate.get("broken")):
        yield (
            f"The constraint is violated in {format_percentage(rates['logger'])} of the recorded "
            f"steps that were compared, and in a predicted {format_percentage(rates['value'])} "
            "with the policy."
        )


def describe_dataset(result: dict[str, Any]) -> Iterator[str]:
    """Yields sentences on whether the dataset is new to the run, and whether the plant has drifted.

    Args:
        result: The content of estimate.json.
    """
    if result["unseen"]:
        yield "The policy was trained on other dates, so this is a test on unseen data."
    elif result["unseen"] is not None:
        yield "The policy was trained on rows of this dataset. Later data would be a stronger test."
    if columns := result["drifted"]:
        yield (
            "The plant has drifted: the run's models no longer predict "
            f"{specs.format_list(columns)} well. Train again with this dataset, and --init_from."
        )
    elif columns is not None:
        yield "The plant has not drifted: the run's models still predict it."
