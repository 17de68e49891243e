"""`python -m pyrite.client.gateway FD NAME LIMIT`, as the daemon starts it.

FD is one end of a socket pair. Its first byte brings the listening socket, and each byte is sent
back as a sign of life. NAME is the gateway's name at the pool, and LIMIT the most that it may
lease. Standard input brings the settings, as one line of JSON, so that the key is in no command
line or environment. Its end means that the daemon has gone.
"""

import asyncio
import logging
import os
import socket
import sys
import traceback
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import msgspec
import uvicorn

from pyrite.client.gateway.app import build_app
from pyrite.client.gateway.http_connection import MAX_CONNECTIONS, Connection
from pyrite.client.gateway.memory import allocator
from pyrite.client.gateway.memory.accounts import Ledger
from pyrite.client.gateway.memory.lease import Lease
from pyrite.client.gateway.upstream import Upstream
from pyrite.shared.service.home import Home
from pyrite.shared.service.settings import Settings


class Server(uvicorn.Server):
    """Sleeps until a signal comes, where uvicorn wakes ten times a second to look for one."""

    def __init__(self, service: Upstream, settings: Settings, ledger: Ledger) -> None:
        protocol: Any = partial(Connection, ledger)
        config = uvicorn.Config(
            build_app(service, settings, ledger),
            http=protocol,
            backlog=MAX_CONNECTIONS // 2,  # as many as this are accepted before any is read
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            # Longer than clients keep idle connections, so that none reuses one as it closes.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self.service = service
        self.loop = asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.loop.call_soon_threadsafe(self.service.stopping.set)

    async def main_loop(self) -> None:
        allocator.prepare()
        await self.service.stopping.wait()


class PrivateFormatter(logging.Formatter):
    def formatException(self, info: Any) -> str:
        """Leaves out the exception's message, which may quote a prompt."""
        return "".join(traceback.format_tb(info[2])) + info[0].__name__


async def serve(pulse: socket.socket, name: str, limit: int, settings: Settings) -> None:
    beat, (fd,), _, _ = socket.recv_fds(pulse, 1, 1)
    listener = socket.socket(fileno=fd)
    # Connections inherit these options. asyncio sets the first only if it knows the protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel's buffers count against a memory cap, and would grow to megabytes.
    for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        listener.setsockopt(socket.SOL_SOCKET, option, 64 << 10)
    loop, home = asyncio.get_running_loop(), Home.default()
    loop.add_reader(sys.stdin, os._exit, 0)
    loop.add_reader(pulse, _echo, pulse)
    pulse.send(beat)
    ledger = Ledger(Lease(home.address("pool"), name, limit))
    await Server(Upstream(home, ledger), settings, ledger).serve([listener])


def _echo(pulse: socket.socket) -> None:
    with suppress(OSError):  # the daemon has gone, as standard input is about to tell
        pulse.send(pulse.recv(16))


if __name__ == "__main__":
    handler = logging.StreamHandler()
    handler.setFormatter(PrivateFormatter("gateway: %(message)s"))
    logging.basicConfig(level=logging.ERROR, handlers=[handler])
    # While a thread decodes a large body, the loop waits this long after each system call.
    sys.setswitchinterval(0.0005)
    pulse, name, limit = socket.socket(fileno=int(sys.argv[1])), sys.argv[2], int(sys.argv[3])
    if line := sys.stdin.buffer.readline():
        asyncio.run(serve(pulse, name, limit, msgspec.json.decode(line, type=Settings)))
