"""Leaves out the sheets and files that add no steps: copies, summaries and partial tables."""

import collections
import re

import numpy as np

from rem_tsrl import specs
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.tables import cells, column_roles, points
from rem_tsrl.data.tables.frames import Table, import_polars

_SUMMARY_WORD = re.compile(
    r"(?<![a-z])(means?|averages?|avg|summary|totals?|stats|statistics|pivot)(?![a-z])",
    re.IGNORECASE,
)
_MIN_SUMMARY_RATIO = 1.9  # A summary has at most about one row for two rows of data.
_MIN_COPIED_FRACTION = 0.9


def select_tables(tables: list[Table], options: DataOptions) -> tuple[list[Table], list[str]]:
    """Returns the tables to read, and a note for each of the others.

    Args:
        tables: Tables whose dates have been converted.
        options: The options, of which `sheets` overrides the selection within a workbook.
    """
    if len(tables) == 1:
        return tables, []
    reasons = _find_dated_summaries(tables)
    workbooks = collections.defaultdict(list)
    for table in tables:
        if table.workbook:
            workbooks[table.workbook].append(table)
    for sheets in workbooks.values():
        reasons |= _find_redundant_sheets(sheets)
    if options.sheets:
        reasons = {table: reason for table, reason in reasons.items() if not table.workbook}
    reasons |= _find_partial_tables([table for table in tables if table not in reasons], options)
    selected = [table for table in tables if table not in reasons]
    notes = []
    for table, reason in reasons.items():
        remedy = ". To read it, give --sheets" if table.workbook else ""
        notes.append(f"{table.short_name} ({len(table):,} rows) is not read, as {reason}{remedy}")
    return selected, notes + _describe_copies([table for table in selected if not table.is_dated])


def _fold_names(table: Table) -> set[str]:
    return {name.casefold() for name in table.value_columns if not column_roles.is_unnamed(name)}


def _compute_median_step(table: Table) -> float:
    """Returns the median step between a table's distinct times, or NaN if it has none."""
    if not table.time_column:
        return np.nan
    times, _ = cells.parse_numbers(table[table.time_column], table.decimal_mark or ".")
    steps = np.diff(np.unique(times.drop_nulls().to_numpy()))
    return float(np.median(steps)) if steps.size else np.nan


def _find_dated_summaries(tables: list[Table]) -> dict[Table, str]:
    """Finds the tables that repeat another's columns and dates at a lower rate."""
    tables = [
        table
        for table in tables
        if table.is_dated and table[table.time_column].count()
        if not (table.episode_column or table.tag_column or points.is_point(table))
    ]
    steps = np.array(list(map(_compute_median_step, tables)))
    starts = np.array([table[table.time_column].min() for table in tables])
    ends = np.array([table[table.time_column].max() for table in tables])
    reasons = {}
    for table, step, start, end in zip(tables, steps, starts, ends, strict=True):
        overlaps = np.minimum(end + step, ends + steps) - np.maximum(start, starts)
        is_source = (step > _MIN_SUMMARY_RATIO * steps) & (overlaps >= (ends - starts) / 2)
        for source in (tables[index] for index in np.flatnonzero(is_source)):
            names, source_names = _fold_names(table), _fold_names(source)
            is_same_workbook = table.workbook and table.workbook == source.workbook
            if names <= source_names or (is_same_workbook and names & source_names):
                reasons[table] = f"it covers the times of {source.short_name} at a lower rate"
                break
    return reasons


def _find_redundant_sheets(sheets: list[Table]) -> dict[Table, str]:
    """Finds the sheets of one workbook that summarize its largest sheet, or copy any sheet."""
    largest, *others = sorted(sheets, key=lambda sheet: -len(sheet) * len(sheet.columns))
    reasons = {}
    # By set of columns, the hashes of the rows and of the whole sheets that are read.
    row_hashes: dict[frozenset[str], set[int]] = {}
    sheet_hashes: set[bytes] = set()
    for sheet in others:
        if _is_summary(sheet, largest):
            reasons[sheet] = f"it appears to summarize {largest.short_name}"
            continue
        names = frozenset(_fold_names(sheet) & _fold_names(largest))
        if (sheet.is_dated and not sheet.episode_column) or points.is_point(sheet) or not names:
            continue  # Rows with equal dates are merged later.
        if names not in row_hashes:
            hashes = _hash_rows(largest, names)
            sheet_hashes.add(hashes.tobytes())
            row_hashes[names] = set(hashes.tolist())
        hashes = _hash_rows(sheet, names)
        # With discrete values, equal rows occur by chance.
        is_distinct = len(row_hashes[names]) > _MIN_COPIED_FRACTION * len(largest)
        copied_count = sum(value in row_hashes[names] for value in hashes.tolist())
        is_copy = is_distinct and copied_count > _MIN_COPIED_FRACTION * len(sheet)
        if is_copy or hashes.tobytes() in sheet_hashes:
            reasons[sheet] = "it repeats the rows of another sheet"
        sheet_hashes.add(hashes.tobytes())
        row_hashes[names].update(hashes.tolist())
    return reasons


def _hash_rows(table: Table, folded_names: frozenset[str]) -> np.ndarray:
    by_name = {name.casefold(): column for name, column in table.columns.items()}
    columns = {name: by_name[name] for name in sorted(folded_names)}
    return import_polars().DataFrame(columns).hash_rows().to_numpy()


def _is_summary(sheet: Table, source: Table) -> bool:
    if len(sheet) * _MIN_SUMMARY_RATIO > len(source) or points.is_point(source):
        return False
    new_names = _fold_names(sheet) - _fold_names(source)
    if _SUMMARY_WORD.search(sheet.title) or (
        new_names and all(map(_SUMMARY_WORD.search, new_names))
    ):
        return True
    if source.is_dated or (source.time_column and not sheet.time_column):
        return not sheet.is_dated
    if _compute_median_step(sheet) > _MIN_SUMMARY_RATIO * _compute_median_step(source):
        return True
    if source.episode_column and len(sheet) == source[source.episode_column].n_unique():
        return not sheet.episode_column or sheet[sheet.episode_column].is_unique().all()
    # The mean of the means is the overall mean, which a separate run would miss by chance.
    pairs = [
        (sheet[name], source[name])
        for name in sheet.value_columns
        if name in source.columns and sheet[name].count()
        if sheet[name].dtype.is_float() and source[name].dtype.is_float() and source[name].std()
    ]
    return any((column.std() or 0) < 0.9 * full.std() for column, full in pairs) and all(
        abs(column.mean() - full.mean()) < 0.02 * full.std() for column, full in pairs
    )


def _find_partial_tables(tables: list[Table], options: DataOptions) -> dict[Table, str]:
    """Finds separate tables that lack columns which most rows have, and so have no transitions."""
    tables = [
        table
        for table in tables
        if not (table.is_dated and not table.episode_column)
        if not (table.tag_column or points.is_point(table))
    ]
    row_counts = collections.Counter[frozenset[str]]()
    for table in tables:
        row_counts[frozenset(_fold_names(table))] += len(table)
    reasons = {}
    for names, row_count in row_counts.most_common(1):
        partial_tables = [table for table in tables if _fold_names(table) < names]
        if not partial_tables or 2 * row_count <= row_counts.total():
            break
        complete = next(table for table in tables if _fold_names(table) == names)
        roles = column_roles.assign_roles(list(complete.columns), complete, options)
        for table in partial_tables:
            present = _fold_names(table)
            if absent := [name for name in roles.value_columns if name.casefold() not in present]:
                reasons[table] = f"it lacks the columns {specs.format_list(absent)}"
    return reasons


def _describe_copies(tables: list[Table]) -> list[str]:
    notes = []
    originals: dict[bytes, Table] = {}
    for table in tables:
        if names := frozenset(_fold_names(table)):
            original = originals.setdefault(_hash_rows(table, names).tobytes(), table)
            if original is not table and len(table):
                notes.append(
                    f"{table.short_name} has the same rows as {original.short_name}, "
                    "so they count twice"
                )
    return notes
