"""Progress lines for `hazardnb train`. They are plain lines, so a log file shows them as a terminal does."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

REPEAT_INTERVAL_S = 15.0


class _ProgressPrinter:
    """Prints each status with the elapsed time."""

    def __init__(self) -> None:
        self.start_time = time.monotonic()
        self.last_print_time = self.start_time
        self.status = ""
        self.lock = threading.Lock()

    def print_status(self) -> None:
        with self.lock:
            self.last_print_time = time.monotonic()
            minutes, seconds = divmod(int(self.last_print_time - self.start_time), 60)
            print(f"[{minutes}:{seconds:02d}] {self.status}", flush=True)

    def repeat_until(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(self.last_print_time + REPEAT_INTERVAL_S - time.monotonic()):
            if time.monotonic() >= self.last_print_time + REPEAT_INTERVAL_S:
                self.print_status()


_active_printer: ContextVar[_ProgressPrinter | None] = ContextVar("active_printer", default=None)


@contextmanager
def print_progress(first_status: str) -> Iterator[None]:
    """Print `first_status`, then each reported status, and the latest whenever REPEAT_INTERVAL_S passes."""
    printer = _ProgressPrinter()
    stop_event = threading.Event()
    thread = threading.Thread(target=printer.repeat_until, args=(stop_event,), daemon=True)
    token = _active_printer.set(printer)
    try:
        report_progress(first_status)
        thread.start()
        yield
    finally:
        stop_event.set()
        _active_printer.reset(token)
        if thread.is_alive():
            thread.join()


def report_progress(status: str, immediate: bool = True) -> None:
    """Set the status of the enclosing `print_progress`. Outside one, this does nothing.

    Args:
        status: What is being done, such as "Sampling crops: clip 3 of 9".
        immediate: If False, the status waits for the next periodic line. Use that inside a loop.
    """
    if printer := _active_printer.get():
        printer.status = status
        if immediate:
            printer.print_status()
