"""Finds a table's header, and assigns each column its role: observation, action, reward, time."""

import fnmatch
import re
from collections.abc import Collection
from typing import NamedTuple

from rem_tsrl import errors, specs
from rem_tsrl.data import formulas
from rem_tsrl.data.dataset import format_count_note
from rem_tsrl.data.formulas import NEXT
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.tables import date_formats, frames, units

_DEFAULT_NAMES = {
    "reward": ("reward", "rewards"),
    "episode": ("episode", "episode_id"),
    "terminal": ("terminal", "terminals", "terminated"),
    "timeout": ("timeout", "timeouts", "truncated"),
    "time": ("time", "timestamp"),
}
_TIME_NAME = re.compile(
    r"((local|utc|gmt|sim|simulation|sample|event|unix|epoch|elapsed)?"
    r"(times?|timestamps?|datetime|date)|ts|elapsed|zeit|zeitstempel|datum|tiempo|fecha)"
    r"(utc|gmt|local|iso|s|sec|secs|seconds|ms|us|ns|min|minutes|h|hr|hours)?"
)
_TAG_NAME = re.compile(
    r"(tag|point|variable|signal|sensor|metric|parameter|item|channel|series|measurement|field"
    r"|datapoint|entity|key)(name|id|path)?|name"
)
_VALUE_NAME = re.compile(r"(present|point|tag)?(value|val)|reading|wert")
_COLUMN_NAME = re.compile(r"(?![\d\s:./T-]{8}).*[^\W\d_]")  # It has a letter, and is not a date.


class Roles(NamedTuple):
    """The names of the columns that have each role. A role that no column has is empty.

    Attributes:
        observations: The observed columns.
        actions: The action columns.
        successors: The `next_` column of each observed column.
        formula_columns: The columns that `--reward` and `--keep` name.
        notes: What to tell the user about this assignment.
        reward: The reward column, unless a formula gives the reward.
        episode: The column of episode ids.
        terminal: The column of terminal flags.
        timeout: The column of timeout flags.
        time: The column that orders the rows.
        propensity: The column that `--propensity_key` names.
        action_masks: The columns that `--action_mask_key` matches.
    """

    observations: list[str]
    actions: list[str]
    successors: list[str]
    formula_columns: list[str]
    notes: list[str]
    reward: str
    episode: str
    terminal: str
    timeout: str
    time: str
    propensity: str = ""
    action_masks: tuple[str, ...] = ()

    @property
    def value_columns(self) -> list[str]:
        """The columns that hold numbers or labels."""
        operands = [name for name in self.formula_columns if name not in (self.episode, self.time)]
        names = [*self.observations, *self.actions, *self.successors, self.reward, *operands]
        names += [self.propensity, *self.action_masks]
        return list(dict.fromkeys(filter(None, names)))

    @property
    def flag_columns(self) -> list[str]:
        """The terminal and timeout columns that exist."""
        return list(filter(None, (self.terminal, self.timeout)))

    @property
    def used_columns(self) -> list[str]:
        """Every column that has a role."""
        names = [*self.value_columns, *self.flag_columns, self.episode, self.time]
        return list(dict.fromkeys(filter(None, names)))


def find_header(rows: list[list[str]], options: DataOptions) -> int:
    """Returns the index of the header among a file's first rows.

    That is the first row to name the reward, or a tag and a value. Otherwise it is the row with
    the most names, preferring rows that name the time or an action. A row with a date is no header.

    Args:
        rows: The cells of each candidate row.
        options: The options that name columns.
    """
    reward_names = _list_role_names("reward", options)
    keys = [*options.action_keys, *options.time_key.split(","), options.tag_key]
    known_names = {key.strip().casefold() for key in keys}
    scores = []
    for index, row in enumerate(rows):
        texts = {cell.strip().casefold() for cell in row} - {""}
        names = list(filter(_COLUMN_NAME.match, texts))
        if len(row) < 2 or any(date_formats.is_date(cell.strip()) for cell in row[:2]):
            scores.append((False, -1 if len(row) > 1 else -2))
            continue
        if len(row) > 2 and texts.intersection(reward_names) and not options.reward:
            return index
        is_long = any(map(is_tag_name, names)) and any(map(is_value_name, names))
        if len(row) > 2 and (is_long or options.tag_key.casefold() in texts):
            return index
        is_known = bool(texts & known_names) or any(map(is_time_name, names))
        scores.append((len(texts) > 1 and is_known, len(names)))
    return scores.index(max(scores))


def parse_header(header: list[str], options: DataOptions) -> list[str]:
    """Returns a header's column names, after the checks that need no rows.

    Args:
        header: The header's cells.
        options: The options that name columns.
    """
    if dates := [cell for cell in header[:2] if date_formats.is_date(cell.strip())]:
        raise errors.InputError(f"it has no header: its first row has the date {dates[0]!r}")
    names = frames.normalize_names(header)
    if (action_count := len(list_actions(names, options))) > specs.MAX_ACTION_COLUMNS:
        raise errors.InputError(
            f"it has {action_count:,} action columns, and the limit is {specs.MAX_ACTION_COLUMNS:,}"
        )
    return names


def is_time_name(name: str) -> bool:
    """Returns whether a name is one that exports give the time, such as "Time [s]".

    Args:
        name: A column's name.
    """
    return bool(_TIME_NAME.fullmatch(_normalize_name(name)))


def is_tag_name(name: str) -> bool:
    """Returns whether a name is one that long tables give the column of tags, such as "TagName".

    Args:
        name: A column's name.
    """
    return bool(_TAG_NAME.fullmatch(_normalize_name(name)))


def is_value_name(name: str) -> bool:
    """Returns whether a name says only that a column holds values, as "Value (%)" does.

    Args:
        name: A column's name.
    """
    return bool(_VALUE_NAME.fullmatch(_normalize_name(name)))


def is_key_name(name: str, options: DataOptions) -> bool:
    """Returns whether a column may be the time or the episode, or a long table's tag or value.

    Args:
        name: A column's name.
        options: The options that name columns.
    """
    keys = f"{options.time_key},{options.episode_key},{options.tag_key},{options.value_key}"
    key_names = {*_DEFAULT_NAMES["episode"], *map(str.strip, keys.casefold().split(","))}
    return name.casefold() in key_names or is_time_name(name) or is_value_name(name)


def is_export(columns: Collection[str], options: DataOptions) -> bool:
    """Returns whether a table is read as a plant's export, and not as a log of `obs*` columns.

    Args:
        columns: The table's column names.
        options: The options.
    """
    has_export_option = bool(options.reward or options.time_zone or options.interval)
    return has_export_option or _is_all_observed(columns, options)


def list_actions(columns: Collection[str], options: DataOptions) -> list[str]:
    """Returns the columns that `--action_keys`, or else `action*`, matches.

    Args:
        columns: The table's column names.
        options: The options that name columns.
    """
    return _match_patterns(columns, options.action_keys or ("action*",))


def list_selected_columns(columns: Collection[str], options: DataOptions) -> list[str]:
    """Returns the actions, and the columns that are observed by name and not by default.

    Args:
        columns: The table's column names.
        options: The options that name columns.
    """
    patterns = tuple(key for key in options.observation_keys or ("obs*",) if key != "*")
    return [*_match_patterns(columns, patterns), *list_actions(columns, options)]


def get_column(columns: Collection[str], name: str, noun: str = "column") -> str:
    """Returns the column that has a name, whatever its case.

    Args:
        columns: The table's column names.
        name: The name that an option gives.
        noun: What an error calls the missing item.
    """
    for column in columns:
        if column.casefold() == name.strip().casefold():
            return column
    raise errors.create_unknown_name_error(noun, name, columns)


def find_role_column(role: str, columns: Collection[str], options: DataOptions) -> str:
    """Returns the column that an option or a default name gives a role, or "" if there is none.

    Args:
        role: "reward", "episode", "terminal", "timeout" or "time".
        columns: The table's column names.
        options: The options, of which `<role>_key` overrides the default names.
    """
    if key := getattr(options, f"{role}_key"):
        return "" if key == "none" else get_column(columns, key)
    matches = [column for column in columns if column.casefold() in _DEFAULT_NAMES[role]]
    if len(matches) > 1:
        raise errors.InputError(
            f"{' and '.join(matches)} could both be the {role}. Say which with --{role}_key"
        )
    return matches[0] if matches else ""


def assign_roles(columns: list[str], table: frames.Table, options: DataOptions) -> Roles:
    """Returns the role of each column.

    Args:
        columns: The names of the columns of all the tables that are read together.
        table: One of those tables, which states the time and episode columns.
        options: The options that name columns, and the formulas.
    """
    role_columns = {"time": table.time_column, "episode": table.episode_column}
    for role in ("reward", "terminal", "timeout"):
        role_columns[role] = find_role_column(role, columns, options)
    if key := options.propensity_key:
        role_columns["propensity"] = get_column(columns, key, "column in --propensity_key")
    masks = tuple(_match_pattern(columns, options.action_mask_key))
    unassigned = _exclude_columns(columns, [*role_columns.values(), *masks])
    if not (role_columns["terminal"] or role_columns["timeout"] or options.terminal_key):
        for column in (column for column in unassigned if column.casefold() in ("done", "dones")):
            raise errors.InputError(
                f"column {column!r} may or may not include timeouts. Give --terminal_key {column}, "
                f"--timeout_key {column}, or --terminal_key none"
            )
    actions = _match_patterns(unassigned, options.action_keys, "action_keys")
    actions = actions or list_actions(unassigned, options)
    observations = _find_observations(unassigned, actions, options)
    reward_columns, constraint_columns = (
        formulas.find_used_columns(sql, columns) if sql else []
        for sql in (options.reward, options.keep)
    )
    if invalid := _exclude_columns(constraint_columns, unassigned):
        raise errors.InputError(f"--keep can name only observations or actions, not {invalid[0]!r}")
    added = _exclude_columns(
        constraint_columns, [*observations, *actions, *_list_next_columns(unassigned)]
    )
    observations += added
    if options.reward:
        role_columns["reward"] = ""
    formula_columns = reward_columns + constraint_columns
    successors = _find_successors(unassigned, observations, formula_columns)
    notes = format_count_note("columns that are observed because --keep names them", added)
    return Roles(
        observations,
        actions,
        successors,
        formula_columns,
        notes,
        action_masks=masks,
        **role_columns,
    )


def is_unnamed(column: str) -> bool:
    """Returns whether a column's name was generated, by this reader or by pandas.

    Args:
        column: The name.
    """
    return bool(re.fullmatch(r"column \d+|Unnamed: \d+", column))


def _normalize_name(name: str) -> str:
    """Returns a name in lower case, without its unit, spaces or punctuation."""
    return re.sub(r"[\W_]", "", units.split_unit(name)[0].casefold())


def _list_role_names(role: str, options: DataOptions) -> tuple[str, ...]:
    key = getattr(options, f"{role}_key")
    return (key.strip().casefold(),) if key else _DEFAULT_NAMES[role]


def _exclude_columns(columns: list[str], excluded: list[str]) -> list[str]:
    excluded_set = set(excluded)
    return [column for column in columns if column not in excluded_set]


def _is_all_observed(columns: Collection[str], options: DataOptions) -> bool:
    return options.observation_keys == ("*",) or not (
        options.observation_keys or _match_pattern(columns, "obs*")
    )


def _find_observations(columns: list[str], actions: list[str], options: DataOptions) -> list[str]:
    candidates = _exclude_columns(columns, actions)
    if _is_all_observed(columns, options):
        excluded = [*filter(is_unnamed, columns), *_list_next_columns(columns)]
        if not (observations := _exclude_columns(candidates, excluded)):
            raise errors.InputError(f"no column is left to observe. Found: {', '.join(columns)}")
        return observations
    patterns = options.observation_keys or ("obs*",)
    literal_names = {pattern.casefold() for pattern in patterns if "*" not in pattern}
    if conflicts := [action for action in actions if action.casefold() in literal_names]:
        raise errors.InputError(f"{conflicts} cannot be both observed and an action")
    return _match_patterns(candidates, patterns, "observation_keys")


def _list_next_columns(columns: list[str]) -> list[str]:
    """Returns the columns whose name is `next_` and the name of another column."""
    names = {f"{NEXT}{column}".casefold() for column in columns}
    return [column for column in columns if column.casefold() in names]


def _find_successors(
    columns: list[str], observations: list[str], formula_columns: list[str]
) -> list[str]:
    by_name = {column.casefold(): column for column in columns}
    successors = [by_name.get(f"{NEXT}{column}".casefold(), "") for column in observations]
    if all(successors):
        return successors
    if {*successors, *_match_pattern(columns, f"{NEXT}obs*")} - {"", *formula_columns}:
        raise errors.InputError(f"there is no column {NEXT}{observations[successors.index('')]}")
    return []


def _match_pattern(columns: Collection[str], pattern: str) -> list[str]:
    """Returns the columns that match `pattern`, in which only `*` is a wildcard."""
    escaped = re.sub(r"([\[?])", r"[\1]", pattern.casefold())
    return [column for column in columns if fnmatch.fnmatchcase(column.casefold(), escaped)]


def _match_patterns(
    columns: Collection[str], patterns: tuple[str, ...], flag: str = ""
) -> list[str]:
    """Returns the columns that match `patterns`. If `flag` is given, each pattern needs a match."""
    by_name = {column.casefold(): [column] for column in columns}
    selected = []
    for pattern in patterns:
        is_literal = "*" not in pattern
        matches = (
            by_name.get(pattern.casefold()) if is_literal else _match_pattern(columns, pattern)
        )
        if flag and not matches:
            raise errors.InputError(
                f"no column matches {pattern!r}. Name some of {list(columns)} with --{flag}"
            )
        selected += matches or []
    return list(dict.fromkeys(selected))
