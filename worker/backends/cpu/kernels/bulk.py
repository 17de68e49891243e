"""Products with many tokens, which go at the speed of the arithmetic."""

from pyrite.worker.backends.cpu.jit.flow import loop, repeat, spans, when
from pyrite.worker.backends.cpu.jit.memory import Array, Pointer, Variable, scratch
from pyrite.worker.backends.cpu.jit.target import LANES
from pyrite.worker.backends.cpu.jit.threads import parallel, threaded
from pyrite.worker.backends.cpu.jit.values import F32, Value, ceil_div, maximum, minimum, where
from pyrite.worker.backends.cpu.jit.vectors import transpose, widen
from pyrite.worker.backends.cpu.kernels.readers import Encoding, Reader, reader
from pyrite.worker.backends.cpu.kernels.runs import Piece, cut
from pyrite.worker.backends.cpu.kernels.tiles import (
    STRETCH,
    pack,
    stage,
    tile,
    tile_shape,
    word_count,
)

TASK_ROWS = 32
CACHED_WORDS = 150_000  # of panels, which should stay in a core's L2 cache while strips pass


@threaded
def pack_tokens(paired: bool, ragged: bool, /, x: Array, counts: Pointer, panels: Array) -> None:
    """Fills the panels. Each run starts a new one, and pads its last by repeating a token."""
    with cut(counts, x.shape[0], LANES) as pieces:
        for index in parallel(pieces.size):
            piece = pieces.at(index)
            tokens = [x.at(piece.first + minimum(piece.tokens - 1, lane)) for lane in range(LANES)]
            pack(panels.at(index), tokens, x.shape[1], paired, ragged)


@threaded
def multiply(
    encoding: Encoding, /, x: Array, panels: Array, matrices: Pointer, counts: Pointer, out: Array
) -> None:
    """out = x @ W.T, from the panels of x. Each strip of W is decoded once for a block of them."""
    height = tile_shape()[0]
    rows, cols = out.shape[1], x.shape[1]
    length = word_count(cols, encoding.paired)
    block = maximum(ceil_div(CACHED_WORDS, (length + 1) * LANES) // 3, 2) * 3 * LANES
    tasks = ceil_div(rows, TASK_ROWS)
    with cut(counts, x.shape[0], block) as pieces:
        for task in parallel(pieces.size * tasks):
            piece, start = pieces.at(task // tasks), task % tasks * TASK_ROWS
            weights = reader(encoding, matrices, piece.matrix, cols)
            pitch = length + LANES  # keeps the rows in different sets of the cache
            memory = scratch(F32, height * pitch)
            strip = [memory + row * pitch for row in range(height)]
            for first in loop(start, minimum(start + TASK_ROWS, rows), height):
                for row in loop(0, height):
                    read = weights.row(minimum(first + row, rows - 1))
                    for col, count in spans(cols, weights.step, encoding.ragged):
                        stage(memory + row * pitch, col, read(col, count), encoding.paired)
                _strip(weights, strip, first, piece, panels, out)


def _strip(
    weights: Reader, strip: list[Pointer], first: Value, piece: Piece, panels: Array, out: Array
) -> None:
    (height, widest), paired = tile_shape(), weights.encoding.paired
    length, rows = word_count(weights.cols, paired), out.shape[1] - first
    results = scratch(F32, widest * LANES * height)
    bias: Value | float = -0.0
    if "bias" in weights.data:
        bias = widen(weights.data["bias"].load(first, height, rows))

    def fetch_next_strip(word: Value) -> None:
        per_word = height * (1 + paired)
        weights.prefetch(first + height, word * per_word, STRETCH * per_word)

    done, count = Variable(0), ceil_div(piece.tokens, LANES)
    for _ in repeat(lambda: done.value < count):
        left = count - done.value
        # A lone panel has too few sums to hide their latency, so four go as two and two.
        width = minimum(where(left.equals(4), 2, left), widest)
        for size in range(1, widest + 1):
            with when(width.equals(size)):
                sources = [panels.at(piece.panel + done.value + index) for index in range(size)]
                totals = tile(strip, sources, length, paired, meanwhile=fetch_next_strip)
                by_token = [
                    part for panel in zip(*totals, strict=True) for part in transpose(panel)
                ]
                for index, vector in enumerate(by_token):
                    results[index * LANES] = vector
        tokens = minimum(piece.tokens - done.value * LANES, width * LANES)
        output, pitch = out.at(piece.first + done.value * LANES) + first, out.shape[1]
        for whole, columns in ((rows >= height, None), (rows < height, rows)):
            with when(whole):
                for token in loop(0, tokens):
                    output.store(
                        token * pitch, results.load(token * height, height) + bias, columns
                    )
        done.value += width
