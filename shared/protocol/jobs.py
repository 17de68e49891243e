"""What the daemon and a worker say to each other about clients' requests."""

from pyrite.shared.events import Event
from pyrite.shared.plan import Plan
from pyrite.shared.protocol.wire import Message


class Setup(Message):
    """A worker's first line of standard input, as JSON."""

    name: str  # its identity on both of its sockets
    folder: str
    fingerprint: str
    plan: Plan
    segments_fd: int
    prefix_cache: int


class Start(Message):
    """The next frame is the `Generate` or `Tokenize`, as its client encoded it."""

    id: int


class Purge(Message):
    """A client's `Forget`."""

    id: int
    chat: str


class Cancel(Message):
    id: int


class ShareCores(Message):
    """`among` workers have requests, and this one is number `place` of them, counting from 0."""

    place: int
    among: int


class Finish(Message):
    """Save what is worth keeping, and exit."""


class Report(Message):
    """Events for clients, and the worker's counters. The first one says that it is ready."""

    events: list[tuple[int, Event]]
    prefill_tokens: int
    decode_tokens: int
    seconds: dict[str, float]
    threads: int = 0
    endings: list[tuple[int, bytes]] = []  # last events that are too large to decode on the way


class Unfit(Message):
    """The worker cannot run this model, and another would fare no better."""

    message: str


ToWorker = Start | Purge | Cancel | ShareCores | Finish
FromWorker = Report | Unfit
