"""Answers on their way to clients. ZeroMQ limits a queue by messages, and this one by bytes."""

import time
from collections import Counter, deque

import zmq

from pyrite.shared import events
from pyrite.shared.protocol import wire
from pyrite.shared.sizes import MiB

MAX_UNREAD_BYTES = 4 * MiB  # the most that all clients together may leave unread
QUEUED_FRAMES = 32  # how many frames ZeroMQ holds for each client
FRAME_BYTES = 48  # Python's overhead for each frame
RETRY_SECONDS = 0.01

_DEAF = events.Failure("unavailable", "The answer was not read in time. Send the request again.")


class Outbox:
    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket = socket
        # A send to a client that has gone, or does not read, fails instead of vanishing.
        socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        socket.setsockopt(zmq.SNDHWM, QUEUED_FRAMES)
        self._unread: dict[bytes, deque[bytes]] = {}
        self._sizes: Counter[bytes] = Counter()
        self._moved = 0.0
        self.lost: set[bytes] = set()  # clients whose requests should end

    @property
    def retry_seconds(self) -> float | None:
        """A burst fills a queue for a moment, so try again soon unless nothing has moved."""
        return RETRY_SECONDS if self._unread and time.monotonic() - self._moved < 1 else None

    def send(self, client: bytes, frame: bytes) -> None:
        if client in self.lost:
            return
        if client not in self._unread:
            self._unread[client], self._moved = deque(), time.monotonic()
        self._unread[client].append(frame)
        self._sizes[client] += len(frame) + FRAME_BYTES
        self._flush(client)
        if self._sizes.total() > MAX_UNREAD_BYTES:
            [(deaf, _)] = self._sizes.most_common(1)
            self._forget(deaf)
            self.send(deaf, wire.encode(_DEAF))
            self.lost.add(deaf)

    def flush(self) -> None:
        for client in list(self._unread):
            self._flush(client)

    def _flush(self, client: bytes) -> None:
        frames = self._unread[client]
        try:
            while frames:
                self._socket.send_multipart((client, frames[0]), zmq.NOBLOCK)
                self._sizes[client] -= len(frames.popleft()) + FRAME_BYTES
                self._moved = time.monotonic()
        except zmq.Again:
            return
        except zmq.ZMQError:
            self.lost.add(client)
        self._forget(client)

    def _forget(self, client: bytes) -> None:
        del self._unread[client], self._sizes[client]
