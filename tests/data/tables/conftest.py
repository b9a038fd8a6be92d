import numpy as np
import pandas as pd
import pytest

from rem_tsrl import load_dataset


@pytest.fixture
def plant():
    """Two days of a plant's 15-minute rows, which cross midnight into the 13th of the month."""
    rng = np.random.default_rng(0)
    row_count = 192
    return pd.DataFrame(
        {
            "Timestamp": pd.date_range("2026-03-12", periods=row_count, freq="15min"),
            "Flow": (50 + rng.normal(size=row_count).cumsum()).round(2),
            "Mode": np.where(np.arange(row_count) % 96 < 40, "NIGHT", "DAY"),
            "Temp": (20 + 0.2 * rng.normal(size=row_count).cumsum()).round(2),
            "Valve": rng.uniform(size=row_count).round(2),
        }
    )


@pytest.fixture
def load_plant(tmp_path):
    """Returns a function that loads a path, or else writes text or a DataFrame as CSV first."""

    def load_source(source, **options):
        if isinstance(source, pd.DataFrame):
            source = source.to_csv(index=False)
        if isinstance(source, str):
            (path := tmp_path / "plant.csv").write_text(source, "utf-8")
            source = path
        return load_dataset(source, **{"action_keys": "Valve", "reward": "-next_Temp"} | options)

    return load_source
