"""SIGTERM and Ctrl-C as a request to stop at the next safe point."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Returns a context whose event SIGTERM or SIGINT sets. A second SIGINT interrupts at once."""
    stop_event = threading.Event()

    def handle_signal(signal_number: int, _frame: object) -> None:
        if stop_event.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_event.set()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                previous_handler = signal.signal(signal_number, handle_signal) or signal.SIG_DFL
                stack.callback(signal.signal, signal_number, previous_handler)
        yield stop_event
