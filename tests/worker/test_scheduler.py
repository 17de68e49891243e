"""The scheduler's bookkeeping, with a runtime that computes nothing."""

import random
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from pyrite.shared.events import Done, Failure, Progress
from pyrite.shared.plan import LEAST_CHUNK, Footprint
from pyrite.shared.requests import Generate, Raw
from pyrite.shared.sizes import MiB
from pyrite.worker.engine import admission, intake, loop, scheduler, sequence
from pyrite.worker.engine.scheduler import Scheduler
from pyrite.worker.engine.sequence import Sequence
from pyrite.worker.kv.cache import SequenceCache
from pyrite.worker.kv.prefix_cache import PrefixCache
from pyrite.worker.sandbox import remote_constraint
from pyrite.worker.sandbox.preparer import Counted, Mask, NeedsGrammars
from pyrite.worker.sandbox.process import Overrun, suspend
from pyrite.worker.text.text import Encoded

CONTEXT, CHUNK, LAYERS, RESERVE = 3000, 256, 3, 7_000_000
FOOTPRINT = Footprint(10_000, 500_000, 40_000, scratch_per_context=2000, scratch_fixed=300_000)
LOGITS = 60_000
# As the planner leaves it.
LEAST = FOOTPRINT.kv(CONTEXT) + FOOTPRINT.scratch(LEAST_CHUNK, CONTEXT) + RESERVE


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each layer takes a second."""
    now = SimpleNamespace(monotonic=lambda: Worker.now, perf_counter=lambda: Worker.now)
    for module in admission, loop, intake, scheduler, sequence:
        monkeypatch.setattr(module, "time", now)
    for module in remote_constraint, intake:
        monkeypatch.setattr(module, "ask", Sandbox.ask)


class Completion:
    token, count, stop, finish_reason = 0, 0, None, None

    def __init__(self, request, encoded, max_tokens, remote_constraint):
        self.max_tokens, self.guide = max_tokens, remote_constraint

    def step(self, logits):
        if self.guide:
            self.guide.advance([0])
        self.count += 1
        self.finish_reason = "length" if self.count == self.max_tokens else None

    def echo(self, start, logits):
        pass


TEXT = SimpleNamespace(reply=Completion)


class NoFiles:
    def __getattr__(self, name):
        return lambda *arguments, **options: iter(())


class Sandbox:
    """Answers at its next turn, or never if the request is "loop"."""

    def __init__(self, nbytes, seconds, needs, grammars):
        self.nbytes, self.seconds, self.needs, self.grammars = nbytes, seconds, needs, grammars
        self.ready, self.closed = True, False

    def ask(self, frame):
        self.ready = frame != b"loop" or self.seconds < 1
        suspend()
        if self.closed or self.nbytes < self.needs or frame == b"loop":
            raise Overrun(frame == b"loop")
        if frame == b"json" and not self.grammars:
            return NeedsGrammars()
        return Counted(b"") if isinstance(frame, memoryview) else Mask(b"1")

    def close(self):
        self.closed = True


class Server:
    branch = None

    def __init__(self, needs=0, grammars=False):
        self.needs, self.grammars, self.forked = needs, grammars, []

    def fork(self, nbytes, seconds):
        self.forked.append(Sandbox(nbytes, seconds, self.needs, self.grammars))
        return self.forked[-1]


class Run:
    def __init__(self, step):
        self.step, self.lanes, self.layers = step, list(step.feeds), 0

    def drop(self, lane):
        self.lanes.remove(lane)


class Worker:
    """Stands for the runtime and the pool, and checks each layer against the lease."""

    moe_layers = range(LAYERS - 1)
    now, pressure = 1.0, 0

    def __init__(self, limit, recurrent=False, reserve=RESERVE, grammar_bytes=0):
        self.plan = SimpleNamespace(
            lease_limit=limit,
            reserve=reserve,
            grammar_bytes=grammar_bytes,
            logits_bytes=LOGITS,
            pool=4 * limit,
            context=CONTEXT,
            chunk=CHUNK,
            long_chunk=4 * CHUNK,
            footprint=FOOTPRINT,
        )
        self.recurrent, self.pool, self.leased = recurrent, self, 0
        self.prefixes = PrefixCache(self.plan, NoFiles())
        self.scheduler = Scheduler(self, self.prefixes, Server(grammars=True))
        self.ledger, self.read = self.scheduler.ledger, []
        self.intake = intake.Intake(
            Server(), self.ledger, self.scheduler.admission, self.plan, self.deliver
        )
        self.runs, self.events, self.begun, self.chunks = [], [], Counter(), []
        self.layers_run = 0

    def submit(self, tokens, max_tokens, scored=False, reuse=True, emit=None, grammar=0):
        Worker.now += 0.001
        request = Generate(Raw(tokens), max_tokens, logprobs=0, echo=scored, reuse=reuse)
        encoded = Encoded(tokens, marks=[100])
        guided = remote_constraint.RemoteConstraint(Server(grammar), b"", 1) if grammar else None
        new = Sequence(request, encoded, TEXT, guided, self.plan, emit or self.events.append)
        self.scheduler.ledger.queued.append(new)
        return new

    def send(self, id, frame):
        Worker.now += 0.001
        self.intake.add(id, memoryview(frame))
        self.intake.arrivals[id].time = Worker.now

    def deliver(self, arrival, outcome):
        assert isinstance(outcome, Counted)
        self.read.append(arrival.id)

    def step(self, times=1):
        for _ in range(times):
            served = self.scheduler.step()
            self.intake.resume()
            waited = any(each.blocked for each in self.ledger.active)
            self.scheduler.resume()
            self.intake.start()
            if served is None and not (waited or self.intake.sandboxes):
                break
        assert not [event for event in self.events if isinstance(event, Failure)]
        self.events[:] = [event for event in self.events if isinstance(event, Done)]

    def finish(self, wanted, most=10_000):
        """The layers that pass until a sequence is finished."""
        start = self.layers_run
        for _ in range(most):
            if wanted.finished:
                return self.layers_run - start
            self.step()
        raise TimeoutError

    def lease(self, nbytes):
        self.leased = nbytes

    def new_cache(self):
        return SequenceCache([object()] * self.recurrent)

    def begin(self, step):
        for feed in step.feeds:
            (owner,) = [each for each in self.scheduler.ledger.active if each.cache is feed.cache]
            self.begun[owner, owner.done] += 1
            self.chunks.append(len(feed.tokens))
        self.runs = [run for run in self.runs if run.lanes and run.layers < LAYERS]
        self.runs.append(Run(step))
        return self.runs[-1]

    def advance(self, run):
        held = self.prefixes.nbytes
        held += sum(FOOTPRINT.kv(each.cache.longest) for each in self.scheduler.ledger.active)
        held += sum(each.sandbox.nbytes for each in self.ledger.active if each.sandbox)
        held += sum(each.nbytes for each in self.intake.sandboxes)
        for each in self.runs:
            if feeds := [f for f in each.lanes if len(f.tokens) > 1 and each.layers < LAYERS]:
                tokens = sum(len(f.tokens) for f in feeds)
                held += sum(2 * LOGITS * f.logits for f in feeds if f.logits > 1)
                held += FOOTPRINT.scratch(
                    tokens, max(len(f.cache.tokens + f.tokens) for f in feeds)
                )
                held -= FOOTPRINT.scratch_fixed * (each is not run)  # it lasts for one layer
        assert held <= self.leased <= self.plan.lease_limit
        run.layers += 1
        self.layers_run += 1
        Worker.now += 1
        return [np.zeros((f.logits, 1)) for f in run.lanes] if run.layers == LAYERS else None


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_within_the_lease_and_little_is_done_twice(seed):
    rng = random.Random(seed)
    worker = Worker(int(LEAST * rng.choice([1, 1.2, 2, 5])), recurrent=seed % 4 == 0)
    staying = 0
    for _ in range(12):
        length = rng.randint(1, rng.choice([40, 300, CONTEXT - 300]))
        tokens = [rng.randrange(3)] * (length - 1) + [rng.randrange(9)]
        options = {"scored": rng.random() < 0.25, "reuse": rng.random() < 0.7}
        latest = worker.submit(tokens, rng.choice([0, 3, 100]), **options)
        worker.pressure = rng.choice([0, 0, 0, LEAST])
        worker.step(rng.choice([0, 2, 30]))
        if not latest.finished and rng.random() < 0.15:
            worker.scheduler.admission.cancel(latest)
        else:
            staying += 1
    worker.step(10_000)
    assert len(worker.events) == staying
    assert max(worker.begun.values()) <= 3


@pytest.mark.parametrize("seed", range(60))
def test_requests_that_use_sandboxes_all_end_and_give_them_back(seed):
    rng = random.Random(seed)
    limit = int((LEAST + 45 * MiB) * rng.choice([1, 1.2, 2]))
    worker = Worker(limit, seed % 4 == 0, reserve=32 * MiB, grammar_bytes=14 * MiB)
    submitted, cancelled = [], []
    for id in range(14):
        tokens = [rng.randrange(2)] * rng.choice([5, 255, 256, 1000, CONTEXT - 300])
        options = {"scored": rng.random() < 0.2, "grammar": rng.choice([0, 1, 20 * MiB])}
        submitted.append(worker.submit(tokens, rng.choice([0, 3, 40, 280]), **options))
        worker.send(id, rng.choice([b"plain", b"json", bytes(40_000)]))
        worker.pressure = rng.choice([0, 0, 0, limit])
        worker.step(rng.choice([0, 1, 2, 30]))
        if not (gone := rng.choice(submitted)).finished and gone not in cancelled and id % 3 == 0:
            worker.scheduler.admission.cancel(gone)
            cancelled.append(gone)
    worker.step(20_000)
    assert len(worker.events) + len(cancelled) == len(worker.read) == 14
    assert not any(each.sandbox or each.blocked for each in submitted)
    assert worker.ledger.intake_bytes == worker.ledger.intake_grammars == 0


def test_a_small_request_is_read_beside_one_that_loops():
    worker = Worker(100 * MiB)
    worker.send(1, b"loop")
    worker.step(3)
    worker.send(2, b"plain")
    worker.step(3)
    assert worker.intake.arrivals[1].lane == "slow" and worker.read == [2]


@pytest.mark.parametrize("frame", [b"json", bytes(40_000)], ids=["constrained", "large"])
def test_a_parked_chunk_keeps_no_request_from_being_read(frame):
    worker = Worker(LEAST + 12 * MiB, reserve=17 * MiB, grammar_bytes=30 * MiB)
    gone = worker.submit([1] * 2900, 1)
    worker.step(2 * LAYERS + 1)
    worker.scheduler.admission.cancel(gone)
    worker.send(1, frame)
    worker.step(5)
    assert worker.read == [1]
    assert worker.scheduler.admission.parked == ([] if frame == b"json" else [gone])


def test_endless_younger_requests_do_not_keep_one_from_being_read():
    worker = Worker(100 * MiB, grammar_bytes=70 * MiB)
    for number in range(200):
        if len(worker.ledger.queued) < 3:
            worker.submit([3 + number] * 900, 10 + number % 7)
        worker.step(5)
        if number == 5:
            worker.send(1, b"json")
    assert worker.read == [1]


def test_many_long_answers_leave_room_to_read_a_small_request():
    worker = Worker(100 * MiB, reserve=32 * MiB)
    for token in range(admission.MAX_ACTIVE):
        worker.submit([token] * 700, 1000)
    for id in range(30):  # as their caches grow
        worker.step(100)
        worker.send(id, b"plain")
        worker.step(2)
        assert worker.read[-1:] == [id]


@pytest.mark.parametrize("begun", [False, True])
def test_a_request_is_not_refused_for_what_those_behind_it_hold(begun):
    worker, told = Worker(LEAST), []
    innocent = worker.submit([1] * 2900, 50)
    worker.step(begun)
    worker.submit([2] * 2900, 1, emit=told.append).options_bytes = 2 * RESERVE
    worker.finish(innocent)
    assert told[-1].code == "busy"


def test_a_scored_prompt_waits_for_memory_instead_of_starting_over():
    worker = Worker(LEAST)
    first = worker.submit([1] * 2800, 150)
    while not first.decoding:
        worker.step()
    for token in (2, 3):
        worker.submit([token] * 5, 150)
    worker.step(4 * LAYERS)
    scored = worker.submit([4] * 50, 0, scored=True)
    worker.step(10_000)
    assert len(worker.events) == 4 and worker.begun[scored, 0] == 1


@pytest.mark.parametrize("room", [1, 1.15, 1.5, 3])
def test_a_short_request_passes_a_chunk_of_any_length(room):
    worker = Worker(int(LEAST * room))
    long = worker.submit([1] * 2900, 1)
    worker.step()
    short = worker.submit([2] * 20, 1)
    worker.step(LAYERS)
    assert short.finished and long.done == 0


def test_small_requests_keep_passing_one_that_waits_for_memory_and_it_still_runs():
    worker = Worker(LEAST)
    first, waiting = worker.submit([1] * 2000, 500), worker.submit([2] * 2600, 5)
    while not first.decoding:
        worker.step()
    waits = []
    while not waiting.finished:
        waits.append(worker.finish(worker.submit([3] * 20, 2, reuse=False)))
        assert len(waits) < 1000
    assert first.finished and max(waits) <= 6 * LAYERS


def test_endless_younger_requests_do_not_keep_a_large_one_out():
    worker = Worker(LEAST)
    worker.submit([1] * 900, 40)
    large = worker.submit([2] * 2900, 1)
    for number in range(200):
        if len(worker.scheduler.ledger.queued) < 3:
            worker.submit([3 + number] * 900, 40)
        worker.step(5)
    assert large.finished


def test_endless_short_prompts_do_not_starve_a_long_prefill():
    worker = Worker(5 * LEAST)
    long = worker.submit([1] * 2900, 1)
    for _ in range(300):
        if len(worker.scheduler.ledger.active) < 6:
            worker.submit([2] * 20, 1, reuse=False)
        worker.step()
    assert long.finished


def test_a_brief_request_has_a_seat_beside_a_full_batch():
    worker = Worker(20 * LEAST)
    for _ in range(admission.MAX_ACTIVE + 3):
        worker.submit([1] * 5, 2000)
    worker.step(2 * LAYERS)
    assert len(worker.scheduler.ledger.active) == admission.MAX_ACTIVE
    assert worker.finish(worker.submit([2] * 20, 2)) <= 6 * LAYERS


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("resend_first", [False, True])
def test_a_client_that_gives_up_after_each_layer_loses_no_work(recurrent, resend_first):
    patient = Worker(LEAST, recurrent)
    layers = patient.finish(patient.submit([1] * 2900, 1))
    worker = Worker(LEAST, recurrent)
    latest = worker.submit([1] * 2900, 1)
    for _ in range(layers):
        worker.step()
        if not latest.finished:
            if not resend_first:
                worker.scheduler.admission.cancel(latest)
                assert worker.scheduler.step() is None
            earlier, latest = latest, worker.submit([1] * 2900, 1)
            if resend_first:
                worker.scheduler.admission.cancel(earlier)
    assert latest.finished and worker.layers_run == layers


def test_a_parked_chunk_gives_way_and_does_not_stay():
    worker = Worker(LEAST)
    for token in 1, 2:
        gone = worker.submit([token] * 2900, 1, reuse=True)
        worker.step()
        worker.scheduler.admission.cancel(gone)
        assert worker.scheduler.admission.parked == [gone]
    Worker.now += admission.PARKED_SECONDS + 1
    worker.step()
    assert worker.leased == 0


def test_chunks_shrink_when_the_system_is_short_of_memory():
    worker = Worker(5 * LEAST)
    long = worker.submit([1] * 2900, 1)
    worker.step()
    assert worker.chunks[0] > 2 * CHUNK
    worker.pressure = worker.plan.lease_limit
    worker.step()
    assert worker.leased < LEAST
    worker.finish(long)
    assert max(worker.chunks[1:]) <= LEAST_CHUNK


def test_only_a_request_that_others_hold_up_is_told_that_it_waits():
    worker = Worker(LEAST)
    running = loop.Engine(None, worker, TEXT, None, worker.prefixes)
    worker.scheduler = running._scheduler
    for id in (1, 2):  # there is memory for one
        running._sequences[id] = worker.submit([id] * 2000, 5, emit=partial(running._emit, id))
    while 1 in running._sequences:
        running._pulse(worker.scheduler.step())
    told = {id for id, event in running._outbox if isinstance(event, Progress) and event.waiting}
    assert told == {2}


def test_one_benchmark_does_not_turn_overlap_off_for_its_batch():
    worker = Worker(5 * LEAST)
    worker.submit([1] * 5, 50).request.overlap = False
    worker.step(2 * LAYERS)
    assert not worker.runs[-1].step.overlap
    worker.submit([2] * 5, 50)
    worker.step(6 * LAYERS)
    assert len(worker.runs[-1].step.feeds) == 2 and worker.runs[-1].step.overlap
