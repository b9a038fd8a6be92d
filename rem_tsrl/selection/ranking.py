"""Selects one of a seed's evaluated candidates."""

from collections.abc import Mapping

import numpy as np

from rem_tsrl import ope
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import AnalyzedDataset
from rem_tsrl.dynamics.transitions import space_rows_evenly
from rem_tsrl.ope.decision import GAINS
from rem_tsrl.storage.records import CandidateRecord

CLONES = ("clone", "best_episodes", "large_clone")  # These only imitate.
FALLBACKS = (*CLONES, "conservative", "cautious")  # These may be selected without a gain.
_NEAR_TIE_FRACTION = 0.97  # Of the best gain.
_MIN_MEMORY_ERROR_RATIO, _ERROR_ROW_COUNT = 4.0, 4096


def is_deployable(verdict: ope.Verdict) -> bool:
    """Returns whether a verdict shows a gain, and no member finds the constraint violated.

    Args:
        verdict: A candidate's verdict.
    """
    return verdict.outcome in GAINS and not verdict.violates_constraint(in_any_member=True)


def compute_score(verdict: ope.Verdict) -> float:
    """Returns the midpoint of the gain and its lower bound, which alone would favor small gains.

    Args:
        verdict: A candidate's verdict.
    """
    low = verdict.difference.low
    return -float("inf") if low is None else (verdict.raw_difference + low) / 2


def find_best_gain(
    candidates: list[CandidateRecord], verdicts: Mapping[int, ope.Verdict], min_gain: float
) -> int | None:
    """Returns the index of the best deployable candidate, or None if there is none.

    A linear controller wins a near tie, since an engineer can check it and run it on any hardware.

    Args:
        candidates: All of the run's candidates.
        verdicts: The verdicts of those that were trained, by index.
        min_gain: The smallest estimated gain to accept.
    """
    indices = [
        index
        for index, verdict in verdicts.items()
        if is_deployable(verdict) and verdict.raw_difference >= min_gain
    ]
    indices = [i for i in indices if verdicts[i].outcome == ope.Outcome.BETTER] or indices
    if not indices:
        return None
    best = max(indices, key=lambda index: compute_score(verdicts[index]))
    tied_gain = _NEAR_TIE_FRACTION * verdicts[best].raw_difference
    controllers = [index for index in indices if candidates[index].algo == "linear_controller"]
    return next((i for i in controllers if verdicts[i].raw_difference >= tied_gain), best)


def list_best_fallbacks(
    candidates: list[CandidateRecord], verdicts: Mapping[int, ope.Verdict]
) -> list[int]:
    """Returns the fallback with the highest lower bound, or all of them if none has a bound.

    Args:
        candidates: All of the run's candidates.
        verdicts: The verdicts of those that were trained, by index.
    """
    indices = [index for index in verdicts if candidates[index].name in FALLBACKS]
    indices = [i for i in indices if not verdicts[i].violates_constraint()] or indices[:1]
    bounds = {i: low for i in indices if (low := verdicts[i].difference.low) is not None}
    return [max(bounds, key=bounds.__getitem__)] if bounds else indices


def choose_unvalidated_clone(clones: Mapping[int, Policy], dataset: AnalyzedDataset) -> int:
    """Chooses among clones whose values have no lower bound, by their errors on logged actions.

    A clone with a history can lower that error by copying its last action, and then fails in closed
    loop. So it must be several times as accurate as the last clone, which is the plain one.

    Args:
        clones: The clones, by candidate index.
        dataset: The dataset.

    Returns:
        The index of the chosen clone.
    """
    first, last = min(clones), max(clones)
    if clones[first].task.history <= clones[last].task.history:
        return last
    rows = space_rows_evenly(dataset.transitions.row_count, _ERROR_ROW_COUNT)
    history_error, plain_error = (
        np.square(
            ope.compute_actions(clones[index], dataset, rows) - dataset.transitions.action[rows]
        ).mean(axis=0)
        for index in (first, last)
    )
    return first if (_MIN_MEMORY_ERROR_RATIO * history_error < plain_error).any() else last
