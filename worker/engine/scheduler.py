"""Which of the active sequences run next.

All decoding sequences share one pass. Prefill runs in passes of its own, a layer at a time, and
the two kinds get equal time. Of two prefills the one with less left goes first, so a short
completion waits for one layer of a long prompt, and not for all of it. The oldest prompt still
gets a quarter of prefill's time.
"""

import math
import time
from collections.abc import Callable, Collection
from functools import partial

from pyrite.shared import events
from pyrite.worker.engine.admission import Admission
from pyrite.worker.engine.ledger import Batch, Feeds, Ledger
from pyrite.worker.engine.runtime import Runtime
from pyrite.worker.engine.sequence import Sequence
from pyrite.worker.engine.step import Phase, Step
from pyrite.worker.failure import failure
from pyrite.worker.kv.cache import common_length
from pyrite.worker.kv.prefix_cache import PrefixCache
from pyrite.worker.sandbox.remote_constraint import GrammarServer

MAX_PREFILLS = 3
# A prompt shares its pass with no more than this many times its own tokens.
MAX_SLOWDOWN, SHORT_PROMPT = 8, 32
SCORED_CHUNK = 64  # where every token needs logits, which are large
MAX_PASSED = 3  # others' seconds of prefill, for each second of the oldest prompt's


class Scheduler:
    def __init__(self, runtime: Runtime, prefixes: PrefixCache, grammars: GrammarServer) -> None:
        self._runtime, self._plan = runtime, runtime.plan
        self.ledger = Ledger(runtime.plan, runtime.pool, prefixes, grammars)
        self.admission = Admission(runtime, self.ledger, prefixes)
        self._active, self._batches = self.ledger.active, self.ledger.batches
        self._prefill_lead = 0.0  # the time that prefill has had beyond decode's
        self._passed = 0.0  # the time that other prompts have had since the oldest had a layer
        self.prefill_tokens = self.decode_tokens = 0
        self.sample_seconds = 0.0

    def step(self) -> Collection[Sequence] | None:
        """Run one layer of one pass, and return the sequences in it. None if none can run."""
        batch = (
            next((batch for batch in self._batches if not batch.prefill), None) or self._choose()
        )
        if batch is None:
            return None
        start, oldest = time.perf_counter(), self._oldest_prompt()
        try:
            self._advance(batch)
        except Exception as error:
            self._fail(list(batch.feeds), error)
        batch.layer_seconds = elapsed = time.perf_counter() - start
        self._prefill_lead += elapsed if batch.prefill else -elapsed
        if batch.prefill:
            self._passed = 0 if oldest in batch.feeds else self._passed + elapsed
        return batch.feeds

    def resume(self) -> None:
        """Go on with the sequences that waited for their grammars."""
        blocked = [each for each in self._active if each.blocked]
        for sequence in [each for each in blocked if not each.sandbox or each.sandbox.ready]:
            if not sequence.sandbox:  # it is about to start one
                self.admission.make_room()
                self.ledger.lease()
            if sequence in self._active and (sequence.sandbox or self.ledger.room >= 0):
                self._run(sequence, sequence.resume)

    def _choose(self) -> Batch | None:
        self.admission.expire()
        for batch in list(filter(self.ledger.overstays, self._batches)):
            for each in list(batch.feeds):
                (self.admission.remove if each.abandoned else self.admission.interrupt)(each)
        self.admission.update()
        self._begin_prefill()
        decoding = [sequence for sequence in self._active if sequence.decoding]
        prefills = [batch for batch in self._batches if batch.wanted]
        if not (decoding and prefills):
            self._prefill_lead = 0
        self.ledger.lease()
        if self.ledger.held() > self.ledger.limit:
            return None  # until a request that is being read gives its memory back
        if decoding and self._prefill_lead >= 0:
            return self._begin({each: each.next_feed(1) for each in decoding}, "decode")
        starved = self._starved()
        return min(prefills, key=lambda each: (starved not in each.feeds, each.left), default=None)

    def _oldest_prompt(self) -> Sequence | None:
        prompts = [each for each in self._active if each.prefilling]
        return min(prompts, key=lambda each: each.arrived, default=None)

    def _starved(self) -> Sequence | None:
        oldest = self._oldest_prompt()
        seconds = next((each.layer_seconds for each in self._batches if oldest in each.feeds), 1)
        return oldest if self._passed > MAX_PASSED * seconds else None

    def _advance(self, batch: Batch) -> None:
        results = self._runtime.advance(batch.run)
        batch.layers += 1
        if results is None:
            share = batch.layers / (len(self._runtime.moe_layers) + 1)
            for each, feed in batch.feeds.items() if batch.prefill else ():
                done = min(each.done + int(share * len(feed.tokens)), each.prompt_tokens)
                each.emit(events.Progress(done, each.prompt_tokens))
            return
        self._batches.remove(batch)
        tokens = sum(len(feed.tokens) for feed in batch.feeds.values())
        self.prefill_tokens += tokens * batch.prefill
        self.decode_tokens += tokens * (not batch.prefill)
        for (sequence, feed), logits in zip(batch.feeds.items(), results, strict=True):
            self._run(sequence, partial(sequence.take, feed, logits))

    def _run(self, sequence: Sequence, action: Callable[[], None]) -> None:
        start = time.perf_counter()
        try:
            action()
        except Exception as error:
            self._fail([sequence], error)
        else:
            if sequence.finished:
                self.admission.remove(sequence)
        self.sample_seconds += time.perf_counter() - start

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        for sequence in sequences:
            sequence.emit(failure(error))
            self.admission.remove(sequence)

    def _begin_prefill(self) -> None:
        """Put waiting prompts into one pass, so that they share its reads."""
        ledger = self.ledger
        running = {sequence for batch in self._batches for sequence in batch.feeds}
        waiting = [each for each in self._active if each.prefilling and each not in running]
        prefills = [batch for batch in self._batches if batch.wanted]
        if not waiting or len(prefills) >= MAX_PREFILLS:
            return
        for sequence in waiting if not prefills and ledger.wanted <= ledger.limit else ():
            self.admission.catch_up(sequence)
        shortest = min((batch.left for batch in prefills), default=math.inf)
        if (starved := self._starved()) and starved in waiting:
            waiting, shortest = [starved], math.inf
        waiting = [each for each in waiting if 2 * each.pending <= shortest]
        while waiting and not (feeds := self._feeds(waiting)):
            if not self.admission.drop_parked():
                return
        if waiting:
            self._begin(feeds, "prefill")

    def _feeds(self, waiting: list[Sequence]) -> Feeds:
        ledger = self.ledger
        feeds: Feeds = {}
        room = chunk = ledger.chunk(max(each.done for each in waiting))
        scored_chunk = max(min(SCORED_CHUNK, chunk // ledger.scored_weight), 1)
        for sequence in sorted(waiting, key=lambda each: each.pending):
            feed = sequence.next_feed(scored_chunk if sequence.scores_prompt else chunk)
            # It waits for a long start that another of this pass computes, and then copies it.
            shared = max(
                (common_length(each.tokens, sequence.reusable) for each in feeds), default=0
            )
            repeats = shared - sequence.done > self._plan.chunk // 2
            # A scored feed has a pass to itself.
            has_room = len(feed.tokens) <= room and not (sequence.scores_prompt and feeds)
            if has_room and not repeats and ledger.held(feeds | {sequence: feed}) <= ledger.limit:
                feeds[sequence] = feed
                room = min(room, MAX_SLOWDOWN * max(len(feed.tokens), SHORT_PROMPT))
                room -= room if sequence.scores_prompt else len(feed.tokens)
        return feeds

    def _begin(self, feeds: Feeds, phase: Phase) -> Batch:
        scratch = self.ledger.scratch(feeds) if phase == "prefill" else 0
        for feed in feeds.values():  # even if the pass is cancelled
            feed.cache.longest = max(feed.cache.longest, len(feed.cache.tokens) + len(feed.tokens))
        # A benchmark may turn overlap off, but not for others who share its pass.
        step = Step(phase, tuple(feeds.values()), any(each.request.overlap for each in feeds))
        self._batches.append(Batch(feeds, self._runtime.begin(step), scratch))
        return self._batches[-1]
