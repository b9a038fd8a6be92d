"""Restricts a formula to one expression over a row, before Polars sees it.

Polars opens files while it parses a subquery, and a formula can come from someone else's work
directory. Polars therefore gets only text that is rebuilt from tokens which were checked here.
"""

import itertools
import re

from rem_tsrl import errors

_MAX_CHARACTERS = 100_000
_MAX_OPERATORS = 500  # Polars can overflow its stack on an expression that is deeper than 512.
_TOKEN = re.compile(
    r"""(?P<skipped>\s+|--[^\n]*|/\*.*?\*/)
    |(?P<quoted>'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`)
    |(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
    |(?P<word>[^\W\d]\w*)
    |(?P<operator><=>|[<>!=]=|<>|\|\||::|//|!?~~?\*?|[-+*%<>=&|^]|/(?!\*))
    |(?P<punctuation>[(),])
    |(?P<invalid>.)""",
    re.VERBOSE | re.DOTALL,
)
_ROW_FUNCTIONS = frozenset(
    """ABS CBRT CEIL CEILING DIV ERF ERFC EXP FLOOR LN LOG LOG10 LOG1P LOG2 MOD PI POW POWER ROUND
    SIGN SQRT TRUNC TRUNCATE ACOS ACOSD ASIN ASIND ATAN ATAN2 ATAN2D ATAND COS COSD COT COTD SIN
    SIND TAN TAND DEGREES RADIANS CAST TRY_CAST COALESCE GREATEST IF IFNULL LEAST NULLIF BIT_AND
    BIT_COUNT BIT_NOT BIT_OR BIT_XOR XOR CHAR_LENGTH CONCAT CONCAT_WS ENDS_WITH LEFT LENGTH LOWER
    LTRIM POSITION REGEXP_LIKE REPLACE REVERSE RIGHT RTRIM SPLIT_PART STARTS_WITH STRPOS SUBSTR
    SUBSTRING TRIM UPPER""".split()
)
_KEYWORDS = frozenset("AND BETWEEN CASE ELSE FROM ILIKE IN LIKE NOT OR THEN WHEN".split())
_QUERY_KEYWORDS = frozenset({"SELECT", "FROM", "OVER"})


def normalize_formula(sql: str) -> str:
    """Returns a formula without comments, in which every `/` is a floating-point division.

    Depending on its version, Polars computes `10/60` as 0, or `1.0/3` to seven decimals.

    Args:
        sql: The formula as the user wrote it.

    Raises:
        InputError: If it is too long, or has a query, a window or a function that is not known to
            depend on one row only.
    """
    if len(sql) > _MAX_CHARACTERS:
        raise errors.InputError(
            f"a formula has {len(sql):,} characters, and the limit is {_MAX_CHARACTERS:,}"
        )
    tokens = [token for token in _TOKEN.finditer(sql) if not token["skipped"]]
    words = ["", *(token[0].upper() for token in tokens), ""]
    for token, previous, following in zip(tokens, words, words[2:], strict=False):
        if reason := _check_token(token, previous, following):
            raise errors.InputError(
                f"the formula {sql} is not one SQL expression over a row: {token[0]} at character "
                f"{token.start() + 1} {reason}"
            )
    depths = list(itertools.accumulate((word == "(") - (word == ")") for word in words))
    if min(depths) < 0 or depths[-1]:
        raise errors.InputError(
            f"the formula {sql} is not one SQL expression: its parentheses do not match"
        )
    operator_count = sum(
        bool(token["operator"]) or token[0].upper() in ("AND", "OR", "WHEN") for token in tokens
    )
    if operator_count > _MAX_OPERATORS:
        raise errors.InputError(
            f"a formula has {operator_count:,} operators, and the limit is {_MAX_OPERATORS}"
        )
    return " ".join("* CAST(1 AS DOUBLE) /" if token[0] == "/" else token[0] for token in tokens)


def _check_token(token: re.Match[str], previous: str, following: str) -> str:
    """Returns why a token is not allowed between its neighbors, or "" if it is."""
    text = token[0].upper()
    if token["invalid"]:
        return "is not allowed. Write a column's name in double quotes, and close every quote"
    if token["quoted"] and re.search(r"\\['\"]|^(['\"])\1\1", text):
        return "has quotes that SQL dialects read in different ways"
    if text in _QUERY_KEYWORDS and (previous, text) != ("DISTINCT", "FROM"):
        return "belongs to a query or a window. If it is a column, write it in double quotes"
    is_call = following == "(" and (token["word"] or token["quoted"])
    if is_call and text not in _ROW_FUNCTIONS | _KEYWORDS:
        return "is not a function of one row's values. For MIN and MAX, use LEAST and GREATEST"
    return ""
