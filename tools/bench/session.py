"""A real service in a home of its own, which nothing outlives."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyrite.client.connection import get_status, stream
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Tokens
from pyrite.shared.protocol.status import Status
from pyrite.shared.requests import Raw, Tokenize
from pyrite.shared.service import control
from pyrite.shared.service.home import Home
from pyrite.shared.service.settings import Flags

Condition = Callable[[Status], bool]


class Session:
    def __init__(self, home: Home, flags: Flags) -> None:
        self.home, self.flags = home, flags

    def start(self, **changes: int) -> None:
        control.launch(self.home, self.flags | changes, lambda: bool(self._status_if(is_ready)))
        self.wait(lambda status: not status.pool.warming)

    def restart(self) -> None:
        """Stop and start, so that what the service has saved must come from the disk."""
        control.stop(self.home)
        if sys.platform == "linux":
            for path in filter(Path.is_file, self.home.root.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.start()

    def wait(self, wanted: Condition, seconds: float = control.START_SECONDS) -> Status:
        deadline = time.monotonic() + seconds
        while (status := self._status_if(wanted)) is None:
            if time.monotonic() > deadline:
                raise PyriteError(f"The service did not settle in {seconds:.0f} s.", "unavailable")
            time.sleep(0.05)
        return status

    def kill_worker(self) -> float:
        """The seconds until the daemon has a new one ready."""
        pid, start = get_status(self.home).workers[0].pid, time.monotonic()
        os.kill(pid, signal.SIGKILL)
        self.wait(lambda status: any(w.ready and w.pid != pid for w in status.workers))
        return time.monotonic() - start

    def tokenize(self, text: str) -> list[int]:
        [answer] = stream(Tokenize(Raw(text)), self.home)
        assert isinstance(answer, Tokens)
        return answer.tokens

    def _status_if(self, wanted: Condition) -> Status | None:
        with suppress(PyriteError):
            if wanted(status := get_status(self.home)):
                return status
        return None


def child_pids(status: Status) -> set[int | None]:
    return {status.gateway_pid, *(worker.pid for worker in status.workers)}


def is_ready(status: Status) -> bool:
    everyone = status.gateway_pid is not None and all(worker.ready for worker in status.workers)
    return status.state == "ready" and everyone


@contextmanager
def temporary_session(flags: Flags) -> Iterator[Session]:
    """Its service is not started yet."""
    # Not in /tmp, which is often memory: saved KV caches would count against the cap.
    parent = os.environ.get("TMPDIR") or "/var/tmp"
    with tempfile.TemporaryDirectory(prefix="pyrite-bench-", dir=parent) as folder:
        session = Session(Home(Path(folder).resolve()), flags | {"port": 0})
        try:
            yield session
        finally:
            control.stop(session.home)
