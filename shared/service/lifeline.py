"""Tie a child process's life to the daemon's."""

import os
import sys
import threading


def exit_with_parent() -> None:
    """Exit as soon as standard input ends. The daemon holds the other end, even past SIGKILL."""

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 4096):
            pass
        os._exit(0)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
