"""Regenerates the tables of docs/benchmarks.md and docs/timings.md from experiments/results.

    python -m experiments.tables

Each table lies between `<!-- table: NAME -->` and `<!-- end -->`, and results/tables.toml gives
its files, commands and hardware.
"""

import pathlib
import re
import tomllib
from typing import Any

import pandas as pd

from experiments import table_builders

RESULTS = pathlib.Path(__file__).with_name("results")
PAGES = [RESULTS.parents[1] / "docs" / name for name in ("benchmarks.md", "timings.md")]
_BLOCK = re.compile(r"<!-- table: (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def render_page(text: str, results_directory: pathlib.Path = RESULTS) -> str:
    """Returns `text` with each table generated from the files in `results_directory`."""
    specs = tomllib.loads((results_directory / "tables.toml").read_text(encoding="utf-8"))
    return _BLOCK.sub(
        lambda match: _render_block(match[1], specs[match[1]], results_directory), text
    )


def _render_block(name: str, spec: dict[str, Any], results_directory: pathlib.Path) -> str:
    file_names = spec.get("files", [f"{name}.csv"])
    paths = [results_directory / file_name for file_name in file_names]
    if builder := getattr(table_builders, f"build_{name}", None):
        table = builder(*map(pd.read_csv, paths))
    else:
        table = pd.read_csv(paths[0], dtype=str)
        if "section" in spec:
            table = table[table["section"] == spec["section"]].drop(columns="section")
    rows = [table.columns, ["---"] * table.shape[1], *table.fillna("").to_numpy()]
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    links = (f"[{file_name}](../experiments/results/{file_name})" for file_name in file_names)
    caption = f"Data: {', '.join(links)}."
    if "hardware" in spec:
        caption = f"Hardware: {spec['hardware']}. {caption}"
    if "commands" in spec:
        commands = ", then ".join(f"`{command}`" for command in spec["commands"])
        caption = f"Run {commands}. {caption}"
    return "\n".join([f"<!-- table: {name} -->", *lines, "", f"{caption} <!-- end -->"])


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_page(page.read_text(encoding="utf-8")), encoding="utf-8")
