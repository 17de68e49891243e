"""Ends every process of a home's service, and no other."""

import time

import psutil

from pyrite.shared.errors import PyriteError
from pyrite.shared.service import processes
from pyrite.shared.service.home import Home
from pyrite.shared.service.lock import daemon_pid, lock_holder


def find_service(home: Home) -> list[list[psutil.Process]]:
    """Each daemon with its descendants."""
    for _ in range(100):  # a daemon that is just starting or ending settles the matter soon
        holder = lock_holder(home)
        pids = [daemon.pid for daemon in processes.daemons(home)]
        # This finds a daemon whose home was renamed. The file alone proves nothing: it may name
        # a process that is gone, or one of another container.
        if not pids and holder and processes.has_open(holder, home.lock):
            pids = [holder]
        if pids or holder is None:
            return [processes.family(pid) for pid in pids]
        time.sleep(0.05)
    raise PyriteError(f"A process out of reach holds {home.lock}. Stop it where it was started.")


def end_service(home: Home, families: list[list[psutil.Process]]) -> bool:
    """End what `find_service` gave, and children that outlived a daemon. False if none ran."""
    for family in families:
        processes.end(family)
    # A suspended child does not notice its daemon's end. Those of a new daemon are left alone.
    strays = processes.children(home)
    strays = strays if daemon_pid(home) is None else []
    for stray in strays:
        processes.end([stray])
    ended = [*strays, *(process for family in families for process in family)]
    for process in filter(processes.alive, ended):
        raise PyriteError(
            f"Process {process.pid} of the service does not end. It may be waiting for a disk: "
            "check the model's, then run `pyrite-client stop` again.",
            "unavailable",
        )
    return bool(ended)
