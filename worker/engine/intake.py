"""Requests that have arrived, until a sandbox has turned each into tokens.

Each gets a quick try within limits that suit an ordinary request of its size. One that overruns
those waits for the slow lane, which takes one at a time. So costly requests delay only each other.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from greenlet import greenlet

from pyrite.shared.errors import Code, PyriteError
from pyrite.shared.plan import Plan
from pyrite.shared.protocol.upload import SMALL_BYTES
from pyrite.shared.sizes import MiB, format_size
from pyrite.worker.engine.admission import Admission
from pyrite.worker.engine.ledger import Ledger
from pyrite.worker.sandbox.preparer import Counted, NeedsGrammars, Prepared, ask
from pyrite.worker.sandbox.process import ForkServer, Overrun, Sandbox

QUICK_BYTES, QUICK_SECONDS = 16 * MiB, 0.25
# Tokenizing is most of the cost of a long prompt.
BYTES_PER_BYTE, BYTES_PER_TOKEN, SECONDS_PER_BYTE = 200, 800, 2e-6
SPARED_BYTES = QUICK_BYTES + BYTES_PER_BYTE * SMALL_BYTES  # which reads any small request
SLOW_BYTES, SLOW_SECONDS = 256 * MiB, 10
LANES = {"small": 3, "large": 2, "slow": 1}
# While the prepared requests that wait to run hold this much, large ones stay encoded.
QUEUE_BYTES = 8 * MiB


@dataclass(eq=False)
class Arrival:
    id: int
    frame: memoryview
    lane: str
    time: float = field(default_factory=time.monotonic)
    forgotten: set[str] = field(default_factory=set)  # the chats that were deleted meanwhile
    constrained: bool = False  # which its first sandbox finds out
    nbytes: int = 0  # that its sandbox may take
    sandbox: Sandbox | None = None
    task: greenlet | None = None


class Intake:
    def __init__(
        self,
        server: ForkServer,
        ledger: Ledger,
        admission: Admission,
        plan: Plan,
        deliver: Callable[[Arrival, Prepared | Counted | Exception], None],
    ) -> None:
        self._server, self._ledger, self._plan, self._deliver = server, ledger, plan, deliver
        self._admission = admission
        self.arrivals: dict[int, Arrival] = {}

    @property
    def sandboxes(self) -> list[Sandbox]:
        return [each.sandbox for each in self.arrivals.values() if each.sandbox]

    def add(self, id: int, frame: memoryview) -> None:
        self.arrivals[id] = Arrival(id, frame, "small" if len(frame) <= SMALL_BYTES else "large")

    def cancel(self, id: int) -> None:
        if arrival := self.arrivals.pop(id, None):
            self._close(arrival)

    def start(self) -> None:
        """Give a sandbox to those that have a place in their lane, and memory."""
        ledger = self._ledger
        for lane, places in LANES.items():
            arrivals = [each for each in self.arrivals.values() if each.lane == lane]
            waiting = [each for each in arrivals if not each.sandbox]
            if lane == "small":
                waiting.sort(key=lambda each: len(each.frame))
            for arrival in waiting[: places - len(arrivals) + len(waiting)]:
                if ledger.queued_bytes > QUEUE_BYTES * (2 if lane == "small" else 1):
                    break
                # The slow lane's verdict is final, so it takes what parked chunks hold.
                least = SLOW_BYTES if lane == "slow" else QUICK_BYTES
                while self._room(arrival) < least and self._admission.drop_parked():
                    pass
                nbytes, seconds = self._limits(arrival)
                if nbytes > self._room(arrival):
                    grammars = self._plan.grammar_bytes * arrival.constrained
                    self._admission.reclaim(nbytes + grammars, arrival.time)
                if nbytes > self._room(arrival):
                    break
                arrival.nbytes = nbytes
                ledger.intake_bytes += nbytes
                ledger.intake_grammars += arrival.constrained
                ledger.lease()
                server = ledger.grammars if arrival.constrained else self._server
                arrival.sandbox = server.fork(nbytes, seconds)
                arrival.task = greenlet(self._prepare)
                arrival.task.switch(arrival)

    def resume(self) -> None:
        for arrival in list(self.arrivals.values()):
            if arrival.task and arrival.sandbox and arrival.sandbox.ready:
                arrival.task.switch()

    def _room(self, arrival: Arrival) -> int:
        return self._ledger.room - self._ledger.grammars_cost * arrival.constrained

    def _limits(self, arrival: Arrival) -> tuple[int, float]:
        size = len(arrival.frame)
        nbytes = QUICK_BYTES + min(BYTES_PER_BYTE * size, BYTES_PER_TOKEN * self._plan.context)
        nbytes = min(
            nbytes, self._plan.lease_limit - self._plan.grammar_bytes * arrival.constrained
        )
        room = self._room(arrival)
        if arrival.lane == "slow":
            return max(min(SLOW_BYTES, room - SPARED_BYTES), nbytes), SLOW_SECONDS
        # The estimate is generous, so trying with less is better than waiting for all of it.
        return min(nbytes, max(room, QUICK_BYTES)), QUICK_SECONDS + SECONDS_PER_BYTE * size

    def _prepare(self, arrival: Arrival) -> None:
        assert arrival.sandbox
        try:
            outcome = ask(arrival.sandbox, arrival.frame)
        except PyriteError as error:
            outcome = error
        except Overrun as overrun:
            outcome = self._refusal(arrival, overrun.slow) if arrival.lane == "slow" else None
        arrival.task = None
        self._close(arrival)
        if outcome is None:
            arrival.lane = "slow"
        elif isinstance(outcome, NeedsGrammars):
            arrival.constrained = True
        else:
            del self.arrivals[arrival.id]
            try:
                self._deliver(arrival, outcome)
            except Exception as error:
                self._deliver(arrival, error)

    def _close(self, arrival: Arrival) -> None:
        if arrival.task:
            arrival.task.throw()
        if arrival.sandbox:
            arrival.sandbox.close()
            self._ledger.intake_bytes -= arrival.nbytes
            self._ledger.intake_grammars -= arrival.constrained
        arrival.task = arrival.sandbox = None

    def _refusal(self, arrival: Arrival, slow: bool) -> PyriteError:
        if slow:
            return PyriteError(
                f"The request takes over {SLOW_SECONDS} s to read, in the model's chat template or "
                "in a schema. Send fewer messages or a simpler schema."
            )
        cost = f"takes over {format_size(arrival.nbytes)} of memory to read"
        code: Code = "invalid"
        if len(arrival.frame) > 8 * self._plan.context:
            message, code = f"The prompt is too long: it {cost}. Shorten it.", "context_length"
        elif arrival.nbytes < SLOW_BYTES and self._ledger.active:
            message, code = f"The request {cost}, and others hold the rest. Try again.", "busy"
        else:
            message = f"The request {cost}. Simplify it, or raise --memory."
        return PyriteError(message, code)
