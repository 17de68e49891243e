"""The register tile that bulk products and prefill attention are made of.

Both operands are 32-bit words: a float32 or, where `paired`, two bfloat16. One operand is in
panels, where each vector holds the same word of `LANES` tokens. The other is in a strip of a few
rows, whose words are broadcast. No lane meets another, so no token's result depends on the rest.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from pyrite.worker.backends.cpu.jit.flow import loop, spans
from pyrite.worker.backends.cpu.jit.memory import Pointer, Variable
from pyrite.worker.backends.cpu.jit.target import LANES, TARGET
from pyrite.worker.backends.cpu.jit.values import BF16, F32, Index, Value, ceil_div, fma
from pyrite.worker.backends.cpu.jit.vectors import dot_pairs, filled, to_pairs, transpose
from pyrite.worker.backends.cpu.kernels.readers import floats

STEP = 32  # operands are padded with zeros to a multiple of this many columns
STRETCH = 8  # words between the calls of a tile's `meanwhile`


Size = TypeVar("Size", int, Value)


def tile_shape() -> tuple[int, int]:
    """The rows in a strip, and the most panels that it meets at once."""
    return (8, 3) if TARGET.wide else (4, 1)


def word_count(cols: Size, paired: bool) -> Size:
    return ceil_div(cols, STEP) * (STEP // 2 if paired else STEP)


def words(parts: list[Value], paired: bool) -> list[Value]:
    """Vectors of any float, as vectors of words."""
    if not paired:
        return floats(parts)
    if parts[0].kind != BF16:
        vectors = floats(parts)
        parts = [to_pairs(*pair) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    return [part.view(F32) for part in parts]


def stage(row: Pointer, col: Index, parts: list[Value], paired: bool) -> None:
    """Writes the columns from `col` on to a row of a strip."""
    for index, vector in enumerate(words(parts, paired)):
        row[col // (1 + paired) + index * LANES] = vector


def pack(
    panel: Pointer, tokens: Sequence[Pointer], cols: Index, paired: bool, ragged: bool
) -> None:
    """Writes `LANES` rows of float32 as a panel."""
    for col, count in spans(cols, STEP, ragged):
        rows = [words([token.load(col, STEP, count)], paired) for token in tokens]
        vectors = [vector for square in zip(*rows, strict=True) for vector in transpose(square)]
        for index, vector in enumerate(vectors):
            panel[(col // (1 + paired) + index) * LANES] = vector


def tile(
    rows: Sequence[Pointer],
    panels: Sequence[Pointer],
    length: Index,
    paired: bool,
    *,
    stride: int = 1,
    meanwhile: Callable[[Value], None] | None = None,
) -> list[list[Value]]:
    """By row and panel, the sums over `length` words, which in a row are `stride` apart."""
    totals = [[Variable(filled()) for _ in panels] for _ in rows]
    accumulate = dot_pairs if paired else fma
    every = STRETCH if meanwhile else length
    for first in loop(0, length, every):
        if meanwhile:
            meanwhile(first)
        # Not unrolled: LLVM would hoist the broadcasts, and spill the sums to make room for them.
        for word in loop(first, first + every):
            vectors = [panel.load(word * LANES) for panel in panels]
            for row, row_totals in zip(rows, totals, strict=True):
                broadcast = row[word * stride].spread(LANES)
                for vector, total in zip(vectors, row_totals, strict=True):
                    total.value = accumulate(vector, broadcast, total.value)
    return [[total.value for total in row_totals] for row_totals in totals]
