"""The encoder of the lossless format, which `shared/checkpoint/formats.py` describes."""

import ml_dtypes
import numpy as np

from pyrite.shared.checkpoint.formats import LOSSLESS, Matrix
from pyrite.worker.backends.cpu.jit.flow import loop, when
from pyrite.worker.backends.cpu.jit.memory import Array, Pointer, Variable, scratch
from pyrite.worker.backends.cpu.jit.threads import parallel, threaded
from pyrite.worker.backends.cpu.jit.values import I32, I64, U8, U16, Value, constant, minimum
from pyrite.worker.backends.cpu.jit.vectors import count_bits, set_bits

ESCAPE = 7  # the code of an exponent that is stored apart, and so the number of other codes
TALLIES = 4  # neighbours are counted apart, or each count would wait for the one before


def encode_lossless(weights: np.ndarray) -> Matrix:
    """bfloat16 [rows, cols], with for each row the base that leaves the fewest escapes."""
    rows, cols = weights.shape
    if weights.dtype != ml_dtypes.bfloat16 or not LOSSLESS.allows(cols):
        raise ValueError("The lossless format takes bfloat16 rows of a multiple of 64 weights")
    weights = np.ascontiguousarray(weights)
    rests, codes = np.empty((rows, cols), np.uint8), np.empty((rows, cols * 3 // 8), np.uint8)
    bases, counts = np.empty(rows, np.uint8), np.empty(rows, np.int64)
    _split()(weights, rests, codes, bases, counts)
    starts, escapes = counts.cumsum() - counts, np.empty(counts.sum(), np.uint8)
    if len(escapes) >= 2**32:
        raise ValueError("The matrix has too many escapes for the lossless format")
    _collect()(weights, codes, starts, escapes)
    arrays = {"weight": rests, "codes": codes, "bases": bases, "escapes": escapes}
    return Matrix(LOSSLESS, rows, cols, arrays | {"starts": starts.astype(np.uint32)})


@threaded
def _split(weights: Array, rests: Array, codes: Array, bases: Array, counts: Array) -> None:
    for row in parallel(weights.shape[0]):
        source, planes = weights.at(row, kind=U16), codes.at(row, kind=I64)
        base, count = _best_base(source, weights.shape[1]), Variable(0)
        for col in loop(0, weights.shape[1], 64):
            bits = source.load(col, 64)
            rests.at(row, kind=U8)[col] = (bits >> 8 & 0x80 | bits & 0x7F).cast(U8)
            code = minimum((bits >> 7).cast(U8) - base, ESCAPE)
            for bit in range(3):
                planes[col // 64 * 3 + bit] = ((code & 1 << bit) > 0).view(I64)
            count.value += count_bits(code.equals(ESCAPE).view(I64))
        bases.at(kind=U8)[row], counts.at(kind=I64)[row] = base, count.value


def _best_base(source: Pointer, cols: Value) -> Value:
    tallies = [scratch(I32, 256) for _ in range(TALLIES)]
    for tally in tallies:
        for at in loop(0, 256, 16):
            tally[at] = constant([0] * 16, I32)
    for col in loop(0, cols, TALLIES):
        for offset, tally in enumerate(tallies):
            tally[source[col + offset].cast(I64) >> 7 & 0xFF] += 1
    totals = tallies[0]
    for at in loop(0, 256, 16):
        totals[at] = sum((tally.load(at) for tally in tallies[1:]), totals.load(at))
    best, most = Variable(0), Variable(constant(0, I32))
    for base in loop(0, 257 - ESCAPE):
        covered = sum((totals[base + code] for code in range(1, ESCAPE)), totals[base])
        with when(covered > most.value):
            best.value, most.value = base, covered
    return best.value.cast(U8)


@threaded
def _collect(weights: Array, codes: Array, starts: Array, escapes: Array) -> None:
    for row in parallel(weights.shape[0]):
        source, planes = weights.at(row, kind=U16), codes.at(row, kind=I64)
        output, at = escapes.at(kind=U8), Variable(starts.at(kind=I64)[row])
        for block in loop(0, weights.shape[1] // 64):
            for lane in set_bits(planes[block * 3] & planes[block * 3 + 1] & planes[block * 3 + 2]):
                output[at.value] = (source[block * 64 + lane] >> 7).cast(U8)
                at.value += 1
