"""The options of `load_dataset`."""

import dataclasses

from rem_tsrl.data.readers.options import ReaderOptions
from rem_tsrl.data.tables.options import TableOptions
from rem_tsrl.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(ReaderOptions, TableOptions):
    """Every option for reading a source. The fields declared here apply to all formats."""

    observation_keys: tuple[str, ...] = setting(
        (),
        "Columns of a table, or keys of a nested observation, to observe. `*` is a wildcard in "
        "tables.",
    )
    action_keys: tuple[str, ...] = setting(
        (), "Columns of a table, or keys of a nested action, to control."
    )
    action_type: str = setting(
        "",
        "How to read numeric actions that have only a few distinct integer values.",
        choices=("", "discrete", "continuous"),
    )
    propensity_key: str = setting(
        "",
        "The array, step field or column with the behavior policy's probability of its discrete "
        "action, or of every action.",
    )
    action_mask_key: str = setting(
        "",
        "The array or step field that has 1 for each allowed discrete action. In a table, the "
        "columns' name with `*` in place of the action.",
    )
    reward_offset: float = setting(
        0.0, "Add this to every reward, such as -1 for AntMaze.", low=-1e9, high=1e9
    )
    missing: tuple[str, ...] = setting(
        (), "Sentinel numbers, or strings in a table, that mark a missing value."
    )
    outliers: str = setting(
        "refuse",
        "Whether to refuse or keep a value far outside the range of the rest of its column.",
        choices=("refuse", "keep"),
    )
    data_checkpoints: int = setting(
        0, "Use only the first N checkpoints of a replay dataset. 0 uses all."
    )
    data_fraction: float = setting(1.0, "Use a random fraction of the episodes.", low=1e-9, high=1)
    data_transitions: int = setting(0, "Use about N transitions, in random whole episodes.")
    data_seed: int = setting(
        0, "Random seed of --data_fraction and --data_transitions.", high=2**32 - 1
    )
