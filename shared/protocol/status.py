"""The service's account of itself. `pyrite-client status --json` prints these fields."""

from typing import Literal

from msgspec import Struct

from pyrite.shared.protocol.wire import Message

# "starting" also covers the time in which every worker is being replaced.
State = Literal["starting", "ready", "failing", "stopping"]
STARTED = ("ready", "failing")


class PoolStatus(Struct):
    """Counts run from the daemon's start, so read rates as differences."""

    slots: int
    slot_bytes: int
    resident: int
    pinned: int
    hits: int  # blocks that were wanted and cost no read
    misses: int  # blocks that were wanted and had to be read, on demand or by a right guess
    bytes_read: int
    guess_bytes: int  # read on a guess
    wasted_bytes: int  # read on a guess that proved wrong
    warming: bool  # still filling free slots in the background
    direct_io: bool


class Budget(Struct):
    """Where the memory went, in bytes."""

    total: int
    runtime: int  # the processes themselves
    trunk: int  # always-used weights that stay in memory
    pool: int
    leased: int  # KV caches and the working memory of prefill
    yielded: int  # given back to a system that is short of memory


class WorkerStatus(Struct):
    pid: int
    ready: bool
    requests: int
    prefill_tokens: int
    decode_tokens: int
    seconds: dict[str, float]  # by activity: "wait" for the pool, "experts", "trunk", "sample"
    threads: int = 0  # its share of the cores for its latest request; 0 before one, and on MLX


class RequestStatus(Struct):
    id: int
    worker: int | None  # a pid
    seconds: float
    prompt_tokens: int
    prefilled: int
    generated: int


class Status(Message, omit_defaults=False):
    state: State
    daemon_pid: int
    gateway_pid: int | None
    url: str
    model: str  # as the user named it: a Hugging Face id or an absolute path
    model_type: str
    context: int
    backend: str
    zero_copy: bool
    uptime_seconds: float
    budget: Budget
    pool: PoolStatus
    workers: list[WorkerStatus]
    requests: list[RequestStatus]
    fault: str | None = None  # why requests are failing now, if they are
    # For each MoE layer, how often each expert is used, from 0 to 1; negative if it is on disk.
    heat: list[list[float]] = []
