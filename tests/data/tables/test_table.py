import io

import numpy as np
import pandas as pd
import pytest

import rem_tsrl
from rem_tsrl import errors, load_dataset
from tests import helpers

CLEAN = """\
episode,obs_a,obs_b,action,reward,terminal
1,0.5,1200.25,0.1,1,0
1,1.5,1201.25,0.2,2,0
1,2.5,1202.25,0.3,3,1
2,3.5,1203.25,0.4,4,0
2,4.5,1204.25,0.5,5,0
"""


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, name="log.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_dataset(tmp_path / name, **options)

    return load_text


def summarize_steps(dataset):
    return [
        (reward, terminal, successor is not None)
        for _, _, reward, terminal, successor in helpers.list_transitions(dataset)
    ]


def test_clean_file_gives_expected_transitions(load_text):
    dataset = load_text(CLEAN)
    assert helpers.list_transitions(dataset)[0] == (
        [0.5, 1200.25],
        pytest.approx(0.1),
        1,
        False,
        [1.5, 1201.25],
    )
    assert summarize_steps(dataset) == [
        (1, False, True),
        (2, False, True),
        (3, True, False),
        (4, False, True),
    ]
    assert [part.name for part in dataset.task.observations] == ["obs_a", "obs_b"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace(";12", ";1.2"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.upper(),
        "Boiler 3, the reward log\n\n" + CLEAN,
        CLEAN.replace("\n2,", "\n\n,,,,,\n2,") + "\n\n",
        CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n"),
        CLEAN.replace("\n", ",\n"),
        "".join(
            '"' + line.replace(",", '","').replace('"12', '"1,2') + '"\n'
            for line in CLEAN.splitlines()
        ),
    ],
)
def test_csv_dialects_give_the_same_episodes(load_text, text):
    helpers.assert_same_episodes(load_text(text), load_text(CLEAN))


def test_parquet_and_dataframes_give_the_same_episodes(load_text):
    frame = pd.read_csv(io.StringIO(CLEAN))
    for dataset in [
        load_dataset(frame),
        load_dataset(frame.set_index("episode")),
        load_text(frame.to_parquet(), "log.parquet"),
    ]:
        helpers.assert_same_episodes(dataset, load_text(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "expected_rewards", "location"),
    [
        ("1.5,", ",", [3, 4], "line 3 'obs_a'"),
        ("0.2,", "NA,", [1, 3, 4], "line 3 'action'"),
        (",4,", ",,", [1, 2, 3], "line 5 'reward'"),
    ],
)
def test_missing_value_drops_only_its_transitions(load_text, old, new, expected_rewards, location):
    dataset = load_text(CLEAN.replace(old, new, 1))
    assert [step[0] for step in summarize_steps(dataset)] == expected_rewards
    dropped_count = 4 - len(expected_rewards)
    expected = f"missing values: 1 ({location}). Transitions dropped for them: {dropped_count}"
    assert expected in dataset.notes


def test_rows_are_ordered_by_time_and_a_gap_starts_an_episode(load_text):
    minutes = [2, 0, 1, 9, 10, 3]
    text = "Time,obs,action,reward\n" + "".join(
        f"2026-01-05 08:{minute:02d}:00,{minute},0.5,{minute}\n" for minute in minutes
    )
    assert [(step[0], step[4]) for step in helpers.list_transitions(load_text(text))] == [
        (0, 1),
        (1, 2),
        (2, 3),
        (9, 10),
    ]
    day_first = text.replace("2026-01-05", "05/01/2026")
    helpers.assert_same_episodes(
        load_text(day_first, time_format="%d/%m/%Y %H:%M:%S"), load_text(text)
    )
    with pytest.raises(errors.InputError, match="line 2, column 'Time'.*--time_format"):
        load_text(day_first)
    with pytest.raises(errors.InputError, match="line 2 and line 7 have the same 'Time'"):
        load_text(text.replace("08:03", "08:02"))


def test_flags_name_other_columns_and_successors_are_used(load_text):
    text = "T [C],next_T [C],valve,profit\n1,2,0.5,7\n2,3,0.6,8\n9,10,0.7,9\n"
    dataset = load_text(text, observation_keys="t [c]", action_keys="valve", reward_key="Profit")
    assert [(step[0], step[4]) for step in helpers.list_transitions(dataset)] == [
        (1, 2),
        (2, 3),
        (9, 10),
    ]
    assert len(list(dataset)) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("1.5", "1.5 bar", 1), "line 3, column 'obs_a': '1.5 bar' is not a number"),
        (CLEAN.replace("1.5", "inf", 1), "line 3, column 'obs_a'.*not finite"),
        (CLEAN.replace("3,1\n", "3,2\n"), "line 4, column 'terminal'"),
        (CLEAN.replace(",0.2,", ",0,2,"), "line 3 has more cells"),
        (CLEAN.replace("obs_b", "OBS_A"), "two columns are called"),
        (CLEAN.replace("reward", "profit"), "--reward_key. Found: .*profit"),
        (CLEAN.replace("terminal", "done"), "'done' may or may not include timeouts"),
        (CLEAN + "1,5.5,1205.25,0.6,6,0\n", "stops at line 4 comes back at line 7"),
        ("obs;action;reward\n1,234;0;1\n2,345;1;1\n", "line 2, column 'obs'.*--decimal"),
        ("obs,action,reward\n1,-1,1\n2,1,1\n", r"only \[-1, 1\]. Give --action_type"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("obs,action,reward\n", "no rows"),
        ("2026-01-05 08:00,1,2\n2026-01-05 08:01,3,4\n", "no header"),
    ],
)
def test_invalid_or_ambiguous_input_raises_with_its_location(load_text, text, cause):
    with pytest.raises(errors.InputError, match=f"log.csv: .*{cause}"):
        load_text(text)


def test_policy_returns_labels_and_accepts_columns_in_any_order(tmp_path):
    frame = pd.DataFrame(
        np.random.default_rng(0).normal(300, 10, (500, 2)), columns=["obs_t", "obs_p"]
    )
    frame = frame.assign(action=np.where(frame.obs_t > 300, "cool", "heat"), reward=0)
    helpers.train("bc", tmp_path, frame, steps=1000, learning_rate=0.01)
    policy = rem_tsrl.load_policy(tmp_path)
    observations = pd.DataFrame({"note": ["a", "b"], "OBS_P": [280, 320], "obs_t": [320, 280]})
    assert policy.act(observations).tolist() == ["cool", "heat"]
    with pytest.raises(errors.InputError, match="Unknown column 'obs_t'"):
        policy.act(observations.drop(columns="obs_t"))


@pytest.mark.parametrize("variant", ["fermé.", "ferme\u0301", "\uff46ermé"])
def test_labels_that_differ_only_in_spelling_are_rejected(tmp_path, variant):
    (path := tmp_path / "log.csv").write_text(
        f"obs,action,reward\n1,fermé,0\n2,{variant},0\n", "utf-8"
    )
    with pytest.raises(errors.InputError, match=r"line [23], column 'action'.*spelling"):
        load_dataset(path)


def test_unicode_minus_sign_is_parsed(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "obs,action,reward\n1,.5,\u22122.5\n2,.1,-1\n", "utf-8"
    )
    (episode,) = load_dataset(path)
    assert episode.rewards.tolist() == [-2.5, -1]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (CLEAN + "Total,,,9,9,\n", "rows of totals, which are left out: 1 (line 7)"),
        ("Boiler\n" + CLEAN, "lines above the header: 1 (line 1)"),
        (CLEAN.replace("\n2,", "\n\n2,", 1), "empty rows: 1 (line 5)"),
        (CLEAN.replace("\n", ",x\n"), "columns that are not read: 1 (x)"),
        (CLEAN.replace(",", ";").replace(".", ",").replace(";12", ";1\xa02"), None),
        (CLEAN.replace(",12", ",1 2"), None),
    ],
)
def test_skipped_rows_and_columns_are_noted(load_text, text, note):
    dataset = load_text(text)
    helpers.assert_same_episodes(dataset, load_text(CLEAN))
    assert list(dataset.notes) == ([note] if note else [])


def test_an_unused_column_of_mixed_types_is_ignored(load_text):
    frame = pd.read_csv(io.StringIO(CLEAN)).assign(remark=[1, "a", None, 2.5, b"x"])
    helpers.assert_same_episodes(load_dataset(frame), load_text(CLEAN))


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([f"move {i}" for i in range(5000)], "5,000 different texts"),
        ([f"{i % 7}.5 %" for i in range(5000)], "not a number"),
    ],
)
@pytest.mark.parametrize("name", ["obs", "action"])
def test_non_categorical_text_is_rejected(name, column, cause):
    with pytest.raises(errors.InputError, match=cause):
        load_dataset(pd.DataFrame({"obs": 0.5, "action": 0.5, "reward": 0} | {name: column}))


def test_several_files_are_matched_by_name_and_share_their_labels(tmp_path):
    (tmp_path / "a.csv").write_text("obs_a,obs_b,action,reward\n1,2,up,0\n3,4,up,0\n")
    (tmp_path / "b.csv").write_text("reward,action,OBS_B,obs_a\n1,down,6,5\n1,down,8,7\n")
    first_path, second_path = tmp_path / "a.csv", tmp_path / "b.csv"
    combined = load_dataset([first_path, second_path])
    assert helpers.list_transitions(combined) == [
        ([1, 2], 1, 0, False, [3, 4]),
        ([5, 6], 0, 1, False, [7, 8]),
    ]
    assert combined.task.actions[0].labels == ("down", "up")
    with pytest.raises(errors.InputError, match="a.csv is given twice"):
        load_dataset([first_path, second_path, first_path])
    second_path.write_text("obs_a,obs_c,action,reward\n1,2,up,0\n")
    with pytest.raises(errors.InputError, match="b.csv has observations obs_a.*obs_c"):
        load_dataset([first_path, second_path])
