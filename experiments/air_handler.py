"""A simulated office with one air handler, and its historian's export.

    python -m experiments.air_handler --out exports

Two PI loops and a rule control it in steps of ten minutes, without exploration noise. An operator
changes a set point every few days. The cooling valve has a dead time, and weather and occupancy
determine most of a day's cost.
"""

import dataclasses
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.signal
from absl import app, flags

STEPS_PER_DAY = 144
VALVE, FAN, CHILLER = "AHU1.CHWV.CMD", "AHU1.SF.SPD.CMD", "CH2.ENABLE"
FLAGFILE = pathlib.Path(__file__).with_suffix(".flags")
_DAY_COUNT = 100
_GAPS = [(10.4, 30), (36, 200), (48.6, 4), (76.4, 20)]  # (start day, missing row count)

Readings = dict[str, np.ndarray]
Controller = Callable[[Readings], Mapping[str, Any]]


class Metrics(NamedTuple):
    """The performance of a controller. Lower is better in every field."""

    dollars_per_day: float
    overheated_fraction: float  # Of the occupied steps, those above 25 °C.
    max_valve_step: float
    max_fan_step: float


@dataclasses.dataclass(frozen=True)
class Building:
    """The simulator. `seed` determines the weather, and `dead_time` is the valve's, in steps."""

    seed: int = 0
    dead_time: int = 3
    time_zone: str = "America/Chicago"

    def read_train_settings(self) -> dict[str, Any]:
        """Returns the keyword arguments of `train` that describe this building's export."""
        lines = flags.FlagValues().read_flags_from_files([f"--flagfile={FLAGFILE}"])
        settings = dict(line.removeprefix("--").split("=", 1) for line in lines)
        return settings | {"time_zone": self.time_zone}

    def generate_exogenous_inputs(self) -> pd.DataFrame:
        """Returns the columns that no command affects, indexed by local time."""
        rng = np.random.default_rng([self.seed, 7])
        row_count = _DAY_COUNT * STEPS_PER_DAY
        times = pd.date_range("2026-09-07", periods=row_count, freq="10min", tz=self.time_zone)
        hours = np.array(times.hour + times.minute / 60)

        def sample_ar1(std: float, autocorrelation: float) -> np.ndarray:
            innovations = rng.normal(0, std * (1 - autocorrelation**2) ** 0.5, row_count)
            return scipy.signal.lfilter([1], [1, -autocorrelation], innovations)

        def compute_daily_sine(start_hour: float, half_period: float) -> np.ndarray:
            return np.sin(np.pi * (hours - start_hour) / half_period)

        def sample_set_points(values: list[float], mean_days: float) -> np.ndarray:
            set_points = rng.choice(values, row_count)
            return set_points[np.cumsum(rng.random(row_count) * mean_days * STEPS_PER_DAY < 1)]

        def is_workday_between(start_hour: float, stop_hour: float) -> np.ndarray:
            return (times.day_of_week < 5) & (start_hour <= hours) & (hours < stop_hour)

        outdoor_temperature = (
            np.linspace(28, 25, row_count) + 5 * compute_daily_sine(9, 12) + sample_ar1(3.5, 0.997)
        )
        clearness = np.clip(0.75 + sample_ar1(0.25, 0.99), 0.1, 1)
        peak_occupancy = rng.uniform(120, 400, _DAY_COUNT).repeat(STEPS_PER_DAY)
        occupancy = peak_occupancy * np.clip(1.4 * compute_daily_sine(6.5, 13), 0, 1)
        is_occupied = is_workday_between(7, 19)
        columns = {
            "WX.OAT": outdoor_temperature,
            "WX.OAT_F": 32 + 1.8 * outdoor_temperature,
            "WX.RH": np.clip(100 - 1.5 * outdoor_temperature + sample_ar1(8, 0.99), 15, 100),
            "WX.SOLAR": 900 * clearness * np.maximum(compute_daily_sine(6.5, 12.5), 0),
            "WX.WIND": np.abs(3 + sample_ar1(2, 0.95)),
            "WX.BARO": 1013 + sample_ar1(5, 0.999),
            "BLDG.OCC": np.round(occupancy * is_occupied),
            "UTIL.PRICE": 0.1 + 0.12 * is_workday_between(13, 19),
            "ZN.TEMP.SP": sample_set_points([21, 21.5, 22, 22.5, 23, 24], 2.5),
            "AHU1.SAT.SP": sample_set_points([11, 12, 13, 14, 15], 3),
            "AHU1.MODE": np.select(
                [is_occupied, is_workday_between(5, 7)], ["OCC", "PRECOOL"], "UNOCC"
            ),
            "CHW.ST": rng.normal(6.7, 0.1, row_count),
            "ELEC.VOLTS": rng.normal(480, 2, row_count),
            "FIRE.ALARM": np.zeros(row_count),
        }
        return pd.DataFrame(columns, times)

    def simulate(
        self, controller: Controller, start_days: list[int], step_count: int
    ) -> list[Readings]:
        """Runs one episode from each start day. Returns each step's readings, commands and cost."""
        inputs = {
            name: column.to_numpy() for name, column in self.generate_exogenous_inputs().items()
        }
        rng = np.random.default_rng([self.seed, 8])
        ones = np.ones(len(start_days))
        zone_temperature = wall_temperature = 23 * ones
        supply_temperature = 14 * ones
        power = 30 * ones
        fan_speed = 40 * ones
        chiller_status = 0 * ones
        pending_openings = [40 * ones] * self.dead_time
        rows = []
        for indices in STEPS_PER_DAY * np.array(start_days)[None] + np.arange(step_count)[:, None]:
            exogenous = {name: column[indices] for name, column in inputs.items()}
            outdoor_temperature = exogenous["WX.OAT"]
            irradiance = exogenous["WX.SOLAR"]
            occupancy = exogenous["BLDG.OCC"]
            is_occupied = exogenous["AHU1.MODE"] == "OCC"
            mixed_temperature = zone_temperature + (outdoor_temperature - zone_temperature) / 5
            readings = {
                "ZN1.TEMP": rng.normal(zone_temperature, 0.03),
                "ZN2.TEMP": rng.normal(zone_temperature + 0.4, 0.05),
                "ZN3.TEMP": rng.normal(zone_temperature + irradiance / 2000 - 0.3, 0.05),
                "AHU1.RAT": rng.normal(zone_temperature + 0.8, 0.05),
                "AHU1.SAT": rng.normal(supply_temperature, 0.05),
                "AHU1.MAT": rng.normal(mixed_temperature, 0.1),
                "AHU1.CHWV.FB": rng.normal(pending_openings[-1], 0.2),
                "AHU1.SF.SPD.FB": rng.normal(fan_speed, 0.2),
                "AHU1.DSP": rng.normal(fan_speed**2 / 25, 3),
                "BLDG.CO2": rng.normal(420 + 1.5 * occupancy, 15),
                "CH2.STATUS": chiller_status,
                "PLANT.KW": power,
            } | exogenous
            commands = {name: np.asarray(value) for name, value in controller(readings).items()}
            overheated = np.where(is_occupied, zone_temperature > 25, np.nan)

            pending_openings.append(np.clip(commands[VALVE].astype(float), 0, 100))
            valve_opening = pending_openings.pop(0)
            fan_speed = np.clip(commands[FAN].astype(float), 20, 100)
            chiller_status = np.where(commands[CHILLER] == "ON", 1.0, 0)
            capacity_rate = fan_speed / 5  # In kW/K.
            cooling_power = np.minimum(
                valve_opening * (1.7 + 1.1 * chiller_status),
                capacity_rate * np.maximum(mixed_temperature - 8, 0),
            )
            coil_temperature = mixed_temperature - cooling_power / capacity_rate
            supply_temperature = 0.4 * supply_temperature + 0.6 * coil_temperature
            heat_gain = (
                25
                + 0.04 * irradiance
                + 0.15 * occupancy
                + 3 * (outdoor_temperature - zone_temperature)
                + 15 * (wall_temperature - zone_temperature)
                + capacity_rate * (supply_temperature - zone_temperature)
            )
            wall_temperature = 0.992 * wall_temperature + 0.008 * zone_temperature
            zone_temperature = rng.normal(zone_temperature + heat_gain / 150, 0.02)
            chiller_cop = np.clip(7.9 - 0.12 * outdoor_temperature, 2, 7)
            power = 4 + 9 * chiller_status + 35e-6 * fan_speed**3 + cooling_power / chiller_cop
            discomfort_cost = 10 * is_occupied * np.maximum(zone_temperature - 24.7, 0)
            cost = power * exogenous["UTIL.PRICE"] / 6 + discomfort_cost
            rows.append(readings | commands | {"cost": cost, "overheated": overheated})
        return rows

    def evaluate(self, controller: Controller) -> Metrics:
        """Returns the metrics of `controller` over twelve episodes of one week."""
        rows = self.simulate(controller, list(range(0, 84, 7)), 7 * STEPS_PER_DAY)
        cost, overheated, *commands = (
            np.array([row[name] for row in rows]) for name in ("cost", "overheated", VALVE, FAN)
        )
        max_steps = (np.abs(np.diff(command, axis=0)).max() for command in commands)
        values = (STEPS_PER_DAY * cost.mean(), np.nanmean(overheated), *max_steps)
        return Metrics(*map(float, values))

    def export(self, output_directory: str | pathlib.Path, day_count: int = 90) -> None:
        """Writes first.csv and second.csv (the last third), with gaps and failed sensors."""
        rows = self.simulate(CurrentController(), [0], day_count * STEPS_PER_DAY)
        rng = np.random.default_rng(self.seed)
        names = [name for name in rows[0] if name not in ("cost", "overheated")]
        table = pd.DataFrame({name: [row[name][0] for row in rows] for name in names})
        table = table.round(2).astype(object)
        local_times = self.generate_exogenous_inputs().index[: len(table)].tz_localize(None)
        table.insert(0, "Timestamp", local_times)
        for name in ("ZN2.TEMP", "AHU1.SAT", "BLDG.CO2", "WX.WIND"):
            table.loc[rng.integers(len(table), size=day_count // 6), name] = "Bad"
        table.loc[21 * STEPS_PER_DAY : 23 * STEPS_PER_DAY, "WX.WIND"] = "I/O Timeout"
        missing_rows = [
            int(day * STEPS_PER_DAY) + offset for day, length in _GAPS for offset in range(length)
        ]
        table = table.drop(missing_rows, errors="ignore")
        pathlib.Path(output_directory).mkdir(parents=True, exist_ok=True)
        for is_second, part in table.groupby(table.index >= 2 * day_count // 3 * STEPS_PER_DAY):
            file_name = "second.csv" if is_second else "first.csv"
            part.to_csv(pathlib.Path(output_directory, file_name), index=False)


class CurrentController:
    """The behavior policy: PI loops for the valve and the fan, and hysteresis for the chiller."""

    def __init__(self) -> None:
        self._integrals: dict[str, Any] = {VALVE: 40.0, FAN: 40.0}

    def __call__(self, readings: Readings) -> dict[str, Any]:
        setback = 2 * (readings["AHU1.MODE"] == "UNOCC")
        supply_error = readings["AHU1.SAT"] - readings["AHU1.SAT.SP"]
        zone_error = readings["ZN1.TEMP"] - readings["ZN.TEMP.SP"] - setback
        valve = self._update_pi_loop(VALVE, supply_error, kp=1.5, ki=0.6, min_output=0)
        fan = self._update_pi_loop(FAN, zone_error, kp=20, ki=3, min_output=20)
        status = readings["CH2.STATUS"]
        needs_chiller = (valve > 85 - 45 * status) | (readings["WX.OAT"] > 29 - 2 * status)
        return {VALVE: valve, FAN: fan, CHILLER: np.where(needs_chiller, "ON", "OFF")}

    def _update_pi_loop(
        self, name: str, error: np.ndarray, kp: float, ki: float, min_output: float
    ) -> np.ndarray:
        self._integrals[name] = np.clip(self._integrals[name] + ki * error, min_output, 100)
        return np.clip(self._integrals[name] + kp * error, min_output, 100)


if __name__ == "__main__":
    _OUT = flags.DEFINE_string("out", "exports", "The output directory.")
    app.run(lambda _: Building().export(_OUT.value))
