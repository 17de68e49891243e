"""The memory that a measurement takes, by its cgroup's count or by its processes'."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from pyrite.shared.service import processes

CGROUPS = Path("/sys/fs/cgroup")


def memory_cgroup() -> Path | None:
    """The folder of the group that counts this process's memory, in either version."""
    if sys.platform != "linux":
        return None
    groups = dict(
        row.split(":", 2)[1:] for row in Path("/proc/self/cgroup").read_text().splitlines()
    )
    if "memory" in groups:
        return CGROUPS / "memory" / groups["memory"].lstrip("/")
    return CGROUPS / groups[""].lstrip("/") if "" in groups else None


def cgroup_peak(budget: int) -> int | None:
    """The group's peak, if it is a cap at `budget`. A looser group holds other programs too."""
    group = memory_cgroup()
    files = (("memory.limit_in_bytes", "memory.max_usage_in_bytes"), ("memory.max", "memory.peak"))
    for limit, peak in files:
        with suppress(OSError, ValueError):
            if group and int((group / limit).read_text()) <= budget * 1.01:
                return int((group / peak).read_text())
    return None


def process_memory(pid: int) -> int:
    """What a process and its descendants hold now, with shared pages counted once."""
    sizes = [0]
    for process in processes.family(pid):
        with suppress(psutil.Error):
            linux = sys.platform == "linux"
            sizes.append(process.memory_full_info().pss if linux else process.memory_info().rss)
    # macOS has no PSS, and there a sum would count the pool once for each process.
    return sum(sizes) if sys.platform == "linux" else max(sizes)


class Peak:
    """The most that `read` gives at the start of a block, at its end and at intervals between."""

    def __init__(self, read: Callable[[], int], interval: float) -> None:
        self._read, self._interval = read, interval
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self.bytes = 0

    def __enter__(self) -> "Peak":
        self.bytes = self._read()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()
        self.bytes = max(self.bytes, self._read())

    def _sample(self) -> None:
        while not self._stopped.wait(self._interval):
            self.bytes = max(self.bytes, self._read())
