"""How the memory budget is spent. The daemon's planner decides, and the workers keep to it."""

from typing import Literal

from msgspec import Struct

BackendName = Literal["cpu", "mlx"]
COPIED_BLOCKS = 8  # at once, by a worker that cannot use the pool in place
LEAST_CHUNK = 128  # the tokens that prefill may have to make do with, when caches fill the lease

# Compressed attention takes at most this many queries, and index scores, at once.
BLOCK_QUERIES = 16
BLOCK_SCORES = 2 << 20


class Footprint(Struct, frozen=True):
    """The memory that a sequence takes in a worker, in bytes."""

    kv_per_token: int
    kv_fixed: int  # recurrent state, with its snapshots
    scratch_per_token: int  # of a prefill chunk
    scratch_per_context: int  # for each token that a prefill chunk attends to
    scratch_fixed: int = 0  # for a prefill chunk of any size

    def kv(self, tokens: int) -> int:
        return self.kv_fixed + self.kv_per_token * tokens

    def scratch(self, tokens: int, context: int) -> int:
        fixed = self.scratch_fixed if tokens else 0
        return fixed + self.scratch_per_token * tokens + self.scratch_per_context * context


class Plan(Struct, frozen=True):
    """`memory` is at least `runtime + trunk + pool`. Workers lease their KV caches and scratch
    from `pool` while they need them, and the rest of it is slots."""

    backend: BackendName
    zero_copy: bool  # if not, each worker holds its own trunk and copies experts as it uses them
    memory: int
    runtime: int
    trunk: int
    pool: int
    lease_limit: int  # for each worker
    reserve: int  # of that, what stays free for reading requests, even beside a whole context
    grammar_bytes: int  # of that, what the grammar engine takes while it is loaded
    gateway_limit: int  # what the gateway may lease, for bodies and answers
    context: int
    chunk: int  # the tokens that go through the model at once in prefill
    long_chunk: int  # the same while a worker has memory to spare
    footprint: Footprint
    logits_bytes: int  # of one token
    slot_bytes: int
    segment_slots: int
    streamed: list[str]  # the trunk matrices that do not stay in memory
