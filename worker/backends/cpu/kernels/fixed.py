"""Decode of 4-bit affine weights in integers, which takes half the instructions of floats.

A vector of codes is cut into four planes of 16-bit words. These multiply activations that were
rounded to 16-bit fixed point and put in the planes' order. Each lane then holds the exact sum over
eight neighbouring columns, and is scaled once. At 8 bits the same scheme gains nothing.
"""

from functools import reduce
from operator import add

from pyrite.worker.backends.cpu.jit.flow import loop
from pyrite.worker.backends.cpu.jit.memory import Array, Pointer, Variable
from pyrite.worker.backends.cpu.jit.target import LANES
from pyrite.worker.backends.cpu.jit.threads import parallel_rows, threaded
from pyrite.worker.backends.cpu.jit.values import F32, I32, U16, Index, Value, fma, maximum
from pyrite.worker.backends.cpu.jit.vectors import ROUNDER, dot_words, filled, widen
from pyrite.worker.backends.cpu.kernels.readers import Adder, Encoding, Reader

PLANES = 4
PER_LANE = 2 * PLANES  # columns
STEP = PER_LANE * LANES


def suits(encoding: Encoding, cols: int) -> bool:
    """Weights with float32 scales stay in float32, as they do in bulk."""
    four_bits = encoding.format.kind == "affine" and encoding.format.bits == 4
    return four_bits and cols % STEP == 0 and encoding.kind("biases") != F32 and not encoding.exact


@threaded
def round_tokens(x: Array, out: Array) -> None:
    """Each step of `out` gets a vector for each plane, then the lanes' units and their sums."""
    for token in parallel_rows(x.shape[0], x.shape[1]):
        for col in loop(0, x.shape[1], STEP):
            given, output = x.at(token).load(col, STEP), out.at(token) + col
            columns = [given.pick(range(first, STEP, PER_LANE)) for first in range(PER_LANE)]
            sizes = [(column.view(I32) & 0x7FFFFFFF).view(F32) for column in columns]
            unit = reduce(maximum, sizes, filled(1e-30)) * (1 / 32767)
            rounded = [column / unit + ROUNDER for column in columns]
            for plane in range(PLANES):
                low, high = (each.view(I32) for each in rounded[plane::PLANES])
                output[plane * LANES] = (low & 0xFFFF | high << 16).view(F32)
            output[PLANES * LANES] = unit
            output[(PLANES + 1) * LANES] = reduce(add, (each - ROUNDER for each in rounded)) * unit


def adder(weights: Reader, row: Value, inputs: list[Pointer]) -> Adder:
    group = weights.format.group
    codes, first = weights.start("weight", row).view(U16), row * (weights.cols // group)

    def by_lane(role: str, col: Index) -> Value:
        stored = widen(weights.data[role].load(first + col // group, STEP // group))
        return stored if group == STEP else stored.pick(i * PER_LANE // group for i in range(LANES))

    def add_step(col: Index, count: Index, totals: list[Variable]) -> None:
        words = codes.load(col // PLANES, 2 * LANES)
        planes = [words >> 4 * plane & 15 for plane in range(PLANES)]
        scale, bias = by_lane("scales", col), by_lane("biases", col)
        for source, total in zip(inputs, totals, strict=True):
            *given, unit, summed = (source.load(col + at * LANES) for at in range(PLANES + 2))
            exact = reduce(add, map(dot_words, planes, (each.view(U16) for each in given)))
            total.value = fma(exact.cast(F32), scale * unit, fma(bias, summed, total.value))

    return add_step
