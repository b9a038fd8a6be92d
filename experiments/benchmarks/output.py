"""CSV output. Redirect it to a file in experiments/results to update the docs."""

import csv
import sys


def print_row(*cells: object) -> None:
    """Prints one CSV row at once. A cell that is a formatted NaN is left empty."""
    csv.writer(sys.stdout, lineterminator="\n").writerow(
        "" if cell == "nan" else cell for cell in cells
    )
    sys.stdout.flush()
