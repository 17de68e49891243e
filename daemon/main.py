"""The daemon's one loop, and the parts that it drives."""

import logging
import os
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import zmq

from pyrite.daemon.backends import choose_backend
from pyrite.daemon.mailbox import Mailbox
from pyrite.daemon.planner import Planner
from pyrite.daemon.pool.server import PoolServer
from pyrite.daemon.pool.warm_start import HotList
from pyrite.daemon.supervisor.dispatcher import Dispatcher
from pyrite.daemon.supervisor.gateway import Gateway
from pyrite.daemon.supervisor.workers import Workers
from pyrite.daemon.system import next_yield, pressure_level, spare_memory
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.protocol import jobs
from pyrite.shared.protocol.status import Budget, State, Status
from pyrite.shared.service.home import Home
from pyrite.shared.service.settings import Settings
from pyrite.shared.sizes import format_size

log = logging.getLogger(__name__)

TICK_SECONDS = 1
IDLE_TICK_SECONDS = 5  # when only the system's memory needs watching
SAVE_SECONDS = 300
GRACE_SECONDS = 10  # for the children to save their state and exit


class Daemon:
    def __init__(self, name: str, folder: Path, settings: Settings, home: Home) -> None:
        self._name, self._settings, self._home = name, settings, home
        self._index = Index(folder)
        planner = Planner(self._index, *choose_backend(settings.backend), settings.workers)
        self._plan = planner.plan(settings.memory, settings.context)
        self._mailbox = Mailbox()
        self._pool_server = PoolServer(self._index, self._plan, home.address("pool"), self._mailbox)
        self._gateway = Gateway(settings, self._plan, home, self._pool_server, self._mailbox)
        self._workers = Workers(home, self._setup, self._pool_server, self._mailbox, self._stop)
        self._dispatcher = Dispatcher(home.address("clients"), self._workers.tell, self._status)
        hot = home.folder("hot") / f"{self._index.checkpoint.fingerprint[:32]}.json"
        self._hot = HotList(hot, self._pool_server)
        self._started = time.monotonic()
        self._next_save = self._started + SAVE_SECONDS
        self._deadline: float | None = None  # set once the service is stopping
        self._error: PyriteError | None = None

    def run(self, on_ready: Callable[[], None]) -> None:
        """Serve until told to stop. Raises if the service cannot go on."""
        for number in (signal.SIGTERM, signal.SIGINT):
            self._mailbox.post_on_signal(number, self._stop)
        plan = self._plan
        log.info(
            "serving %s at %s in %s, with a context of %d tokens",
            *(self._name, self._gateway.url, format_size(plan.memory), plan.context),
        )
        self._workers.start(self._settings.workers, self._dispatcher)
        self._pool_server.start(self._warm_order(), self._stop)
        self._gateway.start()
        try:
            self._loop(on_ready)
        finally:
            children = [worker.child for worker in self._workers.alive.values()]
            for child in filter(None, [*children, self._gateway.child]):
                child.process.kill()
                child.process.wait()
            self._dispatcher.socket.close(linger=500)
            self._workers.socket.close()
            self._pool_server.close()
            zmq.Context.instance().term()
        if self._error:
            raise self._error

    def _loop(self, on_ready: Callable[[], None] | None) -> None:
        handlers: dict[Any, Callable[[], None]] = {
            self._mailbox.fileno(): self._mailbox.deliver,
            self._pool_server.socket: self._pool_server.receive,
            self._workers.socket: self._workers.receive,
            self._dispatcher.socket: self._dispatcher.receive,
        }
        poller = zmq.Poller()
        for source in handlers:
            poller.register(source, zmq.POLLIN)
        last_tick = time.monotonic()
        while not self._finished:
            idle = self._workers.ready and not (self._dispatcher.jobs or self._deadline)
            seconds = IDLE_TICK_SECONDS if idle else TICK_SECONDS
            timeout = int(1000 * (self._dispatcher.outbox.retry_seconds or seconds))
            for source, _ in poller.poll(timeout):
                handlers[source]()
            if on_ready and self._workers.ready:
                on_ready()
                on_ready = None
            if time.monotonic() - last_tick >= TICK_SECONDS:
                last_tick = time.monotonic()
                self._tick()
            self._dispatcher.settle()

    def _tick(self) -> None:
        self._dispatcher.tick()
        self._workers.tick()
        self._gateway.tick()
        self._pool_server.tick()
        plan, before = self._plan, self._pool_server.yielded
        yielded = next_yield(before, plan.pool, spare_memory(plan.memory), pressure_level())
        if yielded != before:
            log.info("leaving %s of the pool to the system", format_size(yielded))
            self._pool_server.give_back(yielded)
        if time.monotonic() > self._next_save:
            self._next_save = time.monotonic() + SAVE_SECONDS
            self._hot.save()

    @property
    def _finished(self) -> bool:
        if self._deadline is None:
            return False
        return not (self._workers.alive or self._gateway.child) or time.monotonic() > self._deadline

    def _stop(self, error: PyriteError | None = None) -> None:
        if self._deadline is None:
            log.info("stopping")
            self._error, self._deadline = error, time.monotonic() + GRACE_SECONDS
            self._dispatcher.refuse(
                str(error or "The service is stopping. Start it and try again.")
            )
            self._workers.finish()
            self._gateway.finish()
            self._hot.save()

    def _warm_order(self) -> Iterable[int]:
        """The blocks that were hot before, or else every block if they all fit."""
        plan, blocks = self._plan, len(self._pool_server.blocks.pooled)
        return self._hot.restore() or range(blocks if blocks * plan.slot_bytes <= plan.pool else 0)

    def _setup(self, name: str, segments_fd: int) -> jobs.Setup:
        checkpoint, on_disk = self._index.checkpoint, self._settings.prefix_cache
        folder = str(checkpoint.folder)
        return jobs.Setup(name, folder, checkpoint.fingerprint, self._plan, segments_fd, on_disk)

    def _status(self, heat: bool) -> Status:
        plan, pool_server, workers = self._plan, self._pool_server, self._workers
        fault = pool_server.fault or self._gateway.fault
        state: State = ("failing" if fault else "ready") if workers.ready else "starting"
        pids = {name: worker.child.pid for name, worker in workers.alive.items()}
        pool, leased = pool_server.pool.nbytes, sum(pool_server.leases.values())
        return Status(
            state="stopping" if self._deadline else state,
            daemon_pid=os.getpid(),
            gateway_pid=self._gateway.child.pid if self._gateway.child else None,
            url=self._gateway.url,
            model=self._name,
            model_type=self._index.config["model_type"],
            context=plan.context,
            backend=plan.backend,
            zero_copy=plan.zero_copy,
            uptime_seconds=time.monotonic() - self._started,
            budget=Budget(plan.memory, plan.runtime, plan.trunk, pool, leased, pool_server.yielded),
            pool=pool_server.status(),
            workers=workers.status(),
            requests=[j.status(pids.get(j.worker or b"")) for j in self._dispatcher.jobs.values()],
            fault=fault,
            heat=self._heat() if heat else [],
        )

    def _heat(self) -> list[list[float]]:
        usage, is_resident = self._pool_server.policy.usage, self._pool_server.cache.is_resident
        return [
            [round(max(float(usage[b]), 0.001), 3) * (1 if is_resident(b) else -1) for b in blocks]
            for blocks in self._pool_server.blocks.experts.values()
        ]
