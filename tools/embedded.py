"""A model in this process, on a real pool, for tools that must look inside it."""

import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import zmq

from pyrite.daemon.mailbox import Mailbox
from pyrite.daemon.pool.server import PoolServer
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import Plan
from pyrite.shared.requests import Raw
from pyrite.shared.service.home import Home
from pyrite.tools.passages import first_tokens, passages
from pyrite.worker.engine.runtime import Runtime
from pyrite.worker.text.text import Text


def tokenize(
    index: Index, text: Path | None, count: int, length: int, *option: str
) -> list[list[int]]:
    """`count` passages of `length` tokens. `option` is what to lower if the text is too short."""
    encoder = Text(index.checkpoint.folder, index.checkpoint.config)
    tokens = (encoder.encode(Raw(p)).tokens if p else [] for p in passages(text, count, length))
    return [first_tokens(each, length, *option) for each in tokens]


@contextmanager
def open_model(index: Index, plan: Plan) -> Iterator[tuple[Runtime, PoolServer]]:
    """The daemon's own cache and readers in a thread, and the worker's own model in this one."""
    mailbox, stopping = Mailbox(), threading.Event()
    ours, theirs = socket.socketpair()
    errors: list[PyriteError] = []

    def failed(error: PyriteError) -> None:
        errors.append(error)
        ours.shutdown(socket.SHUT_RDWR)  # ends the model's wait for the trunk

    def serve() -> None:
        while not stopping.is_set():
            for source in zmq.select([pool_server.socket, mailbox.fileno()], [], [])[0]:
                pool_server.receive() if source is pool_server.socket else mailbox.deliver()

    with tempfile.TemporaryDirectory(prefix="pyrite-", dir="/tmp") as folder, theirs:
        address = Home(Path(folder)).address("pool")
        pool_server = PoolServer(index, plan, address, mailbox)
        pool_server.admit(b"embedded")
        pool_server.start((), failed)
        pool_server.pool.share(ours)
        thread = threading.Thread(target=serve, name="pool-server", daemon=True)
        thread.start()
        try:
            runtime = Runtime(index, plan, address, "embedded", theirs)
            with runtime.pool.socket:
                yield runtime, pool_server
        except (OSError, ValueError):
            if errors:
                raise errors[0] from None
            raise
        finally:
            mailbox.post(stopping.set)
            thread.join()
            pool_server.close()
