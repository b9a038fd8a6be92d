"""Rules by which the verdicts so far make a candidate not worth training."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rem_tsrl import ope
from rem_tsrl.selection import ranking
from rem_tsrl.storage.records import CandidateRecord

_MIN_LOWER_BOUND_FRACTION = 0.5  # Of a gain whose estimate counts as precise.
_LARGE_GAIN_FRACTION = 0.5  # Of the largest possible gain.
_SUFFICIENT_GAIN_FRACTION = 0.75  # Below this, a smaller trust region may still train better.
_NEGLIGIBLE_HEADROOM = 1e-3  # As a fraction of the largest possible return.


class SearchProgress(NamedTuple):
    """One seed's results so far.

    Attributes:
        candidates: All of the run's candidates.
        verdicts: The verdicts of those that were trained, by index.
        max_return: An upper bound on any policy's discounted return.
    """

    candidates: list[CandidateRecord]
    verdicts: Mapping[int, ope.Verdict]
    max_return: float

    def should_skip(self, candidate: CandidateRecord) -> bool:
        """Returns whether any of the rules that a candidate's `skip_rule` lists holds.

        Args:
            candidate: The candidate.
        """
        return any(_RULES[name](self) for name in candidate.skip_rule.split())


def _list_gains(progress: SearchProgress, *, in_trust_region: bool = False) -> list[ope.Verdict]:
    """Returns the deployable verdicts of the candidates that do more than imitate."""
    return [
        verdict
        for index, verdict in progress.verdicts.items()
        if ranking.is_deployable(verdict)
        and progress.candidates[index].name not in ranking.CLONES
        and (progress.candidates[index].trust_region_radius or not in_trust_region)
    ]


def _list_fallbacks(progress: SearchProgress) -> list[ope.Verdict]:
    return [
        verdict
        for index, verdict in progress.verdicts.items()
        if progress.candidates[index].name in ranking.FALLBACKS
    ]


def _has_trust_region_gain(progress: SearchProgress) -> bool:
    """A network that only matches a linear controller suggests that both are near the optimum."""
    if not _list_gains(progress, in_trust_region=True):
        return False
    best = ranking.find_best_gain(progress.candidates, dict(progress.verdicts), 0)
    is_linear = best is not None and progress.candidates[best].algo == "linear_controller"
    return _has_gain_of(progress, _LARGE_GAIN_FRACTION if is_linear else _SUFFICIENT_GAIN_FRACTION)


def _has_precise_trust_region_gain(progress: SearchProgress) -> bool:
    """A smaller trust region gives up gain for a narrower interval, which is then not needed."""
    return _has_trust_region_gain(progress) and any(
        verdict.difference.low >= _MIN_LOWER_BOUND_FRACTION * verdict.difference.value
        for verdict in _list_gains(progress, in_trust_region=True)
    )


def _has_gain_of(progress: SearchProgress, headroom_fraction: float) -> bool:
    """Returns whether a gain is that fraction of the largest possible one, or none is possible."""
    headrooms = [progress.max_return - v.behavior.value for v in progress.verdicts.values()]
    if headrooms and abs(headrooms[0]) <= _NEGLIGIBLE_HEADROOM * abs(progress.max_return):
        return True
    return any(
        verdict.difference.value
        >= headroom_fraction * (progress.max_return - verdict.behavior.value)
        for verdict in _list_gains(progress)
    )


def _has_unsupported_clone(progress: SearchProgress) -> bool:
    """Returns whether the behavior model, which is the first fallback, leaves the data."""
    return any(v.outcome == ope.Outcome.LEAVES_DATA for v in _list_fallbacks(progress)[:1])


def _has_adequate_policy(progress: SearchProgress) -> bool:
    """Returns whether there is a gain, or a clone that is estimated to match the behavior."""

    def is_adequate(verdict: ope.Verdict) -> bool:
        tolerance = verdict.thresholds.equivalence_margin * abs(verdict.behavior.value)
        return verdict.difference.low is not None and verdict.raw_difference > -tolerance

    return bool(_list_gains(progress)) or any(map(is_adequate, _list_fallbacks(progress)))


def _has_fallback(progress: SearchProgress) -> bool:
    return bool(_list_fallbacks(progress))


# Runs store these names.
_RULES: dict[str, Callable[[SearchProgress], bool]] = {
    "trust_region_gain": _has_trust_region_gain,
    "precise_trust_region_gain": _has_precise_trust_region_gain,
    "large_gain": functools.partial(_has_gain_of, headroom_fraction=_LARGE_GAIN_FRACTION),
    "near_optimal": functools.partial(_has_gain_of, headroom_fraction=0.97),
    "unsupported_clone": _has_unsupported_clone,
    "adequate_policy": _has_adequate_policy,
    "fallback": _has_fallback,
}
