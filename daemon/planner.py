"""Divide one memory budget among runtimes, the trunk, KV caches and the pool."""

import math

from pyrite.daemon.system import total_memory
from pyrite.shared.checkpoint.blocks import (
    ALIGNMENT,
    SECTOR,
    SEGMENT_BYTES,
    expert_blocks,
    rows_per_block,
)
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import COPIED_BLOCKS, LEAST_CHUNK, BackendName, Plan
from pyrite.shared.sizes import MiB, format_size, round_up
from pyrite.shared.spec import names
from pyrite.shared.spec.costs import footprint

DEFAULT_CONTEXT = 32768
LEAST_CONTEXT = 2048  # the default never falls below this; the trunk streams instead
# One slot guarantees progress (see `cache.py`). With four, reading overlaps computing.
LEAST_SLOTS = 4
CHUNK = 1024
# Each chunk reads nearly every expert that is not in the pool, so fewer chunks are faster.
LONG_CHUNK = 4096
# Leased only while requests need them. The rest of the time they hold experts.
GATEWAY_LEASE = 56 * MiB
RESERVE = 32 * MiB
SCHEMA_BYTES = 40 * MiB  # for which even the smallest budget has room, beside a short prompt

# Measured on Linux, with the libraries' own pages.
SERVICE_BYTES = 108 * MiB  # the daemon with its queues, the gateway and one terminal client
WORKER_BYTES = 138 * MiB  # with the process that it forks sandboxes from
BYTES_PER_TENSOR = 1200  # of the index, in each process that has one
BYTES_PER_VOCABULARY_ENTRY = 500  # the tokenizer, and logits
GRAMMAR_BYTES, GRAMMAR_BYTES_PER_ENTRY = 14 * MiB, 400  # the engine, and its index of tokens


class Planner:
    def __init__(
        self, index: Index, backend: BackendName, zero_copy: bool = True, workers: int = 1
    ) -> None:
        self._index, self._backend, self._zero_copy = index, backend, zero_copy
        self._workers = workers
        self._footprint = footprint(index, backend)
        self._vocabulary = index.matrices[index.embedding].rows
        self._grammar_bytes = GRAMMAR_BYTES + GRAMMAR_BYTES_PER_ENTRY * self._vocabulary
        experts = expert_blocks(index)
        self.slot_bytes = max(block.layout(ALIGNMENT[backend]).size for block in experts)
        self.expert_bytes = len(experts) * self.slot_bytes
        self._costs = self._trunk_costs()
        self.trunk_bytes = sum(self._costs.values())
        # Small matrices are pinned first, which spreads the reads evenly over the layers, so that
        # the disk always has work. The golden ratio does the same among those of one size.
        self._streamable = sorted(
            (path for path in self._costs if self._can_stream(path)),
            key=lambda path: (self._costs[path], (names.layer_of(path) or 0) * 0.618 % 1),
        )
        self._least_trunk = self.trunk_bytes - sum(self._costs[path] for path in self._streamable)
        self.runtime = self._runtime()
        self.longest = index.spec.count("max_position_embeddings", or_=DEFAULT_CONTEXT)

    def minimum(self, context: int | None = None) -> int:
        """The smallest budget, at which nearly all of the trunk streams too."""
        context = context or min(LEAST_CONTEXT, self.longest)
        return self.runtime + self._least_trunk + self._least_pool(context)

    def maximum(self, context: int | None = None) -> int:
        """The budget at which nothing is read twice, and beyond which nothing is gained."""
        context = context or min(DEFAULT_CONTEXT, self.longest)
        pool = self.expert_bytes + self._least_pool(context) + SEGMENT_BYTES
        return self.runtime + self.trunk_bytes + pool

    def plan(self, memory: int | None = None, context: int | None = None) -> Plan:
        if context and context > self.longest:
            raise PyriteError(
                f"This model was made for at most {self.longest:,} tokens of context. "
                f"Use --context {self.longest} or less."
            )
        if memory is None:
            memory = min(total_memory() // 3, self.maximum(context))
        self._check(memory, context)
        context = context or self._default_context(memory)
        trunk, streamed = self._least_trunk, []
        for path in self._streamable:
            if self.runtime + trunk + self._costs[path] + self._least_pool(context) <= memory:
                trunk += self._costs[path]
            else:
                streamed.append(path)
        pool = memory - self.runtime - trunk
        # Small segments let a lease take no more of the cache than it needs.
        segment_slots = (
            min(SEGMENT_BYTES, max(pool // 64, 32 * MiB), self.expert_bytes // 8) // self.slot_bytes
        )
        spare = pool - self._least_pool(context) + LEAST_SLOTS * self.slot_bytes
        segment_slots = max(1, min(segment_slots, spare // self.slot_bytes // LEAST_SLOTS))
        leasable = pool - LEAST_SLOTS * segment_slots * self.slot_bytes
        return Plan(
            backend=self._backend,
            zero_copy=self._zero_copy,
            memory=memory,
            runtime=self.runtime,
            trunk=trunk,
            pool=pool,
            lease_limit=(leasable - GATEWAY_LEASE) // self._workers,
            reserve=RESERVE,
            grammar_bytes=self._grammar_bytes,
            gateway_limit=GATEWAY_LEASE,
            context=context,
            chunk=CHUNK,
            long_chunk=CHUNK if memory >= self.maximum(context) else LONG_CHUNK,
            footprint=self._footprint,
            logits_bytes=4 * self._vocabulary,
            slot_bytes=self.slot_bytes,
            segment_slots=segment_slots,
            streamed=streamed,
        )

    def _check(self, memory: int, context: int | None) -> None:
        if memory < (least := self.minimum(context)):
            least = round_up(least, 10 ** (len(str(least)) - 3))  # so that it prints exactly
            detail = f" with a context of {context:,} tokens" if context else ""
            raise PyriteError(
                f"A budget of {format_size(memory)} is below this model's minimum of "
                f"{format_size(least)}{detail}. Use --memory {format_size(least)} or more."
            )
        if memory > total_memory() * 1.01:
            raise PyriteError(
                f"A budget of {format_size(memory)} is more than this machine's "
                f"{format_size(total_memory())}. Use a smaller --memory."
            )

    def _default_context(self, memory: int) -> int:
        """The longest that leaves room for the trunk, or for nine tenths of what fits of it."""
        spare = memory - self.minimum()
        spare = max(spare - self.trunk_bytes + self._least_trunk, spare // 10)
        per_token = self._footprint.kv_per_token + self._footprint.scratch_per_context
        tokens = LEAST_CONTEXT + spare // (per_token * self._workers)
        return min(tokens - tokens % 256, DEFAULT_CONTEXT, self.longest)

    def _least_pool(self, context: int) -> int:
        """Room for a whole context in each worker, and for a whole chunk or else for requests.

        A chunk shrinks to leave the room that requests take, so the two need not be added.
        """
        cost, workers = self._footprint, self._workers
        cache, least_chunk = cost.kv(context), cost.scratch(LEAST_CHUNK, context)
        constrained = cost.kv(min(CHUNK, context)) + self._grammar_bytes + SCHEMA_BYTES
        least = workers * (max(cache + RESERVE, constrained) + least_chunk) + GATEWAY_LEASE
        whole = workers * (cache + cost.scratch(min(CHUNK, context), context))
        return LEAST_SLOTS * self.slot_bytes + max(whole, least)

    def _can_stream(self, path: str) -> bool:
        fits = rows_per_block(self._index.matrices[path], self.slot_bytes) > 0
        return fits and not names.NEVER_STREAMED.search(path)

    def _trunk_costs(self) -> dict[str, int]:
        costs = {}
        for path, stored in self._index.trunk.items():
            cost = stored.nbytes + 2 * SECTOR * len(stored.tensors)
            if self._backend == "mlx" and stored.format.kind == "lossless":
                costs[path] = 2 * stored.rows * stored.cols * self._workers  # decoded at the start
            else:
                costs[path] = cost if self._zero_copy else cost * self._workers
        return costs

    def _runtime(self) -> int:
        index = self._index
        # Vectors, and the routers that models use as plain arrays, are held as float32.
        private = sum(4 * math.prod(tensor.shape) for tensor in index.vectors.values())
        private += sum(4 * m.rows * m.cols for p, m in index.trunk.items() if p.endswith(".gate"))
        private += BYTES_PER_VOCABULARY_ENTRY * self._vocabulary
        if self._backend == "mlx":  # its buffer cache, and the experts that it copies or decodes
            unpacks = not self._zero_copy or index.first_expert["down"].format.decoded
            private += 64 * MiB + 2 * COPIED_BLOCKS * self.slot_bytes * unpacks
        listing = BYTES_PER_TENSOR * len(index.checkpoint.tensors)
        return SERVICE_BYTES + listing + self._workers * (WORKER_BYTES + listing + private)
