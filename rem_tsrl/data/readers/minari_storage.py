"""Access to the columns of Minari's episodes, in HDF5, Arrow or Parquet."""

import functools
import json
from typing import Any

import numpy as np

from rem_tsrl import errors, files
from rem_tsrl.data.readers import hdf5


class Hdf5Storage:
    """One HDF5 file with a group for each episode.

    Attributes:
        metadata: The dataset's metadata. Minari 0.4 stored it in the file's attributes.
        tuple_key: The format string of the key of a Tuple space's member.
    """

    tuple_key = "_index_{}"

    def __init__(self, directory: files.Path) -> None:
        self._file = hdf5.open_file(directory / "main_data.hdf5")
        path = directory / "metadata.json"
        self.metadata = json.loads(path.read_bytes()) if path.exists() else self._file.attrs

    def read_column(self, index: int, path: str) -> np.ndarray:
        """Returns a column, shape (rows, ...).

        Args:
            index: The episode's index.
            path: The column's path, such as "observations/arm".
        """
        return self._file[f"episode_{index}/{path}"][()]

    def count_rows(self, index: int, observation_path: str) -> tuple[int, int]:
        """Returns an episode's numbers of steps and of observations, without reading them.

        Args:
            index: The episode's index.
            observation_path: The path of any column of observations.
        """
        group = self._file[f"episode_{index}"]
        return len(group["rewards"]), len(group[observation_path])


class ArrowStorage:
    """One Arrow or Parquet file for each episode. Columns are padded to the observations' length.

    Attributes:
        metadata: The dataset's metadata.
        tuple_key: The format string of the key of a Tuple space's member.
    """

    tuple_key = "{}"

    def __init__(self, directory: files.Path) -> None:
        self._directory = directory
        self._read_table = functools.lru_cache(maxsize=1)(self._load_table)
        self.metadata = json.loads((directory / "metadata.json").read_bytes())

    def read_column(self, index: int, path: str) -> np.ndarray:
        """Returns a column with any padding, shape (rows, ...).

        Args:
            index: The episode's index.
            path: The column's path, such as "observations/arm".
        """
        name, *fields = path.split("/")
        values = self._read_table(index)[name].combine_chunks()
        for field in fields:
            values = values.field(field)
        if hasattr(values.type, "list_size"):
            return values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), -1)
        return values.to_numpy(zero_copy_only=False)

    def count_rows(self, index: int, observation_path: str) -> tuple[int, int]:
        """Returns an episode's numbers of steps and of observations.

        Args:
            index: The episode's index.
            observation_path: Unused, as all columns have one length.
        """
        row_count = self._load_table(index, ["rewards"]).num_rows
        path = self._directory / str(index) / "metadata.json"
        metadata = json.loads(path.read_bytes()) if path.exists() else {}
        return metadata.get("total_steps", row_count - 1), row_count

    def _load_table(self, index: int, columns: list[str] | None = None) -> Any:
        arrow_dataset = errors.import_optional("pyarrow.dataset", extra="minari")
        data_format = self.metadata["data_format"]
        with files.open_local_copy(self._directory / str(index) / f"part-0.{data_format}") as path:
            return arrow_dataset.dataset(str(path), format=data_format).to_table(columns)
