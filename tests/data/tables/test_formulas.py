import numpy as np
import polars as pl
import pytest

import rem_tsrl
from rem_tsrl import errors
from rem_tsrl.data import formulas

COLUMNS = {"a": np.array([3.0]), "mode": np.array(["x; SELECT"]), "from": np.array([2.0])}


@pytest.mark.parametrize(
    "sql",
    [
        "(SELECT x FROM read_csv('data.csv'))",
        "a IN (select x from 'data.csv')",
        "a + (/* comment */SeLeCt 1)",
        "(FROM data)",
        "EXISTS (VALUES (1))",
        "read_parquet('data.parquet')",
        "\"read_csv\" /* comment */ ('data.csv')",
        "a - AVG(a)",
        "MAX(a)",
        "LAG(a, 1)",
        "ABS(a) OVER w",
        "RANDOM()",
        "COLUMNS('a')",
        "a; a",
        "a) + (a",
        "$$a$$",
        "a /* unclosed",
        "'unclosed",
        r"mode = 'x\' OR mode = 'y'",
        pytest.param("+".join(["a"] * 502), id="operators"),
        pytest.param("a" * 100_001, id="characters"),
    ],
)
def test_anything_but_a_row_expression_is_rejected_before_polars_parses_it(monkeypatch, sql):
    monkeypatch.setattr(pl, "sql_expr", lambda _: pytest.fail("Polars parsed the formula"))
    with pytest.raises(errors.InputError, match="not one SQL expression|the limit is"):
        formulas.list_identifiers(sql)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("-(10/60) * a", -0.5),
        ("(1.0/3) * a", 1),
        ("a * (1/3600000.0)", 3 / 3600000),
        ("(a > 0) / 2", 0.5),
        ("12 / 2 / 4 + 7 % 4 / 2", 3),
        ("7 // 2", 3),
        ("GREATEST(abs(-a), 1) -- SELECT a comment", 3),
        ("a /* (SELECT 1) */ * `a`", 9),
        ("mode = 'x; SELECT' AND (\"from\" IN (1, 2))", 1),
        ("CASE WHEN (a IS DISTINCT FROM 2) THEN (.5) ELSE (1) END", 0.5),
        ("CAST(a >= 3 AS INT) + (a <> 3)::int", 1),
    ],
)
def test_row_expressions_are_evaluated_in_floating_point(sql, expected):
    np.testing.assert_allclose(formulas.evaluate_formula(sql, COLUMNS, {}), [expected], rtol=1e-12)


@pytest.mark.parametrize(("keep", "violation_count"), [("TRUE", 0), ("1 < 2", 0), ("false", 3)])
def test_a_constraint_may_be_constant(keep, violation_count):
    frame = pl.DataFrame({"obs": [1.0, 2.0, 4.0], "action": 0.5, "reward": 1.0})
    result = rem_tsrl.inspect(frame, keep=keep)
    assert (result["keep"]["broken"], result["keep"]["rows"]) == (violation_count, 3)
    assert rem_tsrl.load_dataset(frame, keep=keep).keep == ""


def test_a_constraint_without_any_value_is_rejected():
    frame = pl.DataFrame({"obs": [1.0, 2.0], "obs_empty": None, "action": 0.5, "reward": 1.0})
    with pytest.raises(errors.InputError, match="has a value in no row. Column 'obs_empty'"):
        rem_tsrl.load_dataset(frame, keep="obs_empty < 3")
