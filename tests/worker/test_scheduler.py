"""The scheduler's bookkeeping, with a runtime that computes nothing."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from pyrite.shared import jobs
from pyrite.shared.events import Done, Failure, Progress
from pyrite.shared.plan import Footprint
from pyrite.shared.requests import Generate, Raw
from pyrite.worker import engine
from pyrite.worker.kv import SequenceCache
from pyrite.worker.prefixes import Prefixes
from pyrite.worker.scheduler import Scheduler
from pyrite.worker.sequence import Sequence
from pyrite.worker.text.text import Encoded

CONTEXT, CHUNK, LAYERS = 3000, 256, 3
FOOTPRINT = Footprint(10, 500, scratch_per_token=40, scratch_per_context=2, scratch_fixed=300)
LEAST = FOOTPRINT.kv(CONTEXT) + FOOTPRINT.scratch(CHUNK, CONTEXT)  # as the planner leaves it


class Reply:
    token, count, stop, finish_reason = 0, 0, None, None

    def __init__(self, request, encoded, max_tokens):
        self.max_tokens = max_tokens

    def step(self, logits):
        self.count += 1
        self.finish_reason = "length" if self.count == self.max_tokens else None

    def echo(self, start, logits):
        pass


TEXT = SimpleNamespace(encode=lambda raw, limit: Encoded(raw.prompt, marks=[100]), reply=Reply)


class Run:
    def __init__(self, feeds):
        self.lanes, self.layers = list(feeds), 0

    def drop(self, lane):
        self.lanes.remove(lane)


class Worker:
    """Stands for the runtime and the pool, and checks each layer against the lease."""

    moe_layers = range(LAYERS - 1)

    def __init__(self, limit, recurrent=False):
        self.plan = SimpleNamespace(
            lease_limit=limit,
            pool=4 * limit,
            context=CONTEXT,
            chunk=CHUNK,
            long_chunk=4 * CHUNK,
            footprint=FOOTPRINT,
        )
        self.recurrent, self.borrower, self.leased = recurrent, self, 0
        files = SimpleNamespace(save=lambda cache: iter(()), extend=lambda cache, tokens: None)
        self.prefixes = Prefixes(self.plan, files)
        self.scheduler = Scheduler(self, self.prefixes)
        self.runs, self.events, self.begun = [], [], Counter()

    def submit(self, tokens, max_tokens, scored=False, reuse=True):
        request = Generate(Raw(tokens), max_tokens, logprobs=0, echo=scored, reuse=reuse)
        self.scheduler.queued.append(Sequence(request, TEXT, self.plan, self.events.append))
        return self.scheduler.queued[-1]

    def step(self, times=1):
        for _ in range(times):
            if self.scheduler.busy:
                self.scheduler.step()
        assert not [event for event in self.events if isinstance(event, Failure)]
        self.events[:] = [event for event in self.events if isinstance(event, Done)]

    def lease(self, nbytes):
        self.leased = nbytes

    def new_cache(self):
        return SequenceCache([object()] * self.recurrent)

    def begin(self, feeds):
        for feed in feeds:
            (owner,) = [each for each in self.scheduler.active if each.cache is feed.cache]
            self.begun[owner, owner.done] += 1
        self.runs = [run for run in self.runs if run.lanes and run.layers < LAYERS]
        self.runs.append(Run(feeds))
        return self.runs[-1]

    def advance(self, run, bulk):
        held = self.prefixes.nbytes
        held += sum(FOOTPRINT.kv(each.cache.longest) for each in self.scheduler.active)
        for each in self.runs:
            if feeds := [f for f in each.lanes if len(f.tokens) > 1 and each.layers < LAYERS]:
                tokens = sum(CHUNK if f.logits > 1 else len(f.tokens) for f in feeds)
                held += FOOTPRINT.scratch(
                    tokens, max(len(f.cache.tokens + f.tokens) for f in feeds)
                )
        assert held <= self.leased <= self.plan.lease_limit
        run.layers += 1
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
        sequence = worker.submit(tokens, rng.choice([0, 3, 100]), **options)
        worker.step(rng.choice([0, 2, 30]))
        if not sequence.finished and rng.random() < 0.15:
            worker.scheduler.remove(sequence)
        else:
            staying += 1
    worker.step(10_000)
    assert len(worker.events) == staying
    assert max(worker.begun.values()) <= 3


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


@pytest.mark.parametrize("room", [1.15, 1.5, 3])
def test_a_short_request_passes_a_chunk_of_any_length(room):
    worker = Worker(int(LEAST * room))
    long = worker.submit([1] * 2900, 1)
    worker.step()
    short = worker.submit([2] * 20, 1)
    worker.step(LAYERS)
    assert short.finished and long.done == 0


def test_only_a_request_that_others_hold_up_is_told_that_it_waits(monkeypatch):
    monkeypatch.setattr(engine, "PULSE_SECONDS", -1)  # as if each layer were slow
    worker = Worker(LEAST)
    running = engine.Engine(None, worker, TEXT, worker.prefixes)
    worker.scheduler = running._scheduler
    for id in (1, 2):  # there is memory for one
        running._handle(jobs.Start(id, Generate(Raw([id] * 2000), 5)))
    while 1 in running._sequences:
        running._step()
    told = {id for id, event in running._outbox if isinstance(event, Progress) and event.waiting}
    assert told == {2}
