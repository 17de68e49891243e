"""The gateway's process. The daemon owns the port, so connections wait out a restart."""

import errno
import ipaddress
import logging
import signal
import socket
import threading
import time
from contextlib import suppress
from functools import partial

import psutil

from pyrite.daemon.mailbox import Mailbox
from pyrite.daemon.pool.server import PoolServer
from pyrite.daemon.supervisor.children import Child
from pyrite.daemon.supervisor.watchdog import STOPPED_TICKS
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import Plan
from pyrite.shared.service.home import Home
from pyrite.shared.service.settings import DEFAULT_PORT, Settings

log = logging.getLogger(__name__)

RESTART_GAP_SECONDS = 1.0
# Of silence. A gateway answers within a second or so, except while it imports its libraries.
LATE_SECONDS, FROZEN_SECONDS, START_SECONDS = 3.0, 12.0, 60.0
# No tick counts for more than this, so a laptop's sleep is no reason to kill.
LONGEST_TICK_SECONDS = 5.0


class Pulse:
    """A byte that the gateway's event loop must send back. The first carries the listener."""

    def __init__(self, listener: socket.socket) -> None:
        self.socket, self.theirs = socket.socketpair()
        socket.send_fds(self.socket, [b"?"], [listener.fileno()])
        self.socket.setblocking(False)
        self.heard = False  # ever
        self.silence = 0.0
        self._unanswered = True
        self._ticked = time.monotonic()

    def listen(self) -> None:
        with suppress(OSError):
            if self.socket.recv(16):
                self.heard, self.silence, self._unanswered = True, 0.0, False

    def tick(self) -> None:
        self.listen()
        before, self._ticked = self._ticked, time.monotonic()
        if self._unanswered:
            self.silence += min(self._ticked - before, LONGEST_TICK_SECONDS)
        else:
            self._unanswered = True
            with suppress(OSError):  # it has exited, which is reported by itself
                self.socket.send(b"?")


class Gateway:
    def __init__(
        self, settings: Settings, plan: Plan, home: Home, pool_server: PoolServer, mailbox: Mailbox
    ) -> None:
        self._settings, self._home, self._mailbox = settings, home, mailbox
        self._limit, self._pool_server = plan.gateway_limit, pool_server
        self._listener = _listen(settings)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.child: Child | None = None
        self._pulse: Pulse | None = None
        self._starts = self._stopped_ticks = 0
        self._started = 0.0
        self._finishing = False

    @property
    def fault(self) -> str | None:
        """Why requests over HTTP would get no answer now."""
        if self._finishing or not (pulse := self._pulse):
            return None
        pulse.listen()
        if not self.child or (self._starts > 1 and not pulse.heard):
            return "The HTTP gateway ended and is being replaced. Try again shortly."
        if self._is_stopped() or (pulse.heard and pulse.silence >= LATE_SECONDS):
            return "The HTTP gateway does not respond and will be replaced. Try again shortly."
        return None

    def start(self) -> None:
        if self._finishing:
            return
        self._starts += 1
        self._started, self._stopped_ticks = time.monotonic(), 0
        self._pulse = pulse = Pulse(self._listener)
        # Each has a name of its own at the pool, so that a dead one's last words are ignored.
        name = f"gateway-{self._starts}"
        with pulse.theirs:
            fd, exited = pulse.theirs.fileno(), partial(self._exited, name.encode(), pulse)
            command = ["pyrite.client.gateway", str(fd), name, str(self._limit)]
            # Python's own allocator keeps a whole megabyte for as long as one object in it lives,
            # so memory would stay taken after a request of many small values.
            arguments = command, self._settings, fd, self._home, self._mailbox, exited
            self.child = Child(*arguments, PYTHONMALLOC="malloc")
        self._pool_server.admit(name.encode())

    def tick(self) -> None:
        """Kill a gateway that is frozen. Its exit then frees its lease and replaces it."""
        if not (self.child and (pulse := self._pulse)):
            return
        pulse.tick()
        self._stopped_ticks = self._stopped_ticks + 1 if self._is_stopped() else 0
        patience = FROZEN_SECONDS if pulse.heard else START_SECONDS
        if self._stopped_ticks >= STOPPED_TICKS or pulse.silence >= patience:
            log.warning("the gateway does not respond")
            self.child.process.kill()

    def finish(self) -> None:
        frozen = self.fault is not None  # and then it would not act on a signal to stop
        self._finishing = True
        self._listener.close()
        if self.child:
            self.child.process.send_signal(signal.SIGKILL if frozen else signal.SIGTERM)

    def _is_stopped(self) -> bool:
        with suppress(psutil.Error):
            pid = self.child.pid if self.child else None
            return pid is not None and psutil.Process(pid).status() == psutil.STATUS_STOPPED
        return False

    def _exited(self, name: bytes, pulse: Pulse) -> None:
        self.child = None
        pulse.socket.close()
        self._pool_server.dismiss(name)
        if not self._finishing:
            log.warning("the gateway exited and will be restarted")
            delay = self._started + RESTART_GAP_SECONDS - time.monotonic()
            threading.Timer(delay, self._mailbox.post, [self.start]).start()


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.host, DEFAULT_PORT if settings.port is None else settings.port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ipaddress.ip_address(address[0]).is_loopback and not settings.api_key:
            raise PyriteError(
                f"Other machines can reach {host}, so it needs a key. "
                "Set api_key in the settings or PYRITE_API_KEY, or use 127.0.0.1."
            )
        try:
            return socket.create_server(address, family=family)
        except OSError as error:
            if settings.port is not None or error.errno != errno.EADDRINUSE:
                raise
            log.warning("port %d is taken, so another is used", port)
            return socket.create_server((address[0], 0), family=family)
    except (OSError, UnicodeError) as error:
        raise PyriteError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --port or --host."
        ) from error
