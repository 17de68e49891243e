"""The worker's one loop: take requests, run a layer, report."""

import time
from functools import partial

import zmq

from pyrite.shared import events, jobs, wire
from pyrite.shared.requests import Forget, Tokenize
from pyrite.worker.prefixes import Prefixes
from pyrite.worker.runtime import Runtime
from pyrite.worker.scheduler import Scheduler, failure
from pyrite.worker.sequence import Sequence
from pyrite.worker.text import Text

PULSE_SECONDS = 0.5  # a client that has gone is noticed only when something is sent to it


class Engine:
    def __init__(
        self, socket: zmq.Socket[bytes], runtime: Runtime, text: Text, prefixes: Prefixes
    ) -> None:
        self._socket, self._runtime, self._text = socket, runtime, text
        self._prefixes = prefixes
        self._scheduler = Scheduler(runtime, prefixes)
        self._sequences: dict[int, Sequence] = {}
        self._outbox: list[tuple[int, events.Event]] = []
        self._last_sent: dict[int, tuple[float, events.Progress | None]] = {}
        self._finishing = False

    def run(self) -> None:
        self._report()
        while not self._finishing:
            if self._scheduler.busy:
                self._step()
            else:
                self._scheduler.rest()
                if not self._prefixes.save_some():
                    zmq.select([self._socket, self._runtime.borrower.socket], [], [])
            self._runtime.borrower.listen()
            while wire.has_input(self._socket):
                self._handle(wire.decode(self._socket.recv(), jobs.ToWorker))
            if self._outbox:
                self._report()
        for sequence in list(self._scheduler.active):
            self._scheduler.remove(sequence)
        while self._prefixes.save_some():
            pass

    def _handle(self, message: jobs.ToWorker) -> None:
        match message:
            case jobs.Start(id, request):
                emit = partial(self._emit, id)
                try:
                    if isinstance(request, Forget):
                        self._prefixes.forget(request.chat)
                        emit(events.Forgotten())
                    elif isinstance(request, Tokenize):
                        context = self._runtime.plan.context
                        emit(events.Tokens(self._text.tokenize(request.prompt, context)))
                    else:
                        self._sequences[id] = Sequence(
                            request, self._text, self._runtime.plan, emit
                        )
                        self._scheduler.queued.append(self._sequences[id])
                except Exception as error:
                    emit(failure(error))
            case jobs.Cancel(id) if id in self._sequences:
                self._scheduler.remove(self._sequences.pop(id))
                del self._last_sent[id]
            case jobs.Finish():
                self._finishing = True

    def _emit(self, id: int, event: events.Event) -> None:
        self._outbox.append((id, event))
        if isinstance(event, events.Done | events.Failure | events.Tokens | events.Forgotten):
            self._sequences.pop(id, None)
            self._last_sent.pop(id, None)
        else:
            self._last_sent[id] = (
                time.monotonic(),
                event if isinstance(event, events.Progress) else None,
            )

    def _step(self) -> None:
        """Run a layer, and tell those who have heard nothing for a while how they stand."""
        served = self._scheduler.step()
        due = time.monotonic() - PULSE_SECONDS
        for id, (sent, progress) in list(self._last_sent.items()):
            if sent < due:
                sequence = self._sequences[id]
                total = sequence.prompt_tokens
                done = total if len(sequence.tokens) > total else sequence.done
                done = progress.done if progress else done
                self._emit(id, events.Progress(done, total, waiting=sequence not in served))

    def _report(self) -> None:
        scheduler = self._scheduler
        seconds = self._runtime.seconds | {"sample": scheduler.sample_seconds}
        report = jobs.Report(
            self._outbox, scheduler.prefill_tokens, scheduler.decode_tokens, seconds
        )
        self._socket.send(wire.encode(report))
        self._outbox = []
