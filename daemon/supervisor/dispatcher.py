"""Clients' requests: each is queued, given to a worker and answered to its end."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

import zmq

from pyrite.daemon.supervisor.outbox import Outbox
from pyrite.shared import events, requests
from pyrite.shared.errors import Code, PyriteError
from pyrite.shared.protocol import jobs, upload, wire
from pyrite.shared.protocol.status import RequestStatus, Status

MAX_REQUESTS = 64  # running and waiting
# For the frames of large requests, here and in the workers, until each is accepted.
UPLOAD_BYTES = 2 * upload.MAX_REQUEST_BYTES + (1 << 20)
UPLOAD_TICKS = 10  # a client that was given room loses it if it sends nothing for this long
RECENT_PROMPTS = 16  # are remembered for each worker, so that a chat returns to its KV cache


@dataclass
class Job:
    id: int
    client: bytes
    marks: list[int] = field(default_factory=list)
    size: int = 0  # of a large request
    ticks_left: int | None = None  # to send it; None until there is room
    frame: zmq.Frame | None = None  # until a worker has it
    worker: bytes | None = None
    started: float = field(default_factory=time.monotonic)
    prompt_tokens: int = 0  # 0 until it is accepted
    prefilled: int = 0
    generated: int = 0

    @property
    def awaits_frame(self) -> bool:
        return self.frame is None and self.worker is None

    @property
    def nbytes(self) -> int:
        """The frame exists twice while it passes to a worker."""
        if self.ticks_left is None or self.prompt_tokens:
            return 0
        return self.size if self.worker else 2 * self.size

    def status(self, pid: int | None) -> RequestStatus:
        age = time.monotonic() - self.started
        return RequestStatus(self.id, pid, age, self.prompt_tokens, self.prefilled, self.generated)


class Dispatcher:
    def __init__(
        self, address: str, tell: Callable[..., None], status: Callable[[bool], Status]
    ) -> None:
        """`tell` sends a message, and any further frames, to a worker."""
        self._tell, self._status = tell, status
        self.socket = wire.open_socket(zmq.ROUTER)
        self.socket.setsockopt(zmq.MAXMSGSIZE, upload.MAX_REQUEST_BYTES)
        self.socket.setsockopt(zmq.RCVHWM, 4)
        self.outbox = Outbox(self.socket)
        self.socket.bind(address)
        self.jobs: dict[int, Job] = {}
        self._ids = count(1)
        self._workers: dict[bytes, deque[set[int]]] = {}  # the marks of their recent prompts
        self._busy: set[bytes] = set()  # the workers that were last told to share the cores
        self._refusal = ""
        self._uploads: list[Job] = []  # that wait for room

    def load(self, worker: bytes) -> int:
        return sum(job.worker == worker for job in self.jobs.values())

    def receive(self) -> None:
        identity, *_, frame = self.socket.recv_multipart(copy=False)
        client = identity.bytes
        try:
            if len(frame) > upload.SMALL_BYTES:
                return self._take_upload(client, frame)
            match wire.decode(frame.bytes, requests.Request | upload.Upload):
                case requests.GetStatus(heat):
                    self._send(client, self._status(heat))
                case requests.Forget(chat):
                    self._purge(client, chat)
                case upload.Upload(nbytes, marks):
                    size = min(max(nbytes, 0), upload.MAX_REQUEST_BYTES)
                    self._uploads.append(self._open(client, marks, size))
                case request:
                    marks = upload.prompt_marks(request.prompt) if len(self._workers) > 1 else []
                    self._start(self._open(client, marks), frame)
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
            case events.Forgotten() if sum(j.client == job.client for j in self.jobs.values()) > 1:
                del self.jobs[id]  # the last worker's answer stands for all
                return
            case _:
                del self.jobs[id]
        self._send(job.client, event)

    def end(self, id: int, frame: bytes) -> None:
        if job := self.jobs.pop(id, None):
            self.outbox.send(job.client, frame)

    def settle(self) -> None:
        """Send what is due, cancel for clients that have gone, and hand out free room and cores."""
        self.outbox.flush()
        if lost := self.outbox.lost:
            for job in [job for job in self.jobs.values() if job.client in lost]:
                del self.jobs[job.id]
                if job.worker:
                    self._tell(job.worker, jobs.Cancel(job.id))
            lost.clear()
        for job in list(self._uploads):
            if job.id not in self.jobs:
                self._uploads.remove(job)
            elif self._has_room(job):
                self._uploads.remove(job)
                job.ticks_left = UPLOAD_TICKS
                self._send(job.client, upload.Proceed())
        self._share_cores()

    def tick(self) -> None:
        for job in self.jobs.values():
            if job.awaits_frame and job.ticks_left:
                job.ticks_left -= 1
            if not job.prompt_tokens and time.monotonic() - job.started > 1:
                self._send(job.client, upload.Waiting())
        late = "The request did not arrive in time. Send it again."
        self.fail(late, lambda job: job.awaits_frame and job.ticks_left == 0)

    def add_worker(self, worker: bytes) -> None:
        self._workers[worker] = deque(maxlen=RECENT_PROMPTS)
        for job in self.jobs.values():
            if job.frame is not None:
                self._start(job, job.frame)

    def remove_worker(self, worker: bytes, reason: str) -> None:
        self._workers.pop(worker, None)
        self.fail(reason, lambda job: job.worker == worker)

    def fail(self, reason: str, which: Callable[[Job], bool], code: Code = "unavailable") -> None:
        for job in list(filter(which, self.jobs.values())):
            self.relay(job.id, events.Failure(code, reason))

    def refuse(self, reason: str) -> None:
        """End every request, and take no more."""
        self._refusal = reason
        self.fail(reason, lambda job: True)

    def _share_cores(self) -> None:
        """Kernel threads spin, so busy workers must divide the cores or they slow each other."""
        busy = {job.worker for job in self.jobs.values() if job.worker}
        if busy != self._busy:
            self._busy = busy
            for place, worker in enumerate(sorted(busy)):
                self._tell(worker, jobs.ShareCores(place, len(busy)))

    def _open(self, client: bytes, marks: list[int], size: int = 0) -> Job:
        if self._refusal:
            raise PyriteError(self._refusal, "unavailable")
        if len(self.jobs) >= MAX_REQUESTS:
            raise PyriteError(
                f"The queue is full with {MAX_REQUESTS} requests. Try again shortly.", "busy"
            )
        job = Job(next(self._ids), client, marks, size)
        self.jobs[job.id] = job
        return job

    def _has_room(self, job: Job) -> bool:
        """Those that pass the oldest upload leave it its room, so that it cannot starve."""
        oldest, jobs = self._uploads[0], self.jobs.values()
        owed = 0 if oldest is job else 2 * oldest.size
        owed += sum(each.nbytes for each in jobs if each.id > oldest.id)
        return max(owed, sum(each.nbytes for each in jobs)) + 2 * job.size <= UPLOAD_BYTES

    def _take_upload(self, client: bytes, frame: zmq.Frame) -> None:
        for job in self.jobs.values():
            has_room = job.ticks_left is not None and len(frame) <= job.size
            if job.client == client and job.awaits_frame and has_room:
                return self._start(job, frame)
        raise PyriteError("The message is malformed: a large request must ask for room first.")

    def _purge(self, client: bytes, chat: str) -> None:
        if self._refusal:  # the workers are saving their caches, and can no longer be told
            raise PyriteError(self._refusal, "unavailable")
        for worker in self._workers:
            job = Job(next(self._ids), client, worker=worker)
            self.jobs[job.id] = job
            self._tell(worker, jobs.Purge(job.id, chat))
        if not self._workers:
            self._send(client, events.Forgotten())

    def _start(self, job: Job, frame: zmq.Frame) -> None:
        """Prefer the worker that holds most of the prompt, unless it is much the busiest."""
        if not self._workers:
            job.frame = frame
            return
        loads = {worker: self.load(worker) for worker in self._workers}
        willing = [worker for worker in loads if loads[worker] <= min(loads.values()) + 4]
        marks = set(job.marks)
        shared = {w: max((len(marks & old) for old in self._workers[w]), default=0) for w in loads}
        job.worker = max(willing, key=lambda worker: (shared[worker], -loads[worker]))
        self._workers[job.worker].append(marks)
        self._share_cores()
        self._tell(job.worker, jobs.Start(job.id), frame)
        job.frame, job.marks = None, []

    def _send(self, client: bytes, message: wire.Message) -> None:
        self.outbox.send(client, wire.encode(message))
