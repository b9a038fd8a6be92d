import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import rem_tsrl
from rem_tsrl import errors, load_dataset, specs
from rem_tsrl.data import alignment, formulas
from rem_tsrl.data.tables import file_formats, inference
from tests import helpers

HEADER = "Timestamp,T,Wind,Mode,Valve,Pump\n"
ROWS = [
    f"2026-03-02 08:{i}0:00,{20 + i}.5,{i}.25,{'DAY' if i < 3 else 'NIGHT'},0.{i + 1},{pump}\n"
    for i, pump in enumerate(["ON", "ON", "ON", "OFF", "OFF", "ON"])
]
EXPORT = HEADER + "".join(ROWS)
FLAGS = {"action_keys": "Valve,Pump", "reward": '-"next_T"'}
REWARDS = [-21.5, -22.5, -23.5, -24.5, -25.5]


@pytest.fixture
def write_files(tmp_path):
    def write_files(*texts):
        paths = [tmp_path / f"{letter}.csv" for letter, _ in zip("abc", texts, strict=False)]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return paths

    return write_files


@pytest.fixture
def load_texts(write_files):
    return lambda *texts, **options: load_dataset(write_files(*texts), **(FLAGS | options))


def list_rewards(dataset):
    return [reward for episode in dataset for reward in episode.rewards[episode.usable].tolist()]


def list_column(dataset, index):
    return [value for episode in dataset for value in episode.observations[:-1, index].tolist()]


def has_note(dataset, text):
    return any(text in note for note in dataset.notes)


def format_timed_rows(times, date="2026-11-01 "):
    rows = (f"{date}{time},{i},0.{i + 1},ON\n" for i, time in enumerate(times))
    return "Time,T,Valve,Pump\n" + "".join(rows)


def test_an_export_needs_only_its_actions_and_a_formula(load_texts):
    dataset = load_texts(EXPORT)
    assert [part.name for part in dataset.task.observations] == ["T", "Wind", "Mode"]
    assert [part.kind for part in dataset.task.actions] == ["continuous", "switch"]
    assert (list_rewards(dataset), dataset.notes, dataset.sample_period) == (REWARDS, (), 600)
    assert dataset.period == (1772438400, 1772441400)
    for variant in [
        load_texts(EXPORT, observation_keys="*"),
        load_texts("Plant 3, March\n\n" + EXPORT),
    ]:
        helpers.assert_same_episodes(variant, dataset)


def test_dated_files_are_one_table_in_any_order(load_texts, tmp_path):
    later = pd.read_csv(io.StringIO(HEADER + "".join(ROWS[2:]))).iloc[:, ::-1]
    expected = load_texts(EXPORT)
    combined = load_texts(
        later.rename(columns=str.upper).to_csv(index=False), HEADER + "".join(ROWS[:3])
    )
    assert combined.task == expected.task
    assert combined.notes == ("rows that repeat a time, and count once: 1 (a.csv line 2)",)
    (tmp_path / "~$a.xlsx").write_text("lock")
    (tmp_path / ".a.csv").write_text("hidden")
    for dataset in [
        combined,
        load_dataset(tmp_path, **FLAGS),
        load_dataset(tmp_path / "*", **FLAGS),
    ]:
        helpers.assert_same_episodes(dataset, expected)


def test_a_path_that_exists_is_not_a_glob_pattern(write_files, tmp_path):
    write_files("nonsense")
    (path := tmp_path / "[a].csv").write_text(EXPORT)
    assert list_rewards(load_dataset(path, **FLAGS)) == REWARDS


def test_conflicting_rows_name_their_files(load_texts):
    with pytest.raises(errors.InputError, match="a.csv line 7 and b.csv line 2 .* in 'Wind'"):
        load_texts(EXPORT, HEADER + ROWS[5].replace("5.25", "9"))


@pytest.mark.parametrize("interval", ["", "10m"])
def test_a_tag_that_a_file_lacks_is_missing_there(load_texts, interval):
    later = pd.read_csv(io.StringIO(HEADER + "".join(ROWS[3:]))).drop(columns=["Wind", "Mode"])
    dataset = load_texts(HEADER + "".join(ROWS[:3]), later.to_csv(index=False), interval=interval)
    assert has_note(dataset, "b.csv lacks, which are missing there: 2 (Wind, Mode)")
    assert (list_rewards(dataset), list_rewards(dataset.filled(["wind", "mode"]))) == (
        REWARDS[:2],
        REWARDS,
    )


def test_files_with_plain_times_are_separate_episodes(load_texts):
    assert [
        len(episode)
        for episode in load_texts(format_timed_rows("012", ""), format_timed_rows("0123", ""))
    ] == [3, 4]


def test_dates_without_hours_are_dates(load_texts):
    assert (
        load_texts(
            format_timed_rows(["1", "2"], "2026-03-0"), format_timed_rows(["3"], "2026-03-0")
        ).sample_period
        == 86400
    )


def test_a_workbook_reads_like_its_csv(load_texts, tmp_path):
    text = EXPORT.replace("1.25", "Bad").replace("2.25", "1.25e-12")
    frame = pd.read_csv(io.StringIO(text), parse_dates=["Timestamp"])
    frame["Wind"] = [cell if cell == "Bad" else float(cell) for cell in frame["Wind"]]
    with xlsxwriter.Workbook(
        path := tmp_path / "log.xlsx", {"default_date_format": "d/m/yy"}
    ) as workbook:
        workbook.add_worksheet("About").write_column(0, 0, ["Plant 3", "Exported in March"])
        for rows in (frame[3:], frame[:3]):
            sheet = workbook.add_worksheet()
            for i, row in enumerate([frame.columns, *rows.to_numpy()], 1):
                sheet.write_row(i, 0, row)
    dataset, expected = load_dataset(path, **FLAGS), load_texts(text)
    helpers.assert_same_episodes(dataset.filled(["Wind"]), expected.filled(["Wind"]))
    assert has_note(dataset, "not read: 1 (About)")
    assert has_note(dataset, "log.xlsx[Sheet3] row 4")


@pytest.mark.parametrize("batch_size", [40, 1 << 20])
@pytest.mark.parametrize("placeholder", ["Bad", "I/O Timeout", "Kaputt"])
@pytest.mark.parametrize("rows", [[2], [2, 3, 4, 5]])
def test_placeholders_among_numbers_are_missing(
    load_texts, monkeypatch, batch_size, placeholder, rows
):
    monkeypatch.setattr(file_formats, "_BATCH_CHARACTERS", batch_size)
    text = EXPORT
    for row in rows:
        text = text.replace(f",{row}.25", f",{placeholder}")
    dataset = load_texts(text)
    assert list_rewards(dataset) == [
        reward for index, reward in enumerate(REWARDS) if not {index, index + 1} & set(rows)
    ]
    assert has_note(
        dataset, f"{placeholder!r}, read as missing: {len(rows)} (in Wind, as at line 4)"
    )


def test_a_failure_is_not_an_action_label(load_texts):
    dataset = load_texts(EXPORT.replace("OFF", "Bad", 1))
    assert dataset.task.actions[1].labels == ("OFF", "ON")
    assert list_rewards(dataset) == REWARDS[:3] + REWARDS[4:]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "times", ["00:30 01:00 01:30 01:00 01:30 02:00".split(), "00:00 01:00 01:00 02:00".split()]
)
def test_the_repeated_hour_is_resolved_by_row_order(load_texts, times, order):
    header, *rows = format_timed_rows(times).splitlines(keepends=True)
    text = header + "".join(rows[::order])
    dataset = load_texts(text, time_zone="America/Chicago")
    assert list_rewards(dataset) == [-i for i in range(1, len(times))]
    with pytest.raises(errors.InputError, match="same 'Time'.*--time_zone"):
        load_texts(text)


def test_a_file_may_start_in_the_second_occurrence_of_an_hour(load_texts):
    texts = (
        format_timed_rows(["00:30", "01:00", "01:30"]),
        format_timed_rows(["01:00", "01:30", "02:00"]),
    )
    assert [len(episode) for episode in load_texts(*texts, time_zone="America/Chicago")] == [6]


def test_each_tag_holds_its_last_value_on_the_grid(load_texts):
    rows = [
        "00:00,1,10,0.5,ON",
        "00:20,2,,,",
        "01:01,3,,0.6,",
        "01:50,,Bad,,OFF",
        "02:30,4,,,",
        "03:10,,11,,",
        "04:00,5,,,",
        "50:00,6,,,",
        "51:00,7,,,",
    ]
    text = "Time,T,Wind,Valve,Pump\n" + "".join(f"2026-03-02 08:{row}\n" for row in rows)
    dataset = load_texts(text, interval="1m")
    assert [len(episode) for episode in dataset] == [5, 2]
    assert list_column(dataset, 0) == [1, 2, 3, 4, 5, 6, 7]
    np.testing.assert_equal(list_column(dataset, 1), [10, 10, np.nan, np.nan, 11, 11, 11])
    assert dataset.sample_period == 60
    with pytest.raises(errors.InputError, match="--interval"):
        load_texts(text)


def test_uneven_times_are_noted_but_jitter_is_not(load_texts):
    assert has_note(load_texts(format_timed_rows([0, 1, 5, 6, 15, 18, 19, 30], "")), "--interval")
    assert not load_texts(format_timed_rows([0, 1.01, 2.01, 2.99, 4, 5.02], "")).notes
    assert list_column(load_texts(format_timed_rows([0, 0.1, 0.25, 0.3], ""), interval=0.1), 0) == [
        0,
        1,
        1,
        3,
    ]


def test_a_formula_has_no_value_where_a_column_that_it_names_has_none(load_texts):
    reward = "CASE WHEN mode = 'DAY' AND \"next_wind\" > 1 THEN 1 ELSE 0 END"
    dataset = load_texts(EXPORT.replace("4.25", "Bad"), reward=reward, observation_keys="T")
    assert list_rewards(dataset) == [1, 1, 1, 0]
    assert list_rewards(load_texts(EXPORT, reward="2")) == [2] * 5
    stored = pd.DataFrame({"T": [1, 2, 3], "next_T": [7, 8, 9], "Valve": 0.5, "Pump": "ON"})
    assert list_rewards(load_dataset(stored, **FLAGS)) == [-7, -8, -9]
    columns = {"a": np.array([1, np.nan, 3]), "m": np.array(["x", "x", "y"])}
    np.testing.assert_equal(
        formulas.evaluate_formula("A > 0 AND m = 'x'", columns, {}), [1, np.nan, 0]
    )
    assert formulas.find_used_columns("next_A + 1", ["a", "b"]) == ["a"]


def test_constraint_columns_are_observed_and_violations_counted(load_texts, write_files):
    options = {"keep": "Mode <> 'NIGHT' OR Wind < 4", "observation_keys": "T"}
    dataset = load_texts(EXPORT, **options)
    assert [part.name for part in dataset.task.observations] == ["T", "Wind", "Mode"]
    result = rem_tsrl.inspect(write_files(EXPORT), **FLAGS, **options)
    assert result["keep"] == {"broken": 2, "rows": 6, "share": pytest.approx(1 / 3)}


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (EXPORT.replace("1.25", "12 kg"), {}, "line 3, column 'Wind': '12 kg' is not a number"),
        (EXPORT.replace("1.25", "1.2.3"), {}, "line 3, column 'Wind'"),
        (EXPORT, {"reward": "T +"}, "not one SQL expression"),
        (EXPORT, {"reward": "T Wind"}, "not one SQL expression"),
        (EXPORT, {"reward": "Wand"}, "Unknown column 'Wand'. Did you mean Wind"),
        (EXPORT, {"reward": "Mode"}, "not a number"),
        (EXPORT, {"reward": "Mode + 1"}, "cannot be computed"),
        (EXPORT, {"reward": "T - avg(T)"}, "avg at character 5 is not a function of one row"),
        (EXPORT, {"reward": ""}, "--reward, .* --reward_key"),
        (EXPORT, {"reward_key": "T"}, "not both"),
        (EXPORT, {"keep": "T + 1"}, "true or false"),
        (EXPORT, {"time_zone": "America/Chicgo"}, "'America/Chicgo'.*America/Chicago"),
        (
            format_timed_rows(["01:30", "02:30"], "2026-03-08 "),
            {"time_zone": "US/Central"},
            "line 3.*skipped",
        ),
        (
            format_timed_rows(["01:40", "01:55", "01:07", "01:30"]),
            {"interval": "5m"},
            "line 4.*--time_zone",
        ),
        (EXPORT, {"interval": "10"}, "needs a unit"),
        (EXPORT, {"interval": "soon"}, "such as 30s"),
        (EXPORT, {"interval": "1ms"}, "Give a longer one"),
    ],
)
def test_invalid_input_raises_with_its_cause(load_texts, text, options, cause):
    with pytest.raises(errors.InputError, match=cause):
        load_texts(text, **options)


@pytest.mark.parametrize(
    "options", [{"reward": "1"}, {"keep": "true"}, {"time_zone": "UTC"}, {"interval": "1"}]
)
def test_table_options_are_rejected_for_arrays(options):
    with pytest.raises(errors.InputError, match=f"--{next(iter(options))} is for tables"):
        load_dataset(helpers.create_arrays(), **options)


def test_imputation_restores_transitions_but_not_rewards(load_texts):
    dataset = load_texts(EXPORT.replace("0.25", "").replace("2.25", "-999"), missing="-999")
    assert (dataset.gappy, list_rewards(dataset)) == (("Wind",), REWARDS[3:])
    assert dataset.filled(["T"]) is dataset
    filled = dataset.filled(["Wind"])
    assert (filled.gappy, list_rewards(filled)) == ((), REWARDS)
    assert list_column(filled, 1) == [1.25, 1.25, 1.25, 3.25, 4.25, 5.25]
    assert has_note(filled, "dropped for them: 0")
    assert (
        list_rewards(load_texts(EXPORT.replace("22.5", "Bad")).filled(["T"]))
        == REWARDS[:1] + REWARDS[2:]
    )


def test_imputation_works_after_concatenation_alignment_and_subsets(load_texts):
    incomplete = format_timed_rows("0123", "").replace("\n1,1,", "\n1,Bad,")
    dataset = load_texts(incomplete, incomplete, reward="Valve > 0", data_fraction=0.5)
    dataset = alignment.align_with_task(dataset, dataset.task).add_notes(["last"])
    assert (list_rewards(dataset), list_rewards(dataset.filled(["T"]))) == ([1], [1, 1, 1])
    assert dataset.filled(["T"]).notes[-1] == "last"


def test_an_empty_column_is_constant(load_texts):
    text = pd.read_csv(io.StringIO(EXPORT)).assign(Wind="Bad", Mode=None).to_csv(index=False)
    dataset = load_texts(text)
    assert has_note(dataset, "without any value, which are taken as 0: 2 (Wind, Mode)")
    assert list_rewards(alignment.align_with_task(dataset, load_texts(EXPORT).task)) == REWARDS


def test_inspect_needs_no_reward_or_actions_and_lists_every_problem(write_files):
    result = rem_tsrl.inspect(write_files(EXPORT.replace("1.25", "Bad")))
    assert result["columns"]["Wind"] == "numbers from 0.25 to 5.25 (1 missing)"
    assert result["columns"]["Pump"] == "text: OFF, ON"
    assert "returns" not in result
    assert rem_tsrl.inspect(write_files(EXPORT), action_keys="Valve,Pump")["transitions"] == 5
    invalid = EXPORT.replace("1.25", "1 m/s").replace("23.5", "2.3.5").replace("0.3", "Bad")
    with pytest.raises(errors.InputError) as error_info:
        rem_tsrl.inspect(write_files(invalid + ROWS[5].replace("ON", "OFF")), **FLAGS)
    for problem in ["'1 m/s'", "'2.3.5'", "'Bad'", "line 7 and line 8"]:
        assert problem in str(error_info.value)


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
def test_encode_columns_skips_ignored_columns_and_can_be_lenient(frame_type):
    mode = specs.Part("Mode", "category", labels=("DAY", "NIGHT"))
    columns = (*(specs.Part(name, "vector") for name in ("T", "Wind", "Gone")), mode)
    frame = frame_type(
        {"mode": ["NIGHT", "?", None], "t": [1.0, np.inf, 3.0], "Wind": ["1.5", "Bad", None]}
    )
    np.testing.assert_equal(
        inference.encode_columns(frame, columns, ignored=["Gone"], lenient=True),
        [[1, 1.5, 0, 1], [np.nan, np.nan, 0, np.nan], [3, np.nan, 0, np.nan]],
    )
    with pytest.raises(errors.InputError, match="row 1, column 'Wind': 'Bad' is not a number"):
        inference.encode_columns(frame, columns, ignored=["Gone", "T"])
