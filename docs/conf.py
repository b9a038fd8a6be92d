"""The Sphinx configuration for `make docs`. The build needs no network."""

import pathlib
import posixpath
import re
from typing import Any

import rem_tsrl
from rem_tsrl import agents, settings

project = "rem_tsrl"
release = rem_tsrl.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
default_role = "literal"  # Docstrings put code in single backticks, as Markdown does.
myst_heading_anchors = 4
smartquotes = False  # It would turn the two hyphens of a flag into a dash.

autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = False
html_copy_source = False

_README = pathlib.Path(__file__).parents[1] / "README.md"
_RELATIVE_TARGET = re.compile(r"(?<=\]\()(?!\w+:|#)[^)]+")
_EXTERNAL_MARKDOWN_TARGET = re.compile(r"(?<=\]\()(\.\./[^)]+\.md)(#[\w-]+)?")


def _rewrite_source(_app: Any, page_name: str, source: list[str]) -> None:
    """Prepends the README to the index, and links Markdown files outside docs/ as downloads."""
    if page_name == "index":
        readme = _README.read_text(encoding="utf-8")
        readme = _RELATIVE_TARGET.sub(lambda match: posixpath.relpath(match[0], "docs"), readme)
        source[0] = f"{readme}\n{source[0]}"
    source[0] = _EXTERNAL_MARKDOWN_TARGET.sub(r"path:\1", source[0])


def _append_algorithms(_app: Any, page_name: str, source: list[str]) -> None:
    """Documents every registered algorithm at the end of the agents' page."""
    if page_name == "api/agents":
        for agent_class in agents.AGENTS.values():
            path = f"{agent_class.__module__}.{agent_class.__name__}"
            source[0] += f"\n.. autoclass:: {path}()\n   :no-members:\n"


def _append_settings(
    _app: Any, _type: str, _name: str, value: Any, _options: Any, lines: list[str]
) -> None:
    """Adds the help text of each field to the docstring of a `Settings` class."""
    if isinstance(value, type) and issubclass(value, settings.Settings):
        fields = value.get_fields()
        lines += [
            "",
            *(f":param {name}: {field.metadata['doc']}" for name, field in fields.items()),
        ]


def _is_tuple_field(
    _app: Any, _type: str, _name: str, member: Any, _skip: bool, _options: Any
) -> bool | None:
    """Skips a NamedTuple's fields, which its `Attributes:` section already describes."""
    return True if type(member).__name__ == "_tuplegetter" else None


def setup(app: Any) -> None:
    """Registers this file's event handlers."""
    app.connect("source-read", _rewrite_source)
    app.connect("source-read", _append_algorithms)
    app.connect("autodoc-process-docstring", _append_settings)
    app.connect("autodoc-skip-member", _is_tuple_field)
