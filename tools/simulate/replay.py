"""Replay requests through the daemon's own cache, under its policy or under a yardstick."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pyrite.daemon.pool.cache import Cache
from pyrite.daemon.pool.eviction import NextUse


class Step(NamedTuple):
    """One request to the pool."""

    blocks: list[int]
    routes: Sequence[Sequence[int]] = ()


class LeastRecent:
    def __init__(self, blocks: int) -> None:
        self._used, self._now = np.zeros(blocks), 0

    def observe(self, blocks: Sequence[int], routes: Sequence[Sequence[int]]) -> None:
        self._now += 1
        self._used[blocks] = self._now

    def distance(self, blocks: np.ndarray) -> np.ndarray:
        return self._now - self._used[blocks]


class Belady:
    """Knows every request to come, so no policy can miss fewer blocks."""

    def __init__(self, blocks: int, steps: Sequence[Step]) -> None:
        self._next = np.full(blocks, len(steps))
        self._afterwards: list[np.ndarray] = []  # the next use of each step's blocks, last first
        for number in reversed(range(len(steps))):
            self._afterwards.append(self._next[steps[number].blocks])
            self._next[steps[number].blocks] = number

    def observe(self, blocks: Sequence[int], routes: Sequence[Sequence[int]]) -> None:
        self._next[blocks] = self._afterwards.pop()

    def distance(self, blocks: np.ndarray) -> np.ndarray:
        return self._next[blocks]


Observer = NextUse | LeastRecent | Belady
POLICIES: dict[str, Callable[[list[int], int, list[Step]], Observer]] = {
    "pyrite": lambda positions, top_k, steps: NextUse(positions, top_k),
    "lru": lambda positions, top_k, steps: LeastRecent(len(positions)),
    "belady": lambda positions, top_k, steps: Belady(len(positions), steps),
}


def replay(steps: Sequence[Step], policy: Observer, blocks: int, slots: int) -> list[list[int]]:
    """The blocks that each step had to read. The disk is the slower, so pins end at once."""
    cache, reads = Cache(blocks, policy, ring=slots), []
    cache.add_slots(range(slots))
    for step in steps:
        policy.observe(*step)
        cache.release(b"", cache.need(b"", step.blocks))
        missed = []
        while (block := cache.next_demand()) is not None:
            cache.loaded(block)
            cache.release(b"", [block])
            missed.append(block)
        reads.append(missed)
    return reads
