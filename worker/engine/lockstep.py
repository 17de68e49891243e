"""Batching without padding: sequences go through the model side by side, and meet at its weights.

Each sequence runs the unchanged model code in a greenlet of its own, with its own cache. At each
matrix product it waits for the others, and the product is done once for all their rows. So an
expert that is read once serves the whole batch, a cache needs no way to merge with another, and
a pass can be put aside between two layers.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol

import mlx.core as mx
from greenlet import getcurrent, greenlet

from pyrite.worker.backends.base import Array


class Operation(Protocol):
    ends_layer: bool

    def run(self, *arrays: Array) -> Array:
        """Compute a row of the result from each row of the arguments."""


class Lane(greenlet):
    """One sequence's way through the model."""

    logits = 1  # how many of its last positions need logits
    residual: Array = None  # as the latest MoE layer's norm saw it
    meetings = 0
    waiting: Any = None  # the operation and its arguments; at the end, the result


def lane() -> Lane:
    current = getcurrent()
    assert isinstance(current, Lane)
    return current


def together(operation: Operation, *arrays: Array) -> Array:
    current = getcurrent()
    if not isinstance(current, Lane):
        return operation.run(*arrays)
    assert current.parent
    return current.parent.switch(operation, arrays)


class Pass:
    def __init__(self, calls: Sequence[tuple[Callable[[], Array], int]]) -> None:
        """Each call is a forward pass, with the number of positions that need logits."""
        self.lanes = [Lane(call) for call, _ in calls]
        for each, (_, logits) in zip(self.lanes, calls, strict=True):
            each.logits = logits
        self._running: list[Lane] | None = None

    def advance(self) -> bool:
        """Run to just before the next MoE layer's experts, where the least is held in memory.

        Returns False at the end, when each lane's `waiting` is its result.
        """
        if self._running is None:
            for each in self.lanes:
                each.waiting = each.switch()
            self._running = list(self.lanes)
        first = True
        while running := [each for each in self._running if not each.dead]:
            operation = min(running, key=_meetings).waiting[0]
            if operation.ends_layer and not first:
                return True
            first = False
            _meet(operation, [each for each in running if each.waiting[0] is operation])
        return False

    def drop(self, dropped: Lane) -> None:
        if self._running is not None and not dropped.dead:
            dropped.throw()
        self.lanes.remove(dropped)


def _meetings(each: Lane) -> int:
    return each.meetings


def _meet(operation: Operation, lanes: list[Lane]) -> None:
    if len(lanes) == 1:
        results = [operation.run(*lanes[0].waiting[1])]
    else:
        columns = list(zip(*(each.waiting[1] for each in lanes), strict=True))
        joined = operation.run(*(mx.concatenate(list(column)) for column in columns))
        edges = [0, *accumulate(map(len, columns[0]))]
        results = [joined[start:stop] for start, stop in pairwise(edges)]
    for each in lanes:
        each.meetings += 1
        each.waiting = each.switch(results.pop(0))
