"""The gateway's process. The daemon owns the port, so connections wait out a restart."""

import errno
import ipaddress
import logging
import socket
import threading
import time

from pyrite.daemon.children import Child
from pyrite.daemon.lender import Lender
from pyrite.daemon.mailbox import Mailbox
from pyrite.shared.errors import PyriteError
from pyrite.shared.home import Home
from pyrite.shared.plan import Plan
from pyrite.shared.settings import DEFAULT_PORT, Settings

log = logging.getLogger(__name__)

RESTART_GAP_SECONDS = 1.0


class Gateway:
    def __init__(
        self, settings: Settings, plan: Plan, home: Home, lender: Lender, mailbox: Mailbox
    ) -> None:
        self.fault: str | None = None
        self._settings, self._home, self._mailbox = settings, home, mailbox
        self._listener = _listen(settings)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.child: Child | None = None
        self._started = 0.0
        self._finishing = False

    def start(self) -> None:
        if not self._finishing:
            fd = self._listener.fileno()
            command = ["pyrite.client.gateway", str(fd)]
            self.child = Child(command, self._settings, fd, self._home, self._mailbox, self._exited)
            self._started = time.monotonic()

    def tick(self) -> None:
        pass

    def finish(self) -> None:
        self._finishing = True
        self._listener.close()
        if self.child:
            self.child.process.terminate()

    def _exited(self) -> None:
        self.child = None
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
