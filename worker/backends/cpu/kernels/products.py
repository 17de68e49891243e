"""Matrix products over weights in any format, used where they lie."""

import itertools
import struct
from collections.abc import Callable, Sequence

import numpy as np

from pyrite.shared.checkpoint.formats import Matrix
from pyrite.worker.backends.cpu.jit.target import LANES
from pyrite.worker.backends.cpu.kernels import bulk as bulk_kernels
from pyrite.worker.backends.cpu.kernels import fixed, streaming
from pyrite.worker.backends.cpu.kernels.binding import Weights, bind
from pyrite.worker.backends.cpu.kernels.readers import Encoding
from pyrite.worker.backends.cpu.kernels.tiles import word_count


def matmul(
    x: np.ndarray, weights: Sequence[Weights], counts: Sequence[int], bulk: bool
) -> np.ndarray:
    """Each run of `counts[g]` rows of `x` times `weights[g]` transposed, plus its bias.

    For one value of `bulk`, a row's result depends on nothing but that row and its matrix.
    """
    layout = weights[0].layout
    return _product(_bulk if bulk else _streaming, x, weights, counts, layout.cols, layout.rows)


def matmul_untransposed(
    x: np.ndarray, weights: Sequence[Weights], counts: Sequence[int]
) -> np.ndarray:
    """Each run of `counts[g]` rows of `x` times `weights[g]`, with no bias."""
    layout = weights[0].layout
    return _product(_untransposed, x, weights, counts, layout.rows, layout.cols)


def dequantize(matrix: Matrix) -> np.ndarray:
    weights, out = bind(matrix), np.empty((matrix.rows, matrix.cols), np.float32)
    streaming.decode(weights.layout.encoding)(weights.addresses, out)
    return out


def _product(
    run: Callable[..., None],
    x: np.ndarray,
    weights: Sequence[Weights],
    counts: Sequence[int],
    inputs: int,
    outputs: int,
) -> np.ndarray:
    x = np.ascontiguousarray(x, np.float32)
    if x.shape != (sum(counts), inputs) or len(counts) != len(weights):
        raise ValueError(f"{x.shape} is not runs of {counts} rows of {inputs}, one for each matrix")
    out, layout = np.empty((len(x), outputs), np.float32), weights[0].layout
    addresses = [each.addresses for each in weights if each.layout is layout]
    if len(addresses) == len(weights):
        run(layout.encoding, x, b"".join(addresses), counts, out)
        return out
    start = 0
    for other, group in itertools.groupby(zip(weights, counts, strict=True), lambda p: p[0].layout):
        if (other.rows, other.cols) != (layout.rows, layout.cols):
            raise ValueError("The matrices of one product must have one shape")
        alike, lengths = zip(*group, strict=True)
        rows = slice(start, start := start + sum(lengths))
        run(other.encoding, x[rows], b"".join(each.addresses for each in alike), lengths, out[rows])
    return out


def _packed(counts: Sequence[int]) -> bytes:
    return struct.pack(f"{len(counts) + 1}Q", len(counts), *counts)


def _streaming(
    encoding: Encoding, x: np.ndarray, matrices: bytes, counts: Sequence[int], out: np.ndarray
) -> None:
    if rounded := fixed.suits(encoding, x.shape[1]):
        given, x = x, np.empty_like(x)
        fixed.round_tokens()(given, x)
    streaming.multiply(encoding, bool(max(counts) <= 1), rounded)(x, matrices, _packed(counts), out)


def _untransposed(
    encoding: Encoding, x: np.ndarray, matrices: bytes, counts: Sequence[int], out: np.ndarray
) -> None:
    out.fill(0)
    streaming.multiply_untransposed(encoding)(x, matrices, _packed(counts), out)


def _bulk(
    encoding: Encoding, x: np.ndarray, matrices: bytes, counts: Sequence[int], out: np.ndarray
) -> None:
    runs, paired = _packed(counts), encoding.paired
    count = sum(-(-count // LANES) for count in counts)
    size = word_count(x.shape[1], paired) * LANES
    memory = np.empty(count * size + LANES, np.float32)
    skip = -memory.ctypes.data // 4 % LANES  # a vector that straddles cache lines loads twice
    panels = memory[skip : skip + count * size].reshape(count, size)
    bulk_kernels.pack_tokens(paired, encoding.ragged)(x, runs, panels)
    bulk_kernels.multiply(encoding)(x, panels, matrices, runs, out)
