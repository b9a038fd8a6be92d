"""Options that apply only to tables: CSV, Parquet, Excel and data frames."""

import dataclasses

from rem_tsrl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions(Settings):
    """Column roles and cell formats of a table. Each field's help text documents it."""

    reward_key: str = setting("", "A table's reward column, if it is not called `reward`.")
    reward: str = setting(
        "", 'A table\'s reward as SQL over its columns. "next_NAME" is NAME in the next row.'
    )
    keep: str = setting(
        "",
        "A constraint: a SQL condition that should hold in every row. No policy is selected whose "
        "violation rate is above the dataset's.",
    )
    episode_key: str = setting(
        "", "A table's episode column, if it is not called `episode`. A,B combines two columns."
    )
    terminal_key: str = setting("", "A table's terminal column, if it is not called `terminal`.")
    timeout_key: str = setting("", "A table's timeout column, if it is not called `timeout`.")
    time_key: str = setting(
        "", "A table's time column, if it is not detected. A,B combines two columns."
    )
    tag_key: str = setting("", "A long table's column of tag names, if it is not detected.")
    value_key: str = setting("", "A long table's column of values, if it is not detected.")
    sheets: tuple[str, ...] = setting(
        (), "The sheets of a workbook to read. By default all but covers, summaries and copies."
    )
    time_format: str = setting(
        "", "The format of a table's timestamps, such as '%d/%m/%Y %H:%M', where it is ambiguous."
    )
    time_zone: str = setting("", "The zone of a table's local times, such as America/Chicago.")
    interval: str = setting("", "Resamples a table to this period, such as 10m or 30s.")
    decimal: str = setting(
        "", "A table's decimal separator, where it is ambiguous.", choices=("", ".", ",")
    )
