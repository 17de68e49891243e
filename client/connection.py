"""The one way to make a request: a socket of its own, which cancels the request when it closes."""

import itertools
import struct
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import closing

import zmq

from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Done, Event, Failure, Forgotten, Tokens
from pyrite.shared.protocol import upload
from pyrite.shared.protocol.status import Status
from pyrite.shared.protocol.wire import decode, encode, open_socket
from pyrite.shared.requests import Generate, GetStatus, Request, Tokenize
from pyrite.shared.service.home import Home
from pyrite.shared.service.lock import daemon_pid

Answer = Event | Status
_Received = Answer | upload.Proceed | upload.Waiting

PATIENCE_SECONDS = 5.0  # to reach the daemon, and for what it answers by itself
_FROZEN_MS = 20_000  # of unanswered pings in the middle of a request
_monitor_ids = itertools.count()


def stream(request: Request, home: Home) -> Generator[Answer, None, None]:
    """Yield the answers to `request`. Closing the generator cancels it.

    A `Failure`, and a service that is absent, frozen or dies, raise `PyriteError`.
    """
    with closing(_Exchange(request, home)) as exchange:
        while not exchange.ended:
            if (answer := exchange.take()) is not None:
                yield answer
            else:
                zmq.select(exchange.sockets, [], [], exchange.seconds_left())


async def astream(request: Request, home: Home) -> AsyncGenerator[Answer, None]:
    """`stream` for asyncio. Wrap it in `contextlib.aclosing`, so that leaving early cancels."""
    import asyncio  # slow to import, and the terminal has no use for it

    loop = asyncio.get_running_loop()
    with closing(_Exchange(request, home)) as exchange:
        del request  # which may be large, and is not needed while the answer comes
        # These signal edges only, which is enough: `take` has emptied both sockets before a wait.
        descriptors = [socket.fileno() for socket in exchange.sockets]
        while not exchange.ended:
            if (answer := exchange.take()) is not None:
                yield answer
                continue
            woken = asyncio.Event()
            for descriptor in descriptors:
                loop.add_reader(descriptor, woken.set)
            try:
                async with asyncio.timeout(exchange.seconds_left()):
                    await woken.wait()
            except TimeoutError:
                pass  # `take` reports it
            finally:
                for descriptor in descriptors:
                    loop.remove_reader(descriptor)


def get_status(home: Home, heat: bool = False) -> Status:
    [status] = stream(GetStatus(heat), home)
    assert isinstance(status, Status)
    return status


def too_long() -> PyriteError:
    """An overflow of the context, because that is what makes an agent shorten its history."""
    size = f"its text and tools are over {upload.MAX_REQUEST_BYTES >> 20} MiB"
    return PyriteError(f"The prompt is too long: {size}. Shorten it.", "context_length")


def _open_sockets() -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
    """One for a request, and one that tells when the first connects and disconnects."""
    socket = open_socket(zmq.DEALER)
    # The context bounds an answer, so a slow reader, such as a pager, can hold all of it.
    socket.setsockopt(zmq.RCVHWM, 0)
    socket.setsockopt(zmq.HEARTBEAT_IVL, _FROZEN_MS // 4)
    socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, _FROZEN_MS)
    events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED
    try:
        return socket, socket.get_monitor_socket(events, f"inproc://pyrite-{next(_monitor_ids)}")
    except zmq.ZMQError:
        socket.disable_monitor()
        socket.close()
        raise


class _Exchange:
    """One request and its answers. It never blocks, so both kinds of caller share it."""

    def __init__(self, request: Request, home: Home) -> None:
        frame = encode(request)
        if len(frame) > upload.MAX_REQUEST_BYTES:
            raise too_long()
        self._unsent = b""
        if len(frame) > upload.SMALL_BYTES and isinstance(request, Generate | Tokenize):
            marks = upload.prompt_marks(request.prompt)
            self._unsent, frame = frame, encode(upload.Upload(len(frame), marks))
        address = home.address("clients")
        self.ended = False
        self._home = home
        self._quick = isinstance(request, GetStatus)
        self._deadline: float | None = time.monotonic() + PATIENCE_SECONDS
        self._lost: PyriteError | None = None
        try:
            self._socket, self._monitor = _open_sockets()
        except zmq.ZMQError as error:  # macOS's default limit is reached by about 35 requests
            fix = "Make fewer requests at once, or raise the limit with `ulimit -n 4096`."
            raise PyriteError(f"Cannot open a socket: {error}. {fix}", "busy") from error
        self.sockets = [self._socket, self._monitor]
        self._socket.connect(address)
        self._socket.send(frame)

    def take(self) -> Answer | None:
        """The next answer, if one has arrived."""
        self._watch()  # first, so that what was sent before a disconnect is still delivered
        try:
            answer = self._receive()
        except zmq.Again:
            if self._lost:
                raise self._lost from None
            if self.seconds_left() == 0:
                raise PyriteError(
                    "The service does not answer. End it with `pyrite-client stop`.", "unavailable"
                ) from None
            return None
        if isinstance(answer, Failure):
            raise PyriteError(answer.message, answer.code)
        self.ended = isinstance(answer, Done | Tokens | Forgotten | Status)
        return answer

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def close(self) -> None:
        # An event for a monitor that nobody reads would block ZeroMQ's only I/O thread.
        self._socket.disable_monitor()
        self._monitor.close()
        self._socket.close()

    def _receive(self) -> Answer:
        while True:
            message = decode(self._socket.recv(zmq.DONTWAIT), _Received)
            if isinstance(message, upload.Proceed):
                self._socket.send(self._unsent)
                self._unsent = b""
            elif not isinstance(message, upload.Waiting):
                return message

    def _watch(self) -> None:
        while not self._lost and self._monitor.poll(0):
            # pyzmq's own parser imports asyncio, which would add a quarter to `status`.
            (event,) = struct.unpack_from("=H", self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._deadline = self._deadline if self._quick else None
            elif event == zmq.EVENT_DISCONNECTED:
                self._lost = PyriteError(
                    "The service went away before it finished. See `pyrite-client logs`.",
                    "unavailable",
                )
            elif daemon_pid(self._home) is None:  # otherwise it is about to listen
                self._lost = PyriteError(
                    "The service is not running. Start it with `pyrite-client start`.",
                    "unavailable",
                )
