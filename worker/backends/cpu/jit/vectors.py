"""Operations on vectors. Each that uses a special instruction also has a portable form."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from pyrite.worker.backends.cpu.jit.flow import repeat
from pyrite.worker.backends.cpu.jit.memory import Pointer, Variable
from pyrite.worker.backends.cpu.jit.target import LANES, TARGET
from pyrite.worker.backends.cpu.jit.trace import current
from pyrite.worker.backends.cpu.jit.values import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I32,
    I64,
    U8,
    Value,
    call,
    constant,
    fma,
    intrinsic,
    llvm_type,
    maximum,
    minimum,
    where,
)

LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23  # added to a small float32, it leaves the nearest integer in the low bits


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


def filled(number: float = 0.0) -> Value:
    return constant([number] * LANES, F32)


def widen(x: Value) -> Value:
    """Any float as float32."""
    if x.kind == BF16:
        return (x.cast(I32) << 16).view(F32)
    if x.kind != F16:
        return x
    if TARGET.has("f16c") or not TARGET.x86:
        half = ir.HalfType() if x.lanes == 1 else ir.VectorType(ir.HalfType(), x.lanes)
        builder = current().body
        return Value(builder.fpext(builder.bitcast(x.ir, half), llvm_type(F32, x.lanes)), F32)
    # Without the instruction, LLVM would call a library that may not be loaded.
    bits = (x.cast(I32, signed=True) << 13) & ~0x70000000
    return where(
        (x & 0x7C00).equals(0x7C00), (bits | 0x7F800000).view(F32), bits.view(F32) * 2.0**112
    )


def to_bfloat16(x: Value) -> Value:
    """Rounds to the nearest, and ties to even."""
    bits = x.view(I32)
    rounded = where(x.equals(x), bits + 0x7FFF + (bits >> 16 & 1), bits | 0x400000)
    return (rounded >> 16).cast(BF16)


def to_pairs(low: Value, high: Value) -> Value:
    """Two float32 vectors as one of bfloat16, for `dot_pairs`."""
    pairs = call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _PAIRS, high, low)
    return Value(current().body.bitcast(pairs, ir.VectorType(ir.IntType(16), 2 * LANES)), BF16)


def dot_pairs(a: Value, b: Value, total: Value) -> Value:
    """`total` plus, in each lane, the dot product of two pairs of bfloat16."""
    pairs = [current().body.bitcast(each.ir, _PAIRS) for each in (a, b)]
    return intrinsic("x86.avx512bf16.dpbf16ps.512", total, total, *pairs)


def dot_words(a: Value, b: Value) -> Value:
    """In each int32 lane, the dot product of two pairs of signed 16-bit words."""
    products = a.cast(I32, signed=True) * b.cast(I32, signed=True)
    return products.pick(range(0, a.lanes, 2)) + products.pick(range(1, a.lanes, 2))


def apply_to_codes(function: Callable[[Value], Value], codes: Value, bits: int) -> Value:
    """`function` of the low `bits` of each lane: by a table in a register, where one fits."""
    mask = 2**bits - 1
    if bits > 4 or not TARGET.wide:
        return function(codes & mask)
    return look_up(function(constant([code & mask for code in range(LANES)], I32)), codes)


def look_up(table: Value, codes: Value) -> Value:
    """The lanes of `table` that the low four bits of `codes` name. For wide targets only."""
    return intrinsic("x86.avx512.permvar.sf.512", table, table, codes)


def unpack(source: Pointer, bits: int) -> Value:
    """16 codes from a little-endian stream, each in the low bits of a lane, under other bits."""
    starts = [lane * bits for lane in range(LANES)]
    if bits == 8:
        return source.load().cast(I32)
    if bits == 4 and TARGET.has("avx512vbmi"):
        order = constant([start for start in starts for _ in range(4)], U8)
        words = source.view(I64)[0].spread(8).view(U8)
        return intrinsic("x86.avx512.pmultishift.qb.512", order, order, words).view(I32)
    # Each lane takes four bytes that hold its code and do not pass the end of the last code.
    firsts: list[int] = []
    for start in starts:
        held = firsts and start + bits <= 8 * firsts[-1] + 32
        firsts.append(firsts[-1] if held else min(start // 8, 2 * bits - 4))
    words = source.view(I32)[0].spread(LANES)
    for first in sorted(set(firsts))[1:]:
        lanes = [lane + LANES * (firsts[lane] == first) for lane in range(LANES)]
        words = words.pick(lanes, (source + first).view(I32)[0].spread(LANES))
    return words >> constant([a - 8 * b for a, b in zip(starts, firsts, strict=True)], I32)


def bits_of(word: Value) -> Value:
    """The 64 bits of an int64, as lanes."""
    if TARGET.wide:
        return word.view(BOOL)
    spread = word.view(U8).pick(lane // 8 for lane in range(64))
    return (spread & constant([1 << lane % 8 for lane in range(64)], U8)) > 0


def set_bits(word: Value) -> Any:
    """A loop over the positions of an int64's set bits."""
    left = Variable(word)
    for _ in repeat(lambda: left.value.equals(0).equals(0)):
        yield intrinsic("cttz.{}", word, left.value, constant(1, BOOL))
        left.value &= left.value - 1


def count_bits(word: Value) -> Value:
    return intrinsic("ctpop.{}", word, word)


def expand(source: Pointer, chosen: Value, others: Value) -> Value:
    """64 bytes: consecutive ones from `source` where `chosen` has a bit, and else `others`."""
    if TARGET.has("avx512vbmi2"):
        return intrinsic("masked.expandload.{}", others, source.address, bits_of(chosen), others)
    result, taken = Variable(others), Variable(0)
    for lane in set_bits(chosen):
        here = constant(range(64), U8).equals(lane.cast(U8))
        result.value = where(here, source[taken.value], result.value)
        taken.value += 1
    return result.value


def interleave(a: Value, b: Value) -> Value:
    return a.pick((lane // 2 + lane % 2 * a.lanes for lane in range(2 * a.lanes)), b)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """A power of two of vectors, rearranged to hold each row's lane 0, then each one's lane 1..."""
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        rows = [
            part for i in range(half) for part in interleave(rows[i], rows[i + half]).split(LANES)
        ]
    return list(rows)


def fold(x: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """The sum of the lanes, or another reduction, always in the same order."""
    while x.lanes > 2:
        x = combine(*x.split(x.lanes // 2))
    return combine(x[0], x[1])


def sums(vectors: Sequence[Value]) -> Value:
    """`fold` of each of a power of two of vectors, in the first lanes of one, at less cost."""
    width = LANES
    while width > 1:
        width //= 2
        low = [lane for lane in range(2 * LANES) if not lane & width]
        high = [lane + width for lane in low]
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [a.pick(low, b) + a.pick(high, b) for a, b in pairs]
    return vectors[0]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def exp2(x: Value) -> Value:
    """2 ** x for x up to 127, within 3e-7. It is exactly 1 at 0, and exactly 0 below -127."""
    x = maximum(x, -127.0)
    shift = ROUNDER + 127  # with the exponent's bias
    whole = x + shift
    series = [math.log(2) ** n / math.factorial(n) for n in range(7)]
    return _polynomial(x - (whole - shift), series) * (whole.view(I32) << 23).view(F32)


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp2(minimum(x * -LOG2_E, 127.0)) + 1.0)


def cos_sin(angle: Value) -> tuple[Value, Value]:
    turns = angle.cast(F64) * (1 / math.tau)
    shift = 1.5 * 2**52
    x = (turns - (turns + shift - shift)) * math.tau
    cos, sin = (
        _polynomial(x * x, [(-1) ** n / math.factorial(2 * n + odd) for n in range(11)])
        for odd in (0, 1)
    )
    return cos.cast(F32), (sin * x).cast(F32)
