"""Batching without padding: sequences go through the model side by side, and meet at its weights.

Each sequence runs the unchanged model code in a greenlet of its own, with its own cache. At each
matrix product it waits for the others, and the product is done once for all their rows. So an
expert that is read once serves the whole batch, a cache needs no way to merge with another, and
a pass can be put aside between two layers.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, Protocol

from greenlet import getcurrent, greenlet

from pyrite.worker.backends.base import Array
from pyrite.worker.engine.step import FEED, STEP, Feed, Step


class Operation(Protocol):
    ends_layer: bool

    def run(self, step: Step, *arrays: Array) -> Array:
        """Compute a row of the result from each row of the arguments."""


class Lane(greenlet):
    """One sequence's way through the model."""

    meetings = 0
    waiting: Any = None  # the operation and its arguments; at the end, the result


def together(operation: Operation, *arrays: Array) -> Array:
    current = getcurrent()
    if not isinstance(current, Lane):  # prefetch asks a router outside any lane
        return operation.run(STEP.get(), *arrays)
    assert current.parent
    return current.parent.switch(operation, arrays)


class Pass:
    """A step that is under way."""

    def __init__(
        self, step: Step, model: Callable[[Feed], Array], join: Callable[[list[Array]], Array]
    ) -> None:
        self.step, self._join = step, join
        self.lanes = [Lane(partial(_follow, step, model)) for _ in step.feeds]
        self._unstarted = dict(zip(self.lanes, step.feeds, strict=True))

    def advance(self) -> bool:
        """Run to just before the next MoE layer's experts, where the least is held in memory.

        Returns False at the end, when each lane's `waiting` is its result.
        """
        outside = STEP.set(self.step)
        try:
            for each in list(self._unstarted):
                each.waiting = each.switch(self._unstarted.pop(each))
            first = True
            while running := [each for each in self.lanes if not each.dead]:
                operation = min(running, key=attrgetter("meetings")).waiting[0]
                if operation.ends_layer and not first:
                    return True
                first = False
                self._meet(operation, [each for each in running if each.waiting[0] is operation])
            return False
        finally:
            STEP.reset(outside)

    def drop(self, dropped: Lane) -> None:
        if not (self._unstarted.pop(dropped, None) or dropped.dead):
            dropped.throw()
        self.lanes.remove(dropped)

    def _meet(self, operation: Operation, lanes: list[Lane]) -> None:
        if len(lanes) == 1:
            results = [operation.run(self.step, *lanes[0].waiting[1])]
        else:
            columns = list(zip(*(each.waiting[1] for each in lanes), strict=True))
            joined = operation.run(self.step, *(self._join(list(each)) for each in columns))
            edges = [0, *accumulate(map(len, columns[0]))]
            results = [joined[start:stop] for start, stop in pairwise(edges)]
        for each in lanes:
            each.meetings += 1
            each.waiting = each.switch(results.pop(0))


def _follow(step: Step, model: Callable[[Feed], Array], feed: Feed) -> Array:
    STEP.set(step)
    FEED.set(feed)
    return model(feed)
