"""What a worker's requests take in memory, now and at their peak, and the lease that covers it."""

import math
import time
from dataclasses import dataclass

from pyrite.shared.plan import LEAST_CHUNK, Plan
from pyrite.worker.engine.lockstep import Pass
from pyrite.worker.engine.sequence import KV_AHEAD, Sequence
from pyrite.worker.engine.step import Feed
from pyrite.worker.kv.prefix_cache import PrefixCache
from pyrite.worker.pool_client import PoolClient
from pyrite.worker.sandbox.remote_constraint import GrammarServer

GRAMMAR_SECONDS = 300  # for which the grammar engine stays loaded after its last use

Feeds = dict[Sequence, Feed]


@dataclass(eq=False)
class Batch:
    feeds: Feeds  # in the order of the pass's lanes
    run: Pass
    scratch: int
    layers: int = 0
    layer_seconds: float = 1.0  # of the latest

    @property
    def prefill(self) -> bool:
        return self.run.step.prefill

    @property
    def left(self) -> int:
        """The tokens until the first of its sequences has an answer."""
        in_pass = sum(len(feed.tokens) for feed in self.feeds.values())
        return max(in_pass, min(sequence.pending for sequence in self.feeds))

    @property
    def wanted(self) -> bool:
        return not all(sequence.abandoned for sequence in self.feeds)


class Ledger:
    def __init__(
        self, plan: Plan, pool: PoolClient, prefixes: PrefixCache, grammars: GrammarServer
    ) -> None:
        self.grammars = grammars
        self._plan, self._pool, self._prefixes = plan, pool, prefixes
        self._cost, self.limit, self.reserve = plan.footprint, plan.lease_limit, plan.reserve
        # Large requests leave this much to small ones, unless one alone needs it.
        self.headroom = max(plan.reserve, self.limit // 8)
        # A scored token has logits, which count as this many tokens of a chunk.
        self.scored_weight = 1 + math.ceil(2 * plan.logits_bytes / self._cost.scratch_per_token)
        self.queued: list[Sequence] = []
        self.active: list[Sequence] = []
        self.batches: list[Batch] = []
        self.intake_bytes = 0  # of the sandboxes that read requests
        self.intake_grammars = 0  # how many of those have the grammar engine

    @property
    def queued_bytes(self) -> int:
        return sum(sequence.idle_bytes for sequence in self.queued)

    @property
    def room(self) -> int:
        """What no active sequence holds, or is sure to need."""
        return self.limit - max(self.held(), self.peak(self.active))

    def alone(self, sequence: Sequence) -> int:
        """What it adds to others' needs."""
        return sequence.peak_bytes + self._least_scratch([sequence])

    def could_run(self, sequence: Sequence) -> bool:
        """Whether it would fit if there were no other request."""
        return self.alone(sequence) + self._shared([sequence]) <= self.limit

    def peak(self, sequences: list[Sequence]) -> int:
        """What it takes to run these: each whole prompt's cache, and the least of chunks."""
        others = [each for each in (*self.queued, *self.active) if each not in sequences]
        waiting = self.intake_bytes + sum(each.idle_bytes for each in others)
        waiting += self._shared(sequences)
        return waiting + self._least_scratch(sequences) + sum(e.peak_bytes for e in sequences)

    def held(self, feeds: Feeds | None = None) -> int:
        """What is in use now, or would be with one more prefill pass.

        A cache grows chunk by chunk, so the early chunks of a long prompt can use its memory.
        """
        feeds = feeds or {}
        caches = sum(
            e.nbytes(e.done + (len(feeds[e].tokens) if e in feeds else min(e.pending, 1)))
            for e in self.active
        )
        return self._beside_caches(bool(feeds)) + self.scratch(feeds) + caches

    def held_with(self, sequence: Sequence) -> int:
        """What would be in use if a queued sequence began now, with all of its prompt cached."""
        grammars = self.grammars_cost if sequence.constraint else 0
        return self.held() + grammars + sequence.peak_bytes - sequence.idle_bytes

    @property
    def grammars_cost(self) -> int:
        """What it would add to begin using the grammar engine."""
        return self._plan.grammar_bytes - self._grammar_bytes(self.active)

    def scratch(self, feeds: Feeds) -> int:
        """Without the fixed part, which lasts for one layer and so serves every pass."""
        tokens = sum(len(feed.tokens) * self.weight(each) for each, feed in feeds.items())
        context = max((each.done + len(feed.tokens) for each, feed in feeds.items()), default=0)
        return self._cost.scratch_per_token * tokens + self._cost.scratch_per_context * context

    def weight(self, sequence: Sequence) -> int:
        return self.scored_weight if sequence.scores_prompt else 1

    def chunk(self, done: int) -> int:
        """The tokens that a new pass may have, after `done` others.

        A long chunk takes only memory that no cache needs, and leaves half of it to the pool.
        """
        plan, cost = self._plan, self._cost
        limit = self.limit - self._pool.pressure - plan.reserve
        per_token = cost.scratch_per_token + cost.scratch_per_context + cost.kv_per_token
        free = limit - self.held() - cost.scratch(1, done) - cost.kv_per_token * KV_AHEAD
        spare = limit - self.wanted - self._prefixes.nbytes - cost.scratch(plan.chunk, done)
        longest = plan.chunk + max(spare, 0) // 2 // cost.scratch_per_token
        return max(min(free // per_token, longest, plan.long_chunk), LEAST_CHUNK)

    def overstays(self, batch: Batch) -> bool:
        """Whether a long chunk holds memory that the system has since come to need."""
        pressure = self._pool.pressure
        long = sum(len(feed.tokens) for feed in batch.feeds.values()) > self._plan.chunk
        return bool(pressure) and (long or not batch.wanted) and self.held() > self.limit - pressure

    @property
    def wanted(self) -> int:
        """What is in use, with each cache as it will be once its prompt is in."""
        return self._beside_caches() + sum(sequence.peak_bytes for sequence in self.active)

    def lease(self) -> None:
        """Lease what is wanted, and as much as fits of what is only kept for later."""
        wanted, prefixes = self.wanted, self._prefixes
        limit = self.limit - self._pool.pressure
        if self.grammars.branch and (idle := self.grammars_cost):
            recent = time.monotonic() - self.grammars.used < GRAMMAR_SECONDS
            if recent and wanted + idle + prefixes.nbytes <= limit:
                wanted += idle
            else:
                self.grammars.close()
        while wanted + prefixes.nbytes > limit and prefixes.evict():
            pass
        self._pool.lease(min(wanted + prefixes.nbytes, self.limit))

    def _beside_caches(self, prefill: bool = False) -> int:
        waiting = self.intake_bytes + self.queued_bytes + self._grammar_bytes(self.active)
        fixed = self._cost.scratch_fixed * (prefill or any(each.prefill for each in self.batches))
        return waiting + fixed + sum(batch.scratch for batch in self.batches)

    def _shared(self, sequences: list[Sequence]) -> int:
        """What any number of sequences need only once."""
        prefill = any(each.pending and not each.decoding for each in sequences)
        return self._cost.scratch_fixed * prefill + self._grammar_bytes(sequences)

    def _grammar_bytes(self, sequences: list[Sequence]) -> int:
        in_use = self.intake_grammars or any(sequence.constraint for sequence in sequences)
        return self._plan.grammar_bytes if in_use else 0

    def _least_scratch(self, sequences: list[Sequence]) -> int:
        prompts = [each for each in sequences if each.pending and not each.decoding]
        tokens = min(sum(each.pending * self.weight(each) for each in prompts), LEAST_CHUNK)
        context = max((len(each.tokens) for each in prompts), default=0)
        return self._cost.scratch_per_token * tokens + self._cost.scratch_per_context * context
