"""Attention for one query position, which goes at the speed that the KV cache streams."""

from typing import NamedTuple

from pyrite.worker.backends.cpu.jit.compiler import Float, Int
from pyrite.worker.backends.cpu.jit.flow import loop, spans, when
from pyrite.worker.backends.cpu.jit.memory import Array, Pointer, Variable, scratch
from pyrite.worker.backends.cpu.jit.target import LANES, TARGET
from pyrite.worker.backends.cpu.jit.threads import parallel, parallel_rows, threaded
from pyrite.worker.backends.cpu.jit.values import (
    BITS,
    F32,
    I32,
    U8,
    Value,
    constant,
    fma,
    maximum,
    minimum,
    where,
)
from pyrite.worker.backends.cpu.jit.vectors import LOG2_E, exp2, filled, fold, sums, widen

CHUNK = 128  # positions in a task: their keys and values stay in cache while the heads take turns
KEYS_AHEAD = 16
LEAST = -1e30  # below any score, yet finite, so that differences are never NaN


class Heads(NamedTuple):
    """All that the compiled code of attention depends on."""

    kind: str  # of the cache's elements
    key_size: int
    value_size: int
    masked: bool


@threaded
def attend(
    heads: Heads,
    together: int,
    /,
    q: Array,
    keys: Array,
    values: Array,
    mask: Array,
    sinks: Array,
    scale: Float,
    oldest: Int,
    partial: Array,
    out: Array,
) -> None:
    """Attends to each chunk of the positions from `oldest` on, and then merges the chunks.

    `partial` is [head, chunk]: the weighted values, the greatest score and the sum of weights.
    `together` query heads at a time share each key and value that is loaded.
    """
    chunks, group, size = partial.shape[1], q.shape[0] // keys.shape[0], heads.value_size
    for task in parallel(keys.shape[0] * chunks):
        kv_head, chunk = task // chunks, task % chunks
        start = oldest + chunk * CHUNK
        count = minimum(keys.shape[1] - start, CHUNK)
        k, v = (Rows.of(array, heads.kind, kv_head, start) for array in (keys, values))
        scores = [scratch(F32, CHUNK) for _ in range(together)]
        for head in loop(kv_head * group, (kv_head + 1) * group, together):
            queries = [q.at(head + i) for i in range(together)]
            _score(heads, queries, k, v, count, scores, cold=head.equals(kv_head * group))
            results = [partial.at(head + i, chunk) for i in range(together)]
            for row, result in zip(scores, results, strict=True):
                allowed = mask.at(kind=U8) + start if heads.masked else None
                result[size], result[size + 1] = _weigh(row, count, scale * LOG2_E, allowed)
            _gather(size, scores, v, count, results)
    for head in parallel_rows(q.shape[0], chunks * size):
        _merge(size, partial, head, maximum(sinks.at()[head] * LOG2_E, LEAST), out.at(0, head))


class Rows(NamedTuple):
    """The keys or values of one head."""

    start: Pointer
    stride: Value
    kind: str

    @classmethod
    def of(cls, array: Array, kind: str, *indices: Value) -> "Rows":
        return cls(array.at(*indices, kind=U8), array.strides[1], kind)

    def at(self, position: Value) -> Pointer:
        return (self.start + position * self.stride).view(self.kind)


def _score(
    heads: Heads,
    queries: list[Pointer],
    keys: Rows,
    values: Rows,
    count: Value,
    scores: list[Pointer],
    cold: Value,
) -> None:
    height = 4 if TARGET.wide else 4 // len(queries)
    element = BITS[heads.kind] // 8
    for first in loop(0, count, height):
        rows = [keys.at(minimum(first + i, count - 1)) for i in range(height)]
        with when(cold):
            for i in range(height):
                keys.at(first + i + KEYS_AHEAD).prefetch(heads.key_size * element)
                values.at(first + i).prefetch(heads.value_size * element)
        totals = [[Variable(filled()) for _ in rows] for _ in queries]
        for col, length in spans(heads.key_size):
            vectors = [widen(row.load(col, count=length)) for row in rows]
            for query, query_totals in zip(queries, totals, strict=True):
                given = query.load(col, count=length)
                for vector, total in zip(vectors, query_totals, strict=True):
                    total.value = fma(vector, given, total.value)
        results = sums([total.value for query_totals in totals for total in query_totals])
        for row, part in zip(scores, results.split(height), strict=False):
            row[first] = part


def _weigh(
    scores: Pointer, count: Value, scale: Value, mask: Pointer | None
) -> tuple[Value, Value]:
    """Turns scores into weights. Gives the greatest score, in powers of two, and their sum."""
    top, total = Variable(filled(LEAST)), Variable(filled())
    for at in loop(0, count, LANES):
        allowed = constant(range(LANES), I32) < (count - at).cast(I32)
        if mask is not None:
            allowed = mask.load(at, count=count - at) > 0
        scaled = where(allowed, scores.load(at) * scale, float("-inf"))
        scores[at], top.value = scaled, maximum(top.value, scaled)
    greatest = fold(top.value, maximum)
    for at in loop(0, count, LANES):
        scores[at] = weights = exp2(scores.load(at) - greatest)
        total.value += weights
    return greatest, fold(total.value)


def _gather(
    size: int, weights: list[Pointer], values: Rows, count: Value, results: list[Pointer]
) -> None:
    width = 4 if TARGET.wide else 4 // len(weights)
    for col, length in spans(size, width * LANES):
        assert isinstance(length, int)
        offsets = range(0, length, LANES)
        totals = [[Variable(filled()) for _ in offsets] for _ in weights]
        for position in loop(0, count):
            row = values.at(position) + col
            vectors = [widen(row.load(at, count=length - at)) for at in offsets]
            for weight, head_totals in zip(weights, totals, strict=True):
                for vector, total in zip(vectors, head_totals, strict=True):
                    total.value = fma(vector, weight[position], total.value)
        for result, head_totals in zip(results, totals, strict=True):
            for at, total in zip(offsets, head_totals, strict=True):
                result.store(col + at, total.value, length - at)


def _merge(size: int, partial: Array, head: Value, sink: Value, out: Pointer) -> None:
    top, chunks = Variable(sink), partial.shape[1]
    for chunk in loop(0, chunks):
        top.value = maximum(top.value, partial.at(head, chunk)[size])
    total = Variable(exp2(sink - top.value))
    for chunk in loop(0, chunks):
        result = partial.at(head, chunk)
        result[size] = factor = exp2(result[size] - top.value)
        total.value = fma(factor, result[size + 1], total.value)
    for col, length in spans(size):
        merged = Variable(filled())
        for chunk in loop(0, chunks):
            result = partial.at(head, chunk)
            merged.value = fma(result.load(col, count=length), result[size], merged.value)
        out.store(col, merged.value / total.value, length)
