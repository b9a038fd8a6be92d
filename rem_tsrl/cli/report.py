"""Compares work directories and sweeps in one document, with Markdown and CSV tables beside it.

rem-tsrl report runs/tsrl runs/baselines --out report.html
rem-tsrl report runs/tsrl runs/baselines --format latex --out paper/results.tex
"""

from rem_tsrl.cli import command, flags
from rem_tsrl.reporting.report import CHOICES, report


def _run_report(*directories: str, **keywords: str) -> None:
    print(report(*directories, **keywords), end="")


_FLAGS = {
    "out": flags.define_flag("The file to write. By default report.html, or report.tex."),
    "format": flags.define_flag(
        "latex also writes each figure as a PDF file. The default follows the suffix of --out.",
        choices=("", *CHOICES["format"]),
    ),
    "spread": flags.define_flag(
        "Show each task's mean with a bootstrap interval, or ± the standard deviation. The "
        "default is std for LaTeX.",
        choices=("", *CHOICES["spread"]),
    ),
    "score": flags.define_flag(
        "By default last, the last checkpoint. best takes each run's best evaluation, which is "
        "optimistic.",
        choices=("", *CHOICES["score"]),
    ),
    "units": flags.define_flag(
        "TAG=UNIT,...: units for the evidence page that the data does not state. The tag `reward` "
        "stands for the reward."
    ),
}
_GROUPS = [command.Group("Flags", _FLAGS)]
COMMAND = command.Command(__doc__, _run_report, _GROUPS, positional="one or more directories")
