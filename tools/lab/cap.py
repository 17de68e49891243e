"""Run a command and its children under one memory limit that counts page cache, from cold."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from pyrite.shared.errors import PyriteError
from pyrite.shared.service import processes
from pyrite.tools.bench.children import Command, run
from pyrite.tools.bench.memory import memory_cgroup

DROP_CACHES = Path("/proc/sys/vm/drop_caches")
_JOIN = 'echo $$ > "$0" && exec "$@"'


def check_possible() -> Path:
    group = memory_cgroup()
    if group is None or not os.access(DROP_CACHES, os.W_OK):
        raise PyriteError(
            "Capping memory from a cold page cache needs root on Linux. "
            "Run this as root there, or name only cases that are all in RAM."
        )
    return group


def run_capped(limit: int | None, command: Command, what: str, feed: str = "") -> str:
    if limit is None:
        return run(command, what, feed)
    with limited(limit, check_possible()) as prefix:
        os.sync()
        DROP_CACHES.write_text("1")  # pages that are cached already would cost the group nothing
        return run([*prefix, *command], what, feed)


@contextmanager
def limited(limit: int, own_group: Path) -> Iterator[Command]:
    """Yields the words that put a command into a new group."""
    if not (own_group / "memory.limit_in_bytes").exists():
        # In version 2 a group that has processes can have no children, so systemd must place it.
        properties = ["-p", f"MemoryMax={limit}", "-p", "MemorySwapMax=0"]
        yield ["systemd-run", "--scope", "--quiet", "--collect", *properties, "--"]
        return
    group = own_group / f"pyrite-{os.getpid()}"  # nested, so that the limits in force still hold
    try:
        group.mkdir()
    except OSError as error:
        raise PyriteError(f"Cannot make the cgroup {group}: {error.strerror}.") from error
    try:
        (group / "memory.limit_in_bytes").write_text(str(limit))
        (group / "memory.swappiness").write_text("0")
        yield ["sh", "-c", _JOIN, group / "cgroup.procs"]
    finally:
        for pid in (group / "cgroup.procs").read_text().split():  # orphans of a killed command
            with suppress(psutil.Error):
                processes.end([psutil.Process(int(pid))])
        group.rmdir()
