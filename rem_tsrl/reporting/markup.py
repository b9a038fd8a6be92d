"""Writes a report's sections as HTML, Markdown or LaTeX. Users' text stays text in each."""

import base64
import importlib.resources
import re
from collections.abc import Sequence

import jinja2

from rem_tsrl.reporting import figures
from rem_tsrl.reporting.section import Section

TITLE = "Offline RL report"
# Inline syntax, and the markers of headings, lists and link definitions.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*<>|&~$]|\](?=[(\[:])|(?<!\w)_|^#|^[-+](?![\d.])")
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*-`"},  # No arguments, and no ligatures.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "–": "--",
}
_LATEX_SYNTAX = re.compile(r"(?P<minus>(?<![^\s\[(])-(?=\d))|-(?=-)|^\[|[#$%&_{}*`\\~^<>|\"±–]")
_MAX_UNWRAPPED_LENGTH = 45
_LATEX_PREAMBLE = rf"""% {TITLE}
\documentclass{{article}}
\usepackage[margin=2cm]{{geometry}}
\usepackage{{booktabs,graphicx}}
\setlength{{\parindent}}{{0pt}}
\setlength{{\parskip}}{{1ex}}
\begin{{document}}"""


def format_html(sections: Sequence[Section]) -> str:
    """Returns a page that embeds its figures and downloads.

    Args:
        sections: The sections.
    """
    template = importlib.resources.files(__package__).joinpath("report.html.jinja").read_text()
    return jinja2.Template(template, autoescape=True).render(
        sections=sections, encode_figure=figures.encode_data_url, encode_base64=base64.b64encode
    )


def format_markdown(sections: Sequence[Section]) -> str:
    """Returns the sections without their figures.

    Args:
        sections: The sections.
    """
    blocks = [f"# {TITLE}"]
    for section in sections:
        if section.figure and not section.rows:
            continue
        blocks.append(f"## {_escape_markdown(section.title)}")
        blocks += map(_escape_markdown, section.text.splitlines())
        if section.rows:
            header, *rows = ([*map(_escape_markdown, row)] for row in section.rows)
            rows = [header, ["---"] * len(header), *rows]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        if section.command:
            blocks.append("\n".join(f"    {line}" for line in section.command.splitlines()))
    return "\n\n".join(blocks) + "\n"


def format_latex(sections: Sequence[Section], figure_names: dict[str, str]) -> str:
    """Returns a document whose tables need only the package booktabs.

    Args:
        sections: The sections.
        figure_names: The file of each figure by its section's title, relative to the document.
    """
    blocks = [_LATEX_PREAMBLE]
    for section in sections:
        blocks.append(rf"\section*{{{_escape_latex(section.title)}}}")
        blocks += map(_escape_latex, section.text.splitlines())
        if section.rows:
            blocks.append(_format_latex_table(section.rows))
        if section.figure:
            blocks.append(_limit_width(rf"\includegraphics{{{figure_names[section.title]}}}"))
        blocks += (rf"\texttt{{{_escape_latex(line)}}}" for line in section.command.splitlines())
    return "\n\n".join([*blocks, r"\end{document}"]) + "\n"


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return _LATEX_SYNTAX.sub(
        lambda match: "$-$" if match["minus"] else _LATEX_ESCAPES[match[0]], " ".join(text.split())
    )


def _format_latex_table(rows: list[list[str]]) -> str:
    lengths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "".join(r"p{0.55\linewidth}" if n > _MAX_UNWRAPPED_LENGTH else "l" for n in lengths)
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
    lines = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", header, r"\midrule", *body]
    return _limit_width("\n".join([*lines, r"\bottomrule", r"\end{tabular}"]))


def _limit_width(box: str) -> str:
    return "%\n".join(
        [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{", box, "}"]
    )
