"""Which sequences run next, and whether there is memory for them.

All decoding sequences share one pass. Prefill runs in passes of its own, a layer at a time, and
the two kinds get equal time. Of two prefills the one with less left goes first, so a short
completion waits for one layer of a long prompt, and not for all of it.
"""

import logging
import time
import traceback
from collections.abc import Collection
from dataclasses import dataclass

from pyrite.shared import events
from pyrite.shared.errors import PyriteError
from pyrite.worker.kv import common_length
from pyrite.worker.lockstep import Pass
from pyrite.worker.prefixes import Prefixes
from pyrite.worker.runtime import Feed, Runtime
from pyrite.worker.sequence import Sequence

log = logging.getLogger(__name__)

MAX_ACTIVE = 16
MAX_PREFILLS = 3
# A prompt shares its pass with no more than this many times its own tokens.
MAX_SLOWDOWN, SHORT_PROMPT = 8, 32
SCORED_CHUNK = 64  # where every token needs logits, which are large
PATIENCE_SECONDS = 30  # after which smaller requests stop passing one that waits for memory


@dataclass(eq=False)
class Batch:
    feeds: dict[Sequence, Feed]  # in the order of the pass's lanes
    run: Pass
    bulk: bool
    layers: int = 0

    @property
    def left(self) -> int:
        """The tokens until the first of its sequences has an answer."""
        in_pass = sum(len(feed.tokens) for feed in self.feeds.values())
        return max(in_pass, min(sequence.pending for sequence in self.feeds))


class Scheduler:
    def __init__(self, runtime: Runtime, prefixes: Prefixes) -> None:
        self._runtime, self._plan, self._prefixes = runtime, runtime.plan, prefixes
        self.queued: list[Sequence] = []
        self.active: list[Sequence] = []
        self._batches: list[Batch] = []
        self._prefill_lead = 0.0  # the time that prefill has had beyond decode's
        self.prefill_tokens = self.decode_tokens = 0
        self.sample_seconds = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.queued or self.active)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, wherever it is, and keep what was computed for it."""
        if sequence in self.queued:
            return self.queued.remove(sequence)
        self.active.remove(sequence)
        for batch in [batch for batch in self._batches if sequence in batch.feeds]:
            batch.run.drop(batch.run.lanes[list(batch.feeds).index(sequence)])
            del batch.feeds[sequence]
            if not batch.feeds:
                self._batches.remove(batch)
        cache, sequence.cache = sequence.cache, None
        if cache and sequence.request.reuse:
            cache.rewind(len(cache.tokens))
            self._prefixes.keep(cache, sequence.request.save, sequence.request.chat)

    def step(self) -> Collection[Sequence]:
        """Run one layer of one pass, and return the sequences in it."""
        batch = next((batch for batch in self._batches if not batch.bulk), None) or self._choose()
        start = time.perf_counter()
        self._runtime.borrower.overlap = all(each.request.overlap for each in batch.feeds)
        try:
            self._advance(batch)
        except Exception as error:
            self._fail(list(batch.feeds), error)
        elapsed = time.perf_counter() - start
        self._prefill_lead += elapsed if batch.bulk else -elapsed
        return batch.feeds

    def rest(self) -> None:
        """Give back the memory and the pins that idleness does not need."""
        self._lease()
        self._runtime.borrower.let_go()

    def _choose(self) -> Batch:
        self._admit()
        self._make_room()
        self._begin_prefill()
        decoding = [sequence for sequence in self.active if sequence.decoding]
        if not (decoding and self._batches):
            self._prefill_lead = 0
        if decoding and self._prefill_lead >= 0:
            batch = self._begin({each: each.next_feed(1) for each in decoding}, bulk=False)
        else:
            batch = min(self._batches, key=lambda batch: batch.left)
        self._lease()
        return batch

    def _advance(self, batch: Batch) -> None:
        results = self._runtime.advance(batch.run, batch.bulk)
        batch.layers += 1
        if results is None:
            share = batch.layers / (len(self._runtime.moe_layers) + 1)
            for each, feed in batch.feeds.items() if batch.bulk else ():
                done = min(each.done + int(share * len(feed.tokens)), each.prompt_tokens)
                each.emit(events.Progress(done, each.prompt_tokens))
            return
        self._batches.remove(batch)
        start, tokens = time.perf_counter(), sum(len(feed.tokens) for feed in batch.feeds.values())
        self.prefill_tokens += tokens * batch.bulk
        self.decode_tokens += tokens * (not batch.bulk)
        for (sequence, feed), logits in zip(batch.feeds.items(), results, strict=True):
            try:
                sequence.take(feed, logits)
            except Exception as error:
                self._fail([sequence], error)
            if sequence.finished:
                self.remove(sequence)
        self.sample_seconds += time.perf_counter() - start

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        for sequence in sequences:
            sequence.emit(failure(error))
            self.remove(sequence)

    def _admit(self) -> None:
        for sequence in list(self.queued):
            if len(self.active) >= MAX_ACTIVE:
                break
            if self.active and self._needed([*self.active, sequence]) > self._plan.lease_limit:
                if time.monotonic() - sequence.arrived > PATIENCE_SECONDS:
                    break
                continue
            self.queued.remove(sequence)
            sequence.cache = self._prefixes.take(sequence.reusable) or self._runtime.new_cache()
            self.active.append(sequence)
            self._lease()
            self._catch_up(sequence)

    def _catch_up(self, sequence: Sequence) -> None:
        """Take what others have computed of this prompt, also since it arrived."""
        assert sequence.cache
        live = [each.cache for each in self.active if each.cache and each is not sequence]
        self._prefixes.fill(sequence.cache, sequence.reusable, live)

    def _make_room(self) -> None:
        """Where growing caches no longer fit, the youngest sequence waits to be prefilled again."""
        while len(self.active) > 1 and self._needed(self.active) > self._plan.lease_limit:
            self.remove(youngest := self.active[-1])
            self.queued.insert(0, youngest)

    def _begin_prefill(self) -> None:
        """Put waiting prompts into one pass, so that they share its reads."""
        running = {sequence for batch in self._batches for sequence in batch.feeds}
        waiting = [each for each in self.active if each not in running and not each.decoding]
        for sequence in waiting if not self._batches else ():
            self._catch_up(sequence)
        shortest = min((batch.left for batch in self._batches), default=self._plan.context * 2)
        feeds: dict[Sequence, Feed] = {}
        room = chunk = self._chunk()
        for sequence in sorted(waiting, key=lambda each: each.pending):
            feed = sequence.next_feed(SCORED_CHUNK if sequence.scores_prompt else chunk)
            # It waits for a long start that another of this pass computes, and then copies it.
            shared = max(
                (common_length(each.tokens, sequence.reusable) for each in feeds), default=0
            )
            repeats = shared - sequence.done > self._plan.chunk // 2
            # A scored feed's logits take as much as a whole chunk, so it has a pass to itself.
            has_room = len(feed.tokens) <= room and (feed.logits == 1 or not feeds)
            if has_room and 2 * sequence.pending <= shortest and not repeats:
                feeds[sequence] = feed
                room = min(room, MAX_SLOWDOWN * max(len(feed.tokens), SHORT_PROMPT))
                room -= len(feed.tokens) if feed.logits == 1 else room
        fits = self._held() + self._scratch(feeds) <= self._plan.lease_limit
        if feeds and (not self._batches or (fits and len(self._batches) < MAX_PREFILLS)):
            self._begin(feeds, bulk=True)

    def _chunk(self) -> int:
        """A long chunk takes only memory that no cache needs, and leaves half of it to the pool."""
        plan = self._plan
        caches = self._needed(self.active) + self._prefixes.nbytes
        spare = max(plan.lease_limit - caches, 0) // 2 // plan.footprint.scratch_per_token
        return min(plan.chunk + spare, plan.long_chunk)

    def _begin(self, feeds: dict[Sequence, Feed], bulk: bool) -> Batch:
        self._batches.append(Batch(feeds, self._runtime.begin(list(feeds.values())), bulk))
        return self._batches[-1]

    def _needed(self, sequences: list[Sequence]) -> int:
        """The most that these take: their caches, and a prefill pass or those that now run."""
        prompts = [each for each in sequences if not each.decoding]
        chunk = self._plan.chunk
        tokens = min(sum(chunk if each.scores_prompt else each.pending for each in prompts), chunk)
        context = max((len(each.tokens) for each in prompts), default=0)
        scratch = max(self._plan.footprint.scratch(tokens, context), self._running_scratch())
        return scratch + sum(each.kv_bytes for each in sequences)

    def _scratch(self, feeds: dict[Sequence, Feed]) -> int:
        tokens = sum(
            len(feed.tokens) if feed.logits == 1 else self._plan.chunk for feed in feeds.values()
        )
        context = max((each.done + len(feed.tokens) for each, feed in feeds.items()), default=0)
        return self._plan.footprint.scratch(tokens, context)

    def _running_scratch(self) -> int:
        return sum(self._scratch(batch.feeds) for batch in self._batches if batch.bulk)

    def _held(self) -> int:
        return self._running_scratch() + sum(sequence.kv_bytes for sequence in self.active)

    def _lease(self) -> None:
        held = self._held()
        while held + self._prefixes.nbytes > self._plan.lease_limit and self._prefixes.evict():
            pass
        self._runtime.borrower.lease(held + self._prefixes.nbytes)


def failure(error: Exception) -> events.Failure:
    if isinstance(error, PyriteError):
        return events.Failure(error.code, str(error))
    # The error's own text may quote the prompt, so the log gets only where it happened.
    log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return events.Failure("internal", f"The worker failed with {error!r:.300}. Please report it.")
