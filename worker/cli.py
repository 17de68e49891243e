"""`pyrite-worker`, which the daemon starts."""

import gc
import logging
import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
import zmq

from pyrite.shared.errors import PyriteError
from pyrite.shared.protocol import jobs, wire
from pyrite.shared.service.home import Home
from pyrite.shared.service.lifeline import exit_with_parent
from pyrite.worker.failure import failure

if TYPE_CHECKING:
    from pyrite.worker.engine.loop import Engine

TEXT_SECONDS = 20  # of the processor's time, to load the tokenizer and probe the chat template


class _Endless(BaseException):
    """An `Exception` would count as the template's refusal of one probe, and the next would run."""


@click.command()
def main() -> None:
    """Run the model for a daemon, which starts this command itself (see pyrite-daemon run)."""
    try:
        line = b"" if sys.stdin.isatty() else sys.stdin.buffer.readline()
        setup = msgspec.json.decode(line, type=jobs.Setup)
    except msgspec.ValidationError:
        sys.exit("Pyrite's version changed while the service ran, so start the service again")
    except msgspec.DecodeError:
        raise click.UsageError("Workers are started by `pyrite-daemon run --workers N`.") from None
    # Ctrl-C reaches the whole process group, but the daemon has requests to end first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.basicConfig(level=logging.WARNING, format="%(message)s", stream=sys.stdout)

    home = Home.default()
    try:
        engine = _load(setup, home)
    except (PyriteError, _Endless) as error:
        exit_with_parent()
        (daemon := _connect(setup, home)).send(wire.encode(jobs.Unfit(str(error))))
        signal.pause()  # until the daemon, which now stops, ends this process
        daemon.close()
        return
    try:
        engine.run()
    except Exception as error:
        failure(error)  # which logs where it happened, and none of a prompt's words
        sys.exit(1)


def _connect(setup: jobs.Setup, home: Home) -> zmq.Socket[bytes]:
    daemon = wire.open_socket(zmq.DEALER)
    daemon.setsockopt(zmq.ROUTING_ID, setup.name.encode())
    daemon.connect(home.address("jobs"))
    return daemon


def _load(setup: jobs.Setup, home: Home) -> "Engine":
    from pyrite.shared.checkpoint.index import Index
    from pyrite.worker.sandbox.preparer import Preparer
    from pyrite.worker.sandbox.process import ForkServer
    from pyrite.worker.text import Text

    index = Index(Path(setup.folder))
    if index.checkpoint.fingerprint != setup.fingerprint:
        raise PyriteError(f"The files in {setup.folder} have changed. Start the service again.")
    signal.signal(signal.SIGVTALRM, _template_loops)
    signal.setitimer(signal.ITIMER_VIRTUAL, TEXT_SECONDS)
    text = Text(index.checkpoint.folder, index.config)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    preparer = Preparer(text, setup.plan.context)
    server = ForkServer.start(preparer, preparer.load_grammars)
    exit_with_parent()

    # These bring in MLX, which starts threads, and so must come after the fork.
    from pyrite.worker.engine.loop import Engine
    from pyrite.worker.engine.runtime import Runtime
    from pyrite.worker.kv.prefix_cache import PrefixCache
    from pyrite.worker.kv.prefix_files import PrefixFiles

    segments = socket.socket(fileno=setup.segments_fd)
    runtime = Runtime(index, setup.plan, home.address("pool"), setup.name, segments)
    identity = f"{setup.fingerprint} {setup.plan.backend}{index.spec.cache_revision}"
    files = PrefixFiles(home.folder("prefixes"), identity, setup.prefix_cache, runtime.trunk)
    gc.freeze()  # or each full collection would walk the index and the libraries again
    return Engine(_connect(setup, home), runtime, text, server, PrefixCache(setup.plan, files))


def _template_loops(*_: object) -> None:
    raise _Endless("The model's chat template does not finish. Download the model again.")
