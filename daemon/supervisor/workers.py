"""The worker processes: started, heard from and replaced when they die."""

import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

import zmq

from pyrite.daemon.mailbox import Mailbox
from pyrite.daemon.pool.server import PoolServer
from pyrite.daemon.supervisor.children import Child
from pyrite.daemon.supervisor.dispatcher import Dispatcher
from pyrite.daemon.supervisor.watchdog import Watchdog
from pyrite.shared.errors import PyriteError
from pyrite.shared.protocol import jobs, wire
from pyrite.shared.protocol.status import WorkerStatus
from pyrite.shared.service.home import Home

log = logging.getLogger(__name__)

MAX_FAILED_STARTS = 5  # in a row, before the service gives up


@dataclass
class Worker:
    child: Child
    watchdog: Watchdog
    report: jobs.Report | None = None  # the latest; None until it is ready


class Workers:
    def __init__(
        self,
        home: Home,
        setup: Callable[[str, int], jobs.Setup],
        pool_server: PoolServer,
        mailbox: Mailbox,
        give_up: Callable[[PyriteError], None],
    ) -> None:
        self._home, self._setup, self._pool_server = home, setup, pool_server
        self._mailbox, self._give_up = mailbox, give_up
        self.socket = wire.open_socket(zmq.ROUTER)
        self.socket.setsockopt(zmq.SNDHWM, 0)
        self.socket.bind(home.address("jobs"))
        self.alive: dict[bytes, Worker] = {}
        self._numbers = count(1)
        self._failed_starts = 0
        self._finishing = False

    @property
    def ready(self) -> bool:
        return any(worker.report for worker in self.alive.values())

    def start(self, number: int, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        for _ in range(number):
            self._spawn()

    def tell(self, name: bytes, message: wire.Message, *frames: zmq.Frame) -> None:
        self.socket.send_multipart((name, wire.encode(message), *frames))

    def receive(self) -> None:
        name, frame = self.socket.recv_multipart()
        message = wire.decode(frame, jobs.FromWorker)
        if isinstance(message, jobs.Unfit):
            self._give_up(PyriteError(message.message))
        elif worker := self.alive.get(name):
            first, worker.report = worker.report is None, message
            worker.watchdog.heard()
            if first:
                log.info("worker %d is ready", worker.child.pid)
                self._failed_starts = 0
                self._dispatcher.add_worker(name)
            for id, event in message.events:
                self._dispatcher.relay(id, event)
            for id, ending in message.endings:
                self._dispatcher.end(id, ending)

    def tick(self) -> None:
        """Kill a worker that has hung. Its exit then frees its pins and replaces it."""
        disk_busy = self._pool_server.reading or not self._pool_server.pool.trunk_loaded.is_set()
        for name, worker in self.alive.items():
            if worker.report and not self._dispatcher.load(name):
                worker.watchdog.heard()
            elif worker.watchdog.is_hung(disk_busy):
                log.warning("worker %d does not respond", worker.child.pid)
                worker.child.process.kill()

    def finish(self) -> None:
        self._finishing = True
        for name, worker in self.alive.items():
            if worker.report:
                self.tell(name, jobs.Finish())
            else:
                worker.child.process.kill()

    def status(self) -> list[WorkerStatus]:
        statuses = []
        for name, worker in self.alive.items():
            report = worker.report or jobs.Report([], 0, 0, {})
            counters = report.prefill_tokens, report.decode_tokens, report.seconds, report.threads
            load = self._dispatcher.load(name)
            statuses.append(WorkerStatus(worker.child.pid, bool(worker.report), load, *counters))
        return statuses

    def _spawn(self) -> None:
        name = f"worker-{next(self._numbers)}"
        ours, theirs = socket.socketpair()
        with theirs:
            fd, exited = theirs.fileno(), partial(self._exited, name.encode())
            setup = self._setup(name, fd)
            # A Rust library that has run out of memory hangs if it tries to print a backtrace.
            command, home = ["pyrite.worker"], self._home
            child = Child(command, setup, fd, home, self._mailbox, exited, RUST_BACKTRACE="0")
        self.alive[name.encode()] = Worker(child, Watchdog(child.pid))
        self._pool_server.admit(name.encode())
        self._pool_server.pool.share(ours)

    def _exited(self, name: bytes) -> None:
        worker = self.alive.pop(name)
        self._pool_server.dismiss(name)
        if self._finishing:
            return
        code = worker.child.process.returncode
        log.warning("worker %d exited with %d", worker.child.pid, code)
        reason = "The worker stopped and is being replaced. Send the request again."
        self._dispatcher.remove_worker(name, reason)
        self._failed_starts += worker.report is None
        if self._failed_starts < MAX_FAILED_STARTS:
            self._spawn()
        else:
            cause = worker.child.last_words or f"exit status {code}"
            self._give_up(PyriteError(f"The worker cannot start: {cause}. See {self._home.log}."))
