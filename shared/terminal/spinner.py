"""One line of progress on standard error. Rich would double the start-up of a one-shot chat."""

import itertools
import os
import sys
import threading
import time

from pyrite.shared.terminal.printable import one_line

_QUIET_SECONDS = 0.4  # a wait shorter than this shows nothing


def watched() -> bool:
    """Whether standard error is a terminal. It is None where the shell has closed it."""
    return sys.stderr is not None and sys.stderr.isatty()


class Spinner:
    """Shows `text`, which may be changed, from entry until `close`. Silent without a terminal."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._spin, daemon=True)

    def __enter__(self) -> "Spinner":
        if watched() and os.environ.get("TERM") != "dumb":
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _spin(self) -> None:
        began = time.monotonic()
        if self._closed.wait(_QUIET_SECONDS):
            return
        for frame in itertools.cycle("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"):
            seconds = time.monotonic() - began
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            line = one_line(f"{frame} {self.text} ({seconds:.0f}s)", width - 1)
            print(f"\r\x1b[2m{line}\x1b[0m\x1b[K", end="", file=sys.stderr, flush=True)
            if self._closed.wait(0.1):
                break
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
