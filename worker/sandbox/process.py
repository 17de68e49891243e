"""Child processes for work whose cost a client decides: templates, tokenizing and grammars.

Each has a limit on its memory and its time, and takes only its own request with it if it dies.
They are forked from one process that holds the tokenizer, so none has to load it again.
"""

import gc
import os
import resource
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import psutil
from greenlet import getcurrent

from pyrite.shared.mapping import trim_heap
from pyrite.shared.sizes import MiB

COPIED_BYTES = 8 * MiB  # the parent's pages that a child writes to, which no limit of its own sees
FROZEN_SECONDS = 60  # by the clock, where the other limits count the processor's time
_ORDER = struct.Struct("<qd")  # a child's bytes, and its seconds for each call
_HELLO = struct.Struct("<qq")  # its pid, and the bytes that it shares with its parent

Answer = Callable[[bytes], bytes]


class Overrun(Exception):
    """The child passed a limit, or crashed."""

    def __init__(self, slow: bool) -> None:
        self.slow = slow


def suspend() -> None:
    """Go back to the worker's loop, which resumes this greenlet when it has reason to."""
    parent = getcurrent().parent
    assert parent
    parent.switch()


class ForkServer:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        # macOS may discard a socket that only a message holds, so each stays open until received.
        self._sent: list[socket.socket] = []

    @classmethod
    def start(cls, answer: Answer, extend: Callable[[], None]) -> "ForkServer":
        """Call this before any thread or the GPU starts: a process that has those cannot fork.

        Children answer calls with `answer`. A `branch` of the server runs `extend` first.
        """
        ours, theirs = socket.socketpair()
        trim_heap()
        gc.freeze()  # a collection would write to every object, and so copy its page
        if os.fork() == 0:
            try:
                ours.close()
                os.setpgid(0, 0)
                _fork_on_demand(theirs, answer, extend)
            finally:
                os.killpg(os.getpid(), signal.SIGKILL)  # the children go too
        theirs.close()
        return cls(ours)

    def fork(self, nbytes: int, seconds: float) -> "Sandbox":
        return Sandbox(self, Connection(self._order(nbytes, seconds).detach()), nbytes, seconds)

    def branch(self) -> "ForkServer":
        """Another server, whose children share what `extend` loads. `close` frees all of that."""
        branch = ForkServer(self._order(0, 0))
        while self._sent:
            self.collect(FROZEN_SECONDS)
        return branch

    def collect(self, seconds: float = 0) -> None:
        """Close this side's copy of each socket that the server says it has received."""
        if self._sent and wait([self._channel], seconds):
            try:
                receipts = self._channel.recv(len(self._sent))
            except OSError:
                _give_up()
            for _ in receipts or _give_up():
                self._sent.pop(0).close()

    def close(self) -> None:
        for each in (self._channel, *self._sent):
            each.close()
        self._sent.clear()

    def _order(self, nbytes: int, seconds: float) -> socket.socket:
        self.collect()
        ours, theirs = socket.socketpair()
        self._sent.append(theirs)
        try:
            socket.send_fds(self._channel, [_ORDER.pack(nbytes, seconds)], [theirs.fileno()])
        except OSError:
            _give_up()
        return ours


class Sandbox:
    def __init__(self, server: ForkServer, pipe: Connection, nbytes: int, seconds: float) -> None:
        self._server, self._pipe, self._nbytes, self._seconds = server, pipe, nbytes, seconds
        self._process: psutil.Process | None = None
        self._shared = 0
        self.asked = self._seen_working = time.monotonic()

    def fileno(self) -> int:
        return self._pipe.fileno()

    @property
    def ready(self) -> bool:
        """Whether a suspended `call` has something to act on."""
        if not (ready := self._pipe.poll()):
            self._seen_working = time.monotonic()
        late = not ready and self._seen_working - self.asked > FROZEN_SECONDS
        if self._process is None:
            self._server.collect()
            return _give_up() if late else ready
        with suppress(psutil.Error):
            # macOS does not enforce the child's own limit, so its size is watched from here too.
            if late or self._process.memory_info().rss - self._shared > self._nbytes:
                self._process.kill()
        return ready

    def call(self, frame: bytes | memoryview) -> bytes:
        """Send a frame, and suspend until the answer comes."""
        try:
            if self._process is None:
                pid, self._shared = _HELLO.unpack(self._receive())
                self._process = psutil.Process(pid)
            self.asked = time.monotonic()
            self._pipe.send_bytes(frame)
            return self._receive()
        except (EOFError, OSError, psutil.Error):
            # A long layer may have passed since it died, and that time is not the child's.
            raise Overrun(self._seen_working - self.asked >= self._seconds / 2) from None

    def close(self) -> None:
        self._pipe.close()
        if self._process:
            with suppress(psutil.Error):
                self._process.kill()

    def _receive(self) -> bytes:
        while not self.ready:
            suspend()
        return self._pipe.recv_bytes()


def _give_up() -> NoReturn:
    sys.exit("The process that reads requests has stopped")  # the daemon starts both again


def _fork_on_demand(channel: socket.socket, answer: Answer, extend: Callable[[], None]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the system reaps the children
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the prompt
    while True:
        order, descriptors, _, _ = socket.recv_fds(channel, _ORDER.size, 1)
        if not order:
            return
        channel.send(b".")
        memory = psutil.Process().memory_info()
        if os.fork() == 0:
            try:
                channel.close()
                nbytes, seconds = _ORDER.unpack(order)
                if nbytes:
                    _serve(Connection(descriptors[0]), answer, memory, nbytes, seconds)
                extend()
                trim_heap()
                gc.freeze()
                _fork_on_demand(socket.socket(fileno=descriptors[0]), answer, extend)
            except ConnectionError:
                pass  # the worker has no more use for this process
            except Exception:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _serve(pipe: Connection, answer: Answer, memory: Any, nbytes: int, seconds: float) -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a library's last words may quote the prompt
    if psutil.LINUX:
        limit = memory.data + nbytes - COPIED_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    pipe.send_bytes(_HELLO.pack(os.getpid(), memory.rss))
    while True:
        # Nothing handles this timer's signal, so it ends the process even in native code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        pipe.send_bytes(answer(pipe.recv_bytes()))
