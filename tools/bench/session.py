"""A real service in a home of its own, which nothing outlives."""

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pyrite.client.connection import get_status, stream
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Tokens
from pyrite.shared.protocol.status import Status
from pyrite.shared.requests import Raw, Tokenize
from pyrite.shared.service import control
from pyrite.shared.service.home import Home
from pyrite.shared.service.settings import Flags, load_settings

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


class Gateway:
    """The service's HTTP side, as an editor would call it."""

    def __init__(self, home: Home, timeout: float | None = None) -> None:
        self._address, self._timeout = urlsplit(get_status(home).url).netloc, timeout
        self._headers = {"Content-Type": "application/json"}
        if key := load_settings(home).api_key:
            self._headers["Authorization"] = f"Bearer {key}"

    def post(self, route: str, data: bytes | None) -> HTTPConnection:
        """Send `data`, or GET without it."""
        connection = HTTPConnection(self._address, timeout=self._timeout)
        connection.request("GET" if data is None else "POST", route, data, self._headers)
        return connection

    def events(self, route: str, body: dict[str, Any] | None = None) -> Generator[Any, None, None]:
        """POST `body`, or GET, and yield each JSON object of the reply. Closing it disconnects."""
        data = None if body is None else json.dumps(body).encode()
        with closing(self.post(route, data)) as connection, connection.getresponse() as response:
            for line in response:
                if line.startswith((b"data: {", b"{")):
                    event = json.loads(line.removeprefix(b"data: "))
                    if error := event.get("error"):
                        raise PyriteError(error["message"])
                    yield event
            if response.status != 200:
                raise PyriteError(f"{route} answered {response.status} {response.reason}.")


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
