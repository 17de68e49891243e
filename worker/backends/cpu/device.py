"""The processor as a device: NumPy arrays, and compiled kernels that read the pool in place."""

import math
import mmap
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pyrite.shared.checkpoint.formats import DENSE, Matrix
from pyrite.shared.mapping import libc, trim_heap
from pyrite.shared.plan import Plan
from pyrite.shared.sizes import GiB, MiB
from pyrite.worker.backends.cpu import kernels, stand_in
from pyrite.worker.backends.cpu.host import F32, Band, Host, to_host
from pyrite.worker.engine.step import Step

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_GLIBC = hasattr(libc, "malloc_trim")
# With more rows than this, transposing a small matrix for the bulk kernel pays.
_UNTRANSPOSED_ROWS = 128


class CpuDevice:
    writable_pool = False
    ops, code = stand_in.core, stand_in.CPU_CODE

    def __init__(self, plan: Plan, kv_dtype: np.dtype) -> None:
        self._context, self._kv_dtype = plan.context, kv_dtype
        # This is for the whole process, because each change of it also trims the heap.
        mx.set_cache_limit(0)

    def selected(self) -> Any:
        return mx.stream(mx.cpu)  # what is left to MLX stays off the GPU

    def prepare(self, model: Any, samples: Sequence[Matrix]) -> None:
        for module in model.modules():
            for key, value in module.items():
                if isinstance(value, self.ops.array):
                    module[key] = to_host(value)
                    module[key].flags.writeable = False  # so that `astype` need not copy it
        self._compile(samples)
        if _GLIBC:
            # Otherwise each large temporary of prefill is mapped, faulted in and unmapped anew.
            libc.mallopt(_M_MMAP_THRESHOLD, 32 * MiB)
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, GiB)
        self.trim()

    def array(self, values: np.ndarray) -> Host:
        return to_host(values)

    def to_numpy(self, *arrays: Any) -> list[np.ndarray]:
        return [np.asarray(to_host(array)) for array in arrays]

    def dump(self, array: Any) -> np.ndarray:
        return np.asarray(to_host(array))

    def load(self, values: np.ndarray) -> Host:
        return values.view(Host)

    def hold(self, arrays: Any) -> None:
        """Nothing here is lazy."""

    def settle(self) -> None:
        pass

    def adopt(self, memory: np.ndarray) -> np.ndarray:
        return memory

    def view(self, segment: Any, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> Any:
        return np.ndarray(shape, dtype, segment, offset)

    def own(self, matrix: Matrix) -> Matrix:
        return matrix

    def bind(self, matrix: Matrix) -> kernels.Weights:
        # A float32 model computes in float32, also with FP8 or FP4 weights. If prefill rounded
        # where decode does not, a cached conversation would differ from a cold run of it.
        return kernels.bind(matrix, exact=self._kv_dtype == F32)

    def cut(self, weights: kernels.Weights, start: int, stop: int) -> kernels.Weights:
        return self.bind(weights.matrix.cut(start, stop))

    def dense(self, matrix: Matrix) -> Host:
        return kernels.dequantize(matrix).view(Host)

    def matmul(
        self,
        step: Step,
        x: Any,
        weights: Sequence[Any],
        counts: Sequence[int],
        transpose: bool = True,
    ) -> Host:
        if type(x) is not Host or x.dtype != F32:
            x = np.asarray(to_host(x), F32)
        if not transpose:
            if counts[0] <= _UNTRANSPOSED_ROWS:
                return kernels.matmul_untransposed(x, weights, counts).view(Host)
            weights = [self._transposed(each.matrix) for each in weights]
        return kernels.matmul(x, weights, counts, step.prefill).view(Host)

    def scatter(self, parts: Sequence[tuple[np.ndarray, Any]], rows: int) -> Host:
        whole = sum(len(numbers) for numbers, _ in parts) == rows
        result = (np.empty if whole else np.zeros)((rows, parts[0][1].shape[-1]), F32)
        for numbers, part in parts:
            result[numbers] = part
        return result.view(Host)

    def append(self, buffer: Any, offset: int, new: Any) -> Host:
        new = to_host(new)
        _, heads, length, width = new.shape
        if buffer is None:
            # Room for the whole context, of which only the pages written to take memory.
            shape = (1, heads, self._context, width)
            size = max(math.prod(shape) * self._kv_dtype.itemsize, 1)
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_NOHUGEPAGE"):
                pages.madvise(mmap.MADV_NOHUGEPAGE)
            buffer = Host(shape, self._kv_dtype, pages)
        assert offset + length <= self._context
        if new.dtype == buffer.dtype:
            buffer[:, :, offset : offset + length] = new
        else:
            kernels.store(buffer[0, :, offset : offset + length], new[0])
        return buffer

    def band(self, step: Step, queries: int, span: int, window: int) -> Band:
        behind = np.arange(span - 1, -queries, -1)  # each row is a shifted view of this one line
        mask = sliding_window_view((behind >= 0) & (behind < window), span)[::-1].view(Band)
        mask.window, mask.bulk = window, step.prefill
        return mask

    def trim(self) -> None:
        trim_heap()

    def _transposed(self, matrix: Matrix) -> kernels.Weights:
        weight = np.ascontiguousarray(kernels.dequantize(matrix).T, self._kv_dtype)
        return self.bind(Matrix(DENSE, matrix.cols, matrix.rows, {"weight": weight}))

    def _compile(self, samples: Sequence[Matrix]) -> None:
        """Compile or load the kernels now, so that the first request does not wait for them."""
        for matrix in samples:
            kernels.dequantize(matrix)
            for bulk in (False, True):
                kernels.matmul(np.ones((1, matrix.cols), F32), [self.bind(matrix)], [1], bulk)
        x = np.ones((1, 1, 16, 64), F32).view(Host)
        cached = self.append(None, 0, x)[0, :, :16]
        for queries in (x[0], x[0, :, :1]):
            kernels.attention(queries, cached, cached, 1.0)
        kernels.rope(kernels.rms_norm(x, x[0, 0, 0], 1e-6), 64, False, x[0, 0, 0, :32], 0, 1.0)
        kernels.softmax(kernels.swiglu(x[0, 0], x[0, 0]))
