"""Operations on each row of activations."""

import ml_dtypes
import numpy as np

from pyrite.worker.backends.cpu.jit.compiler import Float, Int
from pyrite.worker.backends.cpu.jit.flow import loop, spans
from pyrite.worker.backends.cpu.jit.memory import Array, Pointer, Variable, first_lanes, scratch
from pyrite.worker.backends.cpu.jit.target import LANES
from pyrite.worker.backends.cpu.jit.threads import parallel_rows, threaded
from pyrite.worker.backends.cpu.jit.values import BF16, F32, Value, fma, intrinsic, maximum, where
from pyrite.worker.backends.cpu.jit.vectors import (
    LOG2_E,
    cos_sin,
    exp2,
    filled,
    fold,
    interleave,
    sigmoid,
    to_bfloat16,
)

_FLOAT32, _BFLOAT16 = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16)


def with_dense_rows(x: np.ndarray, dtype: np.dtype = _FLOAT32) -> np.ndarray:
    """`x` as a plain array whose last axis is contiguous, copied only if it must be."""
    x = np.asarray(x, dtype)
    return x if x.strides[-1] == dtype.itemsize else np.ascontiguousarray(x)


def store(dest: np.ndarray, x: np.ndarray) -> None:
    """`dest[...] = x`, rounding to the nearest even where `dest` is bfloat16."""
    usual = dest.dtype == _BFLOAT16 and dest.ndim == 3 and dest.strides[2] == 2
    if usual and dest.shape == x.shape and dest.flags.writeable:
        _store()(dest, with_dense_rows(x))
    else:
        np.asarray(dest)[...] = np.asarray(x)


@threaded
def _store(dest: Array, x: Array) -> None:
    length, size = x.shape[1], x.shape[2]
    for row in parallel_rows(x.shape[0] * length, size):
        source = x.at(row // length, row % length)
        output = dest.at(row // length, row % length, kind=BF16)
        for col, count in spans(size):
            output.store(col, to_bfloat16(source.load(col, count=count)), count)


def rms_norm(x: np.ndarray, weight: np.ndarray | None, eps: float) -> np.ndarray:
    x = np.ascontiguousarray(x, _FLOAT32)
    out, size = np.empty(x.shape, _FLOAT32), x.shape[-1]
    if weight is not None and weight.shape != (size,):
        raise ValueError(f"A weight of {weight.shape} does not fit rows of {size}")
    factors = x if weight is None else with_dense_rows(weight)
    _rms_norm(weight is not None)(x, factors, x.size // size, size, eps, out)
    return out


@threaded
def _rms_norm(
    weighted: bool, /, x: Array, weight: Array, rows: Int, size: Int, eps: Float, out: Array
) -> None:
    for row in parallel_rows(rows, size):
        source, output, factors = x.at() + row * size, out.at() + row * size, weight.at()
        squares = Variable(filled())
        for col, count in spans(size):
            vector = source.load(col, count=count)
            squares.value = fma(vector, vector, squares.value)
        mean = fold(squares.value) / size.cast(F32) + eps
        factor = 1.0 / intrinsic("sqrt.{}", mean, mean)
        for col, count in spans(size):
            vector = source.load(col, count=count) * factor
            output.store(
                col, vector * factors.load(col, count=count) if weighted else vector, count
            )


def rope(
    x: np.ndarray,
    dims: int,
    traditional: bool,
    inverse_freqs: np.ndarray,
    offset: int,
    scale: float,
) -> np.ndarray:
    """Rotates the first `dims` features of x [..., L, D], by (offset + l) * scale * frequency."""
    shape = x.shape
    if dims % 2 or dims > shape[-1] or inverse_freqs.shape != (dims // 2,):
        raise ValueError(f"Cannot rotate {dims} features of {shape} by {inverse_freqs.shape}")
    out = np.empty(shape, _FLOAT32)
    if out.size:
        x = with_dense_rows(x).reshape(-1, shape[-2], shape[-1])
        _rope(dims, traditional)(x, with_dense_rows(inverse_freqs), offset, scale, out)
    return out


@threaded
def _rope(
    dims: int, traditional: bool, /, x: Array, freqs: Array, offset: Int, scale: Float, out: Array
) -> None:
    heads, length, size, half = x.shape[0], x.shape[1], x.shape[2], dims // 2
    for position in parallel_rows(length, heads * size):
        cosines, sines = scratch(F32, half + LANES), scratch(F32, half + LANES)
        for at, count in spans(half):
            angle = (offset + position).cast(F32) * scale * freqs.at().load(at, count=count)
            cosines[at], sines[at] = cos_sin(angle)
        for head in loop(0, heads):
            source, output = x.at(head, position), out.at() + (head * length + position) * size
            for at, count in spans(half):
                cos, sin = cosines.load(at), sines.load(at)
                if traditional:
                    both = source.load(2 * at, 2 * LANES, 2 * count)
                    a, b = (both.pick(range(odd, 2 * LANES, 2)) for odd in (0, 1))
                    output.store(
                        2 * at, interleave(a * cos - b * sin, a * sin + b * cos), 2 * count
                    )
                else:
                    a, b = source.load(at, count=count), source.load(half + at, count=count)
                    output.store(at, a * cos - b * sin, count)
                    output.store(half + at, a * sin + b * cos, count)
            for at, count in spans(size - dims):
                output.store(dims + at, source.load(dims + at, count=count), count)


def swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    """silu(gate) * up, for two matrices."""
    if gate.shape != up.shape or gate.ndim != 2:
        raise ValueError(f"{gate.shape} and {up.shape} are not matrices of one shape")
    out = np.empty(gate.shape, _FLOAT32)
    _swiglu()(with_dense_rows(gate), with_dense_rows(up), out)
    return out


@threaded
def _swiglu(gate: Array, up: Array, out: Array) -> None:
    size = out.shape[1]
    for row in parallel_rows(out.shape[0], size):
        gates, ups, output = gate.at(row), up.at(row), out.at(row)
        for col, count in spans(size):
            vector = gates.load(col, count=count)
            output.store(col, vector * sigmoid(vector) * ups.load(col, count=count), count)


def softmax(x: np.ndarray) -> np.ndarray:
    """Over the last axis."""
    x = np.ascontiguousarray(x, _FLOAT32)
    out = np.empty(x.shape, _FLOAT32)
    _softmax()(x, x.size // x.shape[-1], x.shape[-1], out)
    return out


@threaded
def _softmax(x: Array, rows: Int, size: Int, out: Array) -> None:
    def logits(source: Pointer, col: Value | int, count: Value | int) -> Value:
        vector, mask = source.load(col, count=count), first_lanes(count)
        return vector if mask is None else where(mask, vector, -np.inf)

    for row in parallel_rows(rows, size):
        source, output = x.at() + row * size, out.at() + row * size
        top, total = Variable(filled(-np.inf)), Variable(filled())
        for col, count in spans(size):
            top.value = maximum(top.value, logits(source, col, count))
        greatest = fold(top.value, maximum)
        for col, count in spans(size):
            weights = exp2((logits(source, col, count) - greatest) * LOG2_E)
            output.store(col, weights, count)
            total.value += weights
        factor = 1.0 / fold(total.value)
        for col, count in spans(size):
            output.store(col, output.load(col, count=count) * factor, count)
