"""How other threads hand their results to the daemon's one loop."""

import contextlib
import signal
import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any


class Mailbox:
    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque()
        self._inside, self._outside = socket.socketpair()
        self._outside.setblocking(False)

    def fileno(self) -> int:
        return self._inside.fileno()

    def post(self, function: Callable[..., None], *args: Any) -> None:
        """Have the loop call `function`. Safe in any thread, and in a signal handler."""
        self._calls.append(partial(function, *args))
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes the loop as well
            self._outside.send(b"!")

    def post_on_signal(self, number: int, function: Callable[[], None]) -> None:
        signal.signal(number, lambda *_: self.post(function))
        # The handler runs only once the loop wakes, and a signal can miss the loop's poll.
        signal.set_wakeup_fd(self._outside.fileno(), warn_on_full_buffer=False)

    def deliver(self) -> None:
        self._inside.recv(4096)
        while self._calls:
            self._calls.popleft()()
