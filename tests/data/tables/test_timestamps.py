import re

import pandas as pd
import polars as pl
import pytest

from rem_tsrl import errors, load_dataset
from tests import helpers

HOUR = 3600


def format_times(plant, time_format):
    return plant.assign(Timestamp=plant.Timestamp.dt.strftime(time_format))


@pytest.mark.parametrize(
    ("time_format", "offset_hours"),
    [
        ("%Y/%m/%d %H:%M", 0),
        ("%Y%m%d%H%M%S", 0),
        ("%Y%m%dT%H%M%SZ", 0),
        ("%m/%d/%Y %I:%M:%S %p", 0),
        ("%d/%m/%y %H:%M", 0),
        ("%d.%m.%Y %H:%M:%S,000", 0),
        ("%y-%b-%d %H:%M", 0),
        ("%A, %B %d, %Y %I:%M %p", 0),
        ("%H:%M %d/%m/%Y", 0),
        ("%Y-%m-%dT%H:%M:%S.000Z", 0),
        ("%Y-%m-%d %H:%M +08:00", 8),
        ("%Y-%m-%d %H:%M:%S-0330", -3.5),
        ("%Y-%m-%d %H:%M:%S UTC+1", 1),
        ("%Y-%m-%dT%H:%M:%S-05:00 Chicago", -5),
        ("%Y-%m-%d %H:%M:%S CET", 1),
        ("%d-%b-%y %I:%M:%S %p CST", -6),
        ("%a %b %d %H:%M:%S EDT %Y", -4),
    ],
)
def test_dates_are_read_at_the_right_instants(plant, load_plant, time_format, offset_hours):
    expected = load_plant(plant)
    dataset = load_plant(format_times(plant, time_format))
    helpers.assert_same_episodes(dataset, expected)
    assert dataset.period == tuple(time - offset_hours * HOUR for time in expected.period)


@pytest.mark.parametrize(
    ("zone", "options", "offset_hours"),
    [
        ("CST", {"time_zone": "Asia/Shanghai"}, 8),
        ("IST", {"time_zone": "Asia/Kolkata"}, 5.5),
        ("CST", {"time_format": "%d/%m/%Y %H:%M %Z"}, -6),
        ("+0200", {"time_format": "%d/%m/%Y %H:%M %z"}, 2),
    ],
)
def test_options_resolve_zones(plant, load_plant, zone, options, offset_hours):
    dataset = load_plant(format_times(plant, f"%d/%m/%Y %H:%M {zone}"), **options)
    assert dataset.period[0] == load_plant(plant).period[0] - offset_hours * HOUR


def test_abbreviations_resolve_the_repeated_hour(plant, load_plant):
    plant["Timestamp"] = pd.date_range("2026-10-31", periods=192, freq="15min", tz="US/Central")
    dataset = load_plant(format_times(plant, "%d-%b-%y %I:%M %p %Z"))
    assert [len(episode) for episode in dataset] == [192]
    assert dataset.period[0] == plant.Timestamp[0].timestamp()


@pytest.mark.parametrize("time_format", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"])
def test_continuity_at_midnight_resolves_the_order_of_day_and_month(plant, load_plant, time_format):
    plant["Timestamp"] -= pd.Timedelta(days=7)
    dataset = load_plant(format_times(plant, time_format))
    assert dataset.period == load_plant(plant).period
    assert "first. If not, give --time_format" in dataset.notes[0]


def test_only_files_of_the_same_style_resolve_each_others_order(plant, load_plant, tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    format_times(plant[:96], "%m/%d/%Y %H:%M").to_csv(paths[0], index=False)
    format_times(plant[96:], "%m/%d/%Y %H:%M").to_csv(paths[1], index=False)
    assert load_plant(paths).period == load_plant(plant).period
    format_times(plant[96:], "%d %b %Y %H:%M").to_csv(paths[1], index=False)
    with pytest.raises(errors.InputError, match="a.csv line 2.*ambiguous"):
        load_plant(paths)


@pytest.mark.parametrize(
    "time_format",
    ["%d/%m/%Y %H:%M", "%d/%m/%y %I:%M:%S %p CET", "%Y年%m月%d日 %H:%M", "%d|%m|%Y %Hh%M"],
)
def test_the_error_suggests_a_format_that_works(plant, load_plant, time_format):
    frame = format_times(plant[:96], time_format)
    with pytest.raises(errors.InputError, match="line 2, column 'Timestamp'") as error_info:
        load_plant(frame)
    suggestion = re.search(r"--time_format '([^']+)'", str(error_info.value))[1]
    dataset = load_plant(frame, time_format=suggestion)
    offset = HOUR if "CET" in time_format else 0
    assert dataset.period == tuple(time - offset for time in load_plant(plant[:96]).period)


@pytest.mark.parametrize(
    ("cell", "options", "cause"),
    [
        ("2026-02-30 01:00", {}, "line 6.*not a time like the others"),
        ("03/12/2026 01:00", {}, "line 6.*not a time like the others"),
        ("2026-03-12 01:61", {}, "line 6.*not a time like the others"),
        ("2026-03-12 01:00 IST", {}, "line 6.*zone 'IST'.*--time_zone"),
        ("2026-03-12 01:00 +01:00", {}, "line 2.*has no zone.*--time_zone"),
        ("2026-03-12 01:00", {"time_format": "%d.%m.%Y"}, "line 2.*may be '%Y-%m-%d %H:%M'"),
    ],
)
def test_invalid_times_are_located(plant, load_plant, cell, options, cause):
    frame = format_times(plant, "%Y-%m-%d %H:%M")
    frame.loc[4, "Timestamp"] = cell
    with pytest.raises(errors.InputError, match=cause):
        load_plant(frame, **options)


def test_midnight_may_be_a_bare_date_or_hour_24(plant, load_plant):
    frame = format_times(plant, "%m/%d/%Y %H:%M")
    frame.loc[[0, 96], "Timestamp"] = ["3/12/2026", "3/12/2026 24:00"]
    helpers.assert_same_episodes(load_plant(frame), load_plant(plant))


@pytest.mark.parametrize(
    ("names", "formats", "options"),
    [
        (("Date", "Time"), ("%Y-%m-%d", "%H:%M:%S"), {}),
        (("Tag", "Uhrzeit"), ("%d.%m.%Y", "%H:%M"), {}),
        (("Date", "Time"), ("%m/%d/%Y", "%I:%M %p"), {"time_key": "Date"}),
        (
            ("Day", "Clock"),
            ("%d|%m|%Y", "%H%M"),
            {"time_key": "Day,Clock", "time_format": "%d|%m|%Y %H%M"},
        ),
    ],
)
def test_date_and_time_may_be_separate_columns(plant, load_plant, names, formats, options):
    columns = {
        name: plant.Timestamp.dt.strftime(text) for name, text in zip(names, formats, strict=True)
    }
    dataset = load_plant(plant.drop(columns="Timestamp").assign(**columns)[::-1], **options)
    expected = load_plant(plant)
    helpers.assert_same_episodes(dataset, expected)
    assert dataset.period == expected.period


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_typed_date_and_time_columns_are_combined(plant, load_plant, tmp_path, suffix):
    times = pl.col("Timestamp").dt
    frame = pl.from_pandas(plant).with_columns(Date=times.date(), Time=times.time())
    path = tmp_path / f"plant.{suffix}"
    getattr(frame.drop("Timestamp"), "write_excel" if suffix == "xlsx" else "write_parquet")(path)
    dataset, expected = load_plant(path), load_plant(plant)
    helpers.assert_same_episodes(dataset, expected)
    assert dataset.period == expected.period


@pytest.mark.parametrize("direction", [1, -1])
def test_times_of_day_continue_past_midnight(plant, load_plant, direction):
    dataset = load_plant(format_times(plant, "%H:%M:%S")[::direction])
    helpers.assert_same_episodes(dataset, load_plant(plant))


@pytest.mark.parametrize("odd_row_count", [3, 30])
def test_the_suggested_interval_is_the_usual_one(plant, load_plant, odd_row_count):
    odd_rows = plant[: 5 * odd_row_count : 5].copy()
    odd_rows["Timestamp"] += pd.Timedelta(seconds=437)
    frame = pd.concat([plant, odd_rows]).sort_values("Timestamp")
    notes = "\n".join(load_plant(frame).notes)
    assert f"sooner than usual: {2 * odd_row_count} (line 3, 4, " in notes
    assert "such as --interval 15m" in notes
    dataset = load_plant(frame, interval="15m")
    helpers.assert_same_episodes(dataset, load_plant(plant))
    assert f"may be skipped: {odd_row_count} (line 3, 9, " in dataset.notes[0]


def test_the_boiler_loads_as_published_and_reports_its_loss(real_data):
    dataset = load_dataset(
        real_data / "bms" / "boiler.csv",
        action_keys="Boiler1_FireRate_value,Boiler2_FireRate_value",
        reward='-"next_Boiler_SysHWS_value_f"',
    )
    sensors = ("Boiler_OAT_value_f", "Boiler_RtnTemp_value_f")
    assert dataset.table_report.missing_rows == tuple((name, 2461) for name in sensors)
    assert dataset.period == tuple(
        pd.Timestamp(text, tz="US/Central").timestamp()
        for text in ("2023-01-26 15:15", "2023-01-31 23:45")
    )
    assert any("only 514 of 2,976 rows (17%)" in note for note in dataset.notes)
    filled = dataset.filled(sensors)
    assert filled.period[0] == pd.Timestamp("2023-01-01", tz="US/Central").timestamp()
    assert filled.table_report.missing_rows == ()


@pytest.mark.parametrize(
    ("path", "action_keys", "reward", "transition_count"),
    [
        ("tclab", "Q1,Q2", "-next_T1", 1800),
        ("tclab/validation_experiment_env_2_step_50_run_1.csv", "Q1", "-next_T1", 900),
        ("tclab_closed_loop", "Q1,Q2", "-POWER(next_T1 - SP1, 2)", 4 * 5099),
        ("tclab_closed_loop/prbs.csv", "Q1,Q2", "-next_T1", 5099),
    ],
)
def test_lab_rigs_load_as_published(real_data, path, action_keys, reward, transition_count):
    dataset = load_dataset(real_data / path, action_keys=action_keys, reward=reward)
    assert sum(episode.usable.sum() for episode in dataset) == transition_count


def test_serial_dates_order_the_rows_and_are_noted(plant, load_plant):
    serials = (plant.Timestamp - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    dataset = load_plant(plant.assign(Timestamp=serials)[::-1])
    helpers.assert_same_episodes(dataset, load_plant(plant))
    assert "serial date" in dataset.notes[0]
