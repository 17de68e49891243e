"""The lock that a daemon holds, which tells others that it runs."""

import fcntl
import os
import time
from contextlib import suppress

from pyrite.shared.home import Home


def take_lock(home: Home) -> bool:
    """Hold the lock until this process ends. ZeroMQ would let a rival take the sockets over."""
    fd = os.open(home.lock, os.O_RDWR | os.O_CREAT, 0o600)
    for _ in range(25):  # a client that looks for a daemon holds the lock for a moment
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
            continue
        with suppress(OSError):  # a full disk
            os.ftruncate(fd, 0)
            os.write(fd, b"%d\n" % os.getpid())
        return True
    return False


def daemon_pid(home: Home) -> int | None:
    """The pid of the daemon that holds the lock, or 0 if it has yet to write it."""
    with home.lock.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            text = file.read().strip()
            return int(text) if text.isdigit() else 0
    return None
