"""MLX's default device. Only `adopt` needs Metal; the rest runs wherever MLX does."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from pyrite.shared.checkpoint.formats import DENSE, Matrix
from pyrite.shared.checkpoint.tensors import DTYPES
from pyrite.shared.plan import Plan
from pyrite.shared.sizes import MiB, round_up
from pyrite.worker.backends.mlx import attention, products
from pyrite.worker.engine.step import Step

BUFFER_CACHE_BYTES = 32 * MiB
KV_STEP = 256  # tokens by which a KV buffer grows


def adopt(memory: np.ndarray) -> mx.array:
    """Share a page-aligned mapping with the GPU, or raise ValueError. Never a silent copy."""
    return mx.asarray(memory, copy=False)


class MlxDevice:
    writable_pool = True  # Metal is not documented to accept a read-only mapping
    ops, code = mx, attention.MLX_CODE

    def __init__(self, plan: Plan, kv_dtype: np.dtype) -> None:
        self._kv_dtype = getattr(mx, kv_dtype.name)
        self._zero_copy = plan.zero_copy
        self._held: list[Any] = []
        # The wired limit is left alone: raising it to the maximum has panicked kernels.
        mx.set_cache_limit(BUFFER_CACHE_BYTES)

    def selected(self) -> Any:
        return nullcontext()

    def prepare(self, model: Any, samples: Sequence[Matrix]) -> None:
        mx.eval([module.state for module in model.modules()])

    def array(self, values: np.ndarray) -> mx.array:
        return mx.array(values)

    def to_numpy(self, *arrays: mx.array) -> list[np.ndarray]:
        wide = [a.astype(mx.float32) if mx.issubdtype(a.dtype, mx.floating) else a for a in arrays]
        self.hold(wide)
        self.settle()
        return [np.array(array) for array in wide]

    def dump(self, array: mx.array) -> np.ndarray:
        if array.dtype == mx.bfloat16:
            return np.array(array.view(mx.uint16)).view(DTYPES["BF16"])
        return np.array(array)

    load = array

    def hold(self, arrays: Any) -> None:
        self._held.append(arrays)

    def settle(self) -> None:
        if self._held:
            held, self._held = self._held, []
            mx.eval(held)

    def adopt(self, memory: np.ndarray) -> Any:
        # The caller keeps this array, so MLX can never take its buffer for an operation's result.
        return adopt(memory) if self._zero_copy else memory

    def view(self, segment: Any, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> mx.array:
        if isinstance(segment, np.ndarray):
            return mx.array(np.ndarray(shape, dtype, segment, offset))
        part = segment[offset : offset + math.prod(shape) * dtype.itemsize]
        return part.view(getattr(mx, dtype.name)).reshape(shape)

    def own(self, matrix: Matrix) -> Matrix:
        matrix = matrix._replace(arrays={role: mx.array(a) for role, a in matrix.arrays.items()})
        if matrix.format.kind == "lossless":  # every token would otherwise decode it again
            mx.eval(weight := products.dequantize(matrix))
            return Matrix(DENSE, matrix.rows, matrix.cols, {"weight": weight})
        return matrix

    def bind(self, matrix: Matrix) -> Matrix:
        return matrix

    def cut(self, weights: Matrix, start: int, stop: int) -> Matrix:
        return weights.cut(start, stop)

    def dense(self, matrix: Matrix) -> mx.array:
        return products.dequantize(matrix, self._kv_dtype)

    def matmul(
        self,
        step: Step,
        x: mx.array,
        weights: Sequence[Matrix],
        counts: Sequence[int],
        transpose: bool = True,
    ) -> mx.array:
        if len(weights) == 1:
            return products.multiply(x, weights[0], transpose)
        # One product for each matrix: a gathered one may first copy the strided pool.
        runs = zip(mx.split(x, list(accumulate(counts[:-1]))), weights, strict=True)
        return mx.concatenate([products.multiply(rows, matrix, transpose) for rows, matrix in runs])

    def scatter(self, parts: Sequence[tuple[np.ndarray, mx.array]], rows: int) -> mx.array:
        numbers = np.concatenate([numbers for numbers, _ in parts])
        sources = np.full(rows, len(numbers), np.int32)
        sources[numbers] = np.arange(len(numbers))
        arrays = [part for _, part in parts]
        return mx.concatenate([*arrays, mx.zeros_like(arrays[0][:1])])[mx.array(sources)]

    def append(self, buffer: mx.array | None, offset: int, new: mx.array) -> mx.array:
        if new.dtype.size > self._kv_dtype.size:  # a float32 router widens all that follows it
            new = new.astype(self._kv_dtype)
        _, heads, length, width = new.shape
        if buffer is None or offset + length > buffer.shape[2]:
            room = round_up(offset + length, KV_STEP) - offset
            more = mx.zeros((1, heads, room, width), (new if buffer is None else buffer).dtype)
            buffer = more if buffer is None else mx.concatenate([buffer[:, :, :offset], more], 2)
        buffer[:, :, offset : offset + length] = new
        return buffer

    def band(self, step: Step, queries: int, span: int, window: int) -> mx.array:
        rows, columns = mx.arange(span - queries, span)[:, None], mx.arange(span)
        return (columns <= rows) & (columns > rows - window)

    def trim(self) -> None:
        mx.clear_cache()
