"""Runs each page's `python` blocks, parses its `rem-tsrl` commands, and checks its tables."""

import importlib
import pathlib
import re
import shlex
import shutil
import tomllib

import pytest

from experiments import tables
from rem_tsrl import agents, cli

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.long] if page.name == "research.md" else [])
        for page, text in PAGES.items()
        if "```python" in text
    ],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, tmp_path, monkeypatch, xla_optimizations):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(agents.AGENTS, "softmax_dqn", None)  # So that teardown unregisters it.
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    assert "assert " in code
    exec(code, {"__name__": "__main__"})


def test_commands_parse():
    lines = [
        line
        for text in PAGES.values()
        for line in re.findall(r"(?:^|`)rem-tsrl (\w+ [^`\n]+)", text, re.MULTILINE)
    ]
    assert len(lines) > 15
    for line in lines:
        name, *arguments = shlex.split(line)
        importlib.import_module(f"rem_tsrl.cli.{name}").COMMAND.parse(arguments)


def test_flags_in_migration_guide_exist():
    commands = (importlib.import_module(f"rem_tsrl.cli.{name}").COMMAND for name in cli.COMMANDS)
    defined_flags = {
        name for command in commands for group in command.get_groups([]) for name in group.fields
    }
    rows = PAGES[ROOT / "docs/migrating.md"].splitlines()
    flag_column = " ".join(row.split("|")[2] for row in rows if row.startswith("|"))
    documented_flags = set(re.findall(r"--(\w+)", flag_column))
    assert len(documented_flags) > 30
    assert documented_flags <= defined_flags


def test_link_targets_exist():
    for page, text in PAGES.items():
        for target in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / target).exists(), (page.name, target)


def test_readme_links_every_page():
    linked_pages = {
        ROOT / target for target in re.findall(r"\]\(([^)#]+)", PAGES[ROOT / "README.md"])
    }
    assert PAGES.keys() - linked_pages == {ROOT / "README.md", ROOT / "docs/index.md"}


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_benchmark_tables_match_result_files(page):
    assert PAGES[page] == tables.render_page(PAGES[page]), "Run `python -m experiments.tables`."


def test_each_benchmark_table_is_generated_and_appears_once():
    text = "\n".join(PAGES[page] for page in tables.PAGES)
    specs = tomllib.loads((tables.RESULTS / "tables.toml").read_text(encoding="utf-8"))
    assert sorted(re.findall(r"<!-- table: (\w+)", text)) == sorted(specs)
    assert len(re.findall(r"^\| *---", text, re.MULTILINE)) == len(specs)


def test_benchmark_table_follows_its_result_file(tmp_path):
    shutil.copy(tables.RESULTS / "tables.toml", tmp_path)
    rows = ["ensemble_size,beta,seed,score", "2,0.5,0,10.04", "2,0.5,1,30", "4,1.0,0,-7"]
    (tmp_path / "robots_penalty.csv").write_text("\n".join(rows))
    text = tables.render_page("<!-- table: robots_penalty -->\n| stale |\n<!-- end -->", tmp_path)
    assert text.splitlines()[1:5] == [
        "| K | β = 0.5 | β = 1 |",
        "| --- | --- | --- |",
        "| 2 | 10.0, 30.0 |  |",
        "| 4 |  | -7.0 |",
    ]
