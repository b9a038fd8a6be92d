"""Writes tags, durations and dates in the plant's own units and time zone."""

import dataclasses
import datetime
import zoneinfo
from collections.abc import Mapping
from typing import Any

from rem_tsrl.reporting.formatting import format_number

REWARD = "reward"
_SECONDS_PER_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
_MIN_UNIT_COUNT = 2  # A duration is written in the largest unit of which it has this many.


@dataclasses.dataclass(frozen=True)
class PlantUnits:
    """The units of one evidence page.

    Attributes:
        units: The unit of each tag that has one, by its case-folded name.
        sample_period: The seconds between steps, or 0 if unknown.
        zone: The zone in which dates are shown.
        zone_name: Its name, or "" if the data's times have no zone and are shown as written.
    """

    units: dict[str, str]
    sample_period: float
    zone: datetime.tzinfo = datetime.UTC
    zone_name: str = "UTC"

    @classmethod
    def create(cls, evidence: dict[str, Any], overrides: Mapping[str, str]) -> "PlantUnits":
        """Returns the units that an evaluation stored. Tables in several zones are shown in UTC.

        Args:
            evidence: The content of evidence.json.
            overrides: Units by tag, which take precedence.
        """
        pairs = [*evidence.get("units", {}).items(), *overrides.items()]
        units = cls({name.casefold(): unit for name, unit in pairs}, evidence["seconds"])
        if len(names := set(evidence.get("time_zones", ()))) != 1:
            return units
        zone: Any = datetime.UTC
        if (name := names.pop()).startswith(("+", "-")):
            zone = datetime.datetime.strptime(name, "%z").tzinfo
        elif name:
            zone = zoneinfo.ZoneInfo(name)
        return dataclasses.replace(units, zone=zone, zone_name=name and str(zone))

    def get_unit(self, tag: str, default: str = "") -> str:
        """Returns a tag's unit.

        Args:
            tag: The tag, or `REWARD`.
            default: The result if the unit is unknown.
        """
        return self.units.get(tag.casefold(), default)

    def format_value(self, value: float, tag: str) -> str:
        """Returns a number to three significant digits, with the tag's unit if it is known.

        Args:
            value: The number.
            tag: The tag.
        """
        return f"{format_number(value)} {self.get_unit(tag)}".rstrip()

    def format_range(self, low: float, high: float, tag: str) -> str:
        """Returns a range with as many digits as a limit needs, and the tag's unit if it is known.

        Args:
            low: The lower end.
            high: The upper end, which is omitted if it equals `low`.
            tag: The tag.
        """
        ends = dict.fromkeys(
            f"{round(end, 5 if high - low > 1 else 99):,.6g}" for end in (low, high)
        )
        return f"{' to '.join(ends)} {self.get_unit(tag)}".rstrip()

    def choose_time_unit(self, step_count: float) -> tuple[str, float]:
        """Returns the name of a unit that suits a duration, and one step's length in that unit.

        Args:
            step_count: The duration in steps.
        """
        if not self.sample_period:
            return "steps", 1
        duration = step_count * self.sample_period
        names = (k for k, v in _SECONDS_PER_UNIT.items() if duration >= _MIN_UNIT_COUNT * v)
        name = next(names, "seconds")
        return name, self.sample_period / _SECONDS_PER_UNIT[name]

    def format_duration(self, step_count: float, digits: int = 3) -> str:
        """Returns a duration such as "2.5 hours", or in steps if the sample period is unknown.

        Args:
            step_count: The duration in steps.
            digits: The number of significant digits.
        """
        unit, step_duration = self.choose_time_unit(step_count or 1)
        count = step_count * step_duration
        text = f"{float(f'{count:.{digits}g}'):,g}"
        return f"{text} {unit.removesuffix('s') if text == '1' else unit}"

    def convert_time(self, timestamp: float) -> datetime.datetime:
        """Returns the reading of the plant's clock, without a zone.

        Args:
            timestamp: Seconds since 1970.
        """
        return datetime.datetime.fromtimestamp(timestamp, self.zone).replace(tzinfo=None)

    def format_times(self, *timestamps: float, has_clock: bool = True) -> str:
        """Returns one time or a period, such as "2023-01-26 15:15 to 2023-01-31 23:45 UTC-06:00".

        Args:
            *timestamps: One or two times in seconds since 1970.
            has_clock: Whether to write the time of day after the date.
        """
        clock = " %H:%M:%S" if self.sample_period < 60 else " %H:%M"
        pattern = "%Y-%m-%d" + (clock if has_clock else "")
        text = " to ".join(self.convert_time(time).strftime(pattern) for time in timestamps)
        return f"{text} {self.zone_name}".rstrip()
