"""Cuts the rows of activations, which come in one run for each matrix, into pieces of work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pyrite.worker.backends.cpu.jit.flow import loop
from pyrite.worker.backends.cpu.jit.memory import Pointer, Variable
from pyrite.worker.backends.cpu.jit.target import LANES
from pyrite.worker.backends.cpu.jit.trace import POINTER
from pyrite.worker.backends.cpu.jit.values import (
    ADDRESS,
    I64,
    Index,
    Value,
    call,
    ceil_div,
    minimum,
)


class Piece(NamedTuple):
    matrix: Value
    first: Value  # its first token, which is a row of the activations
    tokens: Value
    panel: Value  # its first panel, where each piece starts a new panel of `LANES` tokens


class Pieces(NamedTuple):
    table: Pointer
    size: Value

    def at(self, index: Value) -> Piece:
        return Piece(*(self.table[4 * index + field] for field in range(4)))


@contextmanager
def cut(counts: Pointer, tokens: Value, most: Index) -> Iterator[Pieces]:
    """Pieces of at most `most` tokens. `counts` holds the number of runs, then their lengths."""
    counts = counts.view(I64)
    memory = Value(call("malloc", POINTER, (counts[0] + tokens // most) * 32), ADDRESS)
    table = Pointer(memory, I64)
    size, first, panel = Variable(0), Variable(0), Variable(0)
    for matrix in loop(0, counts[0]):
        count = counts[matrix + 1]
        for done in loop(0, count, most):
            piece = Piece(matrix, first.value, minimum(count - done, most), panel.value)
            for field, value in enumerate(piece):
                table[4 * size.value + field] = value
            size.value += 1
            first.value += piece.tokens
            panel.value += ceil_div(piece.tokens, LANES)
    yield Pieces(table, size.value)
    call("free", None, memory)
