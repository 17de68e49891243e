"""Attention for many query positions, a block of keys at a time with a running softmax.

A lane is one query: a position and one of the heads that share a KV head. So the softmax needs
no sums across lanes, and as blocks start at fixed positions, no query's result depends on another.
"""

from pyrite.worker.backends.cpu.jit.compiler import Float, Int
from pyrite.worker.backends.cpu.jit.flow import loop, spans, when
from pyrite.worker.backends.cpu.jit.memory import Array, Pointer, Variable, scratch
from pyrite.worker.backends.cpu.jit.target import LANES, TARGET
from pyrite.worker.backends.cpu.jit.threads import parallel, threaded
from pyrite.worker.backends.cpu.jit.values import (
    BF16,
    F32,
    I32,
    I64,
    U8,
    Value,
    ceil_div,
    fma,
    maximum,
    minimum,
    where,
)
from pyrite.worker.backends.cpu.jit.vectors import (
    LOG2_E,
    exp2,
    filled,
    interleave,
    to_pairs,
    transpose,
)
from pyrite.worker.backends.cpu.kernels.attend_one import LEAST, Heads, Rows
from pyrite.worker.backends.cpu.kernels.tiles import STEP, pack, stage, tile, tile_shape, word_count

BLOCK = 64  # keys
TASK_PANELS = 6


@threaded
def attend(
    heads: Heads,
    /,
    q: Array,
    keys: Array,
    values: Array,
    mask: Array,
    sinks: Array,
    scale: Float,
    before: Int,
    after: Int,
    task_tiles: Int,
    out: Array,
) -> None:
    """Each query sees from `before` positions before its own to `after` positions after it."""
    span, group = keys.shape[1], q.shape[0] // keys.shape[0]
    queries, tile_queries = q.shape[1] * group, tile_shape()[1] * LANES
    tasks = ceil_div(queries, task_tiles * tile_queries)
    for task in parallel(keys.shape[0] * tasks):
        kv_head, first = task // tasks, task % tasks * task_tiles * tile_queries
        stop = minimum(first + task_tiles * tile_queries, queries)
        work = Task(heads, ceil_div(stop - first, tile_queries), span - q.shape[1])

        for panel in loop(0, work.tiles * work.width):
            work.begin(panel, q, sinks, _lanes(first + panel * LANES, stop, kv_head, group))
        k, v = (Rows.of(array, heads.kind, kv_head) for array in (keys, values))
        earliest, latest = first // group + work.offset, (stop - 1) // group + work.offset
        end = minimum(latest + after + 1, span)
        for start in loop(maximum(earliest - before, 0) // BLOCK * BLOCK, end, BLOCK):
            work.stage(k, v, start, end)
            edge = (start < latest - before) | (start + BLOCK > minimum(earliest + after + 1, end))
            for index in loop(0, work.tiles):
                work.score(index, scale * LOG2_E)
                with when(edge | heads.masked):
                    work.hide(index, start, end, before, after, mask)
                work.gather(index, work.weigh(index))
        for panel in loop(0, ceil_div(stop - first, LANES)):
            lanes = _lanes(first + panel * LANES, stop, kv_head, group)
            work.finish(panel, [out.at(position, head) for head, position in lanes])


def _lanes(first: Value, stop: Value, kv_head: Value, group: Value) -> list[tuple[Value, Value]]:
    """The head and position of each query of a panel. Lanes past `stop` repeat the last."""
    queries = [minimum(first + lane, stop - 1) for lane in range(LANES)]
    return [(kv_head * group + query % group, query // group) for query in queries]


class Task:
    """Some tiles of queries, with their running sums, and the block of keys that they are at."""

    def __init__(self, heads: Heads, tiles: Value, offset: Value) -> None:
        self.heads, self.tiles, self.offset = heads, tiles, offset
        self.height, self.width = tile_shape()
        self.paired = heads.kind == BF16 and TARGET.has("avx512bf16")
        self.key_words = word_count(heads.key_size, self.paired)
        self.value_cols = word_count(heads.value_size, False)
        self.block_words = word_count(BLOCK, self.paired)
        # Each of these holds vectors, by panel.
        lanes = TASK_PANELS * LANES
        self.queries = scratch(F32, lanes * self.key_words)
        self.results = scratch(F32, lanes * self.value_cols)
        self.tops, self.totals, self.positions = (scratch(kind, lanes) for kind in (F32, F32, I32))
        self.scores = [scratch(F32, BLOCK * LANES) for _ in range(self.width)]
        # The pitch keeps a column of values in different sets of the cache.
        self.pitch = self.value_cols + LANES
        self.keys = scratch(F32, BLOCK * self.key_words)
        self.values = scratch(F32, self.block_words * self.pitch)

    def panels(self, index: Value) -> list[Value]:
        """Where a tile's panels start, in lanes."""
        return [(index * self.width + panel) * LANES for panel in range(self.width)]

    def begin(self, panel: Value, q: Array, sinks: Array, lanes: list[tuple[Value, Value]]) -> None:
        at = panel * LANES
        rows = [q.at(head, position) for head, position in lanes]
        pack(self.queries + at * self.key_words, rows, self.heads.key_size, self.paired, True)
        for lane, (head, position) in enumerate(lanes):
            self.tops[at + lane] = sinks.at()[head]
            self.positions[at + lane] = (position + self.offset).cast(I32)
        self.tops[at], self.totals[at] = maximum(self.tops.load(at) * LOG2_E, LEAST), filled(1.0)
        for col in loop(0, self.value_cols):
            self.results[at * self.value_cols + col * LANES] = filled()

    def stage(self, keys: Rows, values: Rows, start: Value, end: Value) -> None:
        """Copies a block as words. A pair of values is one column of two positions."""
        heads = self.heads
        for row in loop(0, BLOCK):
            key = keys.at(minimum(start + row, end - 1))
            for col, count in spans(heads.key_size, STEP):
                stage(
                    self.keys + row * self.key_words, col, [key.load(col, STEP, count)], self.paired
                )
        for row in loop(0, self.block_words):
            first = start + row * (1 + self.paired)
            sources = [values.at(minimum(first + i, end - 1)) for i in range(1 + self.paired)]
            for col, count in spans(heads.value_size, STEP):
                parts = [source.load(col, STEP, count) for source in sources]
                parts = [interleave(*parts).view(F32)] if self.paired else parts
                stage(self.values + row * self.pitch, col, parts, False)

    def score(self, index: Value, scale: Value) -> None:
        queries = [self.queries + at * self.key_words for at in self.panels(index)]
        for first in loop(0, BLOCK, self.height):
            keys = [self.keys + (first + row) * self.key_words for row in range(self.height)]
            for row, totals in enumerate(tile(keys, queries, self.key_words, self.paired)):
                for scores, total in zip(self.scores, totals, strict=True):
                    scores[(first + row) * LANES] = total * scale

    def hide(
        self, index: Value, start: Value, end: Value, before: Value, after: Value, mask: Array
    ) -> None:
        for at, scores in zip(self.panels(index), self.scores, strict=True):
            positions = self.positions.load(at)
            low = positions - before.cast(I32)
            high = minimum(positions + after.cast(I32), (end - 1).cast(I32))
            for row in loop(0, BLOCK):
                key = (start + row).cast(I32)
                seen = (low <= key) & (high >= key)
                scores[row * LANES] = where(seen, scores.load(row * LANES), float("-inf"))
            if self.heads.masked:
                for lane in loop(0, LANES):
                    allowed = mask.at(
                        self.positions[at + lane].cast(I64, signed=True) - self.offset, kind=U8
                    )
                    for row in loop(0, minimum(end - start, BLOCK)):
                        score = scores + (row * LANES + lane)
                        score[0] = where(allowed[start + row] > 0, score[0], float("-inf"))

    def weigh(self, index: Value) -> list[Value]:
        """Turns scores into words of weights. Gives the factors by which earlier sums shrink."""
        factors = []
        for at, scores in zip(self.panels(index), self.scores, strict=True):
            top, total = Variable(self.tops.load(at)), Variable(filled())
            for row in loop(0, BLOCK, 4):
                a, b, c, d = (scores.load((row + i) * LANES) for i in range(4))
                top.value = maximum(top.value, maximum(maximum(a, b), maximum(c, d)))
            for row in loop(0, BLOCK, 2):
                a, b = (exp2(scores.load((row + i) * LANES) - top.value) for i in range(2))
                total.value += a + b
                if self.paired:
                    scores[row // 2 * LANES] = interleave(*to_pairs(a, b).split(LANES)).view(F32)
                else:
                    scores[row * LANES] = a.join(b)
            factors.append(exp2(self.tops.load(at) - top.value))
            self.totals[at] = fma(self.totals.load(at), factors[-1], total.value)
            self.tops[at] = top.value
        return factors

    def gather(self, index: Value, factors: list[Value]) -> None:
        for first in loop(0, self.heads.value_size, self.height):
            cols = [self.values + first + col for col in range(self.height)]
            results = [
                self.results + at * self.value_cols + first * LANES for at in self.panels(index)
            ]
            added = tile(cols, self.scores, self.block_words, self.paired, stride=self.pitch)
            for col, totals in enumerate(added):
                for result, factor, total in zip(results, factors, totals, strict=True):
                    result[col * LANES] = fma(result.load(col * LANES), factor, total)

    def finish(self, panel: Value, outputs: list[Pointer]) -> None:
        results = self.results + panel * LANES * self.value_cols
        factor = 1.0 / self.totals.load(panel * LANES)
        for col, count in spans(self.heads.value_size):
            square = transpose([results.load((col + i) * LANES) * factor for i in range(LANES)])
            for output, vector in zip(outputs, square, strict=True):
                output.store(col, vector, count)
