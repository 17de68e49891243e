"""Finds, watches and ends a daemon and its children from outside."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from pyrite.shared.service.home import Home

STOP_SECONDS = 15.0
# These match a command line whose words each end in NUL. The program must be the one that Python
# itself runs, so that an editor, a shell or a wrapper that merely names it is left alone.
_PYTHON = r"(?:[^\0]*/)?[Pp]ython[^/\0]*\0(?:-[XW]\0[^\0]*\0|-[^cm\0][^\0]*\0)*"
_DAEMON = re.compile(_PYTHON + r"(?:-m\0?pyrite\.daemon|(?:[^\0]*/)?pyrite-daemon)\0run\0")
_CHILD = re.compile(_PYTHON + r"-m\0pyrite\.(?:worker|client\.gateway)\0")


def daemons(home: Home) -> list[psutil.Process]:
    """This user's daemons of `home`. One that was run by hand is known by its children."""
    return [
        daemon
        for daemon in _running(_DAEMON)
        if any(_lives_in(each, home) for each in family(daemon.pid))
    ]


def children(home: Home) -> list[psutil.Process]:
    """This user's workers and gateways of `home`."""
    return [child for child in _running(_CHILD) if _lives_in(child, home)]


def family(pid: int) -> list[psutil.Process]:
    """A process, then its descendants."""
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.Error:
        return []


def has_open(pid: int, path: Path) -> bool:
    try:
        opened = [file.path for file in psutil.Process(pid).open_files()]
        return any(path.samefile(each) for each in opened if each.endswith(path.name))
    except (psutil.Error, OSError):
        return False


def end(processes: list[psutil.Process]) -> None:
    """Ask the first to stop, kill whichever outlast the wait, and return when all are gone."""
    with suppress(psutil.Error, IndexError):
        processes[0].terminate()
        processes[0].resume()  # a suspended process handles no signal
    _wait(processes)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    _wait(processes)


def _wait(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def alive(process: psutil.Process) -> bool:
    """A zombie is as good as gone, once its last thread has let go of its files and memory."""
    try:
        ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not ended
    except psutil.Error:
        return False


def _running(command: re.Pattern[str]) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            line = "\0".join([*process.cmdline(), ""])
            if command.match(line) and process.uids().effective == os.geteuid():
                found.append(process)
    return found


def _lives_in(process: psutil.Process, home: Home) -> bool:
    try:
        if process.environ().get("PYRITE_HOME") != str(home.root):
            return False
        # In a container the same path is another folder. The home itself may have been deleted.
        folder = next(each for each in (home.root, *home.root.parents) if each.exists())
        return not psutil.LINUX or folder.samefile(f"/proc/{process.pid}/root{folder}")
    except (psutil.Error, OSError):
        return False
