"""Clients' requests: each is queued, given to a worker and answered to its end."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import zmq

from pyrite.daemon.affinity import Affinity
from pyrite.shared import events, jobs, requests, wire
from pyrite.shared.errors import Code, PyriteError
from pyrite.shared.status import RequestStatus, Status

MAX_REQUESTS = 64  # running and waiting
MAX_DEPTH = 200  # of a JSON schema
MAX_UNREAD_EVENTS = 50_000  # after which a client that does not read is dropped


@dataclass
class Job:
    id: int
    client: bytes
    request: requests.Generate | requests.Tokenize | requests.Forget
    worker: bytes | None = None
    started: float = field(default_factory=time.monotonic)
    prompt_tokens: int = 0
    prefilled: int = 0
    generated: int = 0

    def status(self, pid: int | None) -> RequestStatus:
        age = time.monotonic() - self.started
        return RequestStatus(self.id, pid, age, self.prompt_tokens, self.prefilled, self.generated)


class Dispatcher:
    def __init__(
        self,
        address: str,
        tell: Callable[[bytes, wire.Message], None],
        status: Callable[[bool], Status],
    ) -> None:
        """`tell` sends a message to a worker."""
        self._tell, self._status = tell, status
        self.socket = wire.open_socket(zmq.ROUTER)
        # A send to a client that has gone, or does not read, fails instead of vanishing.
        self.socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self.socket.setsockopt(zmq.SNDHWM, MAX_UNREAD_EVENTS)
        self.socket.bind(address)
        self.jobs: dict[int, Job] = {}
        self._ids = count(1)
        self._workers: dict[bytes, Affinity] = {}
        self._refusal: PyriteError | None = None

    def load(self, worker: bytes) -> int:
        return sum(job.worker == worker for job in self.jobs.values())

    def receive(self) -> None:
        client, *frames = self.socket.recv_multipart()
        try:
            request = wire.decode(frames[-1], requests.Request)
            if isinstance(request, requests.GetStatus):
                self._send(client, self._status(request.heat))
            elif isinstance(request, requests.Forget) and not self._workers:
                self._send(client, events.Forgotten())
            elif isinstance(request, requests.Forget):
                for worker in self._workers:
                    job = Job(next(self._ids), client, request, worker)
                    self.jobs[job.id] = job
                    self._tell(worker, jobs.Start(job.id, request))
            else:
                self._accept(client, request)
        except PyriteError as error:
            self._send(client, events.Failure(error.code, str(error)))

    def relay(self, id: int, event: events.Event) -> None:
        if (job := self.jobs.get(id)) is None:
            return
        match event:
            case events.Accepted(prompt_tokens):
                job.prompt_tokens = prompt_tokens
            case events.Progress(done):
                job.prefilled = done
            case events.Delta():
                job.prefilled, job.generated = job.prompt_tokens, job.generated + 1
            case _:
                del self.jobs[id]
        if not self._send(job.client, event) and id in self.jobs:
            del self.jobs[id]
            if job.worker:
                self._tell(job.worker, jobs.Cancel(id))

    def add_worker(self, worker: bytes) -> None:
        self._workers[worker] = Affinity()
        for job in self.jobs.values():
            if job.worker is None:
                self._assign(job)

    def remove_worker(self, worker: bytes, reason: str) -> None:
        self._workers.pop(worker, None)
        self.fail(reason, lambda job: job.worker == worker)

    def fail(self, reason: str, which: Callable[[Job], bool], code: Code = "unavailable") -> None:
        for job in list(filter(which, self.jobs.values())):
            self.relay(job.id, events.Failure(code, reason))

    def refuse(self, reason: str) -> None:
        """End every request, and take no more."""
        self._refusal = PyriteError(reason, "unavailable")
        self.fail(reason, lambda job: True)

    def _accept(self, client: bytes, request: requests.Generate | requests.Tokenize) -> None:
        if self._refusal:
            raise self._refusal
        if len(self.jobs) >= MAX_REQUESTS:
            raise PyriteError(
                f"The queue is full with {MAX_REQUESTS} requests. Try again shortly.", "busy"
            )
        job = Job(next(self._ids), client, request)
        # What cannot be passed on is refused here, where it harms only its sender.
        frame = wire.encode(jobs.Start(job.id, request))
        if len(frame) > wire.MAX_MESSAGE_BYTES or _depth(request) > MAX_DEPTH:
            raise PyriteError("The request is too large or too deeply nested. Simplify it.")
        self.jobs[job.id] = job
        if self._workers:
            self._assign(job)

    def _assign(self, job: Job) -> None:
        """Prefer the worker that holds most of the prompt, unless it is much the busiest."""
        marks = Affinity.marks(job.request.prompt) if len(self._workers) > 1 else []
        loads = {worker: self.load(worker) for worker in self._workers}
        willing = [worker for worker in loads if loads[worker] <= min(loads.values()) + 4]
        job.worker = max(willing, key=lambda w: (self._workers[w].shared(marks), -loads[w]))
        self._workers[job.worker].remember(marks)
        self._tell(job.worker, jobs.Start(job.id, job.request))

    def _send(self, client: bytes, message: wire.Message) -> bool:
        try:
            self.socket.send_multipart((client, wire.encode(message)), zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True


def _depth(request: requests.Generate | requests.Tokenize) -> int:
    level: list[Any] = [tool.parameters for tool in getattr(request.prompt, "tools", ())]
    level.append(getattr(request, "json_schema", None))
    depth = 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth
