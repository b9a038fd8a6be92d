"""Writes a report: an HTML page or a LaTeX document, with its tables also as Markdown and CSV."""

import fnmatch
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rem_tsrl import errors, files
from rem_tsrl.data.dataset import wrap_read_errors
from rem_tsrl.reporting import comparison, evidence, excitation_plan, figures, formatting, markup
from rem_tsrl.reporting.results import Run, find_runs
from rem_tsrl.reporting.section import Section
from rem_tsrl.storage.workdir import format_csv

CHOICES = {"format": ("html", "latex"), "spread": ("interval", "std"), "score": ("last", "best")}
_DOCUMENTS = {  # The suffixes and the signature of each format.
    "html": ((".html", ".htm"), f"<title>{markup.TITLE}</title>"),
    "latex": ((".tex",), f"% {markup.TITLE}"),
}
_FILE_SIGNATURES = {".md": f"# {markup.TITLE}", ".csv": "method,task,seed,status,steps"}


def validate_output_paths(out: str | os.PathLike[str], format: str = "html") -> list[files.Path]:
    """Returns the paths of the document, its Markdown and CSV files and a test plan, if writable.

    Args:
        out: The document, such as NAME.html. If NAME.md or NAME.csv exists and is not an earlier
            report, NAME.report.md or NAME.report.csv is used. The plan is NAME.test_plan.csv.
        format: "html" or "latex".
    """
    page = files.validate_output_path(out, *_DOCUMENTS[format])
    paths = [page]
    for suffix, signature in _FILE_SIGNATURES.items():
        try:
            path = files.validate_output_path(page.with_suffix(suffix), (suffix,), signature)
        except errors.InputError:  # Such as plant.csv, the data, beside plant.html.
            path = files.validate_output_path(
                page.with_suffix(f".report{suffix}"), (suffix,), signature
            )
        paths.append(path)
    plan_path = page.with_suffix(".test_plan.csv")
    return [*paths, files.validate_output_path(plan_path, (".csv",), excitation_plan.SIGNATURE)]


def report(
    *directories: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    format: str = "",
    spread: str = "",
    score: str = "last",
    units: Mapping[str, str] | str = "",
) -> str:
    """Writes a report that compares runs. For a single run, it begins with the policy's evidence.

    Args:
        *directories: Work directories, sweeps, or directories that contain them.
        out: The document to write, by default report.html or report.tex. Markdown and CSV files and
            any test plan are written beside it, as `validate_output_paths` names them. CSV files
            are omitted where they would become part of a run's data, in a directory of tables.
        format: "html", or "latex" for a document with a PDF file for each figure. The default
            follows the suffix of `out`.
        spread: What each task's mean is shown with: a bootstrap "interval", which is the default
            for HTML, or "std", the sample standard deviation, which is the default for LaTeX.
        score: "last" for the last checkpoint, or "best" for each run's best evaluation.
        units: For the evidence page, the units that the data does not state: a mapping, or text
            of the form "TAG=UNIT,...". The tag `reward` stands for the reward.

    Returns:
        The report as Markdown, or as LaTeX in that format.
    """
    format = format or ("latex" if os.fspath(out or "").lower().endswith(".tex") else "html")
    spread = spread or ("std" if format == "latex" else "interval")
    for name, value in {"format": format, "spread": spread, "score": score}.items():
        if value not in CHOICES[name]:
            raise errors.InputError(f"{name} must be {' or '.join(CHOICES[name])}, not {value!r}.")
    out = out or f"report{_DOCUMENTS[format][0][0]}"
    document_path, markdown_path, scores_path, plan_path = validate_output_paths(out, format)
    runs, tag_units, sections = find_runs(directories), _parse_units(units), []
    if len(runs) == 1:
        with wrap_read_errors(str(runs[0].workdir)):
            sections = list(evidence.build_sections(runs[0], tag_units, plan_path.name))
    sections = sections or list(comparison.list_unscored_runs(runs))
    sections += comparison.compare_scores(
        runs, uses_best=score == "best", shows_std=spread == "std"
    )
    sections += [*comparison.list_settings(runs), *comparison.list_estimates(runs)]
    text = markup.format_markdown(sections)
    outputs = [(markdown_path, text.encode())]
    if format == "latex":
        paths = {s.title: _get_figure_path(document_path, s) for s in sections if s.figure}
        text = markup.format_latex(sections, {title: path.name for title, path in paths.items()})
        outputs += [(paths[s.title], figures.encode_pdf(s.figure)) for s in sections if s.figure]
    document = text if format == "latex" else markup.format_html(sections)
    rows = [row for run in runs for row in _build_csv_rows(run, includes_best=score == "best")]
    tables = [(scores_path, format_csv(rows).encode())]
    tables += [(plan_path, section.download[1]) for section in sections if section.download]
    outputs += [table for table in tables if not any(_is_in_source(table[0], run) for run in runs)]
    for path, content in [*outputs, (document_path, document.encode())]:
        files.write_atomically(path, content)
    return text


def _get_figure_path(document_path: files.Path, section: Section) -> files.Path:
    """Returns a writable path whose name has no character that is special in LaTeX."""
    stem = document_path.with_suffix("").name
    name = re.sub(r"[^\w-]+", "_", f"{stem}-{section.title.lower()}")
    return files.validate_output_path(document_path.parent / f"{name}.pdf", (".pdf",))


def _parse_units(units: Mapping[str, str] | str) -> Mapping[str, str]:
    if not isinstance(units, str):
        return units
    entries = [entry.rpartition("=") for entry in units.split(",") if entry.strip()]
    if not all(tag.strip() and unit.strip() for tag, _, unit in entries):
        raise errors.InputError(f"units takes TAG=UNIT,..., not {units!r}.")
    return {tag.strip(): unit.strip() for tag, _, unit in entries}


def _is_in_source(path: files.Path, run: Run) -> bool:
    """Returns whether the directory or pattern that a run was trained on would include `path`."""
    name = os.path.abspath(str(path))
    sources = map(os.path.abspath, run.summary.data.split(" + ") if run.summary else ())
    return any(os.path.dirname(name) == s or fnmatch.fnmatch(name, s) for s in sources)


def _build_csv_rows(run: Run, *, includes_best: bool) -> Iterator[dict[str, Any]]:
    method, task = map(formatting.escape_cell, (run.method, run.task))
    summary = run.summary.to_dict() if run.summary else {"seeds": [""], "steps": ""}
    curves = run.read_curves() if includes_best and run.is_scored else []
    for index, seed in enumerate(summary["seeds"]):
        row = {"method": method, "task": task, "seed": seed, "status": run.status}
        keys = (key for key in ("return", "normalized_score") if summary.get(f"{key}s"))
        row |= {"steps": summary["steps"]} | {key: summary[f"{key}s"][index] for key in keys}
        yield row | ({"best_return": max(curves[index].values())} if curves else {})
