"""Products with few tokens, which go at the speed that the weights stream from memory."""

from pyrite.worker.backends.cpu.jit.flow import loop, spans, when
from pyrite.worker.backends.cpu.jit.memory import Array, Pointer, Variable
from pyrite.worker.backends.cpu.jit.target import LANES, TARGET
from pyrite.worker.backends.cpu.jit.threads import parallel, parallel_rows, threaded
from pyrite.worker.backends.cpu.jit.values import (
    Index,
    Value,
    ceil_div,
    fma,
    maximum,
    minimum,
    where,
)
from pyrite.worker.backends.cpu.jit.vectors import filled, sums, widen
from pyrite.worker.backends.cpu.kernels import fixed
from pyrite.worker.backends.cpu.kernels.readers import Adder, Encoding, Reader, floats, reader
from pyrite.worker.backends.cpu.kernels.runs import Piece, cut

TASK_WEIGHTS = 32768
AHEAD = 2048  # bytes between what is prefetched and what is read
ROWS = 4  # the most rows that are read side by side


@threaded
def multiply(
    encoding: Encoding,
    single: bool,
    rounded: bool,
    /,
    x: Array,
    matrices: Pointer,
    counts: Pointer,
    out: Array,
) -> None:
    """out = x @ W.T.

    `single` says that no matrix has more than one token, and `rounded` that x is in fixed point.
    """
    # The rows in a tile, by its tokens, so that the sums stay in registers.
    tiles = {1: 4, 2: 4, 4: 4, 8: 2} if TARGET.wide else {1: 4, 2: 2, 4: 1}
    most = 1 if single else 2 if rounded else max(tiles)  # a rounded token takes six registers
    tiles = {width: height for width, height in tiles.items() if width <= most}
    rows, cols = out.shape[1], x.shape[1]
    task_rows = ceil_div(ceil_div(TASK_WEIGHTS, maximum(cols, 1)), ROWS) * ROWS
    blocks = ceil_div(rows, task_rows)
    with cut(counts, x.shape[0], most) as pieces:
        for task in parallel(pieces.size * blocks):
            piece, start = pieces.at(task // blocks), task % blocks * task_rows
            weights = reader(encoding, matrices, piece.matrix, cols)
            stop = minimum(start + task_rows, rows)
            for width, height in tiles.items():
                with when((piece.tokens > width // 2) & (piece.tokens <= width)):
                    _rows(weights, start, stop, height, width, piece, rounded, x, out)


def _rows(
    weights: Reader,
    start: Value,
    stop: Value,
    height: int,
    width: int,
    piece: Piece,
    rounded: bool,
    x: Array,
    out: Array,
) -> None:
    """Each result is summed in the same order whatever the tile's shape.

    A tile that passes the last row or token repeats it, and so needs no code of its own.
    """
    tokens = [piece.first + minimum(piece.tokens - 1, token) for token in range(width)]
    inputs, outputs = [x.at(token) for token in tokens], [out.at(token) for token in tokens]
    step = fixed.STEP if rounded else weights.step
    for first in loop(start, stop, height):
        rows = [minimum(first + row, stop - 1) for row in range(height)]
        adders = [(fixed.adder if rounded else _adder)(weights, row, inputs) for row in rows]
        totals = [[Variable(filled()) for _ in tokens] for _ in rows]
        for col, count in spans(weights.cols, step, weights.encoding.ragged):
            weights.prefetch(first + height, col * height, step * height, AHEAD)
            for add, row_totals in zip(adders, totals, strict=True):
                add(col, count, row_totals)
        results = sums([total.value for row_totals in totals for total in row_totals])
        for index, row in enumerate(rows):
            bias = widen(weights.data["bias"][row]) if "bias" in weights.data else -0.0
            for token, output in enumerate(outputs):
                output[row] = results[index * width + token] + bias


def _adder(weights: Reader, row: Value, inputs: list[Pointer]) -> Adder:
    read = weights.row(row)

    def add(col: Index, count: Index, totals: list[Variable]) -> None:
        for part, vector in enumerate(floats(read(col, count))):
            for source, total in zip(inputs, totals, strict=True):
                given = source.load(col + part * LANES, count=count - part * LANES)
                total.value = fma(vector, given, total.value)

    return add


@threaded
def multiply_untransposed(
    encoding: Encoding, /, x: Array, matrices: Pointer, counts: Pointer, out: Array
) -> None:
    """out += x @ W."""
    rows, cols = x.shape[1], out.shape[1]
    with cut(counts, x.shape[0], 1) as pieces:
        for token in parallel(pieces.size):
            weights = reader(encoding, matrices, pieces.at(token).matrix, cols)
            source, output = x.at(token), out.at(token)
            for first in loop(0, rows, ROWS):
                indices = [minimum(first + row, rows - 1) for row in range(ROWS)]
                readers = [weights.row(row) for row in indices]
                factors = [
                    where(first + i < rows, source[row], 0.0) for i, row in enumerate(indices)
                ]
                for col, count in spans(cols, weights.step, encoding.ragged):
                    weights.prefetch(first + ROWS, col * ROWS, weights.step * ROWS, AHEAD)
                    parts = zip(*(floats(read(col, count)) for read in readers), strict=True)
                    for at, vectors in zip(range(0, weights.step, LANES), parts, strict=True):
                        total = output.load(col + at, count=count - at)
                        for vector, factor in zip(vectors, factors, strict=True):
                            total = fma(vector, factor, total)
                        output.store(col + at, total, count - at)


@threaded
def decode(encoding: Encoding, /, matrix: Pointer, out: Array) -> None:
    """out = W."""
    cols = out.shape[1]
    for row in parallel_rows(out.shape[0], cols):
        weights = reader(encoding, matrix, 0, cols)
        read, output = weights.row(row), out.at(row)
        for col, count in spans(cols, weights.step, encoding.ragged):
            for part, vector in enumerate(floats(read(col, count))):
                output.store(col + part * LANES, vector, count - part * LANES)
