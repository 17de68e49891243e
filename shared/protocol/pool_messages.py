"""What a worker and the daemon say to each other about the pool.

A slot is numbered `segment * Plan.segment_slots + place`, and no number is used twice. A worker
gets a segment's descriptor by writing the segment's number to a socket pair that it inherits.
"""

import struct

from pyrite.shared.protocol.wire import Message

SEGMENT_NUMBER = struct.Struct("<q")


class Need(Message):
    """Release the last blocks, ask for these and guess at the next, in one message.

    Answered by `Ready` for the hits and then for each arrival, until each block has been given
    or `ReadFailed` ends the request. A worker has one such request open at a time.
    """

    blocks: list[int]
    release: list[int] = []
    guesses: list[int] = []  # the likeliest and soonest first; they replace earlier ones
    routes: list[list[int]] = []  # in prefill, the blocks that each of the last tokens chose


class Release(Message):
    blocks: list[int]


class Abandon(Message):
    """End the open request and every pin. Answered by `Granted`."""


class Lease(Message):
    """Set the private memory that this worker may use. Answered by `Granted` once it is free."""

    nbytes: int


class Used(Message):
    """Blocks that the worker had kept, and used again without asking."""

    blocks: list[int]


class Ready(Message):
    """These blocks are now pinned for the worker."""

    slots: list[tuple[int, int]]  # block, slot
    keep: bool = False  # the pool has room for everything, so pins may be kept until `Recall`
    on_the_way: bool = False  # the rest of the request needs no slot, so none need be released


class ReadFailed(Message):
    message: str


class Granted(Message):
    pass


class Recall(Message):
    """Release the pins that were kept."""


class Pressure(Message):
    """The system is short of memory, and the pool leaves this much to it. Lease less."""

    nbytes: int


class Dropped(Message):
    """Unmap these segments."""

    segments: list[int]


ToPool = Need | Release | Abandon | Lease | Used
FromPool = Ready | ReadFailed | Granted | Recall | Pressure | Dropped
