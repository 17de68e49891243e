"""Loops and branches that happen at run time. Python's own unroll while a kernel is traced."""

from collections.abc import Callable, Iterator
from typing import Any

from pyrite.worker.backends.cpu.jit.memory import Variable
from pyrite.worker.backends.cpu.jit.target import LANES
from pyrite.worker.backends.cpu.jit.trace import current
from pyrite.worker.backends.cpu.jit.values import Index, Value


def when(condition: Value) -> Any:
    """`with when(condition):` is `if condition:`."""
    return current().body.if_then(condition.ir)


def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in repeat(lambda: condition):` is `while condition:`."""
    builder = current().body
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """`range`, with a positive step."""
    counter = Variable(start)
    for _ in repeat(lambda: counter.value < stop):
        yield counter.value
        counter.value += step


def spans(size: Index, step: int = LANES, ragged: bool = True) -> Iterator[tuple[Index, Index]]:
    """The start and length of each whole step, and then, if `ragged`, of what is left."""
    whole = size // step * step
    if isinstance(whole, Value) or whole:
        for start in loop(0, whole, step):
            yield start, step
    if isinstance(size, int):
        if size % step:
            yield whole, size % step
    elif ragged:
        with when(size > whole):
            yield whole, size - whole
