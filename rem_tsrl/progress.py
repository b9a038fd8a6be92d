"""Progress on standard error: a bar in a terminal or notebook, and periodic lines in a log file."""

import sys
from typing import Any, override

import tqdm

_LINE_INTERVAL_SECONDS = 30


def create_progress_bar(iterable: Any = None, name: str = "", **options: Any) -> tqdm.tqdm:
    """Returns a tqdm progress bar that suits where standard error goes.

    Args:
        iterable: The items to iterate over, or None to call `update` manually.
        name: The text before the bar.
        **options: Keyword arguments of `tqdm.tqdm`.
    """
    if sys.stderr.isatty() or "ipykernel" in sys.modules:  # A notebook can redraw a line too.
        return tqdm.tqdm(iterable, name, **options)
    intervals = dict.fromkeys(["mininterval", "maxinterval"], _LINE_INTERVAL_SECONDS)
    options = {"delay": 1e-9} | options | intervals | {"ncols": 0, "leave": True}
    return _LineProgress(iterable, name, **options)


class _LineProgress(tqdm.tqdm):
    """Prints each update as a new line, without tqdm's carriage returns."""

    disable: bool

    @override
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        print(self, file=sys.stderr, flush=True)
        return True

    @override
    def close(self) -> None:
        if not self.disable:
            if self._time() - self.start_t >= self.delay:
                self.display()
            self.disable = True
            self._decr_instances(self)
