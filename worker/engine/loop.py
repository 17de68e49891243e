"""The worker's one loop: take requests, run a layer, report."""

import time
from collections.abc import Collection
from functools import partial

import zmq

from pyrite.shared import events
from pyrite.shared.protocol import jobs, wire
from pyrite.worker.engine.intake import Arrival, Intake
from pyrite.worker.engine.runtime import Runtime
from pyrite.worker.engine.scheduler import Scheduler
from pyrite.worker.engine.sequence import Sequence
from pyrite.worker.failure import failure
from pyrite.worker.kv.prefix_cache import PrefixCache
from pyrite.worker.sandbox.preparer import Counted, Prepared
from pyrite.worker.sandbox.process import ForkServer, Sandbox
from pyrite.worker.sandbox.remote_constraint import GrammarServer, RemoteConstraint
from pyrite.worker.text import Text

PULSE_SECONDS = 0.5  # a client that has gone is noticed only when something is sent to it
# A sandbox usually answers within this time, and is waited for so that it need not miss a layer.
PROMPT_SECONDS = 0.03
IDLE_SECONDS = 5  # between looks at what is kept for a limited time


class Engine:
    def __init__(
        self,
        socket: zmq.Socket[bytes],
        runtime: Runtime,
        text: Text,
        server: ForkServer,
        prefixes: PrefixCache,
    ) -> None:
        self._socket, self._runtime, self._text = socket, runtime, text
        self._grammars, self._prefixes = GrammarServer(server), prefixes
        self._scheduler = Scheduler(runtime, prefixes, self._grammars)
        self._ledger, self._admission = self._scheduler.ledger, self._scheduler.admission
        self._intake = Intake(server, self._ledger, self._admission, runtime.plan, self._accept)
        self._sequences: dict[int, Sequence] = {}
        self._outbox: list[tuple[int, events.Event]] = []
        self._endings: list[tuple[int, bytes]] = []
        self._last_sent: dict[int, tuple[float, events.Progress | None]] = {}
        self._reported = 0.0
        self._threads = 0
        self._finishing = False

    def run(self) -> None:
        self._report()
        while not self._finishing:
            served = self._scheduler.step()
            self._pulse(served or ())
            if served is None:
                self._report_news()
                self._wait()
            self._runtime.pool.listen()
            while wire.has_input(self._socket):
                message, *frames = self._socket.recv_multipart(copy=False)
                self._handle(wire.decode(message.bytes, jobs.ToWorker), frames)
            self._serve_sandboxes()
            self._report_news()
        for sequence in list(self._ledger.active):
            self._admission.remove(sequence)
        while self._prefixes.save_some():
            pass

    def _wait(self) -> None:
        """Nothing can run, so hold no pins, and sleep until something changes."""
        self._runtime.pool.let_go()
        busy = self._sequences or self._intake.arrivals
        if busy or not self._prefixes.save_some():
            expires = self._ledger.active or self._grammars.branch
            seconds = PROMPT_SECONDS if busy else IDLE_SECONDS if expires else None
            sources = [self._socket, self._runtime.pool.socket, *self._sandboxes()]
            zmq.select(sources, [], [], seconds)

    def _sandboxes(self) -> list[Sandbox]:
        """Those that owe an answer."""
        blocked = [each.sandbox for each in self._ledger.active if each.blocked]
        return [*self._intake.sandboxes, *filter(None, blocked)]

    def _serve_sandboxes(self) -> None:
        """Wait a moment for those that were just asked, but not for a stream of new ones."""
        deadline = time.monotonic() + 3 * PROMPT_SECONDS
        while True:
            self._intake.resume()
            self._scheduler.resume()
            if self._intake.arrivals:
                self._intake.start()
            sandboxes = self._sandboxes()
            latest = max((each.asked for each in sandboxes), default=0)
            if (seconds := min(latest + PROMPT_SECONDS, deadline) - time.monotonic()) <= 0:
                return
            zmq.select(sandboxes, [], [], seconds)

    def _handle(self, message: jobs.ToWorker, frames: list[zmq.Frame]) -> None:
        match message:
            case jobs.Start(id):
                self._intake.add(id, frames.pop().buffer)
            case jobs.Cancel(id) if id in self._sequences:
                self._admission.cancel(self._sequences.pop(id))
                del self._last_sent[id]
            case jobs.Cancel(id):
                self._intake.cancel(id)
            case jobs.Purge(id, chat):
                self._purge(chat)
                self._emit(id, events.Forgotten())
            case jobs.ShareCores(place, among) if self._runtime.plan.backend == "cpu":
                # Imported here, so that a worker on MLX does not spend memory on LLVM.
                from pyrite.worker.backends.cpu.jit.threads import share_cores

                self._threads = share_cores(place, among)
            case jobs.Finish():
                self._finishing = True

    def _accept(self, arrival: Arrival, outcome: Prepared | Counted | Exception) -> None:
        id = arrival.id
        if isinstance(outcome, Counted):
            return self._endings.append((id, outcome.tokens))
        if isinstance(outcome, Exception):
            return self._emit(id, failure(outcome))
        request, encoded = outcome.unpack(self._text)
        request.save &= not arrival.forgotten & {"", request.chat}
        grammar = outcome.grammar
        constraint = RemoteConstraint(self._grammars, grammar, self._text.size) if grammar else None
        self._sequences[id] = sequence = Sequence(
            request, encoded, self._text, constraint, self._runtime.plan, partial(self._emit, id)
        )
        sequence.options_bytes, sequence.arrived = outcome.nbytes, arrival.time
        self._ledger.queued.append(sequence)

    def _purge(self, chat: str) -> None:
        """Keep a chat, or every chat, from reaching the disk, even if it is running now."""
        for arrival in self._intake.arrivals.values():
            arrival.forgotten.add(chat)
        for sequence in (*self._ledger.queued, *self._ledger.active):
            sequence.request.save &= chat not in ("", sequence.request.chat)
        self._prefixes.forget(chat)

    def _emit(self, id: int, event: events.Event) -> None:
        self._outbox.append((id, event))
        if isinstance(event, events.Done | events.Failure | events.Forgotten):
            self._sequences.pop(id, None)
            self._last_sent.pop(id, None)
        else:
            progress = event if isinstance(event, events.Progress) else None
            self._last_sent[id] = time.monotonic(), progress

    def _pulse(self, served: Collection[Sequence]) -> None:
        """Tell those who have heard nothing for a while how they stand."""
        due = time.monotonic() - PULSE_SECONDS
        for id, (sent, progress) in list(self._last_sent.items()):
            if sent < due:
                sequence = self._sequences[id]
                total = sequence.prompt_tokens
                done = total if len(sequence.tokens) > total else sequence.done
                done = progress.done if progress else done
                self._emit(id, events.Progress(done, total, waiting=sequence not in served))

    def _report_news(self) -> None:
        # The daemon takes a worker that has requests and is silent to be hung.
        quiet = self._intake.arrivals and time.monotonic() - self._reported > PULSE_SECONDS
        if self._outbox or self._endings or quiet:
            self._report()

    def _report(self) -> None:
        scheduler = self._scheduler
        seconds = self._runtime.seconds | {"sample": scheduler.sample_seconds}
        counters = scheduler.prefill_tokens, scheduler.decode_tokens, seconds, self._threads
        self._socket.send(wire.encode(jobs.Report(self._outbox, *counters, self._endings)))
        self._outbox, self._endings, self._reported = [], [], time.monotonic()
