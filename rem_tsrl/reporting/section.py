"""One section of a report."""

from typing import NamedTuple

from matplotlib.figure import Figure


class Section(NamedTuple):
    """A heading and text, followed by any of a table, a figure and a command. All are plain text.

    Attributes:
        title: The heading.
        text: One paragraph per line.
        rows: A table, whose first row is the header.
        figure: A figure. A section with a figure and no table is left out of the Markdown.
        style: The CSS class of a verdict: "good" or "bad".
        command: A shell command.
        download: The name and the bytes of a CSV file that the page embeds.
    """

    title: str
    text: str
    rows: list[list[str]] | None = None
    figure: Figure | None = None
    style: str = ""
    command: str = ""
    download: tuple[str, bytes] | None = None
