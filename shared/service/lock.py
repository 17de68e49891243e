"""Finds the daemon of a home, and keeps a second one from starting beside it.

A daemon holds `flock` on a file that it writes its pid to. That file may be deleted, or stay empty
on a full disk, so the table of processes is consulted wherever the file does not settle the matter.
"""

import fcntl
import os
import time
from contextlib import suppress

from pyrite.shared.errors import explaining
from pyrite.shared.service.home import Home


def take_lock(home: Home) -> bool:
    """Hold the lock until this process ends. ZeroMQ would let a rival take the sockets over."""
    fd = open_lock(home, home.lock.name)
    for _ in range(25):  # a client that looks for a daemon holds the lock for a moment
        with suppress(BlockingIOError):
            # Of several daemons the oldest goes on, as it may hold a lock file that was deleted.
            if _oldest(home, or_this=True) == os.getpid():
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with suppress(OSError):  # a full disk
                    os.ftruncate(fd, 0)
                    os.write(fd, b"%d\n" % os.getpid())
                return True
        time.sleep(0.02)
    return False


def open_lock(home: Home, name: str) -> int:
    path = home.folder("run") / name
    with explaining("write", path, "Make room, or set PYRITE_HOME to another disk."):
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def daemon_pid(home: Home) -> int | None:
    """The pid of the home's daemon, or 0 if one holds the lock and cannot be found."""
    holder = lock_holder(home)
    return holder or _oldest(home) or holder


def lock_holder(home: Home) -> int | None:
    """The pid in the lock file, or 0 if it has none. None if the lock is free."""
    with suppress(OSError), home.lock.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            text = file.read(10).strip()
            return int(text) if text.isdigit() else 0
    return None


def _oldest(home: Home, or_this: bool = False) -> int | None:
    # A client of a healthy service never gets here, so it is spared these imports.
    import psutil

    from pyrite.shared.service import processes

    ages = []
    for daemon in processes.daemons(home) + ([psutil.Process()] if or_this else []):
        with suppress(psutil.Error):
            ages.append((daemon.create_time(), daemon.pid))
    return min(ages)[1] if ages else None
