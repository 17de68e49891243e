"""Tell a worker that has hung from one that is only slow.

Everything is counted in ticks of the daemon's loop, so a laptop's sleep is no reason to kill.
"""

import psutil

STOPPED_TICKS = 2
IDLE_TICKS = 10  # a busy worker is hung after this long with no message and no CPU time
SILENT_TICKS = 600  # the same if it uses the CPU: longer than any layer or compilation


class Watchdog:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cpu_seconds = 0.0
        self._silent = self._idle = 0

    def heard(self) -> None:
        self._silent = self._idle = 0

    def is_hung(self, waits_for_disk: bool) -> bool:
        """Call once a tick while the worker has something to do."""
        try:
            process = psutil.Process(self._pid)
            stopped = process.status() == psutil.STATUS_STOPPED
            seconds = sum(process.cpu_times()[:2])
        except psutil.Error:
            return False  # it has exited, which is reported by itself
        working = seconds - self._cpu_seconds > 0.015 or (waits_for_disk and not stopped)
        self._cpu_seconds = seconds
        self._silent += 1
        self._idle = 0 if working else self._idle + 1
        return (
            self._idle >= (STOPPED_TICKS if stopped else IDLE_TICKS) or self._silent >= SILENT_TICKS
        )
