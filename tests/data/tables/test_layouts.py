import io

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

from rem_tsrl import errors, load_dataset, specs
from tests import helpers

TAGS = ["Flow", "Mode", "Temp", "Valve"]


def has_note(dataset, text):
    return any(text in note for note in dataset.notes)


def convert_to_long(plant, tag="Tag", value="Value"):
    return plant.melt("Timestamp", var_name=tag, value_name=value)


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "d/m/yy"}) as workbook:
        for title, frame in sheets.items():
            sheet = workbook.add_worksheet(title)
            for index, row in enumerate([frame.columns, *frame.astype(object).to_numpy()]):
                sheet.write_row(index, 0, row)
    return path


def write_points(directory, plant, header="Value"):
    directory.mkdir()
    for tag in TAGS:
        plant[["Timestamp", tag]].to_csv(
            directory / f"{tag}.csv", header=["Time", header], index=False
        )
    return directory


@pytest.mark.parametrize("is_sorted_by_time", [False, True])
@pytest.mark.parametrize("names", [("Tag", "Value"), ("Point Name", "val"), ("Was", "Wieviel")])
def test_long_format_gives_the_wide_result(plant, load_plant, names, is_sorted_by_time):
    frame = convert_to_long(plant, *names)
    if is_sorted_by_time:
        frame = frame.sort_values("Timestamp", kind="stable")
    dataset, expected = load_plant(frame), load_plant(plant)
    helpers.assert_same_episodes(dataset, expected)
    assert (dataset.task, dataset.notes) == (expected.task, expected.notes)


def test_long_format_is_read_from_every_source(plant, load_plant, tmp_path):
    frame = convert_to_long(plant)
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    convert_to_long(plant[100:]).to_csv(paths[0], index=False)
    german = convert_to_long(plant[:100]).to_csv(index=False, sep=";").replace(".", ",")
    paths[1].write_text(german)
    for source in [paths, [frame], write_workbook(tmp_path / "long.xlsx", Data=frame)]:
        helpers.assert_same_episodes(load_plant(source), load_plant(plant))


def test_long_format_has_quality_units_and_episodes(plant, load_plant):
    frame = convert_to_long(plant).assign(
        Quality="Good", Unit=lambda rows: rows.Tag.map({"Temp": "K"})
    )
    frame.loc[5, "Quality"] = "Bad"
    dataset = load_plant(frame)
    assert dataset.table_report.units == (("Temp", "K"),)
    assert dataset.table_report.missing_rows == (("Flow", 1),)
    assert has_note(dataset, "'Quality' is bad, read as missing: 1 (line 7)")
    other = plant.assign(Temp=plant.Temp + 1)
    long = pd.concat(
        [convert_to_long(plant).assign(Site="b"), convert_to_long(other).assign(Site="a")]
    )
    wide = pd.concat([plant.assign(Site="b"), other.assign(Site="a")])
    helpers.assert_same_episodes(
        load_plant(long, episode_key="Site"), load_plant(wide, episode_key="Site")
    )
    with pytest.raises(errors.InputError, match="same 'Timestamp'.* 'Temp'.*--episode_key"):
        load_plant(long)


def test_long_format_may_have_rewards_and_plain_times():
    wide = pd.DataFrame({"time": [0, 1, 2], "reward": [1, 2, 3], "obs": [4, 5, 7], "action": 0.5})
    helpers.assert_same_episodes(load_dataset(wide.melt("time")), load_dataset(wide))


def test_long_format_errors_name_the_line_and_the_flag(plant, load_plant):
    frame = convert_to_long(plant)
    with pytest.raises(errors.InputError, match="Value, Reading holds it with --value_key"):
        load_plant(frame.assign(Reading=0))
    renamed = frame.set_axis(["Timestamp", "A", "B"], axis=1).assign(C=0)
    helpers.assert_same_episodes(load_plant(renamed, tag_key="A", value_key="B"), load_plant(plant))
    with pytest.raises(errors.InputError, match="line 2, column 'Tag': 'Flow.' differs"):
        load_plant(frame.to_csv(index=False).replace("Flow", "Flow.", 1))
    frame.loc[400, "Value"] = "12 K"
    with pytest.raises(errors.InputError, match="line 402, column 'Temp': '12 K' is not a number"):
        load_plant(frame)


def test_unaligned_tags_need_the_interval_that_the_error_suggests(plant, load_plant):
    frame = convert_to_long(plant)
    leads = frame.Tag.map({"Flow": 40, "Mode": 0, "Temp": 3, "Valve": 17})
    frame["Timestamp"] -= pd.to_timedelta(leads, unit="s")
    with pytest.raises(errors.InputError, match="--interval 15m"):
        load_plant(frame)
    helpers.assert_same_episodes(load_plant(frame, interval="15m"), load_plant(plant))


@pytest.mark.parametrize("header", ["Value (%)", "Messung"])
@pytest.mark.parametrize("empty_text", ["", "Time,Value\n"])
def test_each_point_file_is_a_column(plant, load_plant, tmp_path, header, empty_text):
    directory = write_points(tmp_path / "points", plant, header)
    (directory / "Spare.csv").write_text(empty_text)
    dataset, expected = load_plant(directory), load_plant(plant.assign(Spare=None))
    assert sorted(dataset.columns.observations) == ["Flow", "Mode", "Spare", "Temp"]
    assert has_note(dataset, "without any value, which are taken as 0: 1 (Spare)")
    keys = "Flow,Mode,Temp,Spare"
    helpers.assert_same_episodes(load_plant(directory, observation_keys=keys), expected)


def test_each_point_sheet_is_a_column(plant, load_plant, tmp_path):
    sheets = {tag: plant[["Timestamp", tag]].rename(columns={tag: "Value"}) for tag in TAGS}
    path = write_workbook(tmp_path / "points.xlsx", **sheets)
    helpers.assert_same_episodes(load_plant(path), load_plant(plant))


def test_point_files_that_continue_each_other_keep_their_name(plant, load_plant, tmp_path):
    (directory := tmp_path / "points").mkdir()
    plant.drop(columns="Temp").to_csv(directory / "rest.csv", index=False)
    plant[["Timestamp", "Temp"]][:90].to_csv(directory / "first.csv", index=False)
    plant[["Timestamp", "Temp"]][89:].to_csv(directory / "second.csv", index=False)
    helpers.assert_same_episodes(load_plant(directory), load_plant(plant))


def test_a_polled_point_is_missing_in_an_outage_but_a_state_is_held(plant, load_plant, tmp_path):
    plant["Flow"] = plant.Flow.round()
    directory = write_points(tmp_path / "points", plant)
    for tag, rows in {"Mode": plant.Mode != plant.Mode.shift(), "Flow": plant.index < 150}.items():
        frame = plant.loc[rows, ["Timestamp", tag]]
        frame.to_csv(directory / f"{tag}.csv", header=["Time", "Value"], index=False)
    dataset = load_plant(directory, interval="15m")
    assert dataset.table_report.missing_rows == (("Flow", 38),)
    assert has_note(dataset, "'Flow' stops reporting after Flow.csv line 151, and is missing in 38")


def test_the_air_handlers_points_load_as_published(real_data):
    options = {"action_keys": "S-7_CLG-O", "reward": '-"next_S-7_DA-T"', "interval": "5m"}
    directory = real_data / "bms" / "points"
    with pytest.raises(errors.InputError, match="CLG-O.csv line 2.*--time_zone"):
        load_dataset(directory, **options)
    dataset = load_dataset(directory, **options, time_zone="America/Chicago")
    names = ["DA-T", "DAT-SP", "FBD-SP", "MA-T", "OA-T", "OCC-C"]
    assert dataset.columns.observations == [f"S-7_{name}" for name in names]
    assert dataset.period[0] == pd.Timestamp("2022-06-06 05:35", tz="US/Central").timestamp()
    assert ("S-7_DA-T", "°F") in dataset.table_report.units
    assert sum(episode.usable.sum() for episode in dataset.filled(["S-7_DAT-SP"])) == 8639


@pytest.mark.parametrize(
    "unit_rows",
    [",m3/h,,°C,%\n", "local time,[m3/h],,(°C),%\n,Supply flow 2,Mode,Zone air,Valve 1\n"],
)
def test_rows_of_units_are_skipped_and_reported(plant, load_plant, tmp_path, unit_rows):
    header, body = plant.to_csv(index=False).split("\n", 1)
    text = f"{header}\n{unit_rows}{body}"
    frame = pd.read_csv(io.StringIO(text))
    workbook = write_workbook(tmp_path / "units.xlsx", Data=frame.fillna(""))
    for source in [text, [frame], workbook]:
        dataset = load_plant(source)
        helpers.assert_same_episodes(dataset, load_plant(plant))
        assert {("Flow", "m3/h"), ("Temp", "°C"), ("Valve", "%")} <= {*dataset.table_report.units}
        assert has_note(dataset, f"of units or descriptions: {unit_rows.count('\n')}")
    with pytest.raises(errors.InputError, match=f"line {2 + unit_rows.count('\n')}, column 'Flow'"):
        load_plant(text.replace(f",{plant.Flow[0]},", ",1.2.3,", 1))


@pytest.mark.parametrize("has_dates", [True, False])
@pytest.mark.parametrize("content", ["copy", "reversed", "means", "renamed means"])
def test_copies_and_summaries_in_a_workbook_add_no_steps(
    plant, load_plant, tmp_path, content, has_dates
):
    means = plant.drop(columns="Mode").resample("12h", on="Timestamp").mean().reset_index()
    second = {
        "copy": plant,
        "reversed": plant[::-1],
        "means": means,
        "renamed means": means.rename(columns={"Temp": "Mean Temp", "Flow": "Mean Flow"}),
    }[content]
    if not has_dates:
        plant, second = plant.drop(columns="Timestamp"), second.drop(columns="Timestamp")
    dataset = load_plant(write_workbook(tmp_path / "plant.xlsx", Sheet1=plant, Sheet2=second))
    helpers.assert_same_episodes(dataset, load_plant(plant))
    assert has_note(dataset, "plant.xlsx[Sheet2]")


def test_sheets_of_separate_runs_are_read_and_can_be_selected(plant, load_plant, tmp_path):
    plant = plant.drop(columns="Timestamp")
    path = write_workbook(tmp_path / "plant.xlsx", A=plant[:150], B=plant[150:], Copy=plant[:150])
    assert [len(episode) for episode in load_plant(path)] == [150, 42]
    assert [len(episode) for episode in load_plant(path, sheets="a,Copy")] == [150, 150]
    with pytest.raises(errors.InputError, match="Unknown sheet 'Cpy'. Did you mean Copy"):
        load_plant(path, sheets="Cpy")


def test_a_file_of_daily_means_adds_no_steps(plant, load_plant, tmp_path):
    paths = [tmp_path / "daily.csv", tmp_path / "rows.csv"]
    plant.drop(columns="Mode").resample("D", on="Timestamp").mean().to_csv(paths[0])
    plant.to_csv(paths[1], index=False)
    dataset = load_plant(paths)
    helpers.assert_same_episodes(dataset, load_plant(plant))
    assert has_note(dataset, "daily.csv (2 rows) is not read, as it covers the times of rows.csv")


def test_a_run_that_lacks_columns_is_left_out_with_a_note(plant, load_plant, tmp_path):
    plant = plant.drop(columns="Timestamp")
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    plant[150:].drop(columns="Flow").to_csv(paths[0], index=False)
    plant[:150].to_csv(paths[1], index=False)
    assert has_note(load_plant(paths), "a.csv (42 rows) is not read, as it lacks the columns Flow")
    assert len(list(load_plant(paths, observation_keys="Temp"))) == 2


def test_the_columns_that_cost_rows_are_reported_with_the_used_dates(plant, load_plant):
    plant.loc[:149, "Flow"] = np.nan
    dataset = load_plant(plant)
    assert (dataset.table_report.row_count, dataset.table_report.missing_rows) == (
        192,
        (("Flow", 150),),
    )
    assert dataset.period == (plant.Timestamp[150].timestamp(), plant.Timestamp[191].timestamp())
    assert has_note(dataset, "only 41 of 192 rows (21%) are used, from 2026-03-13 13:30 to")


@pytest.mark.parametrize(
    ("prefix", "count"), [("action", specs.MAX_ACTION_COLUMNS + 1), ("obs", 10_001)]
)
def test_too_many_columns_are_rejected_before_the_rows_are_read(tmp_path, prefix, count):
    header = ",".join(f"{prefix}_{index}" for index in range(count))
    unreadable_rows = b"0\n" * (1 << 20) + b"\xff"
    (path := tmp_path / "wide.csv").write_bytes(f"{header}\n".encode() + unreadable_rows)
    with pytest.raises(errors.InputError, match=f"{count:,} .*columns, and the limit is"):
        load_dataset(path)
