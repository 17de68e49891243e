"""The memory that the gateway has from the pool. It asks as a worker does, but never blocks."""

import asyncio
from collections.abc import Callable

import zmq

from pyrite.shared.protocol import pool_messages as messages
from pyrite.shared.protocol import wire
from pyrite.shared.sizes import MiB, round_up

STEP = 4 * MiB


class Lease:
    def __init__(self, address: str, name: str, limit: int) -> None:
        self.limit = limit
        self.wanted = 0
        self.on_grant: Callable[[], None] = lambda: None
        self._asked = self._confirmed = 0
        self._unanswered = False  # `Granted` does not say what it grants, so we ask one at a time
        self._socket = wire.open_socket(zmq.DEALER)
        self._socket.setsockopt(zmq.ROUTING_ID, name.encode())
        self._socket.connect(address)
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._exchange)

    @property
    def granted(self) -> int:
        return min(self.wanted, self._confirmed)

    def want(self, nbytes: int) -> None:
        self.wanted = min(round_up(max(nbytes, 0), STEP), self.limit)
        self._exchange()

    def _exchange(self) -> None:
        """ZeroMQ's descriptor signals edges only, so this ends only once there is no input."""
        while True:
            if not self._unanswered and self.wanted != self._asked:
                self._asked, self._unanswered = self.wanted, True
                self._confirmed = min(self._confirmed, self._asked)
                self._socket.send(wire.encode(messages.Lease(self._asked)))
            if not wire.has_input(self._socket):
                return
            if isinstance(wire.decode(self._socket.recv(), messages.FromPool), messages.Granted):
                self._confirmed, self._unanswered = self._asked, False
                self.on_grant()
